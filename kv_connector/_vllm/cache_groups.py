"""Describes vLLM's cache groups and tensors in kvtier's terms, or refuses to serve them."""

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

# In this combination, earlier stages write a block's state some steps after the step that fills it.
_LATE_STATE = "recurrent state with both speculative decoding and pipeline parallelism"
# Methods of vLLM's managers of cache groups. A subclass that overrides one of them can need other
# blocks for a hit, or put other KV in them.
_HIT_RULES = (
    "allocate_external_computed_blocks",
    "allocate_new_blocks",
    "cache_blocks",
    "find_longest_cache_hit",
    "get_num_skipped_tokens",
    "remove_skipped_blocks",
)


def refuse_by_config(config: VllmConfig) -> None:
    """Raise `SetupError` if the config alone shows that kvtier cannot serve this engine."""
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
    """The engine's cache groups. Raises `SetupError` for what kvtier cannot serve exactly."""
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
    sizes = [
        group.block_size * ranks if group.dcp_sharded else group.block_size for group in groups
    ]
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
    """The cache tensors of each served group, with blocks as their first dimension.

    A layer that shares another's KV is in `tensors`, but owns no memory and is left out.
    """
    owners = {name for tensor in caches.kv_cache_tensors for name in tensor.layers}
    layers = []
    for number in served_groups(caches):
        names = [name for name in caches.kv_cache_groups[number].layer_names if name in owners]
        layers.append([group_kernel_blocks(tensors[name], caches.num_blocks) for name in names])
    return layers


def _read_group(group: CacheGroup, size: int) -> Group:
    """Tell a group's kind from its manager's class. `size` is the tokens in a block."""
    manager = group.manager

    def hits_like(known: type) -> bool:
        """Whether the manager is of this class, or a subclass that keeps its rules for hits."""
        if not issubclass(manager, known):
            return False
        return all(
            getattr_static(manager, rule) is getattr_static(known, rule) for rule in _HIT_RULES
        )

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
    """`unsupported` maps the name of a feature to whether the engine has it."""
    for what, present in unsupported.items():
        if present:
            raise _refusal(what)


def _refusal(what: str) -> SetupError:
    return SetupError(f"kvtier: cannot serve {what}. Start this engine without the connector")
