"""The threads that load, each with a stream and staging buffers of its own."""

import contextlib
import queue
from collections.abc import Iterator
from typing import NamedTuple

from .._runtime.runtime import ThreadPool
from .arena import Arena
from .streams import Device, Stream


class Lane(NamedTuple):
    first: int  # Of its staging buffers.
    stream: Stream


class Lanes:
    def __init__(
        self, pool: ThreadPool, device: Device, arena: Arena, first: int, count: int, buffers: int
    ) -> None:
        """`pool` has `count` threads, and each lane has `buffers` staging buffers."""
        self.pool = pool
        self.arena = arena
        self.buffers = buffers
        self._free: queue.SimpleQueue[Lane] = queue.SimpleQueue()
        for lane in range(count):
            self._free.put(Lane(first + lane * buffers, device.new_stream()))

    @contextlib.contextmanager
    def take(self) -> Iterator[Lane]:
        """On a thread of `pool` there is always a lane free."""
        lane = self._free.get_nowait()
        try:
            yield lane
        finally:
            self._free.put(lane)
