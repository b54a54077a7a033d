"""vLLM 0.35.

Types that differ in this release are written as `Any`, because mypy sees only the newest vLLM.
"""

import importlib
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

from vllm.config import LoadConfig, VllmConfig
from vllm.model_executor.model_loader import get_model_loader_cls
from vllm.v1.core.single_type_kv_cache_manager import DFlashSlidingWindowManager
from vllm.v1.kv_offload.base import StoreTrigger
from vllm.v1.kv_offload.cpu import hints as cpu_hints

from ....tiering._ledger import Hints
from .base import CacheGroup

DRAFT_WINDOW_MANAGERS = (DFlashSlidingWindowManager,)
LAYERS_CALL = "get_kv_cache_layer_configs"
CALLS_CONNECTOR_BEFORE_WRITING = False


def cache_groups(caches: Any) -> list[CacheGroup]:
    return [
        CacheGroup(
            group.layer_names,
            group.block_size,
            group.manager_cls,
            group.distinct_specs,
            group.prefix_cacheable,
            group.dcp_sharded,
            group.prefix_replay_tokens,
            window=group.sliding_window_reach + 1,
            chunk=getattr(group.manager_config.params, "attention_chunk_size", 0),
        )
        for group in caches.kv_cache_groups
    ]


def layer_specs(group: Any) -> list[Any]:
    return list(group.kv_cache_specs.values())


def unsupported(config: VllmConfig) -> Mapping[str, object]:
    return {}


def loader_class(load: LoadConfig) -> type:
    return get_model_loader_cls(load)


def hints_of(request: Any) -> Hints | None:
    if not request.kv_hints:
        return None
    parse: Any = cpu_hints.parse_cpu_actions
    releases, retains = parse(request.kv_hints)
    return Hints(request.kv_hints.message_id, releases, retains)


def allow_another_load(request: Any) -> None:
    """This release asks the connector again after a failed load."""


def share_handshakes() -> None:
    """Do nothing: this release's `MultiConnector` gives each child its own handshakes."""


def store_options() -> Mapping[str, Any]:
    return {"trigger": StoreTrigger.ON_COMPUTE}


# Each adapter names what it uses of vLLM itself, so that `make try-vllm` finds all of it here.
def page_copy(page_bytes: int, to_device: bool) -> Callable[..., None]:
    """vLLM's own function for copying pages of this size."""
    worker = importlib.import_module("vllm.v1.kv_offload.cpu.gpu_worker")
    layers = [[SimpleNamespace(page_size_bytes=page_bytes)]]
    copy: Callable[..., None] = worker._select_swap_blocks_fn(layers, gpu_to_cpu=not to_device)
    return copy
