"""The threads that load, each with its own stream and staging buffers, and whose turn it is.

In one *turn*, a lane moves one *piece* of a load: as many blocks as its staging buffers take. A
*sample* is the time that it took to read one piece from its source.
"""

import contextlib
import math
import statistics
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import NamedTuple

from .._runtime.messages import LaneBudget
from .._runtime.runtime import all_done
from .._runtime.threads import ThreadPool
from .streams import Device, Stream

# One turn in this many goes to the oldest work, and the rest to the work with the least left.
_OLDEST_EVERY = 4
_LEAST_SAMPLES = 4
_SAMPLES_A_LANE = 16
_FRESH_SECONDS = 1.0  # After such a pause, earlier reads say little about the source.


class Lane(NamedTuple):
    first: int  # The number of the lane's first staging buffer.
    stream: Stream


@dataclass(slots=True, eq=False)
class Work:
    """Blocks that lanes take a piece at a time, in order."""

    size: int
    run: Callable[[slice, Lane], None]  # Moves one piece, and must not raise.
    # Given the most blocks that a lane can take, this says where the piece is to end.
    end_of_piece: Callable[[slice], int] = attrgetter("stop")
    taken: int = 0

    def left(self) -> int:
        return self.size - self.taken

    def cancel(self) -> None:
        self.size = 0


class Lanes:
    """One source's lanes in one worker. `threads` must be able to run all of them at once.

    Most turns go to the load with the fewest blocks left. Some go to the oldest load, so that a
    long one cannot starve. A lane with no staging buffers takes a whole load at once.
    """

    def __init__(self, threads: ThreadPool, device: Device, budget: LaneBudget) -> None:
        self.budget = budget
        self._threads = threads
        self._lock = threading.Lock()
        firsts = (budget.first + lane * budget.lane_buffers for lane in range(budget.lanes))
        self._free = [Lane(first, device.new_stream()) for first in firsts]
        self._queue: list[Work] = []
        self._turns = 0
        # By `Lane.first`: the calls that blank that lane's buffers, to be made before it reads.
        self._blankings: dict[int, list[Callable[[], None]]] = {
            lane.first: [] for lane in self._free
        }

    def add(self, work: Work) -> None:
        """Queue the work, and wake a free lane for each of its pieces."""
        piece_blocks = self.budget.lane_buffers or max(work.size, 1)
        pieces = math.ceil(work.size / piece_blocks)
        with self._lock:
            self._queue.append(work)
            woken = [self._free.pop() for _ in range(min(pieces, len(self._free)))]
        for lane in woken:
            self._queue_turn(lane)

    def blank(self, blank: Callable[[range], None]) -> Future[None]:
        """Have each lane call `blank` with its buffers, before it next reads.

        An erasure uses this to overwrite the KV that earlier loads have left in staging.
        """

        def blank_lane(first: int, done: Future[None]) -> None:
            blank(range(first, first + self.budget.lane_buffers))
            done.set_result(None)

        with self._lock:
            done = {first: Future[None]() for first in self._blankings}
            for first, blankings in self._blankings.items():
                blankings.append(partial(blank_lane, first, done[first]))
            woken = self._free
            self._free = []
        for lane in woken:
            self._queue_turn(lane)
        return all_done(list(done.values()))

    def _queue_turn(self, lane: Lane) -> None:
        self._threads.submit(partial(self._take_turn, lane))

    def _take_turn(self, lane: Lane) -> None:
        """Move one piece on this lane, and then queue its next turn or free it."""
        blankings = self._blankings[lane.first]
        while blankings:
            blank_lane = blankings.pop()
            blank_lane()
        with self._lock:
            if self._free_if_idle(lane):
                return
            if not self._queue:  # The lane has been asked to blank its buffers again meanwhile.
                self._queue_turn(lane)
                return
            work = self._next_work()
            piece = self._take_piece(work)
        if piece.start < piece.stop:
            work.run(piece, lane)
        with self._lock:
            if self._free_if_idle(lane):
                return
        self._queue_turn(lane)

    def _next_work(self) -> Work:
        self._turns += 1
        if self._turns % _OLDEST_EVERY == 0:
            return self._queue[0]
        return min(self._queue, key=Work.left)

    def _take_piece(self, work: Work) -> slice:
        """The work's next blocks, or an empty slice if the work has been cancelled."""
        start = work.taken
        size = work.size  # Read once, since another thread can cancel the work at any moment.
        most_blocks = self.budget.lane_buffers or size
        end = min(start + most_blocks, size)
        if start < end:
            end = work.end_of_piece(slice(start, end))
            work.taken = end
        return slice(start, end)

    def _free_if_idle(self, lane: Lane) -> bool:
        """Free the lane if there is nothing for it to do. Returns whether it was freed."""
        self._queue = [work for work in self._queue if work.left() > 0]
        if self._queue or self._blankings[lane.first]:
            return False
        self._free.append(lane)
        return True


class ReadTimes:
    """How one source's reads have gone lately. Its lanes write it, and any thread may read it."""

    def __init__(self, budget: LaneBudget, now: Callable[[], float]) -> None:
        self._now = now
        self._lane_buffers = budget.lane_buffers
        self._paces: deque[float] = deque(maxlen=_SAMPLES_A_LANE * budget.lanes)
        self._reading_since: dict[int, float] = {}  # By `Lane.first`.
        self._last_read = 0.0
        self._last_sample = 0.0

    @contextlib.contextmanager
    def reading(self, lane: Lane, blocks: int) -> Iterator[None]:
        """Time the read of so many blocks that the lane makes within the context."""
        began = self._now()
        self._reading_since[lane.first] = began
        try:
            yield
            # A read that fills less than half of the lane's buffers shows only the latency.
            if 2 * blocks >= self._lane_buffers:
                if began > self._last_sample + _FRESH_SECONDS:
                    self._paces.clear()
                self._last_sample = self._now()
                self._paces.append((self._last_sample - began) / blocks)
        finally:
            self._last_read = self._now()
            del self._reading_since[lane.first]

    def pace(self) -> float | None:
        """The seconds that a lane needs for a block, if there have been enough reads to tell."""
        paces = sorted(self._paces)
        if len(paces) < _LEAST_SAMPLES or self._now() > self._last_sample + _FRESH_SECONDS:
            return None
        # One hiccup of the source delays a read in every lane, so the slowest are left out:
        # one for each lane, once all the samples have been taken.
        outliers = len(paces) // _SAMPLES_A_LANE
        return statistics.fmean(paces[: len(paces) - outliers])

    def silent_since(self) -> float:
        """The time from which reads have been under way without any of them returning.

        It is infinite if no read is under way.
        """
        last_read = self._last_read
        starts = list(self._reading_since.values())  # A copy, since the lanes change the dict.
        return max(last_read, min(starts, default=math.inf))
