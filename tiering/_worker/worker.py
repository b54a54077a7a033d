"""One worker's part of the cache. It holds the bytes and does as the ledger says."""

import os
import socket
import sys
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .._config.budget import DiskBudget, HostBudget
from .._config.preflight import require_disk, require_memory
from .._disk.shard import Shard, ShardPlan
from .._peer.reader import Fetcher
from .._runtime.messages import LoadResult, Moves, Step, Store, WorkerInfo, Write
from .._runtime.rpc import Address, Connection, Handlers
from .._runtime.runtime import Runtime, ThreadPool
from .arena import Arena, whole_pages
from .lanes import Lanes
from .loader import HOST_LANES, Loader
from .sharing import Shared, Sharing, borrow_arena, fits
from .stores import Transfers
from .streams import CopyPath, Device

WRITERS_PER_DRIVE = 4
_NOTICE_SECONDS = 10.0
_SHARD_CALLS = "claim shards view grow wipe sync scan restore forget_scan why_cold release"


class RankPlan(NamedTuple):
    host: HostBudget
    machine_bytes: int  # Of all this engine's arenas on the worker's machine.
    leader: Address | None  # The worker whose arena and files this one shares.
    seat: int  # Its place among those who share them.
    shard: ShardPlan | None
    writes: bool
    copy_path: str


class Parts(NamedTuple):
    arena: Arena
    shard: Shard | None
    writers: ThreadPool | None
    loader: Loader


