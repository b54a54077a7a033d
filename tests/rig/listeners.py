"""Consumers of the two event streams. Each fails on an event that could mislead a router."""

from collections import Counter

import msgspec
from vllm.distributed.kv_events import AllBlocksCleared, BlockStored, KVEventBatch

from kvtier.events import Cleared, Message, PrefixIndex, Removed, Stored, Updated


class NativeListener:
    def __init__(self, source):
        self.held = {}  # By group and hash: the tiers and the priority.
        self.index = PrefixIndex()
        self._source = source
        self.index.apply(Message("rig", source.created()))

    def catch_up(self):
        """Gives the group, hash and tier of each arrival."""
        arrivals = []
        while events := self._source.take():
            for event in events:
                self.index.apply(Message("rig", event))
                self._fold(event, arrivals)
        assert not self.index.skipped, "an event named a block or a parent that was not known"
        return arrivals

    def _fold(self, event, arrivals):
        held = self.held
        if isinstance(event, Cleared):
            for block, (tiers, priority) in list(held.items()):
                held[block] = tuple(tier for tier in tiers if tier not in event.tiers), priority
                if not held[block][0]:
                    del held[block]
            return
        for block in ((event.group, each) for each in event.block_hashes):
            before = held.pop(block, None)
            match event:
                case Stored():
                    assert before is None, f"{block} was stored twice"
                case Updated():
                    assert before == (event.old_tiers, event.old_priority), f"{block}: {event}"
                case Removed():
                    assert before, f"{block} was removed, but not held"
                    continue
            if event.tiers:
                held[block] = event.tiers, event.priority
                had = before[0] if before else ()
                arrivals += ((*block, tier) for tier in event.tiers if tier not in had)


class CompatibleListener:
    """Takes the place of vLLM's publisher. Routers keep either a set or a count of each block."""

    def __init__(self):
        self.as_set, self.as_counts = set(), Counter()
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(KVEventBatch).decode

    def publish(self, batch):
        awaited = set()
        for event in self._decode(self._encode(batch)).events:
            if isinstance(event, AllBlocksCleared):
                self.as_set, self.as_counts = set(), Counter()
            elif event.medium != "GPU":
                self._fold(event, awaited)

    def _fold(self, event, awaited):
        group, medium = event.group_idx, event.medium
        blocks = [(group, each, medium) for each in event.block_hashes]
        if not isinstance(event, BlockStored):
            assert self.as_set.issuperset(blocks), "removed, but not held"
            self.as_set.difference_update(blocks)
            self.as_counts.subtract(blocks)
            return
        assert len(event.token_ids) == len(blocks) * event.block_size
        assert self.as_set.isdisjoint(blocks), "stored twice"
        assert awaited.isdisjoint(block[:2] for block in blocks), "a child came before its parent"
        # A parent may never come: only the device has it, or it was lost, or the group skips it.
        parent = group, event.parent_block_hash
        if not any((*parent, each) in self.as_set for each in ("CPU", "STORAGE")):
            awaited.add(parent)
        self.as_set.update(blocks)
        self.as_counts.update(blocks)
