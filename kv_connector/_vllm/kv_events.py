"""The host and disk tiers on vLLM's own event stream, for routers that know only that one."""

from collections.abc import Iterator
from typing import Any

from vllm.distributed.kv_events import (
    MEDIUM_CPU,
    MEDIUM_STORAGE,
    BlockRemoved,
    BlockStored,
    KVCacheEvent,
)
from vllm.v1.core.kv_cache_manager import KVCacheManager

from ...tiering._ledger.changes import Change, ChangeTracker, chains
from ...tiering._ledger.ledger import Ledger
from ...tiering._ledger.table import DISK, HOST
from ...tiering._scheduler.event_source import batch_blocks, describe
from .cache_groups import served_groups

_MEDIA = ((HOST, MEDIUM_CPU), (DISK, MEDIUM_STORAGE))
_BLOCKS_A_STEP, _TOKENS_A_STEP = 4096, 131_072


class CompatibleEvents:
    def __init__(self, ledger: Ledger, tiers: int, manager: KVCacheManager) -> None:
        self.tracker = ChangeTracker(ledger, tiers & (HOST | DISK), priorities=False)
        self.tracker.start_over()
        self._ledger = ledger
        self._numbers = served_groups(manager.kv_cache_config)
        self._kinds = manager.kv_cache_event_metadata

    def take(self) -> list[KVCacheEvent]:
        """The stream cannot say that one tier was cleared, so that comes as removals."""
        limit = min(_BLOCKS_A_STEP, max(_TOKENS_A_STEP // self._ledger.shape.width, 1))
        events = [event for change in self.tracker.take(limit) for event in self._events(change)]
        self.tracker.release()
        return events

    def _events(self, change: Change) -> Iterator[KVCacheEvent]:
        ledger, (group, old, new, rows) = self._ledger, change
        # The store comes first, so that a block which moves is never nowhere.
        for medium in (name for bit, name in _MEDIA if new & ~old & bit):
            for chain in chains(ledger.blocks.parent, rows, batch_blocks(ledger)):
                yield self._stored(group, chain, medium)
        for medium in (name for bit, name in _MEDIA if old & ~new & bit):
            hashes: list[Any] = ledger.blocks.contents.short_hashes(rows)
            yield BlockRemoved(block_hashes=hashes, medium=medium, group_idx=self._numbers[group])

    def _stored(self, group: int, chain: list[int], medium: str) -> BlockStored:
        hashes, parent, tokens, lookahead, extras = describe(self._ledger, group, chain)
        extras = extras or [[]] * len(chain)
        kind, window = self._kinds[self._numbers[group]]
        return BlockStored(
            block_hashes=[*hashes],
            parent_block_hash=parent,
            token_ids=tokens,
            block_size=self._ledger.shape.chains[group].group.block_size,
            lora_id=None,
            medium=medium,
            lora_name=next((key[1] for key in extras[0] if key[0] == "adapter"), None),
            extra_keys=[tuple(map(_untagged, keys)) or None for keys in extras],
            group_idx=self._numbers[group],
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=window,
            lookahead_token_ids=lookahead,
        )


def _untagged(key: list[Any]) -> Any:
    return tuple(key[1:]) if key[0] == "media" else key[1]
