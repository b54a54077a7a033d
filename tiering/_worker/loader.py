"""A worker's loads: from the arena straight to the device, and from any source through staging."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .._interfaces import Reader
from .._runtime.messages import ARENA, NOWHERE, Failure, LaneBudget, Load, LoadResult, Moves, Read
from .._runtime.rpc import RemoteError
from .._runtime.runtime import Runtime, all_done
from . import fences
from .lanes import Lane, Lanes, ReadTimes, Work
from .progress import Part, Progress
from .stores import LoadFences
from .streams import Device, Event, Stream

DIRECT_LANES = 2
"""Loads from the arena that copy at once, so that one can pass another that is long or waiting."""
_QUEUED_PIECES = 4  # Enough to keep the copy engine busy while a thread waits for the interpreter.
STALL_SECONDS = 60.0

Copy = Callable[[Moves, Stream], None]
"""It copies out of the buffers, and returns when they can be reused."""


class _Source(NamedTuple):
    reader: Reader
    lanes: Lanes
    times: ReadTimes


class _Loading(NamedTuple):
    progress: Progress
    blocks: list[int]
    fences: LoadFences

    def busy(self) -> bool:
        """Whether a copy can still touch its blocks. vLLM frees them once the load is reported."""
        loading = fences.keep("report after load", bool, self.progress.copying)
        return loading or fences.keep("report after store", self.fences.being_stored, self.blocks)


class Loader:
    """One worker's loads. The model's thread starts them and takes their results.

    No load has a deadline as a whole. It fails only if nothing moves, or if it is too slow to pay.
    """

    def __init__(self, runtime: Runtime, device: Device, piece_blocks: int) -> None:
        self._runtime = runtime
        self._device = device
        self._piece_blocks = piece_blocks
        threads = runtime.thread_pool("load", DIRECT_LANES)
        self._direct = Lanes(threads, device, LaneBudget(0, DIRECT_LANES, 0))
        self._sources: dict[str, _Source] = {}
        self._active: dict[str, _Loading] = {}
        self._ahead: dict[Progress, Future[LoadResult]] = {}
        self._stopped_through = 0
        self._moved_at = 0.0  # When any load last got further.

    def add_reader(self, source: str, reader: Reader, budget: LaneBudget) -> None:
        lanes = Lanes(self._runtime.thread_pool("read", budget.lanes), self._device, budget)
        self._sources[source] = _Source(reader, lanes, ReadTimes(budget, self._runtime.now))

    def start(self, load: Load, waits: LoadFences, step: int, refusal: str | None) -> None:
        progress = Progress(load.request, self._runtime.now(), parts := list[Part]())
        self._active[load.request] = loading = _Loading(progress, load.blocks, waits)
        if refusal or step <= self._stopped_through:
            progress.end(Failure("device", detail=refusal) if refusal else Failure("stopped"))
            return
        copy = partial(self._copy, loading)
        parts += (self._plan(read, progress, copy) for read in load.reads)
        if load.direct.blocks:
            part = Part(ARENA, len(load.direct.blocks))
            move = partial(_copy_direct, load.direct, copy)
            part.work = Work(part.size, partial(self._run, progress, part, move))
            parts.append(part)
        for part in parts:
            (self._direct if part.source == ARENA else self._sources[part.source].lanes).add(
                part.work
            )

    def read_ahead(self, arena: npt.NDArray[np.uint8], read: Read) -> Future[LoadResult]:
        """Read into the arena buffers in `read.blocks`, which may be `NOWHERE`.

        The bytes go through staging, so that a read which hangs cannot write there later.
        """

        def copy(moves: Moves, stream: Stream) -> None:
            with _copying(progress):
                for target, buffer in zip(moves.blocks, moves.buffers, strict=True):
                    if target != NOWHERE and not progress.outcome:
                        arena[target] = arena[buffer]

        progress = Progress("", self._runtime.now(), parts := list[Part]())
        parts.append(self._plan(read, progress, copy))
        self._ahead[progress] = reply = Future[LoadResult]()
        self._sources[read.source].lanes.add(parts[0].work)
        return reply

    def blank_staging(self, blank: Callable[[range], None]) -> Future[None]:
        """Done when each lane has cleared its buffers, between two of its reads."""
        return all_done([source.lanes.blank(blank) for source in self._sources.values()])

    def results(self) -> list[LoadResult]:
        """Each load comes back exactly once, when no copy can touch its blocks any more."""
        results = []
        for progress in list(self._ahead):
            self._check_deadlines(progress)
            self._answer(progress)
        for loading in list(self._active.values()):
            self._check_deadlines(progress := loading.progress)
            if progress.outcome and not loading.busy():
                results.append(progress.outcome)
                del self._active[progress.request]
        return results

    def stop_all(self, last_step: int) -> None:
        """Fail every load, including those of steps up to this one that have not arrived yet.

        When it returns, none writes to the device any more. Raises `TimeoutError`.
        """
        self._stopped_through = max(self._stopped_through, last_step)
        loads = [loading.progress for loading in list(self._active.values())]
        for progress in loads:
            progress.end(Failure("stopped"))
        for progress in loads:
            fences.keep("release after load", self._wait_for_copies, progress)

    def _plan(self, read: Read, progress: Progress, copy: Copy) -> Part:
        reader, _, times = self._sources[read.source]
        part = Part(read.source, len(read.blocks), read.limit, times)
        run = partial(self._run, progress, part, partial(self._read, read, progress, part, copy))
        part.work = Work(part.size, run, partial(reader.end_of_piece, read))
        return part

    def _check_deadlines(self, progress: Progress) -> None:
        now = self._runtime.now()
        for part in () if progress.outcome else progress.parts:
            if part.times and not part.is_over and (failure := self._overdue(progress, part, now)):
                progress.fail_part(part, failure)
        if now > max(progress.started, self._moved_at) + STALL_SECONDS:
            progress.end(Failure("device", detail=f"no copy has ended in {STALL_SECONDS:g} s"))

    def _overdue(self, progress: Progress, part: Part, now: float) -> Failure | None:
        reader, lanes, times = self._sources[part.source]
        limit = part.limit
        if now > max(progress.started, times.silent_since()) + reader.stall_seconds:
            detail = f"no read has returned in {reader.stall_seconds:.3g} s"
            return Failure("unreadable", part.source, detail)
        # One read can hang while the other lanes go on.
        slowest = now - min(list(part.reading.values()), default=now)
        if slowest > STALL_SECONDS:
            return Failure("unreadable", part.source, f"a read has taken over {STALL_SECONDS:g} s")
        if limit and now > progress.started + limit.least_seconds and (pace := times.pace()):
            seconds = max(lanes.budget.seconds_for(part.size - part.finished, pace), slowest)
            if not limit.allows(seconds, 1 - part.arrived / part.size):
                return Failure("slow", part.source)
        return None

    def _answer(self, progress: Progress) -> None:
        if progress.outcome and not progress.copying and (reply := self._ahead.pop(progress, None)):
            reply.set_result(progress.outcome)

    def _wait_for_copies(self, progress: Progress) -> None:
        if not self._runtime.wait(lambda: not progress.copying, STALL_SECONDS):
            raise TimeoutError(f"a copy to the device has not ended in {STALL_SECONDS:g} s")

    def _run(
        self,
        progress: Progress,
        part: Part,
        move: Callable[[slice, Lane], bool],
        span: slice,
        lane: Lane,
    ) -> None:
        part.began = part.began or self._runtime.now()
        try:
            arrived = move(span, lane)
            self._moved_at = self._runtime.now()
            progress.finish_piece(part, span, arrived, self._moved_at)
        except Exception as error:
            progress.end(Failure("device", detail=repr(error)))
        self._answer(progress)

    def _read(
        self, read: Read, progress: Progress, part: Part, copy: Copy, span: slice, lane: Lane
    ) -> bool:
        piece = read.piece(span)
        reader, _, times = self._sources[read.source]
        part.reading[span.start] = self._runtime.now()
        try:
            with times.reading(lane, len(piece.blocks)):
                damaged = reader.read(piece, lane.first)
        except (OSError, RemoteError) as error:
            missing = isinstance(error, RemoteError) and error.kind == "missing"
            failure = Failure("missing" if missing else "unreadable", read.source, str(error))
            progress.fail_part(part, failure._replace(keys=getattr(error, "keys", ())))
            return False
        finally:
            del part.reading[span.start]
        with progress.lock:
            part.damaged += damaged
        if part.damaged:  # The rest is still read, so that one attempt finds all the damage.
            return False
        buffers = list(range(lane.first, lane.first + len(piece.blocks)))
        copy(Moves(piece.groups, piece.blocks, buffers), lane.stream)
        return True

    def _copy(self, loading: _Loading, moves: Moves, stream: Stream) -> None:
        progress = loading.progress
        began = self._runtime.now()
        loading.fences.wait_for_compute()
        progress.waited = max(progress.waited, self._runtime.now() - began)
        with _copying(progress):
            try:
                self._queue_pieces(loading, moves, stream)
            finally:
                fences.keep("reuse buffers after load", stream.record().synchronize)

    def _queue_pieces(self, loading: _Loading, moves: Moves, stream: Stream) -> None:
        """Each piece waits only for the store of the blocks that it overwrites, so that copies
        run in both directions at once."""
        queued: deque[Event] = deque()
        for number, piece in enumerate(moves.pieces(self._piece_blocks)):
            if number:
                queued.append(stream.record())
            if len(queued) >= _QUEUED_PIECES:
                queued.popleft().synchronize()
                self._moved_at = self._runtime.now()
            loading.fences.wait_for_stores(piece.blocks)
            if not loading.progress.outcome:
                self._device.load(piece, stream)


def _copy_direct(moves: Moves, copy: Copy, span: slice, lane: Lane) -> bool:
    copy(moves, lane.stream)
    return True


@contextlib.contextmanager
def _copying(progress: Progress) -> Iterator[None]:
    with progress.lock:
        progress.copying += 1
    try:
        yield
    finally:
        with progress.lock:
            progress.copying -= 1
