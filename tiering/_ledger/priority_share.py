"""Which raised blocks are beyond `priority_share`, and so have to give way."""

import math
from collections.abc import Iterable

from ...events._types import DEFAULT_PRIORITY
from .candidates import Candidates
from .raised import RaisedCounts
from .slots import Slots
from .states import PRIORITY_MASK, PRIORITY_SHIFT, BlockStates

RAISED = range(DEFAULT_PRIORITY + 1, (PRIORITY_MASK >> PRIORITY_SHIFT) + 1)
# The part of the share in which unused blocks are safe from lower raised priorities. If that were
# all of it, one client that had left would make every lease worse than no lease, for good.
_KEPT_UNUSED = 0.75


class PriorityShare:
    """One tier's limit on what raised priorities protect. The tier's `Residency` owns it."""

    def __init__(
        self,
        share: float,
        counts: RaisedCounts,
        slots: Slots,
        states: BlockStates,
        ends: Candidates,
    ) -> None:
        self.counts = counts
        # An engine's shard grows at the cost of the idle ones, so they have one share between
        # them. Once it has `full_size` slots, what the idle ones hold is no longer its room.
        self.partner: PriorityShare | None = None
        self.full_size = math.inf
        self._share = share
        self._slots = slots
        self._states = states
        self._ends = ends

    @property
    def applies(self) -> bool:
        """While it does not, nothing needs to be counted."""
        return self._states.any_raised and self._share < 1

    def is_at_stake(self, rows: Iterable[int]) -> bool:
        """Whether placing these rows could take another victim than worth alone would choose."""
        if not self.applies:
            return False
        if self._held(RAISED.start) > self._limit():
            return True
        keys = self._states.eviction_key
        # A request's rows have few keys between them.
        distinct = set(map(keys.__getitem__, rows))
        return any((key & PRIORITY_MASK) >> PRIORITY_SHIFT in RAISED for key in distinct)

    def has_unwanted_room(self, now: float) -> bool:
        """Whether the next block to go by worth has no claim against raised ones."""
        worst = (tier._ends.worst(now) for tier in self._tiers())
        return any(self.is_unwanted_room(row, now) for row in worst if row)

    def is_unwanted_room(self, row: int, now: float) -> bool:
        """A block has no claim if its client has lowered it, or if it is ordinary and unused."""
        priority = self._states.priority(row)
        if priority == DEFAULT_PRIORITY:
            return self._states.is_unwanted(row, now)
        return priority < DEFAULT_PRIORITY

    def excess(self, now: float, free: int = 0) -> int:
        """The raised block that gives way to an ordinary one, or 0. `free` slots count as room."""
        limit = self._limit(free)
        if not self.counts.by_level or self._held(RAISED.start) <= limit:
            return 0
        lowest = self._ends.worst(now, RAISED)
        priority = self._states.priority(lowest)
        # Lower priorities may lie behind ordinary ends. Those go in their turn, and this one stays.
        if not lowest or self._held(priority) <= limit:
            return 0
        if self._states.is_unwanted(lowest, now):
            return lowest
        higher = self._ends.worst(now, range(priority + 1, RAISED.stop))
        return higher if higher and self._is_abandoned(higher, limit, now) else lowest

    def is_full_for(self, priority: int, now: float) -> bool:
        """Whether a new block of this raised priority may only take another raised one's place."""
        limit = self._limit()
        if self._held(RAISED.start) + 1 <= limit:
            return False
        if self._held(priority) + 1 > limit:
            return True
        return bool(self._ends.worst(now, range(RAISED.start, priority)))

    def owed_to(self, priority: int, now: float) -> int:
        """The block of another raised priority that gives way to one of this priority, or 0.

        No priority protects more than the share against another, whether higher or lower.
        """
        limit = self._limit()
        if lower := self._ends.worst(now, range(RAISED.start, priority)):
            own = self._held(priority) - self._held(priority + 1)
            if own + 1 <= limit or self._states.is_unwanted(lower, now):
                return lower
        if higher := self._ends.worst(now, range(priority + 1, RAISED.stop)):
            is_over = self._held(self._states.priority(higher)) > limit
            if is_over or self._is_abandoned(higher, limit, now):
                return higher
        return 0

    def _is_abandoned(self, row: int, limit: float, now: float) -> bool:
        is_over = self._held(self._states.priority(row)) > _KEPT_UNUSED * limit
        return is_over and self._states.is_unwanted(row, now)

    def _tiers(self) -> tuple["PriorityShare", ...]:
        if self.partner and self._slots.size < self.full_size:
            return self, self.partner
        return (self,)

    def _held(self, priority: int) -> int:
        """The slots that this priority and higher ones protect."""
        return sum(tier.counts.at_least(priority) for tier in self._tiers())

    def _limit(self, free: int = 0) -> float:
        return self._share * (free + sum(tier._slots.used for tier in self._tiers()))
