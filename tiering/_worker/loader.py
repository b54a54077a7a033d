"""A worker's loads: from the arena straight to the device, and from any source through staging."""

import math
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from .._interfaces import Reader
from .._runtime.messages import Failure, LaneBudget, Load, LoadResult, Moves, Read
from .._runtime.rpc import RemoteError
from .._runtime.runtime import Runtime
from . import fences
from .lanes import Lanes
from .stores import LoadFences
from .streams import Device, Event, Stream

DIRECT_LANES = 2
"""Loads from the arena that copy at once, so that one can pass another that is long or waiting."""
_QUEUED_PIECES = 4  # Enough to keep the copy engine busy while a thread waits for the interpreter.
LONGEST_SECONDS = 60.0


@dataclass(slots=True, eq=False)
class _Reading:
    """The part of a load that comes from one source. Its `_Progress`'s lock guards it."""

    source: str
    reader: Reader
    lanes: Lanes
    pieces: list[Read]
    unread: int
    seconds: float
    damaged: list[bytes] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class _Progress:
    """A load under way. The model's thread and the lanes share it."""

    request: str
    blocks: list[int]
    fences: LoadFences
    started: float
    readings: list[_Reading]
    parts: int
    lock: threading.Lock = field(default_factory=threading.Lock)
    outcome: LoadResult | None = None  # Once it is set, no more copies are queued.
    copying: int = 0  # Its parts that may have copies on a stream.

    def busy(self) -> bool:
        """Whether a copy can still touch its blocks. vLLM frees them once the load is reported."""
        loading = fences.keep("report after load", bool, self.copying)
        return loading or fences.keep("report after store", self.fences.being_stored, self.blocks)

    def end(self, failure: Failure | None = None) -> None:
        with self.lock:
            if not self.outcome:
                damaged = (Failure("damaged", r.source, keys=[*r.damaged]) for r in self.readings)
                failures = [each for each in damaged if each.keys] + ([failure] if failure else [])
                self.outcome = LoadResult(self.request, failures)


