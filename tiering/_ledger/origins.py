"""Whose each chain is and when it was computed, and which chains are to be erased."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .extras import salt_in
from .table import Blocks, Rows, column

_PURGES_KEPT = 100_000
_END_OF_TIME = (1 << 32) - 1


def tenant_of(salt: str | None) -> int:
    """The number that stands for a salt's tenant: 63 bits of its SHA-256, or 0 for no salt."""
    if not salt:
        return 0
    digest = hashlib.sha256(salt.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:8]) >> 1 or 1


def named_tenant(salt: object) -> int:
    """The tenant that a user has named for a purge. Raises `ValueError`.

    An empty salt is far more likely to be an unset variable than a wish to purge everyone.
    """
    if not isinstance(salt, str) or not salt:
        raise ValueError("the salt must be text, and not empty")
    return tenant_of(salt)


class Erasure(NamedTuple):
    """What to erase: some tenants' chains, or else one fingerprint's that are too old.

    A tenant's chains are erased under every fingerprint.
    """

    tenants: frozenset[int] = frozenset()
    before: float = 0.0  # The chains that were computed before this time are too old.
    fingerprint: str = ""

    @property
    def is_purge(self) -> bool:
        return bool(self.tenants)

    def covers(self, tenant: int, born: int) -> bool:
        return tenant in self.tenants or born < self.before

    def covers_each(
        self, tenants: npt.NDArray[np.int64], born: npt.NDArray[np.uint32]
    ) -> npt.NDArray[np.bool_]:
        """`covers`, for arrays that have an item for each chain."""
        return np.isin(tenants, list(self.tenants)) | (born < self.before)

    def applies_to(self, fingerprint: str) -> bool:
        return self.is_purge or fingerprint == self.fingerprint


