"""A worker's stores, and the fences between stores, loads and the model's stream."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial

from .._runtime.messages import Step, Store
from .._runtime.threads import ThreadPool
from . import fences
from .streams import Device, Event, Stream

_STEPS_KEPT = 16


class _Storing:
    """A store that the worker has accepted. The first thread that needs it submits it."""

    def __init__(self, job: Store, device: Device, written: Event, refusal: str | None) -> None:
        self.job = job
        self.error = refusal
        self.over = False
        self._device = device
        self._written = written
        self._done: Event | None = None
        self._submitting = threading.Lock()

    def submit(self, stream: Stream) -> Event:
        """Gives an event that follows the copy."""
        with self._submitting:
            if self._done is None:
                if not self.error:
                    fences.keep("store after compute", stream.wait, self._written)
                    try:
                        self._device.store(self.job.moves, stream)
                    except Exception as failure:  # It must cost these blocks, and not the step.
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
    """What a step's loads wait for before they write a block. Each waits only for its own blocks.

    The loading thread waits, and not its stream. Streams share hardware queues, so one that waits
    can hold up the loads on others.
    """

    def __init__(self, earlier_steps: Event, stores: Iterable[_Storing], stream: Stream) -> None:
        self._earlier_steps = earlier_steps
        self._stream = stream
        self._readers: dict[int, list[_Storing]] = defaultdict(list)
        for store in stores:
            for block in store.job.moves.blocks:
                self._readers[block].append(store)

    def wait_for_compute(self) -> None:
        fences.keep("load after compute", self._earlier_steps.synchronize)

    def wait_for_stores(self, blocks: list[int]) -> None:
        for store in self._reading(blocks):
            fences.keep("load after store", store.finish, self._stream)

    def being_stored(self, blocks: list[int]) -> bool:
        return bool(self._reading(blocks))

    def _reading(self, blocks: list[int]) -> list[_Storing]:
        stores = (
            store for block in self._readers.keys() & blocks for store in self._readers[block]
        )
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
        """`stored` is told each store's number when it is over, what went wrong, and its time."""
        self.refusal: str | None = None
        self._device = device
        self._thread = thread
        self._stored = stored
        self._now = now
        self._background = device.new_stream()
        self._urgent = device.new_stream()
        self._lock = threading.Lock()  # For the fields. No copy is submitted under it.
        self._compute = device.compute()
        # A step's number, and an event that follows all work of the steps before it.
        self._step_starts: deque[tuple[int, Event]] = deque(maxlen=_STEPS_KEPT)
        self._running: dict[int, _Storing] = {}
        self._last_from_channel = 0
        self._early: set[int] = set()  # Stores that came with a step before their own message.

    def store_from_channel(self, job: Store) -> None:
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
        """Call it before the step touches any block.

        `block_host` is for when something that ignores streams, such as RDMA, may write blocks too.
        """
        compute = self._device.compute()
        earlier_steps = compute.record()
        with self._lock:
            self._compute = compute
            self._step_starts.append((step.number, earlier_steps))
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
        return [store for number in numbers if (store := self._running.get(number))]

    def _accept(self, job: Store) -> None:
        # Not the newest step: the store can overlap steps that came after its blocks' writer.
        starts = (event for step, event in self._step_starts if step > job.written_by)
        written = next(starts, None) or self._compute.record()
        self._running[job.number] = store = _Storing(job, self._device, written, self.refusal)
        self._thread.submit(partial(self._run, store))

    def _run(self, store: _Storing) -> None:
        began = self._now()
        store.finish(self._background)
        self._device.clear_rest(store.job.moves)
        with self._lock:
            del self._running[store.job.number]
        self._stored(store.job.number, store.error, self._now() - began)
