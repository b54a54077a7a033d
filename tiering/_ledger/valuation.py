"""Keeps each row's eviction key up to date: its last use, its priority and when that ends."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt

from ...events._types import DEFAULT_PRIORITY
from .residency import Residency
from .states import (
    KIND_MASK,
    PRIORITY_MASK,
    PRIORITY_SHIFT,
    QUEUE_MASK,
    STAMP_SHIFT,
    USUAL,
    BlockStates,
)
from .table import Blocks, Rows, column

_EXPIRED_AT_ONCE = 1024


class Valuation:
    """Changes what rows are worth, and has each tier order them anew. The ledger owns it."""

    def __init__(self, blocks: Blocks, states: BlockStates, tiers: Sequence[Residency]) -> None:
        self.expires = column(blocks.size, "q")  # When a row's priority ends, or 0 for never.
        self.next_expiry = math.inf
        self._blocks = blocks
        self._states = states
        self._tiers = tiers

    def mark_used(self, rows: list[int], stamp: int, kinds: np.ndarray | None = None) -> None:
        """Set the last use of these rows and their leaves, and the policy's kinds if given."""
        eviction_key = np.asarray(self._states.eviction_key)
        changed = np.array(rows)
        queues = eviction_key[changed] & QUEUE_MASK
        if kinds is not None:
            queues = queues & ~KIND_MASK | kinds
        eviction_key[changed] = queues | stamp << STAMP_SHIFT
        leaves = self._blocks.leaves_of(rows)
        if leaves:
            eviction_key[leaves] = eviction_key[np.asarray(self._blocks.parent)[leaves]]
            self.recount(leaves)
            changed = np.append(changed, leaves)
        self._states.revalued(changed)
        for tier in self._tiers:
            tier.offer_ends(changed)

    def prioritise(self, rows: list[int], priority: int, until: int) -> None:
        """Give these rows and their leaves a priority. With an `until` of 0, it never ends."""
        eviction_key = self._states.eviction_key
        rows = rows + self._blocks.leaves_of(rows)
        for row in rows:
            eviction_key[row] = eviction_key[row] & ~PRIORITY_MASK | priority << PRIORITY_SHIFT
            self.expires[row] = until
        if until and rows:
            self.next_expiry = min(self.next_expiry, until)
        if priority > DEFAULT_PRIORITY:
            self._states.any_raised = True
        self.recount(rows)
        for tier in self._tiers:
            if tier.slots.top:
                tier.offer(rows)
        self._states.revalued(rows)
        self._states.changed(rows)

    def prolong(self, rows: Rows, until: int) -> None:
        """Make the priorities of these rows and their leaves last at least until then."""
        expires = np.asarray(self.expires)
        leaves = np.array(self._blocks.leaves_of(rows.tolist()), np.int64)
        rows = np.append(rows, leaves)
        ending_sooner = rows[(expires[rows] > 0) & (expires[rows] < until)]
        expires[ending_sooner] = until
        self._states.revalued(ending_sooner)

    def expire(self) -> Iterator[None]:
        """Return priorities whose time is up to the usual one. It yields between short steps."""
        now = self._states.clock()
        if now < self.next_expiry:
            return
        self.next_expiry = math.inf
        pieces = self._blocks.where_in_pieces(self.expires, -1, _EXPIRED_AT_ONCE)
        for number, rows in enumerate(pieces):
            if number:
                yield
            times = np.asarray(self.expires)[rows]
            is_due = (times > 0) & (times <= now)
            self.prioritise(rows[is_due].tolist(), DEFAULT_PRIORITY, 0)
            later = times[times > now].astype(float)
            self.next_expiry = float(later.min(initial=self.next_expiry))

    def recall(
        self, rows: Rows, saved: npt.NDArray[np.int64], until: npt.NDArray[np.uint32]
    ) -> None:
        """Merge in the eviction keys that were saved on disk. `until` is when each priority ends.

        A row gets the later of its own last use and the saved one. It gets the saved priority only
        if it now has the default priority, and the saved one has not ended.
        """
        states = self._states
        eviction_key = np.asarray(states.eviction_key)
        now = states.clock()
        old = eviction_key[rows]
        usual = USUAL & PRIORITY_MASK
        # Another machine's clock may have been ahead, and no use may lie in the future.
        saved = np.minimum(saved, states.stamp() << STAMP_SHIFT | saved & QUEUE_MASK)
        gets_priority = (old & PRIORITY_MASK == usual) & (saved & PRIORITY_MASK != usual)
        gets_priority &= (until == 0) | (until > now)
        latest = np.where(saved >> STAMP_SHIFT >= old >> STAMP_SHIFT, saved, old)
        priorities = np.where(gets_priority, saved, old) & PRIORITY_MASK
        new = latest & ~PRIORITY_MASK | priorities
        eviction_key[rows] = new
        is_timed = gets_priority & (until > 0)
        if is_timed.any():
            np.asarray(self.expires)[rows[is_timed]] = until[is_timed]
            self.next_expiry = min(self.next_expiry, float(until[is_timed].min()))
        prioritised = rows[gets_priority].tolist()
        states.changed(prioritised)
        if (priorities > usual).any():
            states.any_raised = True
        self.recount(prioritised)
        for tier in self._tiers:
            tier.offer_ends(rows[new != old])

    def recount(self, rows: Sequence[int]) -> None:
        """Update each tier's count of raised blocks, as these rows' priorities may have changed."""
        if self._states.any_raised:
            for tier in self._tiers:
                tier.recount(filter(tier.slot.__getitem__, rows))