class Origins:
    """Each chain's tenant and age. The ledger owns it.

    Both facts are kept for a chain's first block, and hold for all that follow it, since no block
    can be served or announced without its ancestors' tokens.
    """

    def __init__(self, blocks: Blocks) -> None:
        self.erasing: Erasure | None = None  # Until it is over, nothing that it covers is used.
        # An erasure by age has covered the chains that were computed before this time.
        self.expired_before = 0.0
        self._blocks = blocks
        self._tenant = column(blocks.size, "q")
        self._born = column(blocks.size, "I")
        self._purged_at: dict[int, int] = {}  # By tenant: the second of its latest purge.
        self._readmitted: set[int] = set()  # Tenants with blocks admitted since their last purge.
        self._barred = Counter[int]()  # How many purges are under way, by tenant.
        self._refused = Counter[int]()  # By tenant: the blocks that `admit` refused during a `bar`.

    def begin(self, root: int, now: float) -> None:
        """Record the tenant and the age of a new chain, whose first row already has its extras."""
        tenant = tenant_of(salt_in(self._blocks.contents.extras.get(root)))
        if tenant != self._tenant[root]:  # A page that is only read takes no memory.
            self._tenant[root] = tenant
        # A chain that begins in the very second of a purge must not pass for a purged one.
        self._born[root] = max(math.ceil(now), self._purged_at.get(tenant, 0) + 1)

    def backdate(self, root: int, born: int) -> None:
        """Make the chain that begins with this row at least as old as the time `born`."""
        self._born[root] = min(self._born[root], born)

    def backdate_chains(self, rows: Iterable[int], born: int) -> None:
        for root in {self._blocks.root[row] for row in rows}:
            self.backdate(root, born)

    def oldest_allowed(self, tenant: int) -> float:
        """The earliest time at which a chain of this tenant may have been computed.

        A purge or the limit on age covers all older chains. While the tenant is barred, the result
        is later than any chain's time.
        """
        if tenant in self._barred:
            return _END_OF_TIME
        return max(self.expired_before, self._purged_at.get(tenant, -1) + 1)

    def tenant(self, row: int) -> int:
        return self._tenant[self._blocks.root[row]]

    def born(self, row: int) -> int:
        """When the row's chain was computed, in seconds since 1970."""
        return self._born[self._blocks.root[row]]

    def note_purge(self, tenant: int, at: int) -> None:
        """Refuse the tenant's stored blocks from up to this second, wherever they turn up."""
        self._purged_at[tenant] = max(self._purged_at.pop(tenant, 0), at)
        self._readmitted.discard(tenant)
        if len(self._purged_at) > _PURGES_KEPT:
            oldest = next(iter(self._purged_at))
            del self._purged_at[oldest]
            self._readmitted.discard(oldest)

    def those_readmitted(self, tenants: Iterable[int]) -> set[int]:
        """The given tenants that have had stored blocks admitted since their last purge."""
        return self._readmitted.intersection(tenants)

    def purged_but_present(self) -> set[int]:
        """The tenants with a chain that was admitted before `note_purge` could refuse it."""
        tenants = np.asarray(self._tenant)
        roots = np.flatnonzero(np.isin(tenants, list(self._purged_at)))
        chains = zip(tenants[roots].tolist(), np.asarray(self._born)[roots].tolist(), strict=True)
        return {tenant for tenant, born in chains if born <= self._purged_at[tenant]}

    def bar(self, tenants: Iterable[int]) -> None:
        """Refuse all of these tenants' stored blocks until `unbar`, whatever the clocks say."""
        self._barred.update(tenants)

    def unbar(self, tenants: Iterable[int]) -> None:
        self._barred -= Counter(tenants)

    def take_refused(self, tenants: Iterable[int]) -> int:
        """How many of these barred tenants' stored blocks were refused since the last call."""
        return sum(self._refused.pop(tenant, 0) for tenant in tenants)

    def start(self, erasure: Erasure) -> None:
        self.erasing = erasure
        self.expired_before = max(self.expired_before, erasure.before)

    def finish(self) -> None:
        self.erasing = None

    def tenants_of(self, rows: Rows) -> npt.NDArray[np.int64]:
        return np.asarray(np.asarray(self._tenant)[np.asarray(self._blocks.root)[rows]])

    def count_by_tenant(self, rows: Iterable[int]) -> Iterator[tuple[int, int]]:
        """Group consecutive rows that have the same root, and give each group's tenant and size.

        A tenant can come more than once.
        """
        for root, run in groupby(map(self._blocks.root.__getitem__, rows)):
            yield self._tenant[root], len(list(run))

    def are_erasing(self, rows: Rows) -> npt.NDArray[np.bool_]:
        if not self.erasing:
            return np.zeros(len(rows), bool)
        born = np.asarray(self._born)[np.asarray(self._blocks.root)[rows]]
        return self.erasing.covers_each(self.tenants_of(rows), born) & (rows > 0)

    def admit(self, rows: Rows, born: npt.NDArray[np.uint32]) -> npt.NDArray[np.bool_]:
        """Which of these blocks from the disk may be served, since no erasure has covered them.

        `born` says when each was computed. Row 0 is never admitted. The chain of each admitted
        block becomes at least as old as the block.
        """
        admitted = (rows > 0) & (born >= self.expired_before) & ~self.are_erasing(rows)
        if self._purged_at:
            tenants = np.where(rows > 0, self.tenants_of(rows), 0)
            for tenant in self._purged_at.keys() & tenants.tolist():
                is_theirs = tenants == tenant
                admitted &= ~is_theirs | (born >= self.oldest_allowed(tenant))
                if admitted[is_theirs].any():
                    self._readmitted.add(tenant)
                if tenant in self._barred:
                    self._refused[tenant] += int(np.count_nonzero(is_theirs))
        roots = np.asarray(self._blocks.root)[rows]
        np.minimum.at(np.asarray(self._born), roots[admitted], born[admitted])
        return np.asarray(admitted)
