"""Device streams that put off every operation until something waits for it."""

import contextlib
from collections import deque
from functools import partial
from typing import NamedTuple

from kvtier.tiering._worker.copy.device import TorchDevice
from kvtier.tiering._worker.streams import Inline


class Event(NamedTuple):
    stream: "LazyStream"
    position: int
    due: float

    def synchronize(self):
        if self.stream.world and not self.stream.reached(self.position):
            self.stream.world.sleep_until(self.due)
        self.reach()

    def reach(self):
        self.stream.run_to(self.position)


class LazyStream:
    def __init__(self, world=None, name=None):
        """In a world, each operation is due after a while. In some runs it then just happens."""
        self.world = world
        self._eager = world and world.random.random() < 0.6
        self._name = name
        self._queue = deque()
        self._done = 0
        self._due = 0.0

    def put(self, operation):
        self._queue.append(operation)
        if world := self.world:
            start = max(self._due, world.now) if world.blocking else world.now
            self._due = start + world.delay(self._name)
        if self._eager:
            world.at(self._due, self.record().reach)

    def record(self):
        return Event(self, self._done + len(self._queue), self._due)

    def wait(self, event):
        self._queue.append(event.reach)
        self._due = max(self._due, event.due)

    def current(self):
        return contextlib.nullcontext()

    def reached(self, position):
        return self._done >= position

    def run_to(self, position):
        while not self.reached(position):
            operation = self._queue.popleft()
            self._done += 1
            operation()
        if not self._queue:
            self._due = 0.0

    def synchronize(self):
        self.record().synchronize()

    def forget(self):
        self._done += len(self._queue)
        self._queue.clear()


class LazyDevice(TorchDevice):
    """The real copiers and their start-up check, on lazy streams."""

    def __init__(self, world, rank, surprises, groups):
        super().__init__(groups)
        self.mapped = True
        self.failing = False
        self.loads_queued = 0
        self.model = LazyStream(world, ("compute", rank))
        self._streams = [self.model]
        self._surprises = surprises
        self._new = partial(LazyStream, world, ("copy", rank))

    def compute(self):
        return self.model

    def new_stream(self):
        self._streams.append(self._new())
        return self._streams[-1]

    def store(self, moves, stream):
        self._queue(super().store, moves, stream)

    def load(self, moves, stream):
        self._queue(super().load, moves, stream)
        self.loads_queued += 1

    def synchronize(self):
        for stream in self._streams:
            stream.synchronize()

    def forget(self):
        for stream in self._streams:
            stream.forget()

    def _queue(self, copy, moves, stream):
        if self.failing:
            raise RuntimeError("the driver refused a copy")
        stream.put(partial(self._copy, copy, moves))

    def _copy(self, copy, moves):
        # Noted and not raised, since the code under test would take it for a fault and go on.
        if not self.mapped or 0 in moves.blocks:
            self._surprises.append(AssertionError("a copy touched unmapped memory or block 0"))
        copy(moves, Inline())
