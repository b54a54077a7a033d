"""The threads that load, each with a stream and staging buffers of its own."""

import contextlib
import math
import queue
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._runtime.messages import LaneBudget
from .._runtime.runtime import ThreadPool
from .streams import Device, Stream


class Lane(NamedTuple):
    first: int  # Of its staging buffers.
    stream: Stream


class Lanes:
    """One source's lanes in one worker. `threads` has a thread for each."""

    def __init__(self, threads: ThreadPool, device: Device, budget: LaneBudget) -> None:
        self.threads, self.budget = threads, budget
        self._free: queue.SimpleQueue[Lane] = queue.SimpleQueue()
        for lane in range(budget.lanes):
            self._free.put(Lane(budget.first + lane * budget.lane_buffers, device.new_stream()))
        self._reading_since: dict[int, float] = {}
        self._last_read = 0.0

    @contextlib.contextmanager
    def take(self) -> Iterator[Lane]:
        """On one of `threads` there is always a lane free."""
        lane = self._free.get_nowait()
        try:
            yield lane
        finally:
            self._free.put(lane)

    @contextlib.contextmanager
    def reading(self, lane: Lane, now: Callable[[], float]) -> Iterator[None]:
        self._reading_since[lane.first] = now()
        try:
            yield
        finally:
            self._last_read = now()
            del self._reading_since[lane.first]

    def silent_since(self) -> float:
        """Since when reads have been under way with none returning. Infinite if there are none."""
        return max(self._last_read, min(list(self._reading_since.values()), default=math.inf))