class Loader:
    """One worker's loads. The model's thread starts them and takes their results."""

    def __init__(
        self, runtime: Runtime, device: Device, piece_blocks: int, buffer_bytes: int
    ) -> None:
        self._runtime, self._device = runtime, device
        self._piece_blocks, self._buffer_bytes = piece_blocks, buffer_bytes
        threads = runtime.thread_pool("load", DIRECT_LANES)
        self._direct = Lanes(threads, device, LaneBudget(0, DIRECT_LANES, 0))
        self._sources: dict[str, tuple[Reader, Lanes]] = {}
        self._active: dict[str, _Progress] = {}
        self._stopped_through = 0

    def add_reader(self, source: str, reader: Reader, budget: LaneBudget) -> None:
        threads = self._runtime.thread_pool("read", budget.lanes)
        self._sources[source] = reader, Lanes(threads, self._device, budget)

    def start(self, load: Load, waits: LoadFences, step: int, refusal: str | None) -> None:
        readings = list(map(self._plan, load.reads))
        parts = sum(reading.unread for reading in readings) + bool(load.direct.blocks)
        progress = _Progress(load.request, load.blocks, waits, self._runtime.now(), readings, parts)
        self._active[load.request] = progress
        if refusal or step <= self._stopped_through:
            progress.end(Failure("device", detail=refusal) if refusal else Failure("stopped"))
            return
        for reading in readings:
            # Loads go in order. If they took turns, a burst would miss all its deadlines together.
            for piece in reading.pieces:
                read = partial(self._read, piece, reading, progress)
                reading.lanes.threads.submit(partial(self._run, progress, read))
        if load.direct.blocks:
            copy = partial(self._copy_direct, load.direct, progress)
            self._direct.threads.submit(partial(self._run, progress, copy))

    def results(self) -> list[LoadResult]:
        """Each load comes back exactly once, when no copy can touch its blocks any more."""
        results = []
        for progress in list(self._active.values()):
            if not progress.outcome and (failure := self._overdue(progress)):
                progress.end(failure)
            if progress.outcome and not progress.busy():
                results.append(progress.outcome)
                del self._active[progress.request]
        return results

    def stop_all(self, last_step: int) -> None:
        """Fail every load, including those of steps up to this one that have not arrived yet.

        When it returns, none writes to the device any more. Raises `TimeoutError`.
        """
        self._stopped_through = max(self._stopped_through, last_step)
        loads = list(self._active.values())
        for progress in loads:
            progress.end(Failure("stopped"))
        for progress in loads:
            fences.keep("release after load", self._wait_for_copies, progress)

    def _plan(self, read: Read) -> _Reading:
        reader, lanes = self._sources[read.source]
        pieces = list(read.pieces(lanes.budget.lane_buffers))
        seconds = reader.seconds_for(len(read.blocks) * self._buffer_bytes)
        return _Reading(read.source, reader, lanes, pieces, len(pieces), seconds)

    def _overdue(self, progress: _Progress) -> Failure | None:
        now, longest = self._runtime.now(), LONGEST_SECONDS
        for reading in progress.readings:
            stall = reading.reader.stall_seconds
            if reading.unread and now > max(progress.started, reading.lanes.silent_since()) + stall:
                return Failure("unreadable", reading.source, f"no read has returned in {stall:g} s")
            if reading.unread and now > progress.started + reading.seconds:
                return Failure("unreadable", reading.source, "it was too slow")
            longest += reading.seconds if reading.seconds < math.inf else 0
        if now > progress.started + longest:
            return Failure("device", detail=f"a load took over {longest:g} s")
        return None

    def _wait_for_copies(self, progress: _Progress) -> None:
        if not self._runtime.wait(lambda: not progress.copying, LONGEST_SECONDS):
            raise TimeoutError(f"a copy to the device has not ended in {LONGEST_SECONDS:g} s")

    def _run(self, progress: _Progress, part: Callable[[], None]) -> None:
        try:
            if not progress.outcome:
                part()
        except Exception as error:
            progress.end(Failure("device", detail=repr(error)))
        with progress.lock:
            progress.parts -= 1
            last = not progress.parts
        if last:
            progress.end()

    def _read(self, piece: Read, reading: _Reading, progress: _Progress) -> None:
        with reading.lanes.take() as lane:
            seconds = max(progress.started + reading.seconds - self._runtime.now(), 0.0)
            try:
                with reading.lanes.reading(lane, self._runtime.now):
                    damaged = reading.reader.read(piece, lane.first, seconds)
            except (OSError, RemoteError) as error:
                missing = isinstance(error, RemoteError) and error.kind == "missing"
                progress.end(
                    Failure("missing" if missing else "unreadable", piece.source, str(error))
                )
                return
            with progress.lock:
                reading.unread -= 1
                reading.damaged += damaged
            # The rest is still read after damage, so that one attempt finds all of it.
            if not reading.damaged:
                buffers = list(range(lane.first, lane.first + len(piece.blocks)))
                self._copy(Moves(piece.groups, piece.blocks, buffers), lane.stream, progress)

    def _copy_direct(self, moves: Moves, progress: _Progress) -> None:
        with self._direct.take() as lane:
            self._copy(moves, lane.stream, progress)

    def _copy(self, moves: Moves, stream: Stream, progress: _Progress) -> None:
        """When it returns the copies are over, so their buffers can be reused."""
        progress.fences.wait_for_compute()
        with progress.lock:
            progress.copying += 1
        try:
            try:
                self._queue_pieces(moves, stream, progress)
            finally:
                fences.keep("reuse buffers after load", stream.record().synchronize)
        finally:
            with progress.lock:
                progress.copying -= 1

    def _queue_pieces(self, moves: Moves, stream: Stream, progress: _Progress) -> None:
        """Each piece waits only for the store of the blocks that it overwrites, so that copies
        run in both directions at once."""
        queued: deque[Event] = deque()
        for number, piece in enumerate(moves.pieces(self._piece_blocks)):
            if number:
                queued.append(stream.record())
            if len(queued) >= _QUEUED_PIECES:
                queued.popleft().synchronize()
            progress.fences.wait_for_stores(piece.blocks)
            if not progress.outcome:
                self._device.load(piece, stream)