class CacheWorker:
    def __init__(
        self, runtime: Runtime, device: Device, block_bytes: int, host: str | None = None
    ) -> None:
        """With a `host`, the ledger may connect from another machine."""
        self.parts: Parts | None = None
        self._runtime = runtime
        self._device = device
        self._slot_bytes = whole_pages(max(block_bytes, 1))
        self._ledger: Connection | None = None
        self._follows = False
        self._transfers = Transfers(device, runtime.thread_pool("store", 1), self._stored)
        self._sharing = Sharing()
        self._address = runtime.listen(self._handlers(), self._linked, host)
        runtime.on_close(self._close)
        runtime.on_close(partial(self.hands_off, "the engine is shutting down"))

    def info(self) -> WorkerInfo:
        ray = sys.modules.get("ray")
        node = ray.get_runtime_context().get_node_id() if ray and ray.is_initialized() else None
        return WorkerInfo(self._address, self._sharing.address, self._slot_bytes, _machine(), node)

    def begin_step(self, step: Step, block_host: bool = False) -> None:
        if self._follows:  # Its leader copies the same bytes, and only leaders are waited for.
            step = step._replace(stores=[], overtaken=[])
        fences = self._transfers.begin_step(step, block_host)
        for load in step.loads:
            assert self.parts is not None
            refusal = load.refusal or self._transfers.refusal
            self.parts.loader.start(load, fences, step.number, refusal)

    def finished_loads(self) -> list[LoadResult]:
        return self.parts.loader.results() if self.parts else []

    def hands_off(self, reason: str | None) -> None:
        """Stop touching the device's cache, or with None go on."""
        self._transfers.refuse(reason)
        if reason:
            self._stop_loads()

    def weights_changed(self) -> bool:
        """Returns once the ledger has forgotten all KV, or False if it did not answer."""
        self._stop_loads()
        return self.tell("weights_changed")

    def tell(self, notice: str, *args: Any) -> bool:
        """Returns once the scheduler's side has acted on it, or False if it did not answer."""
        if self._ledger is None:
            return True
        reply = self._ledger.call(notice, *args)
        return self._runtime.wait(reply.done, _NOTICE_SECONDS) and not reply.exception()

    def wait_until_stored(self, seconds: float) -> bool:
        assert self._ledger is not None
        reply = self._ledger.call("flush", seconds)
        return self._runtime.wait(reply.done, 2 * seconds + _NOTICE_SECONDS) and reply.result()

    def _handlers(self) -> Handlers:
        memory, disk = self._runtime.thread_pool("memory", 1), self._runtime.thread_pool("disk", 1)

        def on(pool: ThreadPool, method: Callable[..., Any]) -> Callable[..., Future[Any]]:
            return lambda *args: pool.submit(partial(method, *args))

        return {
            "configure": on(memory, self._configure),
            "prepare": on(memory, self._device.pin),
            "stop_loads": on(self._runtime.thread_pool("stop", 1), self._stop_loads),
            "store": self._store,
            "write": self._write,
            "meet_actor": self._meet_actor,
            "flushers_gone": self._sharing.flushers_gone,
            "end_flushers": self._sharing.end_flushers,
            **{name: on(disk, partial(self._on_shard, name)) for name in _SHARD_CALLS.split()},
        }

    def _configure(self, fields: list[Any]) -> CopyPath:
        plan = RankPlan(*fields)
        host, shard, writers = HostBudget(*plan.host), None, None
        if plan.leader:
            self._follows = True
            arena = borrow_arena(Address(*plan.leader))
        else:
            require_memory(plan.machine_bytes)
            arena = Arena.create(host.staging + host.slots, self._slot_bytes)
        if plan.shard:
            where = ShardPlan(*plan.shard)
            where = where._replace(budget=DiskBudget(*where.budget))
            for root in () if plan.leader else where.roots:
                require_disk(Path(root), where.budget.size if plan.writes else None)
            shard = Shard(where)
            if plan.writes:
                writers = self._runtime.thread_pool("write", WRITERS_PER_DRIVE * len(where.roots))
        self.parts = Parts(arena, shard, writers, self._new_loader(arena, shard, host, plan.seat))
        self._sharing.offer(Shared(arena, None))
        return self._device.attach(arena, plan.copy_path, host.piece_blocks)

    def _new_loader(self, arena: Arena, shard: Shard | None, host: HostBudget, seat: int) -> Loader:
        runtime, device, reading = self._runtime, self._device, None

        def lanes(name: str, first: int, count: int, buffers: int) -> Lanes:
            return Lanes(runtime.thread_pool(name, count), device, arena, first, count, buffers)

        if host.lanes:
            reading = lanes(
                "read", seat * host.lanes * host.lane_buffers, host.lanes, host.lane_buffers
            )
        copying = lanes("load", 0, HOST_LANES, 0)
        loader = Loader(runtime, device, host.piece_blocks, copying, reading, shard)
        if host.fetch_lanes:
            first = host.staging - (seat + 1) * host.fetch_lanes * host.fetch_buffers
            fetching = lanes("read", first, host.fetch_lanes, host.fetch_buffers)
            loader.fetcher = Fetcher(runtime, fetching)
        return loader

    def _on_shard(self, name: str, *args: Any) -> Any:
        assert self.parts is not None and self.parts.shard is not None
        shard = self.parts.shard
        before = shard.store
        try:
            return getattr(shard, name)(*args)
        finally:
            if shard.store is not before:
                lends = self.parts.loader.fetcher and fits(shard.store)
                store = shard.store if shard.writable or lends else None
                self._sharing.offer(Shared(self.parts.arena, store))

    def _store(self, number: int, written_by: int, moves: list[list[int]]) -> None:
        self._transfers.store_from_channel(Store(number, written_by, Moves(*moves)))

    def _stored(self, number: int, error: str | None) -> None:
        if self._ledger:
            self._ledger.call("stored", number, error)

    def _write(self, job: list[Any]) -> Future[None]:
        parts = self.parts
        if not (parts and parts.writers and parts.shard and (store := parts.shard.store)):
            raise OSError("the disk store is closed")
        return parts.writers.submit(partial(store.write, parts.arena.buffers, Write(*job)))

    def _meet_actor(self, address: list[Any], rank: int) -> None:
        assert self.parts and self.parts.loader.fetcher and self._ledger
        self.parts.loader.fetcher.meet(self._ledger, address, rank)

    def _stop_loads(self, last_step: int = 0) -> None:
        if self.parts:
            self.parts.loader.stop_all(last_step)

    def _linked(self, ledger: Connection) -> None:
        self._ledger = ledger

    def _close(self) -> None:
        self._sharing.close()
        if self.parts and self.parts.shard:
            self.parts.shard.release()
        self.parts = None


def _machine() -> str:
    """Abstract sockets, which carry the arena, reach as far as the network namespace."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.stat('/proc/self/ns/net').st_ino}"
