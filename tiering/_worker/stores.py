"""A worker's stores, and the fences between stores, loads and the model's stream.

A *fence* is a wait that keeps two users of a device block in order (`fences.py`).
"""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from .._runtime.messages import Step, Store
from .._runtime.threads import ThreadPool
from . import fences
from .streams import Device, Event, Stream

_STEPS_KEPT = 16


class _StepStart(NamedTuple):
    step: int
    earlier_steps: Event  # Follows all the work of the steps before this one.


class _Storing:
    """A store that the worker has accepted. The first thread that needs it submits it."""

    def __init__(self, job: Store, device: Device, written: Event, refusal: str | None) -> None:
        """`written` follows the step that wrote the blocks. With a `refusal`, nothing is copied."""
        self.job = job
        self.error = refusal
        self.over = False
        self._device = device
        self._written = written
        self._done: Event | None = None
        self._submitting = threading.Lock()

    def submit(self, stream: Stream) -> Event:
        """Queue the copy, unless another thread has. Returns an event that follows the copy."""
        with self._submitting:
            if self._done is None:
                if not self.error:
                    fences.keep("store after compute", stream.wait, self._written)
                    try:
                        self._device.store(self.job.moves, stream)
                    except Exception as failure:  # A fault costs these blocks, and not the step.
                        self.error = repr(failure)
                self._done = stream.record()
            return self._done

    def finish(self, stream: Stream) -> None:
        """Block until the copy is over."""
        try:
            fences.keep("acknowledge after store", self.submit(stream).synchronize)
        except Exception as failure:
            self.error = repr(failure)
        self.over = True


class LoadFences:
    """What a load waits for before it overwrites a block: earlier steps, and that block's store.

    The loading thread waits, and not its stream. Streams share hardware queues, so one that waits
    can hold up the loads on others.
    """

    def __init__(self, earlier_steps: Event, stores: Iterable[_Storing], stream: Stream) -> None:
        self._earlier_steps = earlier_steps
        self._stream = stream
        self._stores_by_block: dict[int, list[_Storing]] = defaultdict(list)
        for store in stores:
            for block in store.job.moves.blocks:
                self._stores_by_block[block].append(store)

    def wait_for_compute(self) -> None:
        fences.keep("load after compute", self._earlier_steps.synchronize)

    def wait_for_stores(self, blocks: list[int]) -> None:
        for store in self._unfinished_stores(blocks):
            fences.keep("load after store", store.finish, self._stream)

    def being_stored(self, blocks: list[int]) -> bool:
        return bool(self._unfinished_stores(blocks))

    def _unfinished_stores(self, blocks: list[int]) -> list[_Storing]:
        """The stores that may still read any of these blocks, each once."""
        by_block = self._stores_by_block
        stores = (store for block in by_block.keys() & blocks for store in by_block[block])
        return [store for store in dict.fromkeys(stores) if not store.over]


class Stores:
    """A worker's stores. The model's thread and the channel's thread hand them in.

    The store thread submits stores one at a time. A step or a load that overwrites a block
    submits that block's store itself, on a second stream, so it waits behind no other.
    """

    def __init__(
        self,
        device: Device,
        thread: ThreadPool,
        stored: Callable[[int, str | None, float], object],
        now: Callable[[], float] = time.monotonic,
    ) -> None:
        """`stored` is called at the end of each store, with its number, error and seconds."""
        self.refusal: str | None = None
        self._device = device
        self._thread = thread
        self._stored = stored
        self._now = now
        self._background = device.new_stream()
        self._urgent = device.new_stream()
        self._lock = threading.Lock()  # Guards the fields. No copy is submitted under it.
        self._compute = device.compute()
        self._step_starts: deque[_StepStart] = deque(maxlen=_STEPS_KEPT)
        self._running: dict[int, _Storing] = {}
        self._last_from_channel = 0
        self._early: set[int] = set()  # Stores that came with a step before their own message.

    def store_from_channel(self, job: Store) -> None:
        """Accept a store that the scheduler sent directly, unless a step has brought it already.

        See `Step.overtaken`.
        """
        with self._lock:
            self._last_from_channel = job.number
            if job.number in self._early:
                self._early.remove(job.number)
                return
            try:
                self._accept(job)
            except Exception as failure:  # Without a reply, the scheduler keeps the slots pinned.
                self._stored(job.number, repr(failure), 0.0)

    def begin_step(self, step: Step, block_host: bool = False) -> LoadFences:
        """Accept a step's stores, and hold the step back until the blocks it reuses are stored.

        Call it before the step touches any block. With `block_host` the calling thread waits too,
        which is needed if something that ignores streams, such as RDMA, may write blocks.
        """
        compute = self._device.compute()
        earlier_steps = compute.record()
        with self._lock:
            self._compute = compute
            self._step_starts.append(_StepStart(step.number, earlier_steps))
            for job in step.overtaken:
                if job.number > self._last_from_channel and job.number not in self._early:
                    self._early.add(job.number)
                    self._accept(job)
            for job in step.stores:
                self._accept(job)
            before_compute = self._unfinished(step.before_compute)
            before_loads = self._unfinished(step.before_loads)
        for store in before_compute:
            done = store.submit(self._urgent)
            fences.keep("compute after store", compute.wait, done)
            if block_host:
                fences.keep("other writers after store", done.synchronize)
        return LoadFences(earlier_steps, before_loads, self._urgent)

    def refuse(self, reason: str | None) -> None:
        """Fail all later stores for this reason, or accept them again if it is None.

        When it returns, no store is running.
        """
        with self._lock:
            self.refusal = reason
            accepted = list(self._running.values())
        for store in accepted:
            fences.keep("release after store", store.finish, self._urgent)

    def _unfinished(self, numbers: list[int]) -> list[_Storing]:
        return [self._running[number] for number in numbers if number in self._running]

    def _accept(self, job: Store) -> None:
        written = self._event_after(job.written_by)
        store = _Storing(job, self._device, written, self.refusal)
        self._running[job.number] = store
        self._thread.submit(partial(self._run, store))

    def _event_after(self, step: int) -> Event:
        """The earliest known event that follows a step, so that a store can overlap later steps."""
        for start in self._step_starts:
            if start.step > step:
                return start.earlier_steps
        return self._compute.record()

    def _run(self, store: _Storing) -> None:
        began = self._now()
        store.finish(self._background)
        self._device.clear_rest(store.job.moves)
        with self._lock:
            del self._running[store.job.number]
        self._stored(store.job.number, store.error, self._now() - began)
