"""Which raised blocks are beyond `priority_share`, and so have to give way.

A block is *raised* if its priority is above the default, and *ordinary* if it has the default. The
*share* is the fraction of a tier's slots that raised priorities may protect from eviction. An *end*
is a block with no child in the tier, and only ends can be evicted.
"""

import math
from collections.abc import Iterable, Sequence

from ...events._types import DEFAULT_PRIORITY
from .candidates import Candidates
from .raised import RaisedCounts
from .slots import Slots
from .states import PRIORITY_MASK, BlockStates, priority_in

RAISED = range(DEFAULT_PRIORITY + 1, priority_in(PRIORITY_MASK) + 1)
# The part of the share in which unused blocks are safe from lower raised priorities. If that were
# all of it, one client that had left would make every lease worse than no lease, for good.
_KEPT_UNUSED = 0.75


class ShareGroup:
    """Tiers that take their room from each other, and so have one `priority_share` between them."""

    def __init__(self, share: float) -> None:
        self.share = share
        self.members: list[PriorityShare] = []

    def join(self, member: "PriorityShare") -> None:
        self.members.append(member)


class PriorityShare:
    """One tier's limit on what raised priorities protect. The tier's `Residency` owns it."""

    def __init__(
        self,
        group: ShareGroup,
        counts: RaisedCounts,
        slots: Slots,
        states: BlockStates,
        ends: Candidates,
    ) -> None:
        self.counts = counts
        self._group = group
        self._full_size = math.inf
        self._share = group.share
        self._slots = slots
        self._states = states
        self._ends = ends
        group.join(self)

    def set_full_size(self, slots: int) -> None:
        """Set the most slots that the tier can grow to.

        At that size it can take no more room from the other tiers of its group, so their slots stop
        counting towards its share.
        """
        self._full_size = slots

    @property
    def applies(self) -> bool:
        """Whether the share limits anything. Until it does, nothing needs to be counted."""
        return self._states.any_raised and self._share < 1

    def is_at_stake(self, rows: Iterable[int]) -> bool:
        """Whether the share could affect which blocks are evicted to make room for these rows."""
        if not self.applies:
            return False
        if self._held(RAISED.start) > self._limit():
            return True
        keys = self._states.eviction_key
        # A request's rows have few keys between them.
        distinct = set(map(keys.__getitem__, rows))
        return any(priority_in(key) in RAISED for key in distinct)

    def has_unwanted_room(self, now: float) -> bool:
        """Whether `is_unwanted_room` holds for the end worth least in any tier of this share."""
        worst = (tier._ends.worst(now) for tier in self._tiers())
        return any(self.is_unwanted_room(row, now) for row in worst if row)

    def is_unwanted_room(self, row: int, now: float) -> bool:
        """Whether a block may be evicted even while raised blocks are beyond their share.

        That is so if its priority is below the default, or if it is ordinary and long unused.
        """
        priority = priority_in(self._states.present_key(row))
        if priority == DEFAULT_PRIORITY:
            return self._states.is_unwanted(row, now)
        return priority < DEFAULT_PRIORITY

    def excess(self, now: float, free: int = 0) -> int:
        """The raised block to evict for an ordinary one, since the share is exceeded, or 0.

        `free` is a number of empty slots that count as part of the tier.
        """
        limit = self._limit(free)
        if not self.counts.by_level or self._held(RAISED.start) <= limit:
            return 0
        lowest = self._ends.worst(now, RAISED)
        priority = self._states.priority(lowest)
        # If this priority and higher ones fit in the share, the excess is of lower raised
        # priorities, whose blocks are not ends yet. Those are evicted once they are, so `lowest`
        # stays.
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
        lower = self._ends.worst(now, range(RAISED.start, priority))
        if lower:
            own = self._held(priority) - self._held(priority + 1)
            if own + 1 <= limit or self._states.is_unwanted(lower, now):
                return lower
        higher = self._ends.worst(now, range(priority + 1, RAISED.stop))
        if higher:
            is_over = self._held(self._states.priority(higher)) > limit
            if is_over or self._is_abandoned(higher, limit, now):
                return higher
        return 0

    def _is_abandoned(self, row: int, limit: float, now: float) -> bool:
        """Whether a raised block is long unused, and so may give way to a lower raised priority.

        It may only if its priority and higher ones protect more than `_KEPT_UNUSED` of the `limit`.
        """
        is_over = self._held(self._states.priority(row)) > _KEPT_UNUSED * limit
        return is_over and self._states.is_unwanted(row, now)

    def _tiers(self) -> Sequence["PriorityShare"]:
        """The tiers whose slots count towards this tier's share."""
        if self._slots.size < self._full_size:
            return self._group.members
        return (self,)

    def _held(self, priority: int) -> int:
        """The slots that this priority and higher ones protect."""
        return sum(tier.counts.at_least(priority) for tier in self._tiers())

    def _limit(self, free: int = 0) -> float:
        """The most slots that raised priorities may protect, if `free` more count as room."""
        return self._share * (free + sum(tier._slots.used for tier in self._tiers()))
