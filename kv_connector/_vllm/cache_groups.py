"""vLLM's cache groups and tensors in kvtier's terms, and what cannot be put in them."""

import math
from collections.abc import Mapping
from inspect import getattr_static

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import KVCacheConfig, group_kernel_blocks

from ...events._groups import Group
from ...tiering._config import SetupError
from ...tiering._ledger import MOST_GROUPS, Shape
from .releases import CacheGroup, release

# Earlier stages write a block's state some steps after the step that fills it.
_LATE_STATE = "recurrent state with both speculative decoding and pipeline parallelism"
# A subclass that overrides one of these can need other blocks for a hit, or put other KV in them.
_HIT_RULES = (
    "allocate_external_computed_blocks",
    "allocate_new_blocks",
    "cache_blocks",
    "find_longest_cache_hit",
    "get_num_skipped_tokens",
    "remove_skipped_blocks",
)


def refuse_by_config(config: VllmConfig) -> None:
    """Raises `SetupError` for what can be seen before the model is built."""
    parallel = config.parallel_config
    events = config.kv_events_config
    model = config.model_config
    unsupported = {
        "an engine without prefix caching (remove --no-enable-prefix-caching)": (
            not config.cache_config.enable_prefix_caching
        ),
        "HiSparse": config.attention_config.hisparse_config,
        "ReplaySSM, which keeps state outside the blocks": config.cache_config.use_replayssm,
        "reference sliding windows, whose KV depends on where the prompt ended": model.rswa_window,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "the external_launcher executor on several ranks, which has a scheduler for each": (
            parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1
        ),
        _LATE_STATE: (model.is_hybrid or model.is_attention_free) and _speculates_in_stages(config),
        "KV events with VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES=0": (
            events
            and events.enable_kv_cache_events
            and not envs.VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES
        ),
        **release.unsupported(config),
    }
    _refuse_any(unsupported)


def read_shape(config: VllmConfig, caches: KVCacheConfig) -> Shape:
    """Raises `SetupError` for what kvtier cannot serve exactly."""
    refuse_by_config(config)
    groups = release.cache_groups(caches)
    served = served_groups(caches)
    kept = [caches.kv_cache_groups[n] for n in served]
    unsupported = {
        "a model with no KV that vLLM's prefix cache keeps": not served,
        f"more than {MOST_GROUPS} cache groups": len(groups) > MOST_GROUPS,
        "HiSparse": caches.hisparse_host_num_blocks is not None,
        _LATE_STATE: caches.has_mamba_layers and _speculates_in_stages(config),
        "a cache group that is not in device tensors": (
            any(group.host_resident for group in kept)
            or not all(spec.has_layer_views for n in served for spec in groups[n].specs)
        ),
        "a cache group that vLLM keeps from connectors": (
            not all(group.enable_kv_transfer for group in kept)
        ),
    }
    _refuse_any(unsupported)
    # Under decode context parallelism, one block has the tokens of a page on each of these ranks.
    ranks = config.parallel_config.decode_context_parallel_size
    sizes = [group.block_size * (ranks if group.dcp_sharded else 1) for group in groups]
    alignment = math.lcm(*sizes)
    unit = caches.cache_hit_alignment_tokens or alignment
    # Where a window is replayed, vLLM cuts a connector's hit back to whole blocks.
    has_tails = unit < alignment and not any(group.replay_tokens for group in groups)
    return Shape(
        [_read_group(groups[n], sizes[n]) for n in served],
        alignment,
        config.num_hash_lookahead_tokens,
        match_unit=unit if has_tails else None,
    )


def served_groups(caches: KVCacheConfig) -> list[int]:
    """vLLM's number for each of kvtier's groups. vLLM rebuilds the others after any hit."""
    return [n for n, group in enumerate(release.cache_groups(caches)) if group.prefix_cacheable]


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
        for group in map(caches.kv_cache_groups.__getitem__, served_groups(caches))
    ]


def _read_group(group: CacheGroup, size: int) -> Group:
    manager = group.manager

    def hits_like(known: type) -> bool:
        rules = ((getattr_static(manager, n), getattr_static(known, n)) for n in _HIT_RULES)
        return issubclass(manager, known) and all(ours is theirs for ours, theirs in rules)

    if hits_like(managers.FullAttentionManager):
        return Group("full", size)
    draft = any(map(hits_like, release.DRAFT_WINDOW_MANAGERS))
    if draft or hits_like(managers.SlidingWindowManager):
        return Group("window", size, window=group.window, draft=draft)
    if hits_like(managers.ChunkedLocalAttentionManager):
        return Group("chunked", size, chunk=group.chunk)
    if hits_like(managers.MambaManager):
        return Group("recurrent", size)
    raise _refusal(f"cache groups under {manager.__name__}, which has its own rule for hits")


def _speculates_in_stages(config: VllmConfig) -> bool:
    return bool(config.speculative_config) and config.parallel_config.pipeline_parallel_size > 1


def _refuse_any(unsupported: Mapping[str, object]) -> None:
    for what, present in unsupported.items():
        if present:
            raise _refusal(what)


def _refusal(what: str) -> SetupError:
    return SetupError(f"kvtier: cannot serve {what}. Start this engine without the connector")
