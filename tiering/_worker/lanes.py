"""The threads that load, each with its own stream and staging buffers, and whose turn it is."""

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

_OLDEST_EVERY = 4  # Turns. The others go to the work with the fewest blocks left.
_LEAST_SAMPLES = 4
_SAMPLES_A_LANE = 16
_FRESH_SECONDS = 1.0  # After such a pause, earlier reads say little about the source.


class Lane(NamedTuple):
    first: int  # Of its staging buffers.
    stream: Stream


@dataclass(slots=True, eq=False)
class Work:
    """Blocks that lanes take a piece at a time, in order. `run` must not raise."""

    size: int
    run: Callable[[slice, Lane], None]
    end_of_piece: Callable[[slice], int] = attrgetter("stop")
    taken: int = 0

    def left(self) -> int:
        return self.size - self.taken

    def cancel(self) -> None:
        self.size = 0


class Lanes:
    """One source's lanes in one worker. `threads` has a thread for each.

    A short load passes a long one, and the oldest still gets a share, so that it cannot starve.
    Without buffers, a lane takes a whole load at once.
    """

    def __init__(self, threads: ThreadPool, device: Device, budget: LaneBudget) -> None:
        self.budget = budget
        self._threads = threads
        self._lock = threading.Lock()
        firsts = (budget.first + lane * budget.lane_buffers for lane in range(budget.lanes))
        self._free = [Lane(first, device.new_stream()) for first in firsts]
        self._queue: list[Work] = []
        self._turns = 0
        self._chores: dict[int, list[Callable[[], None]]] = {lane.first: [] for lane in self._free}

    def add(self, work: Work) -> None:
        pieces = -(-work.size // (self.budget.lane_buffers or work.size or 1))
        with self._lock:
            self._queue.append(work)
            woken = [self._free.pop() for _ in range(min(pieces, len(self._free)))]
        for lane in woken:
            self._threads.submit(partial(self._take_turn, lane))

    def blank(self, blank: Callable[[range], None]) -> Future[None]:
        """Have each lane call this for its buffers, before it next reads."""

        def chore(first: int, done: Future[None]) -> None:
            blank(range(first, first + self.budget.lane_buffers))
            done.set_result(None)

        with self._lock:
            done = {first: Future[None]() for first in self._chores}
            for first, chores in self._chores.items():
                chores.append(partial(chore, first, done[first]))
            woken = self._free
            self._free = []
        for lane in woken:
            self._threads.submit(partial(self._take_turn, lane))
        return all_done(list(done.values()))

    def _take_turn(self, lane: Lane) -> None:
        while chores := self._chores[lane.first]:
            chores.pop()()
        with self._lock:
            if not self._has_work(lane):
                return
            if not self._queue:  # Another chore has come.
                self._threads.submit(partial(self._take_turn, lane))
                return
            self._turns += 1
            work = (
                min(self._queue, key=Work.left) if self._turns % _OLDEST_EVERY else self._queue[0]
            )
            start = work.taken
            size = work.size
            end = min(start + (self.budget.lane_buffers or size), size)
            if start < end:  # It can be cancelled at any moment.
                work.taken = end = work.end_of_piece(slice(start, end))
        if start < end:
            work.run(slice(start, end), lane)
        with self._lock:
            if not self._has_work(lane):
                return
        self._threads.submit(partial(self._take_turn, lane))

    def _has_work(self, lane: Lane) -> bool:
        """If there is none, the lane is free again."""
        self._queue = [work for work in self._queue if work.left() > 0]
        if not (has_work := bool(self._queue or self._chores[lane.first])):
            self._free.append(lane)
        return has_work


class ReadTimes:
    """How one source's reads have gone lately. Its lanes write it, and any thread may read it."""

    def __init__(self, budget: LaneBudget, now: Callable[[], float]) -> None:
        self._now = now
        self._full = budget.lane_buffers
        self._paces: deque[float] = deque(maxlen=_SAMPLES_A_LANE * budget.lanes)
        self._reading_since: dict[int, float] = {}
        self._last_read = self._last_sample = 0.0

    @contextlib.contextmanager
    def reading(self, lane: Lane, blocks: int) -> Iterator[None]:
        began = self._now()
        self._reading_since[lane.first] = began
        try:
            yield
            if 2 * blocks >= self._full:  # A small read shows only the latency.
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
        # One hiccup of the source delays a read in every lane, so that many are left out.
        return statistics.fmean(paces[: len(paces) - len(paces) // _SAMPLES_A_LANE])

    def silent_since(self) -> float:
        """Since when reads have been under way with none returning. Infinite if there are none."""
        return max(self._last_read, min(list(self._reading_since.values()), default=math.inf))
