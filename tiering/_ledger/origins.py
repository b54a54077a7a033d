"""Whose each chain is and when it was computed, and which chains are to be erased."""

import hashlib
import math
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .extras import salt_in
from .table import Blocks, Rows, column

_PURGES_KEPT = 100_000


def tenant_of(salt: str | None) -> int:
    """The number that stands for a salt's tenant, or 0 for no salt.

    Two salts that clash share a budget and a purge, but never a block.
    """
    if not salt:
        return 0
    digest = hashlib.sha256(salt.encode(errors="surrogatepass")).digest()
    return int.from_bytes(digest[:4]) >> 1 or 1


def named_tenant(salt: object) -> int:
    """The tenant that a user has named for a purge. Raises `ValueError`.

    An empty salt is far more likely to be an unset variable than a wish to purge everyone.
    """
    if not isinstance(salt, str) or not salt:
        raise ValueError("the salt must be text, and not empty")
    return tenant_of(salt)


class Erasure(NamedTuple):
    """What to erase: one tenant's chains, or else those that were computed before a time."""

    tenant: int | None = None
    before: float = 0.0


class Origins:
    """Each chain's tenant and age. The ledger owns it.

    Both facts are kept for a chain's first block, and hold for all that follow it, since no block
    can be served or announced without its ancestors' tokens.
    """

    def __init__(self, blocks: Blocks) -> None:
        self.erasing: Erasure | None = None  # Until it is over, nothing that it covers is used.
        self.expired_before = 0.0
        self._blocks = blocks
        self._tenant = column(blocks.size, "i")
        self._born = column(blocks.size, "I")
        self._purged_at: dict[int, int] = {}

    def begin(self, root: int, now: float) -> None:
        """Record the tenant and the age of a new chain, whose first row already has its extras."""
        tenant = tenant_of(salt_in(self._blocks.contents.extras.get(root)))
        if tenant != self._tenant[root]:  # A page that is only read takes no memory.
            self._tenant[root] = tenant
        self._born[root] = math.ceil(now)

    def backdate(self, root: int, born: int) -> None:
        self._born[root] = min(self._born[root], born)

    def oldest_allowed(self, tenant: int) -> float:
        """The time before which an erasure has covered all of the tenant's chains."""
        return max(self.expired_before, self._purged_at.get(tenant, -1) + 1)

    def tenant(self, row: int) -> int:
        return self._tenant[self._blocks.root[row]]

    def born(self, row: int) -> int:
        """When the row's chain was computed, in seconds since 1970."""
        return self._born[self._blocks.root[row]]

    def start(self, erasure: Erasure) -> None:
        self.erasing = erasure
        self.expired_before = max(self.expired_before, erasure.before)

    def finish(self, now: float) -> None:
        """End the erasure. A purge's time is kept, so that older stored blocks stay refused."""
        tenant = self.erasing.tenant if self.erasing else None
        if tenant is not None:
            self._purged_at.pop(tenant, None)
            self._purged_at[tenant] = math.ceil(now)
            if len(self._purged_at) > _PURGES_KEPT:
                del self._purged_at[next(iter(self._purged_at))]
        self.erasing = None

    def are_erasing(self, rows: Rows) -> npt.NDArray[np.bool_]:
        erasure = self.erasing or Erasure()
        roots = np.asarray(self._blocks.root)[rows]
        if erasure.tenant is None:
            return np.asarray((np.asarray(self._born)[roots] < erasure.before) & (rows > 0))
        return np.asarray((np.asarray(self._tenant)[roots] == erasure.tenant) & (rows > 0))

    def admit(self, rows: Rows, born: npt.NDArray[np.uint32]) -> npt.NDArray[np.bool_]:
        """Which of these stored blocks no erasure has covered. Zeros are not admitted.

        The chain of each admitted block becomes at least as old as the block.
        """
        roots = np.asarray(self._blocks.root)[rows]
        admitted = (rows > 0) & (born >= self.expired_before) & ~self.are_erasing(rows)
        if self._purged_at:
            tenants = np.asarray(self._tenant)[roots]
            for tenant in self._purged_at.keys() & tenants.tolist():
                admitted &= (tenants != tenant) | (born > self._purged_at[tenant])
        np.minimum.at(np.asarray(self._born), roots[admitted], born[admitted])
        return np.asarray(admitted)
