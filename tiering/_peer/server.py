"""Keeps blocks in place while this engine's actors send them to a peer."""

import itertools
from concurrent.futures import Future
from typing import NamedTuple

from .._disk.lifecycle import DiskLifecycle
from .._ledger.table import DISK, HOST, SHARED
from .._runtime.waiting import Task, Wait
from .._scheduler.host_loans import Loan
from .._scheduler.tier import TierParts

LEASE_SECONDS = 5.0
_QUEUE_SECONDS = 1.0
_HOST_SHARE = 0.25
_DISKS = DISK | SHARED


class Lease(NamedTuple):
    """Where the first few of the blocks that were asked for lie."""

    number: int
    buffers: list[int]  # In the arena, or -1 for a block that is read from disk.
    places: list[int]  # On disk, for those blocks. See `SHARD_SHIFT`.
    generation: int


class PeerServer:
    """The blocks that are out on loan. It is in the scheduler's process, under the manager's lock.

    Its leases pin at most a quarter of the host tier, and use none of the engine's own read lanes.
    """

    def __init__(self, core: TierParts, disk: DiskLifecycle | None, lent_bits: int) -> None:
        self._core = core
        self._disk = disk
        self._lent_bits = lent_bits
        self._account = core.loans.open_account(_HOST_SHARE)
        self._numbers = itertools.count()
        self._leases: dict[int, Future[list[bytes]]] = {}
        self._closed = False

    def lend(self, keys: list[bytes]) -> Task[Lease | None]:
        """None if any of the blocks is not to be had."""
        ledger = self._core.ledger
        tiers = self._core.ledger.states.tiers
        tasks = self._core.tasks
        yield from tasks.changed.until(self._room, tasks.deadline(_QUEUE_SECONDS))
        rows = [ledger.blocks.find(key) for key in keys[: self._room()]]
        served = self._lent_bits & ~(_DISKS if self._disk and self._disk.vacating else 0)
        if not rows or self._closed:
            return None
        if not all(tiers[row] & served and ledger.storable[row] for row in rows):
            return None
        stored_rows = (row for row in rows if tiers[row] & served & _DISKS)
        on_disk = {
            row
            for row in stored_rows
            if not (tiers[row] & HOST and ledger.vouching.is_vouched(row))
        }
        in_memory = [row for row in rows if row not in on_disk]
        if not all(map(ledger.vouching.is_vouched, in_memory)):
            return None
        loan = self._account.borrow(in_memory)
        # Another engine's slot cannot be pinned, but each read is checked against its key.
        ledger.disk.pin(own := [row for row in on_disk if tiers[row] & DISK])
        stored = self._disk.places([row for row in rows if row in on_disk]) if self._disk else []
        number = next(self._numbers)
        generation = self._generation()
        self._core.tasks.start(self._hold(number, loan, own, generation))
        filled = yield from loan.filled(LEASE_SECONDS)
        if number not in self._leases or len(filled) < len(in_memory):
            self.give_back(number, [])
            return None
        places = iter(self._core.workers.buffers(ledger.host, in_memory))
        self._core.stats.count("lent_blocks", amount=len(rows))
        return Lease(
            number, [-1 if row in on_disk else next(places) for row in rows], stored, generation
        )

    def give_back(self, number: int, damaged: list[bytes]) -> bool:
        """False if the lease had run out, so that what was read under it may be anything."""
        if returned := self._leases.pop(number, None):
            returned.set_result(damaged)
        return returned is not None and not self._closed

    def close(self) -> None:
        self._closed = True

    def _hold(self, number: int, loan: Loan, disk: list[int], generation: int) -> Task[None]:
        ledger = self._core.ledger
        returned = Future[list[bytes]]()
        self._leases[number] = returned
        yield Wait([returned], LEASE_SECONDS)
        self._leases.pop(number, None)
        if returned.done() and (damaged := returned.result()) and self._generation() == generation:
            message = f"{len(damaged)} records on disk are damaged, and were not lent"
            self._core.stats.fault("checksum", message, len(damaged))
            ledger.disk.drop(map(ledger.blocks.find, damaged))
        loan.give_back()
        ledger.disk.unpin(disk)

    def _room(self) -> int:
        return self._account.room if self._account.held else max(self._account.room, 1)

    def _generation(self) -> int:
        return self._disk.generation if self._disk else 0
