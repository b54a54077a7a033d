"""Erases one tenant's blocks, or those past `max_age_s`, from the ledger, memory and the tiers."""

from collections.abc import Iterator, Sequence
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

_SWEEPS_AN_AGE, _LEAST_PAUSE, _LONGEST_PAUSE = 16, 0.25, 600.0
_POLL_SECONDS, _CALL_SECONDS = 0.01, 120.0
_ROWS_AT_ONCE, _SCANNED_AT_ONCE = 256, 1 << 16
_BLANKED_BYTES = 256 << 20


class Erased(NamedTuple):
    """What vLLM must drop from the device's cache before it next looks there."""

    tenants: set[int]
    blocks: list[int]


class Eraser:
    """One erasure at a time. The manager owns it, and its lock guards it.

    A request that an erasure covers runs to its end, but no longer loads or stores anything.
    """

    def __init__(
        self, core: Core, tiers: Sequence[Tier], loads: LoadPlanner, chores: Chores, events: Events
    ) -> None:
        self._requests: WeakSet[RequestState] = WeakSet()
        self.on_device: Erased | None = None
        self._core, self._tiers, self._loads = core, tiers, loads
        self._chores, self._events = chores, events
        self._is_busy = False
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
        deadline, places = self._core.now() + seconds, []
        while self._is_busy:
            yield Wait(seconds=_POLL_SECONDS)
        self._is_busy = True
        try:
            yield from self._forget(erasure)
            yield from self._blank_host()
        finally:
            self._is_busy = False
        try:
            for tier in self._tiers:
                places += yield from tier.scrub(erasure, deadline)
        finally:
            for _ in self._core.ledger.blocks.blank_free_rows():
                yield Wait(seconds=0)
        return places

    def _keep_age(self) -> Task[None]:
        """It erases one pause early, so that no block outlives the limit."""
        core, age = self._core, self._core.settings.max_age_s or 0.0
        pause = min(max(age / _SWEEPS_AN_AGE, _LEAST_PAUSE), _LONGEST_PAUSE)
        while True:
            due = core.now() + pause
            core.ledger.origins.expired_before = due - age
            # Not awaited, so that a slow or failed disk does not hold up the next sweep of memory.
            sweep = core.tasks.submit(self.erase(Erasure(before=due - age), pause))
            yield Wait(seconds=pause)
            yield Wait([sweep], pause)
            if sweep.done() and not isinstance(error := sweep.exception(), TimeoutError | None):
                if not isinstance(error, RemoteError):
                    raise error
                core.stats.fault("disk_error", f"expired blocks could not be erased: {error}")

    def _forget(self, erasure: Erasure) -> Task[None]:
        core, ledger = self._core, self._core.ledger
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
            found = yield from self._drop("purge" if by_tenant else "age")
            yield from self._events.forget_past(close_snapshot=found or by_tenant)
            for rows in self._covered():
                ledger.blocks.disown(rows.tolist())
                yield Wait(seconds=0)
        finally:
            ledger.origins.finish(core.now())

    def _drop(self, reason: str) -> Task[bool]:
        """Take the covered blocks out of every tier, and again as copies under way arrive."""
        ledger, found, is_first = self._core.ledger, False, True
        while True:
            for tier in self._tiers:
                yield from in_steps(tier.forget_erased())
            is_moving = False
            for rows in self._covered():
                found |= bool(len(rows))
                held = np.count_nonzero(np.asarray(ledger.states.tiers)[rows] & (0xFF ^ GPU))
                self._core.stats.count("erased_blocks", reason, int(held) * is_first)
                np.asarray(ledger.storable)[rows] = False
                for memory in (ledger.host, ledger.disk):
                    is_moving |= bool(np.asarray(memory.slot)[rows].any())
                    memory.drop(rows.tolist())
                yield Wait(seconds=0)
            if not is_moving:
                return found
            is_first = False
            self._let_go()
            yield Wait(seconds=_POLL_SECONDS)

    def _let_go(self) -> None:
        """End the pins of covered requests that wait in vLLM's queue."""
        ledger = self._core.ledger
        for request in sorted(self._requests, key=lambda each: each.name):
            if request.is_erased or ledger.is_erasing(request.prompt):
                self._loads.let_go(request)
                request.repeat_answer_until = 0.0

    def _covered(self) -> Iterator[Rows]:
        """The rows that the erasure covers, in pieces, for a caller that pauses between them."""
        blocks, origins = self._core.ledger.blocks, self._core.ledger.origins
        for live in blocks.where_in_pieces(blocks.ref_count, -1, _SCANNED_AT_ONCE):
            covered = live[origins.are_erasing(live)]
            for at in range(0, len(covered) or 1, _ROWS_AT_ONCE):
                rows = covered[at : at + _ROWS_AT_ONCE]
                yield rows[origins.are_erasing(rows) & (np.asarray(blocks.ref_count)[rows] > 0)]

    def _blank_host(self) -> Task[None]:
        """A free slot or a staging buffer still has the last block that was in it."""
        core, host = self._core, self._core.ledger.host
        if not core.workers.host.slots:
            return
        moving = np.zeros(0, np.int64)  # Until a copy lands, its slot does too.
        for rows in core.ledger.blocks.where_in_pieces(host.slot, -1, _SCANNED_AT_ONCE):
            moving = np.append(moving, host.unsettled(rows))
            yield Wait(seconds=0)
        while len(moving := host.unsettled(moving)):
            yield Wait(seconds=_POLL_SECONDS)
        while slots := host.slots.take_dirty(max(_BLANKED_BYTES // core.workers.slot_bytes, 1)):
            buffers = list(map(core.workers.host.buffer, slots))
            yield from ask(core.workers.leaders, "blank", buffers, seconds=np.inf)
            host.slots.give_clean(slots)
        yield from ask(core.workers.connections, "blank_staging", seconds=_CALL_SECONDS)
