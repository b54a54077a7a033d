"""Erases one tenant's blocks, or those past `max_age_s`, from the ledger, memory and the tiers."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple
from weakref import WeakSet

import numpy as np

from .._ledger.origins import Erasure
from .._ledger.table import GPU, Rows
from .._runtime.rpc import RemoteError
from .._runtime.tasks import Task, Wait, ask, in_steps
from .chores import Chores
from .core import Core, Tier
from .event_source import Events
from .load_planner import LoadPlanner
from .request import RequestState

_SWEEPS_AN_AGE = 16
_LEAST_PAUSE = 0.25
_LONGEST_PAUSE = 600.0
_POLL_SECONDS = 0.01
_CALL_SECONDS = 120.0
_ATTEMPT_SECONDS = 2.0  # For which a block that is held can keep other erasures waiting.
_ROWS_AT_ONCE = 256
_SCANNED_AT_ONCE = 1 << 16
_BLANKED_BYTES = 256 << 20


class Erased(NamedTuple):
    """What vLLM must drop from the device's cache before it next looks there."""

    tenants: set[int]
    blocks: list[int]


class _Pass(NamedTuple):
    found: bool
    is_moving: bool  # A covered block is held, or a copy of one is under way.


class Eraser:
    """One erasure at a time. The manager owns it, and its lock guards it.

    A request that an erasure covers runs to its end, but no longer loads or stores anything.
    """

    def __init__(
        self, core: Core, tiers: Sequence[Tier], loads: LoadPlanner, chores: Chores, events: Events
    ) -> None:
        self._requests: WeakSet[RequestState] = WeakSet()
        self.on_device: Erased | None = None
        self._core = core
        self._tiers = tiers
        self._loads = loads
        self._chores = chores
        self._events = events
        self._is_busy = False
        self._last_sweep: Future[list[str]] | None = None
        if core.settings.max_age_s:
            core.tasks.keep_running(self._keep_age)

    def add(self, request: RequestState) -> None:
        self._requests.add(request)
        if (erasure := self._core.ledger.origins.erasing) and erasure.tenant is not None:
            self.covers(request)

    def covers(self, request: RequestState) -> bool:
        ledger = self._core.ledger
        if (erasure := ledger.origins.erasing) and not request.is_erased:
            by_tenant = erasure.tenant is not None
            request.is_erased = (
                request.tenant == erasure.tenant if by_tenant else ledger.is_erasing(request.prompt)
            )
        return request.is_erased

    def evict_from_device(self, blocks: Sequence[int], tenant: int | None = None) -> None:
        if self._core.engine.device_blocks and (blocks or tenant is not None):
            self.on_device = self.on_device or Erased(set(), [])
            self.on_device.blocks.extend(blocks)
            self.on_device.tenants.update(() if tenant is None else (tenant,))

    def erase(self, erasure: Erasure, seconds: float) -> Task[list[str]]:
        """Gives the places that the tiers have cleared. Raises `RemoteError` or `TimeoutError`."""
        deadline = self._core.now() + seconds
        yield from self._insist(erasure, deadline)
        places = yield from self._scrub(erasure, deadline)
        # Until then, reading an idle shard could bring its tokens back into the ledger.
        yield from self._insist(erasure, deadline)
        return places

    def _insist(self, erasure: Erasure, deadline: float) -> Task[None]:
        while not (yield from self._clear_memory(erasure)):
            if self._core.now() >= deadline:
                raise TimeoutError("some of its blocks are still held, or being copied")
            yield Wait(seconds=2 * _POLL_SECONDS)

    def _keep_age(self) -> Task[None]:
        """It erases one pause early, so that no block outlives the limit."""
        core = self._core
        age = self._core.settings.max_age_s or 0.0
        pause = min(max(age / _SWEEPS_AN_AGE, _LEAST_PAUSE), _LONGEST_PAUSE)
        while True:
            due = core.now() + pause
            yield from self._clear_memory(
                erasure := Erasure(before=due - age), min(pause / 2, _ATTEMPT_SECONDS)
            )
            # Not awaited, so that a slow or failed disk does not hold up the next sweep of memory.
            if not (last := self._last_sweep) or last.done():
                self._last_sweep = core.tasks.submit(self._scrub(erasure, due + _LONGEST_PAUSE))
                if last and (error := last.exception()):
                    if not isinstance(error, RemoteError | TimeoutError):
                        raise error
                    core.stats.fault("disk_error", f"expired blocks could not be erased: {error}")
            yield Wait(seconds=max(due - core.now(), 0))

    def _clear_memory(self, erasure: Erasure, seconds: float = _ATTEMPT_SECONDS) -> Task[bool]:
        """False if a covered block was still held after `seconds`. The others are gone."""
        while self._is_busy:
            yield Wait(seconds=_POLL_SECONDS)
        self._is_busy = True
        try:
            is_forgotten = yield from self._forget(erasure, seconds)
            yield from in_steps(self._core.ledger.blocks.blank_free_rows())
            return (yield from self._blank_host(seconds)) and is_forgotten
        finally:
            self._is_busy = False

    def _scrub(self, erasure: Erasure, deadline: float) -> Task[list[str]]:
        workers = self._core.workers
        places = []
        if workers.host.slots:
            yield from ask(workers.connections, "blank_staging", seconds=_CALL_SECONDS)
        for tier in self._tiers:
            places += yield from tier.scrub(erasure, deadline)
        return places

    def _forget(self, erasure: Erasure, seconds: float) -> Task[bool]:
        core = self._core
        ledger = self._core.ledger
        self._chores.finish()
        ledger.origins.start(erasure)
        try:
            by_tenant = erasure.tenant is not None
            for request in list(self._requests):
                if by_tenant or request.tracked:
                    self.covers(request)
            self.evict_from_device(
                core.offloader.lose_if(ledger.origins.are_erasing), erasure.tenant
            )
            first = last = yield from self._drop("purge" if by_tenant else "age")
            deadline = core.now() + seconds
            while last.is_moving and core.now() < deadline:
                self._let_go()
                yield Wait(seconds=_POLL_SECONDS)
                last = yield from self._drop(None)
            yield from self._events.forget_past(close_snapshot=first.found or by_tenant)
            for rows in () if last.is_moving else self._covered():
                ledger.blocks.disown(gone := rows.tolist())
                ledger.states.tell_first(gone)
                yield Wait(seconds=0)
            return not last.is_moving
        finally:
            ledger.origins.finish(core.now())

    def _drop(self, reason: str | None) -> Task[_Pass]:
        """Take the covered blocks out of every tier. With a `reason`, it counts them."""
        ledger = self._core.ledger
        found = False
        is_moving = False
        for tier in self._tiers:
            yield from in_steps(tier.forget_erased())
        for rows in self._covered():
            found |= bool(len(rows))
            if reason:
                held = np.count_nonzero(np.asarray(ledger.states.tiers)[rows] & (0xFF ^ GPU))
                self._core.stats.count("erased_blocks", reason, int(held))
            np.asarray(ledger.storable)[rows] = False
            for memory in (ledger.host, ledger.disk):
                is_moving |= bool(np.asarray(memory.slot)[rows].any())
                memory.drop(rows.tolist())
            yield Wait(seconds=0)
        # A load from another engine's shard or a peer has no slot here, but fills staging.
        admission = self._loads.admission
        is_moving |= any(
            each.is_erased and each.name in admission.offers for each in self._requests
        )
        is_moving |= any(
            load.request and load.request.is_erased for load in admission.loading.values()
        )
        return _Pass(found, is_moving)

    def _let_go(self) -> None:
        """End the pins of covered requests that wait in vLLM's queue."""
        ledger = self._core.ledger
        for request in sorted(self._requests, key=lambda each: each.name):
            if request.is_erased or ledger.is_erasing(request.prompt):
                self._loads.let_go(request)
                request.repeat_answer_until = 0.0

    def _covered(self) -> Iterator[Rows]:
        """The rows that the erasure covers, in pieces, for a caller that pauses between them."""
        blocks = self._core.ledger.blocks
        origins = self._core.ledger.origins
        for live in blocks.where_in_pieces(blocks.ref_count, -1, _SCANNED_AT_ONCE):
            covered = live[origins.are_erasing(live)]
            for at in range(0, len(covered) or 1, _ROWS_AT_ONCE):
                rows = covered[at : at + _ROWS_AT_ONCE]
                yield rows[origins.are_erasing(rows) & (np.asarray(blocks.ref_count)[rows] > 0)]

    def _blank_host(self, seconds: float) -> Task[bool]:
        """A free slot still has the last block that was in it. False if a copy has not landed."""
        core = self._core
        host = self._core.ledger.host
        moving = np.zeros(0, np.int64)  # Until a copy lands, its slot does too.
        for rows in core.ledger.blocks.where_in_pieces(host.slot, -1, _SCANNED_AT_ONCE):
            rows = host.unsettled(rows)  # An erased block that is still held has its own bytes.
            moving = np.append(moving, rows[np.asarray(core.ledger.storable)[rows] != 0])
            yield Wait(seconds=0)
        deadline = core.now() + seconds
        while len(moving := host.unsettled(moving)) and core.now() < deadline:
            yield Wait(seconds=_POLL_SECONDS)
        # A busy engine keeps freeing slots, and those hold nothing that the erasure covers.
        left = host.slots.dirty
        most = max(_BLANKED_BYTES // core.workers.slot_bytes, 1)
        while slots := host.slots.take_dirty(min(left, most)):
            left -= len(slots)
            buffers = list(map(core.workers.host.buffer, slots))
            yield from ask(core.workers.leaders, "blank", buffers, seconds=np.inf)
            host.slots.give_clean(slots)
        return not len(moving)
