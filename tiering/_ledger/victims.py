"""Chooses the block to evict from a full tier: by `priority_share`, `tenant_share`, then worth.

A block is *raised* if its priority is above the default. The *row* in these methods is the new
block that needs a slot, and the *victim* is the block that is evicted for it.
"""

from ...events._types import DEFAULT_PRIORITY
from .candidates import Candidates
from .priority_share import RAISED, PriorityShare
from .shares import Shares
from .states import STAMP_SHIFT, BlockStates, Worth, priority_in
from .table import Blocks

_BELOW_ANY_PRIORITY = -1


class Victims:
    """Chooses among the ends of chains. A tier's `Residency` owns it, and does the evicting."""

    def __init__(
        self,
        blocks: Blocks,
        states: BlockStates,
        ends: Candidates,
        priorities: PriorityShare,
        tenants: Shares | None,
    ) -> None:
        self._depth = blocks.depth
        self._states = states
        self._ends = ends
        self._priorities = priorities
        self._tenants = tenants

    def next_to_go(self, now: float, free: int) -> tuple[int, Worth]:
        """Do the work of `Residency.next_to_go`, which explains `free` and the result."""
        key_of = self._states.present_key
        row = self._priorities.excess(now, free)
        if row and not self._priorities.has_unwanted_room(now):
            row = self._large_tenants_raised(None, now) or row
        else:
            row = self._tenants.excess(now) if self._tenants else 0
        if row:
            return row, (_BELOW_ANY_PRIORITY, 0.0, key_of(row) >> STAMP_SHIFT)
        row = self._ends.worst(now)
        return row, self._states.worth(key_of(row), now)

    def for_row(self, row: int, worst: int, now: float, force: bool) -> int:
        """The victim for this row, or 0 if the row gets no slot.

        `worst` is the end that is worth least. With `force`, a victim is found even if it is worth
        more than the row.
        """
        priorities = self._priorities
        priority = priority_in(self._states.present_key(row))
        if priorities.applies and priority == DEFAULT_PRIORITY:
            excess = priorities.excess(now)
            if excess:
                if self._is_free_for(row, worst, now):
                    return worst
                return self._large_tenants_raised(row, now) or excess
        elif priorities.applies and priority in RAISED and priorities.is_full_for(priority, now):
            if self._is_free_for(row, worst, now):
                return worst
            victim = self._among_raised(row, now, force)
            if victim or not force:
                return victim
        return self._by_tenant(row, worst, now, force)

    def beats(self, row: int, victim: int, now: float) -> bool:
        """Whether the row is worth more than the victim.

        If they are worth the same, the one that is nearer to the start of its chain wins.
        """
        worth = self._states.worth
        key_of = self._states.present_key
        depth = self._depth
        mine = worth(key_of(row), now)
        theirs = worth(key_of(victim), now)
        return (mine, -depth[row]) > (theirs, -depth[victim])

    def _by_tenant(self, row: int, worst: int, now: float, force: bool) -> int:
        """The row's victim by `tenant_share` and then by worth, or 0."""
        victim = worst
        tenants = self._tenants
        if tenants:
            tenant = tenants.tenant(row)
            excess = tenants.excess(now, rival=tenant)
            if excess:
                return excess
            if tenants.has_its_share(tenant) and not self._states.is_unwanted(worst, now):
                victim = tenants.worst_of(tenant, now)
        if force:
            return victim or worst
        return victim if victim and self.beats(row, victim, now) else 0

    def _among_raised(self, row: int, now: float, force: bool) -> int:
        """The raised block that gives way to a raised row whose share is full, or 0."""
        excess = self._large_tenants_raised(row, now)
        if excess:
            return excess
        priority = self._states.priority(row)
        owed = self._priorities.owed_to(priority, now)
        victim = owed or self._ends.worst(now, range(priority, priority + 1))
        if victim and self._tenants and self._is_out_of_reach(row, victim, now):
            victim = self._tenants.worst_of(self._tenants.tenant(row), now, RAISED)
        elif owed:
            return owed
        return victim if victim and (force or self.beats(row, victim, now)) else 0

    def _is_free_for(self, row: int, victim: int, now: float) -> bool:
        """Whether the row can have this block's slot without touching anyone's share."""
        if not self._priorities.is_unwanted_room(victim, now):
            return False
        return self.beats(row, victim, now) and not self._is_out_of_reach(row, victim, now)

    def _is_out_of_reach(self, row: int, victim: int, now: float) -> bool:
        """Whether `tenant_share` protects the victim from this row.

        It does if the row's tenant already holds its share, and the victim is another tenant's and
        has been used lately or is awaited.
        """
        tenants = self._tenants
        if not tenants:
            return False
        tenant = tenants.tenant(row)
        if tenants.tenant(victim) == tenant or self._states.is_unwanted(victim, now):
            return False
        return tenants.has_its_share(tenant)

    def _large_tenants_raised(self, row: int | None, now: float) -> int:
        """The worst raised block of a tenant that is over its share and larger than the row's."""
        if not self._tenants:
            return 0
        rival = None if row is None else self._tenants.tenant(row)
        return self._tenants.excess(now, rival, RAISED)
