"""vLLM 0.36."""

from collections.abc import Callable, Mapping
from typing import Any

from vllm.config import LoadConfig, VllmConfig
from vllm.model_executor.model_loader import get_model_loader_cls
from vllm.v1.core.single_type_kv_cache_manager import DFlashSlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, KVCacheSpec
from vllm.v1.kv_offload.base import StoreTrigger
from vllm.v1.kv_offload.cpu.hints import parse_cpu_actions
from vllm.v1.request import Request

from ....tiering._ledger import Hints
from .base import CacheGroup

DRAFT_WINDOW_MANAGERS = (DFlashSlidingWindowManager,)
LAYERS_CALL = "get_kv_cache_layer_configs"
CALLS_CONNECTOR_BEFORE_WRITING = True


def cache_groups(caches: KVCacheConfig) -> list[CacheGroup]:
    # A pipeline stage's own group has no specs if none of its layers are there.
    pairs = zip(caches.kv_cache_groups, caches.global_kv_cache_groups, strict=True)
    return [
        CacheGroup(
            group.layer_names,
            group.block_size,
            group.manager_cls,
            tuple(dict.fromkeys(whole.kv_cache_specs.values())),
            group.prefix_cacheable,
            group.dcp_sharded,
            group.prefix_replay_tokens,
            window=group.sliding_window_reach + 1,
            chunk=getattr(group.manager_config.params, "attention_chunk_size", 0),
        )
        for group, whole in pairs
    ]


def layer_specs(group: KVCacheGroup) -> list[KVCacheSpec]:
    return list(group.kv_cache_specs.values())


def unsupported(config: VllmConfig) -> Mapping[str, object]:
    return {}


def loader_class(load: LoadConfig) -> type:
    return get_model_loader_cls(load)


def hints_of(request: Request) -> Hints | None:
    if not request.kv_hints:
        return None
    actions = parse_cpu_actions(request.kv_hints, request.session_id)
    return Hints(
        request.kv_hints.message_id,
        actions.releases,
        actions.retains,
        actions.invalidations,
        invalidates_request=actions.invalidate_request,
    )


def allow_another_load(request: Request) -> None:
    request.has_failed_kv_load = False


def share_handshakes() -> None:
    """Do nothing: this release's `MultiConnector` gives each child its own handshakes."""


def store_options() -> Mapping[str, Any]:
    return {"trigger": StoreTrigger.ON_COMPUTE}


def page_copy(page_bytes: int, to_device: bool) -> Callable[..., None]:
    from vllm.v1.kv_offload.cpu.platforms.cuda import CudaRuntime

    return CudaRuntime()._select_copy_fn(
        device_to_cpu=not to_device, host_memory_is_pinned=True, page_sizes=[page_bytes]
    )
