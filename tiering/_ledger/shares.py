"""How much of one tier each tenant holds, for `tenant_share`."""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from itertools import islice

from .candidates import Candidates
from .origins import Origins
from .states import BlockStates

# A tenant is passed over if it has no block that can go, as when all its ends are being copied.
_MOST_TRIED = 64


class _Ranking:
    """Tenants by their counts of slots, so that the largest is found without a search."""

    def __init__(self) -> None:
        self.held = Counter[int]()
        self._with_count: dict[int, OrderedDict[int, None]] = {}
        self._counts: list[int] = []  # In order. A million slots allow only 1,413 different ones.

    def change(self, tenant: int, by: int) -> None:
        old = self.held.pop(tenant, 0)
        if old:
            del self._with_count[old][tenant]
            if not self._with_count[old]:
                del self._with_count[old]
                del self._counts[bisect_left(self._counts, old)]
        new = old + by
        if new:
            self.held[tenant] = new
            if new not in self._with_count:
                self._with_count[new] = OrderedDict()
                insort(self._counts, new)
            self._with_count[new][tenant] = None

    def above(self, least: float) -> Iterator[int]:
        """The tenants that hold more than this, the largest first."""
        for count in reversed(self._counts):
            if count <= least:
                return
            yield from self._with_count[count]


class Shares:
    """Each tenant's count of slots, and its own order of eviction. A tier's `Residency` owns it."""

    def __init__(
        self, share: float, states: BlockStates, origins: Origins, is_end: Callable[[int], bool]
    ) -> None:
        self.tenant = origins.tenant
        self._share = share
        self._states = states
        self._is_end = is_end
        self._ranking = _Ranking()
        self._total = 0
        self._ends: dict[int, Candidates] = {}

    def add(self, row: int) -> None:
        self._ranking.change(self.tenant(row), 1)
        self._total += 1

    def remove(self, row: int) -> None:
        tenant = self.tenant(row)
        self._ranking.change(tenant, -1)
        self._total -= 1
        if tenant not in self._ranking.held:
            self._ends.pop(tenant, None)

    def offer(self, row: int) -> None:
        tenant = self.tenant(row)
        if tenant not in self._ends:
            self._ends[tenant] = Candidates(
                self._states, lambda each: self._is_end(each) and self.tenant(each) == tenant
            )
        self._ends[tenant].add(row)

    def has_its_share(self, tenant: int) -> bool:
        return self._ranking.held[tenant] >= self._share * self._total

    def worst_of(self, tenant: int, now: float, priorities: range | None = None) -> int:
        return self._ends[tenant].worst(now, priorities) if tenant in self._ends else 0

    def excess(self, now: float, rival: int | None = None, priorities: range | None = None) -> int:
        """The end that is worth least of the largest tenant over its share, or 0.

        With a `rival`, which is the tenant that wants the slot, the other tenant must also hold at
        least two slots more than the rival. With `priorities`, only ends of those count.
        """
        least = self._share * self._total
        if rival is not None:
            least = max(least, self._ranking.held[rival] + 1)
        for tenant in islice(self._ranking.above(least), _MOST_TRIED):
            row = self.worst_of(tenant, now, priorities)
            if row:
                return row
        return 0
