"""vLLM's cache groups and tensors in kvtier's terms, and what cannot be put in them."""

import math
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, group_kernel_blocks

from ...events._groups import Group
from ...tiering._blocks import MOST_GROUPS
from ...tiering._ledger import Shape
from ...tiering._settings import SetupError


def read_shape(config: VllmConfig, caches: KVCacheConfig) -> Shape:
    """Raises `SetupError` for what kvtier cannot serve exactly."""
    parallel, events = config.parallel_config, config.kv_events_config
    unsupported = {
        "an engine without prefix caching (remove --no-enable-prefix-caching)": (
            not config.cache_config.enable_prefix_caching
        ),
        "a model with no KV cache": not caches.kv_cache_groups,
        f"more than {MOST_GROUPS} cache groups": len(caches.kv_cache_groups) > MOST_GROUPS,
        "HiSparse": caches.hisparse_host_num_blocks is not None,
        "ReplaySSM, which keeps state outside the blocks": config.cache_config.use_replayssm,
        "decode context parallelism": parallel.decode_context_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "the external_launcher executor on several ranks, which has a scheduler for each": (
            parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1
        ),
        # Earlier stages write a block's state some steps after the step that fills it.
        "recurrent state with both speculative decoding and pipeline parallelism": (
            caches.has_mamba_layers
            and config.speculative_config is not None
            and parallel.pipeline_parallel_size > 1
        ),
        "KV events with VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES=0": (
            events
            and events.enable_kv_cache_events
            and not envs.VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES
        ),
    }
    for what, present in unsupported.items():
        if present:
            raise _refusal(what)
    groups = [_read_group(group) for group in caches.kv_cache_groups]
    alignment = math.lcm(*(group.block_size for group in groups))
    return Shape(groups, alignment, config.num_hash_lookahead_tokens)


def layers_by_group(
    caches: KVCacheConfig, tensors: dict[str, torch.Tensor]
) -> list[list[torch.Tensor]]:
    """A layer that shares another's KV is in `tensors`, but owns no memory and is left out."""
    owners = {name for tensor in caches.kv_cache_tensors for name in tensor.layers}
    return [
        [
            group_kernel_blocks(tensors[n], caches.num_blocks)
            for n in group.layer_names
            if n in owners
        ]
        for group in caches.kv_cache_groups
    ]


def _read_group(group: KVCacheGroup) -> Group:
    manager, size = group.manager_cls, group.block_size
    params: Any = group.manager_config.params
    if group.host_resident or not all(spec.has_layer_views for spec in group.distinct_specs):
        raise _refusal("a cache group that is not in device tensors")
    if not group.prefix_cacheable or not group.enable_kv_transfer:
        raise _refusal(f"a cache group that vLLM keeps out of prefix caching ({manager.__name__})")
    # By exact class, since a subclass can need other blocks for a hit.
    if manager is managers.FullAttentionManager:
        return Group("full", size)
    if manager is managers.SlidingWindowManager:
        return Group("window", size, window=group.sliding_window_reach + 1)
    if manager is managers.ChunkedLocalAttentionManager:
        return Group("chunked", size, chunk=params.attention_chunk_size)
    if manager is managers.MambaManager:
        return Group("recurrent", size)
    raise _refusal(f"cache groups under {manager.__name__}")


def _refusal(what: str) -> SetupError:
    return SetupError(f"kvtier: cannot serve {what}. Start this engine without the connector")
