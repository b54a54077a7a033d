"""The host and disk tiers on vLLM's own event stream, for routers that know only that one."""

from collections.abc import Sequence
from typing import Any

from vllm.distributed.kv_events import (
    MEDIUM_CPU,
    MEDIUM_STORAGE,
    BlockRemoved,
    BlockStored,
    KVCacheEvent,
)
from vllm.v1.core.kv_cache_manager import KVCacheManager

from ...tiering._ledger import Shape
from ...tiering._scheduler import TierChange
from .cache_groups import served_groups

_MEDIA = {"cpu": MEDIUM_CPU, "disk": MEDIUM_STORAGE}


def vllm_events(
    changes: Sequence[TierChange], shape: Shape, manager: KVCacheManager
) -> list[KVCacheEvent]:
    """Translate the tiers' changes into vLLM's own types of event."""
    if not changes:
        return []
    events: list[KVCacheEvent] = []
    numbers = served_groups(manager.kv_cache_config)
    for tier, group, arrived, (hashes, parent, tokens, lookahead, extras) in changes:
        number = numbers[group]
        if not arrived:
            events.append(
                BlockRemoved(block_hashes=[*hashes], medium=_MEDIA[tier], group_idx=number)
            )
            continue
        if not extras:
            extras = [[]] * len(hashes)
        kind, window = manager.kv_cache_event_metadata[number]
        stored = BlockStored(
            block_hashes=[*hashes],
            parent_block_hash=parent,
            token_ids=tokens,
            block_size=shape.chains[group].group.block_size,
            lora_id=None,
            medium=_MEDIA[tier],
            lora_name=_adapter_name(extras[0]),
            extra_keys=[tuple(map(_untagged, keys)) or None for keys in extras],
            group_idx=number,
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=window,
            lookahead_token_ids=lookahead,
        )
        events.append(stored)
    return events


def _adapter_name(keys: list[list[Any]]) -> Any:
    """The name of the LoRA adapter among a block's extra keys, or None."""
    for key in keys:
        if key[0] == "adapter":
            return key[1]
    return None


def _untagged(key: list[Any]) -> Any:
    """One of the ledger's extra keys, a tag and then its fields, as vLLM's events have it."""
    if key[0] == "media":
        return tuple(key[1:])
    return key[1]
