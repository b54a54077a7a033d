"""Device streams that put off every operation until something waits for it."""

from collections import deque
from functools import partial
from typing import NamedTuple

from kvtier.tiering._device import TorchDevice


class Event(NamedTuple):
    stream: "LazyStream"
    position: int

    def synchronize(self):
        self.stream.run_to(self.position)


class LazyStream:
    def __init__(self, world=None, name=None):
        """With a world, and in some runs, operations also happen by themselves after a while."""
        self._world = world if world and world.random.random() < 0.6 else None
        self._name = name
        self._queue = deque()
        self._done = 0

    def put(self, operation):
        self._queue.append(operation)
        if world := self._world:
            world.at(world.now + world.delay(self._name), self.record().synchronize)

    def record(self):
        return Event(self, self._done + len(self._queue))

    def wait(self, event):
        self._queue.append(event.synchronize)

    def run_to(self, position):
        while self._done < position:
            operation = self._queue.popleft()
            self._done += 1
            operation()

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
        self._surprises = surprises
        self._real = self.stores, self.loads
        self.stores, self.loads, self.model = (
            LazyStream(world, (name, rank)) for name in ("stores", "loads", "compute")
        )

    def compute(self):
        return self.model

    def attach(self, arena):
        lazy, self.loads = self.loads, self._real[1]
        try:
            return super().attach(arena)
        finally:
            self.loads = lazy

    def store(self, moves):
        self._queue(self.stores, moves, to_device=False)

    def load(self, moves):
        self._queue(self.loads, moves, to_device=True)
        self.loads_queued += 1

    def synchronize(self):
        for stream in (self.model, self.stores, self.loads):
            stream.synchronize()

    def forget(self):
        for stream in (self.model, self.stores, self.loads):
            stream.forget()

    def _queue(self, stream, moves, to_device):
        if self.failing:
            raise RuntimeError("the driver refused a copy")
        stream.put(partial(self._copy, moves, to_device))

    def _copy(self, moves, to_device):
        # Noted and not raised, since the code under test would take it for a fault and go on.
        if not self.mapped or 0 in moves.blocks:
            self._surprises.append(AssertionError("a copy touched unmapped memory or block 0"))
        self._copier.copy(moves, to_device)
