"""The peers' half in the scheduler's process: a source, and a server that lends to the others."""

import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from .._disk.tier import DiskTier
from .._interfaces import DrainTerms
from .._ledger.origins import Erasure
from .._ledger.table import GPU, HOST
from .._runtime.receipts import Receipt
from .._runtime.stats import log
from .._runtime.waiting import Task
from .._scheduler.tier import ErasureJob, Tier, TierParts
from .membership import Actors, Membership
from .server import Lease, PeerServer
from .source import PeerSource

_PROTOCOL = 2


class PeerTier(Tier):
    """An engine's part in a pool. It holds no blocks, and lends those of the engine's own tiers."""

    name = "peer"

    def __init__(self, pool: str, actors: Actors, disk: DiskTier | None) -> None:
        self._pool = pool
        self._actors = actors
        self._disk = disk

    def open(self, parts: TierParts) -> None:
        self._tasks = parts.tasks
        self._actors.start(parts)
        terms = f"{_PROTOCOL} {parts.engine.identity.fingerprint} {self._pool}"
        pool_id = hashlib.sha256(terms.encode()).hexdigest()[:24]
        lent_bits = GPU | HOST | (self._disk.lent_bits if self._disk else 0)
        self.server = PeerServer(parts, self._disk.files if self._disk else None, lent_bits)
        self.membership = Membership(parts, pool_id, self._actors, lent_bits)
        self.source = PeerSource(parts, self.membership)

    def handlers(self) -> dict[str, Callable[..., Any]]:
        return {"lend": self._lend, "give_back": self.server.give_back}

    def summary(self) -> str:
        return f"pool {self._pool!a}"

    def addresses(self) -> list[bytes]:
        return []

    def drop(self, erase: bool) -> list[Future[Any]]:
        """Leave the pool until a restart.

        The weights may no longer be those of the fingerprint, and peers would hand back the very
        blocks that this engine was told to forget.
        """
        if not self.membership.left:
            log.warning("kvtier: the cache was dropped, so the pool is off until a restart")
        self.server.close()
        self.membership.leave()
        return []

    def invalidate(self, rows: list[int]) -> None:
        """Rows that are not storable are neither listed nor lent, so nothing is left to do."""

    def drain(self, terms: DrainTerms) -> Task[Receipt]:
        """Nothing is ever written to a pool."""
        yield from ()
        return Receipt("the pool", 0, "block", None)

    def forget(self, erasure: Erasure) -> Iterator[None]:
        """The listing follows the ledger, and a lease ends by itself within seconds."""
        yield from ()

    def erase(self, job: ErasureJob) -> Task[Receipt]:
        yield from ()
        advice = f"it is in the pool {self._pool}: purge each of its machines"
        return Receipt("the pool", 0, "block", None, advice=advice)

    def expire(self, job: ErasureJob) -> Task[None]:
        raise NotImplementedError("the settings refuse max_age_s in a pool")

    def levels(self) -> dict[str, float]:
        return {"peers:": self.membership.peers}

    def _lend(self, keys: list[bytes]) -> Future[Lease | None]:
        return self._tasks.submit(self.server.lend(keys))
