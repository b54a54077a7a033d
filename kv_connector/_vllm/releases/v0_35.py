"""vLLM 0.35."""

from collections.abc import Mapping, Sequence
from typing import Any

from vllm.config import LoadConfig, VllmConfig
from vllm.model_executor.model_loader import get_model_loader_cls
from vllm.v1.core.single_type_kv_cache_manager import DFlashSlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, KVCacheSpec
from vllm.v1.kv_offload.base import StoreTrigger
from vllm.v1.kv_offload.cpu.hints import parse_cpu_actions

from .base import CacheGroup

DRAFT_WINDOW_MANAGERS = (DFlashSlidingWindowManager,)
ABSENT_SETTINGS = frozenset[str]()
LAYERS_CALL = "get_kv_cache_layer_configs"


def cache_groups(caches: KVCacheConfig) -> list[CacheGroup]:
    return [
        CacheGroup(
            group.layer_names,
            group.block_size,
            group.manager_cls,
            group.distinct_specs,
            group.prefix_cacheable,
            group.prefix_replay_tokens,
            window=group.sliding_window_reach + 1,
            chunk=getattr(group.manager_config.params, "attention_chunk_size", 0),
        )
        for group in caches.kv_cache_groups
    ]


def layer_specs(group: KVCacheGroup) -> list[KVCacheSpec]:
    return list(group.kv_cache_specs.values())


def unsupported(config: VllmConfig) -> Mapping[str, object]:
    return {}


def loader_class(load: LoadConfig) -> type:
    return get_model_loader_cls(load)


def lease_actions(hints: Any) -> tuple[Sequence[str], Mapping[str, float]]:
    return parse_cpu_actions(hints)


def share_handshakes() -> None:
    """vLLM does."""


def store_options() -> Mapping[str, Any]:
    return {"trigger": StoreTrigger.ON_COMPUTE}
