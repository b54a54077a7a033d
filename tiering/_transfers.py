"""The order of device copies: the fences between the model's stream and kvtier's two."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import Protocol

from ._arena import Arena
from ._jobs import Moves, Step, Store
from ._runtime import Pool

_MARKS_KEPT = 16


class Event(Protocol):
    def synchronize(self) -> None: ...


class Stream(Protocol):
    def record(self) -> Event: ...

    def wait(self, event: Event) -> None:
        """Hold back the stream's later work, and not the caller."""


class Inline:
    """A stream on the CPU: work is done when its call returns, so there is nothing to wait for."""

    def record(self) -> "Inline":
        return self

    def wait(self, event: Event) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def current(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class Device(Protocol):
    """A worker's cache tensors, and the streams that copy them."""

    @property
    def stores(self) -> Stream: ...

    @property
    def loads(self) -> Stream: ...

    def compute(self) -> Stream:
        """The model's stream. Call it on the model's thread."""

    def attach(self, arena: Arena) -> str:
        """Choose how to copy, and name the choice. It may overwrite the arena's first two rows."""

    def pin(self, start: int, end: int) -> None:
        """Ready these rows of the arena."""

    def store(self, moves: Moves) -> None:
        """Queue a copy to the arena on `stores`."""

    def load(self, moves: Moves) -> None:
        """Queue a copy from the arena on `loads`."""


class Transfers:
    def __init__(
        self, device: Device, watcher: Pool, stored: Callable[[int, str | None], object]
    ) -> None:
        """`stored` is told each store's number when it is over, and what went wrong."""
        self.refusal: str | None = None
        self._device = device
        self._watcher = watcher
        self._stored = stored
        self._lock = threading.Lock()
        self._compute = device.compute()
        # A step's number, and an event that follows all work of the steps before it.
        self._marks: deque[tuple[int, Event]] = deque(maxlen=_MARKS_KEPT)
        self._running: dict[int, Event] = {}
        self._last_from_channel = 0
        self._early: set[int] = set()

    def store_from_channel(self, job: Store) -> None:
        with self._lock:
            self._last_from_channel = job.number
            if job.number in self._early:
                self._early.remove(job.number)
            else:
                self._start(job)

    def begin_step(self, step: Step, block_host: bool = False) -> None:
        """Call it before the step touches any block.

        `block_host` is for when something that ignores streams, such as RDMA, may write blocks too.
        """
        with self._lock:
            self._compute = compute = self._device.compute()
            self._marks.append((step.number, earlier_steps := compute.record()))
            for job in step.hurried:
                if job.number > self._last_from_channel and job.number not in self._early:
                    self._early.add(job.number)
                    self._start(job)
            for job in step.stores:
                self._start(job)
            for event in self._events(step.before_compute):
                compute.wait(event)  # fence: compute after store
                if block_host:
                    event.synchronize()  # fence: other writers after store
            if step.loads:
                self._device.loads.wait(earlier_steps)  # fence: load after compute
                for event in self._events(step.before_loads):
                    self._device.loads.wait(event)  # fence: load after store

    def refuse(self, reason: str | None) -> None:
        """Fail stores from now on, or with None accept them again. None is running on return."""
        with self._lock:
            self.refusal = reason
            self._device.stores.record().synchronize()  # fence: release after store

    def _events(self, numbers: list[int]) -> list[Event]:
        return [event for number in numbers if (event := self._running.get(number))]

    def _start(self, job: Store) -> None:
        error, stream = self.refusal, self._device.stores
        if not error:
            # Not the newest mark: the store can overlap steps that came after its blocks' writer.
            marks = (event for step, event in self._marks if step > job.written_by)
            stream.wait(next(marks, None) or self._compute.record())  # fence: store after compute
            try:
                self._device.store(job.moves)
            except Exception as failure:  # It must cost these blocks, and not the step.
                error = repr(failure)
        self._running[job.number] = done = stream.record()
        self._watcher.submit(lambda: self._finish(job.number, done, error))

    def _finish(self, number: int, done: Event, error: str | None) -> None:
        try:
            done.synchronize()  # fence: acknowledge after store
        except RuntimeError as failure:
            error = str(failure)
        with self._lock:
            del self._running[number]
        self._stored(number, error)
