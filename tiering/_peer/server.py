"""Keeps blocks in place while this engine's actors send them to a peer.

A *grant* is an actor's permission to read some blocks, which stay pinned for `GRANT_SECONDS` or
until it gives the grant back.
"""

import itertools
from concurrent.futures import Future
from typing import NamedTuple

from .._disk.lifecycle import DiskLifecycle
from .._ledger.ledger import Ledger
from .._ledger.table import DISK, HOST, SHARED
from .._runtime.stats import Stats
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Task, Wait
from .._scheduler.host_loans import Account, Loan

HOST_SHARE = 0.25
GRANT_SECONDS = 5.0
ON_DISK = -1
"""Stands in for the arena buffer of a block that is read from disk."""
_QUEUE_SECONDS = 1.0
_DISKS = DISK | SHARED


class Grant(NamedTuple):
    """Lets an actor read the first few of the blocks that it asked for, and says where they lie."""

    number: int
    buffers: list[int]  # For each block, its arena buffer or `ON_DISK`.
    places: list[int]  # For each block that is `ON_DISK`, where. See `SHARD_SHIFT`.
    generation: int  # The disk's, in which those places are valid.
    born: int  # When the oldest of the blocks' chains was computed.


class _Division(NamedTuple):
    """Rows, by where they are to be read from."""

    in_memory: list[int]
    on_disk: list[int]


class PeerServer:
    """Gives out grants, in the scheduler's process. The manager's lock guards it.

    Its grants pin host slots within one account, and use none of the engine's own read lanes.
    """

    def __init__(
        self,
        ledger: Ledger,
        account: Account,
        disk: DiskLifecycle | None,
        lent_bits: int,
        tasks: TaskLoop,
        stats: Stats,
    ) -> None:
        self._ledger = ledger
        self._account = account
        self._disk = disk
        self._lent_bits = lent_bits
        self._tasks = tasks
        self._stats = stats
        self._numbers = itertools.count()
        # Each open grant's future gets the keys that its actor has found damaged.
        self._grants: dict[int, Future[list[bytes]]] = {}
        self._is_closed = False

    def lend(self, keys: list[bytes]) -> Task[Grant | None]:
        """Grant the first of these blocks, as many as there is room for.

        The result is None if there is no room in time, or if any of those blocks cannot be lent.
        """
        ledger = self._ledger
        yield from self._tasks.changed.until(self._room, self._tasks.deadline(_QUEUE_SECONDS))
        rows = [ledger.blocks.find(key) for key in keys[: self._room()]]
        division = self._divide(rows)
        if not rows or division is None or self._is_closed:
            return None
        in_memory, on_disk = division
        born = min(map(ledger.origins.born, rows))
        loan = self._account.borrow(in_memory)
        # Another engine's slot cannot be pinned, but each read is checked against its key.
        in_own_shard = ledger.where.those_in(on_disk, DISK)
        ledger.disk.pin(in_own_shard)
        places = self._disk.places(on_disk) if self._disk else []
        number = next(self._numbers)
        generation = self._generation()
        self._tasks.start(self._hold(number, loan, in_own_shard, generation))
        filled = yield from loan.filled(GRANT_SECONDS)
        if number not in self._grants or len(filled) < len(in_memory):
            self.give_back(number, [])
            return None
        buffer_of = dict(zip(in_memory, loan.buffers(in_memory), strict=True))
        self._stats.count("lent_blocks", amount=len(rows))
        buffers = [buffer_of.get(row, ON_DISK) for row in rows]
        return Grant(number, buffers, places, generation, born)

    def give_back(self, number: int, damaged: list[bytes]) -> bool:
        """End a grant. False if it had expired, so that the bytes read under it may be wrong."""
        returned = self._grants.pop(number, None)
        if returned is None:
            return False
        returned.set_result(damaged)
        return not self._is_closed

    def close(self) -> None:
        self._is_closed = True

    def _divide(self, rows: list[int]) -> _Division | None:
        """Choose where each row is read from. None if any of them may not be lent."""
        ledger = self._ledger
        where = ledger.where
        served = self._lent_bits
        if self._disk and self._disk.vacating:
            served &= ~_DISKS
        division = _Division([], [])
        for row in rows:
            if not where.is_in(row, served) or not ledger.storable[row]:
                return None
            # Only a block that a check of the weights has vouched for may be read from memory.
            is_vouched = ledger.vouching.is_vouched(row)
            if is_vouched and where.is_in(row, HOST):
                division.in_memory.append(row)
            elif where.is_in(row, served & _DISKS):
                division.on_disk.append(row)
            elif is_vouched:  # It is on the device, and is copied to host memory first.
                division.in_memory.append(row)
            else:
                return None
        return division

    def _hold(self, number: int, loan: Loan, disk_rows: list[int], generation: int) -> Task[None]:
        """Keep a grant's pins until it is given back or runs out."""
        ledger = self._ledger
        returned = Future[list[bytes]]()
        self._grants[number] = returned
        yield Wait([returned], GRANT_SECONDS)
        self._grants.pop(number, None)
        damaged = returned.result() if returned.done() else []
        if damaged and self._generation() == generation:
            message = f"{len(damaged)} records on disk are damaged, and were not lent"
            self._stats.fault("checksum", message, len(damaged))
            ledger.disk.drop(map(ledger.blocks.find, damaged))
        loan.give_back()
        ledger.disk.unpin(disk_rows)

    def _room(self) -> int:
        """How many blocks the next grant may have. With nothing lent, it is at least one."""
        if self._account.held:
            return self._account.room
        return max(self._account.room, 1)

    def _generation(self) -> int:
        return self._disk.generation if self._disk else 0
