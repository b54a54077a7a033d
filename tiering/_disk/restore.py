"""Brings what a disk holds back into the ledger, a batch at a time."""

from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any

import numpy as np
import numpy.typing as npt

from .._ledger.extras import are_sound
from .._ledger.ledger import Ledger
from .format import ChainEntry
from .links import Links
from .shard import Restored

_RECORD = np.dtype((np.void, 16))


def held_by_all(scans: Sequence[Sequence[Any]]) -> npt.NDArray[np.uint64]:
    """The slots where every rank has the same key."""
    if len(scans) == 1:
        return np.frombuffer(scans[0][0], "<u8")
    pairs = (np.stack([np.frombuffer(part, "<u8") for part in scan[:2]], 1) for scan in scans)
    common = reduce(np.intersect1d, (pair.view(_RECORD).ravel() for pair in pairs))
    return common.view("<u8")[::2]


class Restorer:
    """One reading-back of the disk. `DiskLifecycle`'s task owns it, in the scheduler's process."""

    def __init__(self, ledger: Ledger, links: Links, slots: npt.NDArray[np.uint64]) -> None:
        self.count = 0
        self._ledger, self._links = ledger, links
        ledger.disk.slots.recount(slots)
        self._agreed = np.zeros(ledger.disk.slots.top + 1, bool)
        self._agreed[slots] = True
        self._now = ledger.states.stamp()
        # Kept until the end, as their descendants may be in a later batch.
        self._ancestors: list[int] = []

    def add(self, batch: Sequence[Restored], refused: Collection[bytes]) -> None:
        ledger, links, blocks, restored = self._ledger, self._links, self._ledger.blocks, []
        last_key, last_row = b"", 0
        for entry, slot, stamp in batch:
            parent = last_row if entry.parent == last_key else blocks.find(entry.parent)
            rooted = links.has(parent) if entry.parent else entry.extras not in refused
            if not rooted or not self._fits(entry):
                continue
            if not (row := blocks.find(entry.key) or self._introduce(entry, parent, stamp)):
                continue
            last_key, last_row = entry.key, row
            links.adopt(row, entry.link)
            if slot < len(self._agreed) and self._agreed[slot]:
                ledger.disk.adopt(row, slot)
                restored.append(row)
            else:
                blocks.retain(row)
                self._ancestors.append(row)
        ledger.disk.offer(restored)
        ledger.states.changed(restored)
        self.count += len(restored)

    def close(self) -> None:
        ledger = self._ledger
        for row in self._ancestors:
            self._links.detach(row)
        ledger.blocks.release(self._ancestors)
        self._links.recount()
        ledger.disk.slots.recount(ledger.disk.slot[: ledger.blocks.top + 1])

    def _fits(self, entry: ChainEntry) -> bool:
        """A valid checksum shows who wrote an entry, and not that it makes sense."""
        shape, group = self._ledger.shape, entry.key[-1]
        if group >= len(shape.groups) or entry.parent[32:] not in (b"", entry.key[32:]):
            return False
        chain = shape.chains[group]
        if not entry.tokens:
            return bool(chain.leaves and entry.parent and not entry.extras)
        whole = len(entry.tokens) == 4 * (chain.group.block_size + shape.lookahead)
        return whole and (not entry.extras or are_sound(entry.extras))

    def _introduce(self, entry: ChainEntry, parent: int, stamp: int) -> int:
        blocks = self._ledger.blocks
        if entry.tokens:
            (row,) = blocks.add(parent, (entry.key,), (entry.tokens,)) or (0,)
        else:
            row = blocks.add_leaf(parent, entry.key)
        if row:
            self._ledger.introduce((row,), min(max(stamp, 0), self._now))
            if entry.extras:
                blocks.contents.extras[row] = entry.extras
        return row
