"""How much of one tier each tenant holds, for `tenant_share`."""

from collections import Counter
from collections.abc import Callable

from .candidates import Candidates
from .origins import Origins
from .states import BlockStates


class Shares:
    """Each tenant's count of slots, and its own order of eviction. A tier's `Residency` owns it."""

    def __init__(
        self, share: float, states: BlockStates, origins: Origins, is_end: Callable[[int], bool]
    ) -> None:
        self.tenant = origins.tenant
        self._share, self._states, self._is_end = share, states, is_end
        self._held, self._total = Counter[int](), 0
        self._ends: dict[int, Candidates] = {}
        self._large: dict[int, None] = {}  # Those near their share or over it, which are few.

    def add(self, row: int) -> None:
        self._held[tenant := self.tenant(row)] += 1
        self._total += 1
        if self._is_large(tenant):
            self._large[tenant] = None

    def remove(self, row: int) -> None:
        self._held[tenant := self.tenant(row)] -= 1
        self._total -= 1
        if not self._held[tenant]:
            del self._held[tenant]
            self._ends.pop(tenant, None)

    def offer(self, row: int) -> None:
        if (tenant := self.tenant(row)) not in self._ends:
            self._ends[tenant] = Candidates(
                self._states, lambda each: self._is_end(each) and self.tenant(each) == tenant
            )
        self._ends[tenant].add(row)

    def has_its_share(self, tenant: int) -> bool:
        return self._held[tenant] >= self._share * self._total

    def worst_of(self, tenant: int, now: float) -> int:
        return self._ends[tenant].worst(now) if tenant in self._ends else 0

    def excess(self, now: float, rival: int | None = None) -> int:
        """The worst block of the largest tenant over its share, if that is larger than `rival`."""
        self._large = dict.fromkeys(filter(self._is_large, self._large))
        least = max(self._share * self._total, 0 if rival is None else self._held[rival] + 1)
        for tenant in sorted(self._large, key=self._held.__getitem__, reverse=True):
            if self._held[tenant] > least and (row := self.worst_of(tenant, now)):
                return row
        return 0

    def _is_large(self, tenant: int) -> bool:
        return self._held[tenant] > max(self._share / 2, 0.01) * self._total
