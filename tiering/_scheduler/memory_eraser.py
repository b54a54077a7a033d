"""Takes what an erasure covers out of the ledger, the events, host memory and the device."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple
from weakref import WeakSet

import numpy as np

from .._ledger.table import BELOW_DEVICE, GPU, Rows
from .._runtime.tasks import ask, in_steps
from .._runtime.waiting import Deadline, Semaphore, Task, Wait, with_reply
from .deferred import DeferredWork
from .event_source import Events
from .load_planner import LoadPlanner
from .offload import Offloader
from .request import RequestState
from .tier import ErasureJob, Tier, TierParts
from .usage import Usage

ATTEMPT_SECONDS = 2.0
"""How long one erasure waits for a block that is in use, before it lets other erasures run."""
_ROWS_AT_ONCE = 256
_SCANNED_AT_ONCE = 1 << 16
_BLANKED_BYTES = 256 << 20


class Erased(NamedTuple):
    """What vLLM must drop from the device's cache before it next looks there."""

    tenants: set[int]
    blocks: list[int]


class _Pass(NamedTuple):
    """What one call of `_drop` found among the rows that the erasure covers."""

    has_found: bool
    is_clean: bool  # No covered block had a slot, and no covered request was loading.
    in_transfer: Rows


class MemoryEraser:
    """Clears one erasure at a time. The manager's lock guards it.

    A request that an erasure covers runs to its end, but no longer loads or stores anything.
    """

    def __init__(
        self,
        parts: TierParts,
        tiers: Sequence[Tier],
        offloader: Offloader,
        loads: LoadPlanner,
        deferred: DeferredWork,
        events: Events,
        usage: Usage,
    ) -> None:
        self.on_device: Erased | None = None  # Until the engine's thread takes it.
        self.has_device = parts.engine.device_blocks > 0
        self._ledger = parts.ledger
        self._workers = parts.workers
        self._tasks = parts.tasks
        self._stats = parts.stats
        self._tiers = tiers
        self._offloader = offloader
        self._loads = loads
        self._deferred = deferred
        self._events = events
        self._usage = usage
        self._requests: WeakSet[RequestState] = WeakSet()
        self._turn = Semaphore()

    def add(self, request: RequestState) -> None:
        """Keep track of a new request, for as long as anything else does."""
        self._requests.add(request)
        erasure = self._ledger.origins.erasing
        if erasure and erasure.is_purge:
            self.covers(request)

    def covers(self, request: RequestState) -> bool:
        """Whether the request is erased. This marks it so if the erasure under way covers it."""
        erasure = self._ledger.origins.erasing
        if erasure and not request.is_erased:
            if erasure.is_purge:
                request.is_erased = request.tenant in erasure.tenants
            else:
                request.is_erased = self._ledger.is_erasing(request.prompt)
        return request.is_erased

    def evict_from_device(self, blocks: Sequence[int], tenants: Collection[int] = ()) -> None:
        """Leave these blocks and tenants in `on_device`, for the engine's thread to evict."""
        if not self.has_device or not (blocks or tenants):
            return
        if self.on_device is None:
            self.on_device = Erased(set(), [])
        self.on_device.blocks.extend(blocks)
        self.on_device.tenants.update(tenants)

    def clear(self, job: ErasureJob, seconds: float) -> Task[bool]:
        """Clear the blocks that the job covers. False if one was still in use after `seconds`.

        The blocks that were not in use are gone in either case.
        """
        yield from self._turn.acquire()
        try:
            is_forgotten = yield from self._forget(job, seconds)
            yield from in_steps(self._ledger.blocks.blank_free_rows())
            have_landed = yield from self._await_copies(seconds)
            yield from self._blank_free_slots()
            return is_forgotten and have_landed
        finally:
            self._turn.release()

    def clear_remnants(self, tenants: Collection[int]) -> Task[None]:
        """Clear what this engine has learned of these purged tenants from other engines' shards.

        Until another engine hears of a purge, it keeps writing the tenant's blocks, and this engine
        takes those for blocks from after the purge. Once the other engine has erased them, their
        tokens remain here only in free rows, and in rows that are held for readers of events.
        """
        ledger = self._ledger
        readmitted = ledger.origins.those_readmitted(tenants)
        if readmitted:
            yield from self._events.forget_past(close_snapshot=True)
            self._blank(ledger.held_only_by_readers(readmitted))
        yield from in_steps(ledger.blocks.blank_free_rows())

    def blank_staging(self, deadline: Deadline) -> Task[None]:
        """Clear the buffers that loads have passed through. Raises `RemoteError`."""
        if self._workers.host.slots:
            seconds = with_reply(deadline.seconds_left)
            yield from ask(self._workers.connections, "blank_staging", seconds=seconds)

    def _forget(self, job: ErasureJob, seconds: float) -> Task[bool]:
        """Take the covered blocks out of the ledger, the usage figures and the events.

        The result is False if a block was still in use after `seconds`.
        """
        ledger = self._ledger
        is_purge = job.erasure.is_purge
        self._deferred.finish()
        self._usage.catch_up()
        ledger.origins.start(job.erasure)
        try:
            for request in list(self._requests):
                # A request that has no rows yet can be too old only through blocks that it loads.
                if is_purge or request.tracked:
                    self.covers(request)
            blocks = self._offloader.lose_if(ledger.origins.are_erasing)
            job.dropped[GPU] += len(blocks)
            self.evict_from_device(blocks, job.erasure.tenants)
            first = yield from self._drop(job, is_first=True)
            is_clean = yield from self._drop_until_clean(job, first, self._tasks.deadline(seconds))
            yield from in_steps(self._usage.forget(job.erasure))
            yield from self._events.forget_past(close_snapshot=first.has_found or is_purge)
            if is_clean:
                yield from self._blank_held_rows()
            return is_clean
        finally:
            ledger.origins.finish()

    def _drop_until_clean(self, job: ErasureJob, last: _Pass, deadline: Deadline) -> Task[bool]:
        """Drop the covered blocks again after each wait for transfers, which can bring one back."""
        while not last.is_clean and not deadline.has_passed:
            self._let_requests_go()
            yield from self._await_transfers(last.in_transfer, deadline)
            last = yield from self._drop(job, is_first=False)
        return last.is_clean

    def _await_transfers(self, rows: Rows, deadline: Deadline) -> Task[None]:
        loaders = self._covered_loaders()

        def are_over() -> bool:
            if any(map(self._loads.holds_blocks_for, loaders)):
                return False
            return not len(self._ledger.those_in_transfer(rows))

        yield from self._tasks.changed.until(are_over, deadline)

    def _drop(self, job: ErasureJob, is_first: bool) -> Task[_Pass]:
        """Take the covered blocks out of every tier of the ledger."""
        ledger = self._ledger
        for tier in self._tiers:
            yield from in_steps(tier.forget(job.erasure))
        has_found = False
        had_slots = False
        in_transfer = [np.zeros(0, np.int64)]
        for rows in ledger.erasing_in_pieces(_ROWS_AT_ONCE):
            if len(rows):
                has_found = True
                if is_first:
                    self._count(job, rows)
                had_slots |= ledger.discard(rows)
                in_transfer.append(ledger.those_in_transfer(rows))
            yield Wait(seconds=0)
        is_clean = not had_slots and not self._covered_loaders()
        return _Pass(has_found, is_clean, np.concatenate(in_transfer))

    def _count(self, job: ErasureJob, rows: Rows) -> None:
        where = self._ledger.where
        for bit in BELOW_DEVICE:
            job.dropped[bit] += int(np.count_nonzero(where.are_in(rows, bit)))
        stored = int(np.count_nonzero(where.are_in(rows, sum(BELOW_DEVICE))))
        reason = "purge" if job.erasure.is_purge else "age"
        self._stats.count("erased_blocks", reason, stored)

    def _covered_loaders(self) -> list[RequestState]:
        """The erased requests that have been offered a hit, or are loading one.

        Pins would not show them all: a load of another engine's blocks pins no slot here, but it
        does fill staging.
        """
        covered = (request for request in self._requests if request.is_erased)
        return [request for request in covered if self._loads.holds_blocks_for(request)]

    def _let_requests_go(self) -> None:
        """End the pins of covered requests that wait in vLLM's queue."""
        for request in sorted(self._requests, key=lambda each: each.name):
            if request.is_erased or self._ledger.is_erasing(request.prompt):
                self._loads.let_go(request)

    def _blank_held_rows(self) -> Task[None]:
        """Overwrite the tokens, salt and key of the covered rows that something still holds."""
        for rows in self._ledger.erasing_in_pieces(_ROWS_AT_ONCE):
            self._blank(rows)
            yield Wait(seconds=0)

    def _blank(self, rows: Rows) -> None:
        gone = rows.tolist()
        self._ledger.blocks.disown(gone)
        self._ledger.states.tell_first(gone)

    def _await_copies(self, seconds: float) -> Task[bool]:
        """Wait for the copies into host slots. False if they take longer than `seconds`.

        Until a copy lands, its slot still has the bytes of the previous block, which may be erased.
        """
        ledger = self._ledger
        host = ledger.host
        pieces = []
        for rows in ledger.blocks.where_in_pieces(host.slot, -1, _SCANNED_AT_ONCE):
            # An erased block that is still pinned is no longer storable, and has its own bytes.
            pieces.append(ledger.those_storable(host.unsettled(rows)))
            yield Wait(seconds=0)
        arriving = np.concatenate(pieces)

        def have_landed() -> bool:
            nonlocal arriving
            arriving = host.unsettled(arriving)  # A row that has landed is not looked at again.
            return not len(arriving)

        return (yield from self._tasks.changed.until(have_landed, self._tasks.deadline(seconds)))

    def _blank_free_slots(self) -> Task[None]:
        """Zero the free host slots, since each still has the bytes of its last block."""
        free_slots = self._ledger.host.slots
        most = max(_BLANKED_BYTES // self._workers.slot_bytes, 1)
        # A busy engine keeps freeing slots, and the later ones hold nothing that is covered.
        left = free_slots.dirty
        while slots := free_slots.take_dirty(min(left, most)):
            left -= len(slots)
            buffers = [self._workers.host.buffer(slot) for slot in slots]
            # The slots cannot be used again before the answer, however long it takes.
            yield from ask(self._workers.leaders, "blank", buffers, seconds=math.inf)
            free_slots.give_clean(slots)
