"""The threads that load, each with a stream and staging rows of its own."""

import contextlib
import queue
from collections.abc import Iterator
from typing import NamedTuple

from ._arena import Arena
from ._runtime import Pool
from ._streams import Device, Stream


class Lane(NamedTuple):
    first: int  # Of its staging rows.
    stream: Stream


class Lanes:
    def __init__(
        self, pool: Pool, device: Device, arena: Arena, first: int, count: int, rows: int
    ) -> None:
        """`pool` has `count` threads, and each lane has `rows` staging rows."""
        self.pool = pool
        self.arena = arena
        self.rows = rows
        self._free: queue.SimpleQueue[Lane] = queue.SimpleQueue()
        for lane in range(count):
            self._free.put(Lane(first + lane * rows, device.new_stream()))

    @contextlib.contextmanager
    def take(self) -> Iterator[Lane]:
        """On a thread of `pool` there is always a lane free."""
        lane = self._free.get_nowait()
        try:
            yield lane
        finally:
            self._free.put(lane)
