"""The blocks that a tier could evict, and which of them is worth the least."""

import math
from collections.abc import Callable
from heapq import heappop, heappush

from .states import PRIORITY_SHIFT, QUEUE_MASK, TICKS_PER_SECOND, BlockStates, Worth
from .table import column

_ROW_BITS = 32
_ROW_MASK = (1 << _ROW_BITS) - 1
_AGE_TOLERANCE = 1 / 64  # Heads are valued again once this fraction of a victim's age has passed.
_LEAST_BETWEEN_SWEEPS = 1024
_SWEPT_AT_ONCE = 4


class Candidates:
    """The blocks that end a chain in one tier, in order of last use. The tier owns it.

    There is one heap, or *queue*, for each pair of a priority and a *kind*, which is the class that
    the eviction policy has put a block in.

    When a block is used again, its old entry goes stale and is skipped, but is not removed. To be
    rid of stale entries, a *sweep* puts the heaps aside, and each later `add` moves a few entries
    that are still current back.
    """

    def __init__(self, states: BlockStates, evictable: Callable[[int], bool]) -> None:
        self._states = states
        self._evictable = evictable
        # By queue. An entry is an eviction key, followed by the bits of its row.
        self._heaps: dict[int, list[int]] = {}
        self._unswept: dict[int, list[int]] = {}  # The heaps that a sweep under way has put aside.
        self._heads: dict[int, tuple[Worth, int]] = {}  # Each queue's oldest entry, and its worth.
        self._valued_at = 0.0
        self._valid_for = 0.0  # For how many seconds after `_valued_at` the `_heads` are trusted.
        self._until_sweep = _LEAST_BETWEEN_SWEEPS

    def add(self, row: int) -> None:
        key = self._states.present_key(row)
        heappush(self._heaps.setdefault(key & QUEUE_MASK, []), key << _ROW_BITS | row)
        self._heads.pop(key & QUEUE_MASK, None)
        if self._unswept:
            self._sweep()
        elif self._until_sweep:
            self._until_sweep -= 1
        else:
            self._unswept = self._heaps
            self._heaps = {queue: [] for queue in self._unswept}
            self._brought_back = column(len(self._states.tiers), "B")
            self._until_sweep = _LEAST_BETWEEN_SWEEPS

    def worst(self, now: float, priorities: range | None = None) -> int:
        """The end that is worth least, of these priorities if any are given. 0 if there is none."""
        # A policy has dozens of kinds and worth changes slowly, so heads are not valued each time.
        if abs(now - self._valued_at) >= self._valid_for:
            self._heads.clear()
            self._valued_at = now
            self._valid_for = math.inf
        for queue in self._heaps.keys() - self._heads.keys():
            self._value_head(queue, now)
        while True:
            heads = self._heads if priorities is None else self._heads_of(priorities)
            if not heads:
                return 0
            (_, value, stamp), entry = min(heads.values())
            if self._is_current(entry):
                if value < math.inf:  # An awaited block has no age.
                    age = now - stamp / TICKS_PER_SECOND
                    self._valid_for = min(self._valid_for, age * _AGE_TOLERANCE)
                return entry & _ROW_MASK
            self._value_head(entry >> _ROW_BITS & QUEUE_MASK, now)

    def _heads_of(self, priorities: range) -> dict[int, tuple[Worth, int]]:
        heads = self._heads.items()
        return {queue: head for queue, head in heads if queue >> PRIORITY_SHIFT in priorities}

    def _sweep(self) -> None:
        """Look at a few entries that were put aside, and bring back each row's current one."""
        queue, heap = next(iter(self._unswept.items()))
        for _ in range(min(_SWEPT_AT_ONCE, len(heap))):
            entry = heap.pop()  # Without its last entry, a heap is still a heap.
            if self._is_current(entry) and not self._brought_back[entry & _ROW_MASK]:
                self._brought_back[entry & _ROW_MASK] = True
                self._until_sweep += 1  # The more entries are current, the rarer sweeps are.
                heappush(self._heaps[queue], entry)
        if not heap:
            del self._unswept[queue]
        if not self._unswept:
            del self._brought_back

    def _value_head(self, queue: int, now: float) -> None:
        """Find and value a queue's oldest current entry, or drop the queue if it has none."""
        head = 0
        for heap in (self._heaps[queue], self._unswept.get(queue)):
            while heap and not self._is_current(heap[0]):
                heappop(heap)
            if heap and (not head or heap[0] <= head):
                head = heap[0]
        if head:
            self._heads[queue] = self._states.worth(head >> _ROW_BITS, now), head
        else:
            del self._heaps[queue]
            self._heads.pop(queue, None)

    def _is_current(self, entry: int) -> bool:
        """Whether the entry's row still has that eviction key, and can still be evicted."""
        row = entry & _ROW_MASK
        return self._states.present_key(row) == entry >> _ROW_BITS and self._evictable(row)
