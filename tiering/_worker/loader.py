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
from .progress import LoadPart, Progress
from .stores import LoadFences
from .streams import Device, Event, Stream

DIRECT_LANES = 2
"""Loads from the arena that copy at once, so that one can pass another that is long or waiting."""
_QUEUED_PIECES = 4  # Enough to keep the copy engine busy while a thread waits for the interpreter.
STALL_SECONDS = 60.0

Copy = Callable[[Moves, Stream], None]
"""A function that copies blocks out of arena buffers, and returns when those can be reused."""


class _SourceLanes(NamedTuple):
    """What a worker needs to read from one source."""

    reader: Reader
    lanes: Lanes
    times: ReadTimes


class _ActiveLoad(NamedTuple):
    progress: Progress
    blocks: list[int]
    fences: LoadFences

    def busy(self) -> bool:
        """Whether a copy can still touch the load's blocks, which vLLM frees at the report."""
        if fences.keep("report after load", self.progress.is_copying):
            return True
        return fences.keep("report after store", self.fences.being_stored, self.blocks)


class Loader:
    """One worker's loads. The model's thread starts them and takes their results.

    A load has no deadline as a whole. It is given up only if nothing moves, or if computing its
    tokens would be much quicker.
    """

    def __init__(self, runtime: Runtime, device: Device, piece_blocks: int) -> None:
        self._runtime = runtime
        self._device = device
        self._piece_blocks = piece_blocks
        threads = runtime.thread_pool("load", DIRECT_LANES)
        self._direct = Lanes(threads, device, LaneBudget(0, DIRECT_LANES, 0))
        self._sources: dict[str, _SourceLanes] = {}
        self._active: dict[str, _ActiveLoad] = {}
        # Each `read_ahead` under way, with its reply.
        self._ahead: dict[Progress, Future[LoadResult]] = {}
        self._stopped_through = 0  # Loads of this step and earlier ones fail as they arrive.
        self._moved_at = 0.0  # When any load last got further.

    def add_reader(self, source: str, reader: Reader, budget: LaneBudget) -> None:
        lanes = Lanes(self._runtime.thread_pool("read", budget.lanes), self._device, budget)
        self._sources[source] = _SourceLanes(reader, lanes, ReadTimes(budget, self._runtime.now))

    def start(self, load: Load, waits: LoadFences, step: int, refusal: str | None) -> None:
        """Hand a step's load to the lanes. With a `refusal`, the load fails at once."""
        parts: list[LoadPart] = []
        progress = Progress(load.request, self._runtime.now(), parts)
        loading = _ActiveLoad(progress, load.blocks, waits)
        self._active[load.request] = loading
        if refusal:
            progress.end(Failure("device", detail=refusal))
            return
        if step <= self._stopped_through:
            progress.end(Failure("stopped"))
            return
        copy = partial(self._copy, loading)
        for read in load.reads:
            parts.append(self._plan_read(read, progress, copy))
        if load.direct.blocks:
            parts.append(self._plan_direct(load.direct, progress, copy))
        # Lanes get the work only once all parts are listed, or the load could end with its first.
        for part in parts:
            lanes = self._direct if part.source == ARENA else self._sources[part.source].lanes
            lanes.add(part.work)

    def read_ahead(self, arena: npt.NDArray[np.uint8], read: Read) -> Future[LoadResult]:
        """Read blocks into the host tier, and not to the device.

        Here `read.blocks` has arena buffers, or `NOWHERE` for a block that is read only to time the
        source. The bytes go through staging, so that a read which hangs and is given up cannot
        later write to a buffer that has been reused.
        """

        def copy(moves: Moves, stream: Stream) -> None:
            with _copying(progress):
                for target, buffer in zip(moves.blocks, moves.buffers, strict=True):
                    if target != NOWHERE and not progress.outcome:
                        arena[target] = arena[buffer]

        progress = Progress("", self._runtime.now(), parts=())
        part = self._plan_read(read, progress, copy)
        progress.parts = [part]
        reply = Future[LoadResult]()
        self._ahead[progress] = reply
        self._sources[read.source].lanes.add(part.work)
        return reply

    def blank_staging(self, blank: Callable[[range], None]) -> Future[None]:
        """Have each lane clear its buffers between two reads. The future is done when all have."""
        return all_done([source.lanes.blank(blank) for source in self._sources.values()])

    def results(self) -> list[LoadResult]:
        """Take the result of each load that has ended, once no copy can touch its blocks.

        Each result is given only once. This call also fails the loads and the reads ahead that are
        past a deadline. Nothing else checks those deadlines.
        """
        results = []
        for progress in list(self._ahead):
            self._check_deadlines(progress)
            self._answer_read_ahead(progress)
        for loading in list(self._active.values()):
            progress = loading.progress
            self._check_deadlines(progress)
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

    def _plan_read(self, read: Read, progress: Progress, copy: Copy) -> LoadPart:
        source = self._sources[read.source]
        part = LoadPart(read.source, len(read.blocks), read.limit, source.times)
        move = partial(self._read, read, progress, part, copy)
        run = partial(self._run, progress, part, move)
        part.work = Work(part.size, run, partial(source.reader.end_of_piece, read))
        return part

    def _plan_direct(self, moves: Moves, progress: Progress, copy: Copy) -> LoadPart:
        part = LoadPart(ARENA, len(moves.blocks))
        move = partial(_copy_direct, moves, copy)
        part.work = Work(part.size, partial(self._run, progress, part, move))
        return part

    def _check_deadlines(self, progress: Progress) -> None:
        now = self._runtime.now()
        if progress.outcome:
            return
        for part in progress.parts:
            if part.source == ARENA or part.is_over:
                continue
            if failure := self._overdue(progress, part, now):
                progress.fail_part(part, failure)
        if now > max(progress.started, self._moved_at) + STALL_SECONDS:
            progress.end(Failure("device", detail=f"no copy has ended in {STALL_SECONDS:g} s"))

    def _overdue(self, progress: Progress, part: LoadPart, now: float) -> Failure | None:
        """Why a part that reads from a source must be given up, or None if it may go on."""
        reader, lanes, times = self._sources[part.source]
        limit = part.limit
        if now > max(progress.started, times.silent_since()) + reader.stall_seconds:
            detail = f"no read has returned in {reader.stall_seconds:.3g} s"
            return Failure("unreadable", part.source, detail)
        # One read can hang while the other lanes go on.
        slowest = now - min(list(part.reading.values()), default=now)
        if slowest > STALL_SECONDS:
            return Failure("unreadable", part.source, f"a read has taken over {STALL_SECONDS:g} s")
        if not limit or now <= progress.started + limit.least_seconds:
            return None
        pace = times.pace()
        if not pace:
            return None
        seconds_left = max(lanes.budget.seconds_for(part.size - part.finished, pace), slowest)
        share_left = 1 - part.arrived / part.size
        if limit.allows(seconds_left, share_left):
            return None
        return Failure("slow", part.source)

    def _answer_read_ahead(self, progress: Progress) -> None:
        """If this is a read ahead that has ended and no longer writes, complete its future."""
        if not progress.outcome or progress.copying:
            return
        if reply := self._ahead.pop(progress, None):
            reply.set_result(progress.outcome)

    def _wait_for_copies(self, progress: Progress) -> None:
        if not self._runtime.wait(lambda: not progress.copying, STALL_SECONDS):
            raise TimeoutError(f"a copy to the device has not ended in {STALL_SECONDS:g} s")

    def _run(
        self,
        progress: Progress,
        part: LoadPart,
        move: Callable[[slice, Lane], bool],
        span: slice,
        lane: Lane,
    ) -> None:
        """Move one piece on a lane's thread. `move` returns whether the piece arrived."""
        if not part.began:
            part.began = self._runtime.now()
        try:
            arrived = move(span, lane)
            self._moved_at = self._runtime.now()
            progress.finish_piece(part, span, arrived, self._moved_at)
        except Exception as error:
            progress.end(Failure("device", detail=repr(error)))
        self._answer_read_ahead(progress)

    def _read(
        self, read: Read, progress: Progress, part: LoadPart, copy: Copy, span: slice, lane: Lane
    ) -> bool:
        """Read a piece into the lane's buffers, and copy it on. Returns whether it arrived."""
        piece = read.piece(span)
        reader, _, times = self._sources[read.source]
        part.reading[span.start] = self._runtime.now()
        try:
            with times.reading(lane, len(piece.blocks)):
                damaged = reader.read(piece, lane.first)
        except (OSError, RemoteError) as error:
            progress.fail_part(part, _read_failure(read.source, error))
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

    def _copy(self, loading: _ActiveLoad, moves: Moves, stream: Stream) -> None:
        """Copy arena buffers to the device, and return when the copies are over."""
        progress = loading.progress
        began = self._runtime.now()
        loading.fences.wait_for_compute()
        progress.waited = max(progress.waited, self._runtime.now() - began)
        with _copying(progress):
            try:
                self._queue_pieces(loading, moves, stream)
            finally:
                fences.keep("reuse buffers after load", stream.record().synchronize)

    def _queue_pieces(self, loading: _ActiveLoad, moves: Moves, stream: Stream) -> None:
        """Queue copies to the device, with at most `_QUEUED_PIECES` of them on the stream at once.

        Each piece waits only for the stores of the blocks that it overwrites, so that copies run in
        both directions at once.
        """
        queued: deque[Event] = deque()
        for number, piece in enumerate(moves.pieces(self._piece_blocks)):
            if number > 0:  # This event follows the piece before.
                queued.append(stream.record())
            if len(queued) >= _QUEUED_PIECES:
                queued.popleft().synchronize()
                self._moved_at = self._runtime.now()
            loading.fences.wait_for_stores(piece.blocks)
            if not loading.progress.outcome:
                self._device.load(piece, stream)


def _read_failure(source: str, error: OSError | RemoteError) -> Failure:
    keys = getattr(error, "keys", ())
    if isinstance(error, RemoteError) and error.kind == "missing":
        return Failure("missing", source, str(error), keys)
    return Failure("unreadable", source, str(error), keys)


def _copy_direct(moves: Moves, copy: Copy, span: slice, lane: Lane) -> bool:
    """Copy blocks that are in the arena already. A direct lane's `span` is always all of them."""
    copy(moves, lane.stream)
    return True


@contextlib.contextmanager
def _copying(progress: Progress) -> Iterator[None]:
    """Count this lane in `progress.copying` within the context."""
    with progress.lock:
        progress.copying += 1
    try:
        yield
    finally:
        with progress.lock:
            progress.copying -= 1
