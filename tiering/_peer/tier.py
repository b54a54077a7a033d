"""The peers' half in the scheduler's process: a source, and a server that lends to the others."""

import hashlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

from .._board.board import Board
from .._disk.tier import DiskTier
from .._interfaces import DrainTerms
from .._ledger.origins import Erasure
from .._ledger.table import GPU, HOST
from .._runtime.receipts import Receipt
from .._runtime.stats import log
from .._runtime.waiting import Task
from .._scheduler.tier import ErasureJob, Tier, TierParts
from .actors import Actors
from .listing import PoolListing
from .membership import Membership
from .place import ThroughDriver
from .server import HOST_SHARE, Grant, PeerServer
from .source import PeerSource

_PROTOCOL = 3  # It is part of a pool's id, so engines of different protocols never meet.
_POOL_ID_LENGTH = 24


class PeerTier(Tier):
    """An engine's part in a pool. It holds no blocks, and lends those of the engine's own tiers."""

    name = "peer"

    def __init__(self, pool: str, actors: Actors, disk: DiskTier | None) -> None:
        self._pool = pool
        self._actors = actors
        self._disk = disk

    def open(self, parts: TierParts) -> None:
        ledger = parts.ledger
        tasks = parts.tasks
        stats = parts.stats
        self._tasks = tasks
        self._actors.start(parts)
        lent_bits = GPU | HOST
        disk_files = None
        if self._disk:
            lent_bits |= self._disk.lent_bits
            disk_files = self._disk.files
        account = parts.loans.open_account(HOST_SHARE)
        self.server = PeerServer(ledger, account, disk_files, lent_bits, tasks, stats)
        listing = PoolListing(ledger, lent_bits)
        tasks.keep_running(partial(listing.follow_ledger, tasks.changed))
        tasks.keep_running(partial(listing.follow_checks, parts.weights_checked))
        pool_id = _pool_id(self._pool, parts.engine.identity.fingerprint)
        workers = parts.workers.all
        self.membership = Membership(pool_id, self._actors, listing, workers, tasks, stats)
        self.source = self._source = PeerSource(self.membership, ledger.origins, tasks, stats)

    def handlers(self) -> dict[str, Callable[..., Any]]:
        return {
            "lend": self._lend,
            "give_back": self.server.give_back,
            "fetched": self._source.fetched,
        }

    def summary(self) -> str:
        return f"pool {self._pool!a}"

    def boards(self) -> list[Board]:
        """Engines of every fingerprint share the board, so a purge reaches them all."""
        connection = ThroughDriver(self._actors, f"kvtier-board-{_digest(self._pool)}")
        return [Board(f"the pool {self._pool}", connection, keeps_blocks=False)]

    def drop(self, erase: bool) -> list[Future[Any]]:
        """Leave the pool until a restart.

        The weights may no longer be those of the fingerprint, and peers would hand back the very
        blocks that this engine was told to forget.
        """
        if not self.membership.has_left:
            log.warning("kvtier: the cache was dropped, so the pool is off until a restart")
        self.server.close()
        self.membership.leave()
        return []

    def invalidate(self, rows: list[int]) -> None:
        """Do nothing: invalidated rows are marked as not storable, and those are never lent."""

    def drain(self, terms: DrainTerms) -> Task[Receipt]:
        """Nothing is ever written to a pool."""
        yield from ()
        return Receipt("the pool", 0, "block", None)

    def forget(self, erasure: Erasure) -> Iterator[None]:
        """Do nothing: erased blocks leave the directory by themselves, and their loans soon end."""
        yield from ()

    def erase(self, job: ErasureJob) -> Task[list[Receipt]]:
        """The tier holds nothing. Each peer erases its own blocks when the board tells it to."""
        yield from ()
        return []

    def levels(self) -> dict[str, float]:
        return {"peers:": self.membership.peers}

    def _lend(self, keys: list[bytes]) -> Future[Grant | None]:
        return self._tasks.submit(self.server.lend(keys))


def _pool_id(pool: str, fingerprint: str) -> str:
    """A name that is equal for just those engines that may serve each other."""
    return _digest(f"{_PROTOCOL} {fingerprint} {pool}")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_POOL_ID_LENGTH]
