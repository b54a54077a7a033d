"""One worker's part of the cache. It holds the bytes, and does as the manager says."""

import operator
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

import msgspec

from .._board.notes import Purge
from .._config.memory import require_memory
from .._interfaces import Reader
from .._runtime.interpreter import this_interpreter
from .._runtime.machine import this_machine
from .._runtime.messages import CopyPath, LoadResult, Step, Weighing, WorkerInfo, WorkerPlan
from .._runtime.receipts import Flushed, Receipt
from .._runtime.rpc import Connection, Handlers
from .._runtime.runtime import Runtime
from .._runtime.waiting import with_reply
from .arena import Arena, whole_pages
from .loader import Loader
from .sharing import Shared, Sharing, borrow_arena
from .stores import Stores
from .streams import Device

_NOTICE_SECONDS = 10.0


class WorkerParts(NamedTuple):
    """What a tier gets to build its worker half from."""

    runtime: Runtime
    plan: WorkerPlan
    arena: Arena
    handlers: Handlers  # For calls from the tier's half in the scheduler.
    call_scheduler: Callable[..., Future[Any]]
    sharing: Sharing
    add_reader: Callable[[str, Reader], None]  # It does nothing if the source has no staging.


WorkerTier = Callable[[WorkerParts], object]


class CacheWorker:
    """A worker's arena, stores and loads. The model's thread and the manager's channel call it."""

    def __init__(
        self,
        runtime: Runtime,
        device: Device,
        block_bytes: int,
        tiers: Sequence[WorkerTier],
        host: str | None = None,
    ) -> None:
        """With a `host`, the scheduler may connect from another machine."""
        self._runtime = runtime
        self._device = device
        self._tiers = tiers
        self._slot_bytes = whole_pages(max(block_bytes, 1))
        self._scheduler: Connection | None = None
        self._parts: WorkerParts | None = None  # Until the manager has sent its plan.
        self._stores = Stores(
            device, runtime.thread_pool("store", 1), partial(self._call, "stored"), runtime.now
        )
        self._loader: Loader | None = None
        self._sharing = sharing = Sharing()
        self._handlers = handlers = Handlers(
            store=self._stores.store_from_channel,
            flushers_gone=sharing.flushers_gone,
            end_flushers=sharing.end_flushers,
        )
        memory = runtime.thread_pool("memory", 1)
        stopping = runtime.thread_pool("stop", 1)
        handlers.add(memory.submit, configure=self._configure, pin=device.pin)
        handlers.add(stopping.submit, stop_loads=self._stop_loads)
        self._address = runtime.listen(handlers, self._connected, host)
        runtime.on_close(self._close)

    def info(self) -> WorkerInfo:
        ray = sys.modules.get("ray")
        node = ray.get_runtime_context().get_node_id() if ray and ray.is_initialized() else None
        return WorkerInfo(
            self._address,
            self._sharing.address,
            self._slot_bytes,
            this_machine(),
            node,
            python=this_interpreter(),
        )

    def begin_step(self, step: Step, block_host: bool = False) -> None:
        # A worker that shares its leader's arena stores nothing, as the leader has the same bytes.
        if self._parts and self._parts.plan.leader:
            step = step._replace(stores=[], overtaken=[])
        waits = self._stores.begin_step(step, block_host)
        for load in step.loads:
            assert self._loader is not None
            self._loader.start(load, waits, step.number, load.refusal or self._stores.refusal)

    def finished_loads(self) -> list[LoadResult]:
        return self._loader.results() if self._loader else []

    def suspend(self, reason: str) -> None:
        """Wait for the copies under way, and fail all later ones until `resume`."""
        self._stores.refuse(reason)
        self._stop_loads()

    def resume(self) -> None:
        self._stores.refuse(None)

    def watch_weights(self, check: Callable[[], Weighing]) -> None:
        self._handlers.add(self._runtime.thread_pool("weights", 1).submit, check_weights=check)

    def doubt_weights(self) -> bool:
        """Stop all loads, and have the manager check the weights before it serves another hit.

        Blocks until the manager has taken note, and returns False if it did not answer.
        """
        self._stop_loads()
        return self.tell("doubt_weights")

    def tell(self, notice: str, *args: Any) -> bool:
        """Call a handler in the scheduler's process, and wait until it has returned.

        The result is False if it failed or did not answer in time. It is True if no scheduler has
        connected yet, although nothing is sent.
        """
        if self._scheduler is None:
            return True
        reply = self._scheduler.call(notice, *args)
        return self._runtime.wait_for(reply, _NOTICE_SECONDS) and not reply.exception()

    def flush(self, seconds: float) -> Flushed:
        """Have the manager write what is queued. Raises `RemoteError` if it has no tier for it."""
        reply = self._call("flush", float(seconds))
        if not self._runtime.wait_for(reply, with_reply(seconds)):
            return Flushed.late(seconds)
        return msgspec.convert(reply.result(), Flushed)

    def purge(self, purge: Purge, seconds: float) -> list[Receipt]:
        """Have the manager carry out a purge."""
        reply = self._call("purge", purge, float(seconds))
        if not self._runtime.wait_for(reply, with_reply(seconds)):
            return [Receipt("the engine", 0, "block", f"it has not ended in {seconds:g} s")]
        if reply.exception():
            return [Receipt("the engine", 0, "block", str(reply.exception()))]
        return msgspec.convert(reply.result(), list[Receipt])

    def _configure(self, plan: WorkerPlan) -> CopyPath:
        """Make or borrow the arena, and build the loader and the tiers' halves on it.

        The manager calls this once at start-up. The result says how this worker will copy.
        """
        runtime = self._runtime
        host = plan.host
        if plan.leader:
            arena = borrow_arena(plan.leader)
        else:
            require_memory(plan.machine_bytes, plan.made_bytes)
            arena = Arena.create(host.staging + host.slots, self._slot_bytes)
            # Check again, as engines that start together see each other only once they have arenas.
            require_memory(plan.machine_bytes, plan.made_bytes)
        self._loader = loader = Loader(runtime, self._device, host.piece_blocks)

        def add_reader(source: str, reader: Reader) -> None:
            if lanes := host.lanes.get(source):
                # Ranks that share an arena each have their own staging buffers in it, one after
                # another.
                first = lanes.first + plan.replica * lanes.lanes * lanes.lane_buffers
                loader.add_reader(source, reader, lanes._replace(first=first))

        self._parts = WorkerParts(
            runtime, plan, arena, self._handlers, self._call, self._sharing, add_reader
        )
        self._handlers.add(operator.call, read_ahead=partial(loader.read_ahead, arena.buffers))
        self._handlers.add(operator.call, blank_staging=partial(loader.blank_staging, arena.blank))
        self._handlers.add(
            runtime.thread_pool("blank", 1).submit, blank=partial(self._blank, arena)
        )
        self._sharing.offer(Shared(arena))
        for attach in self._tiers:
            attach(self._parts)
        return self._device.attach(arena, plan.copy_path, host.piece_blocks)

    def _blank(self, arena: Arena, buffers: list[int]) -> None:
        arena.blank(buffers)

    def _call(self, method: str, *args: Any) -> Future[Any]:
        assert self._scheduler is not None
        return self._scheduler.call(method, *args)

    def _stop_loads(self, last_step: int = 0) -> None:
        if self._loader:
            self._loader.stop_all(last_step)

    def _connected(self, scheduler: Connection) -> None:
        self._scheduler = scheduler

    def _close(self) -> None:
        try:
            self.suspend("the engine is shutting down")
        finally:
            self._sharing.close()
            self._handlers.clear()  # With the tiers' handlers go the arena and the open files.
            self._parts = self._loader = None
