"""One engine's cache, put together: the ledger, its workers, and the work between them."""

import hashlib
import importlib.util
import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from ...events._endpoints import rank_endpoint
from ...events._publisher import Publisher
from ...events._types import Created
from .._config.retention import DEFAULT_RETENTION
from .._config.settings import Settings, SetupError
from .._disk.folders import stored_slots
from .._disk.restore import Vet
from .._disk.tier import DiskTier
from .._ledger.ledger import Ledger, TrackedRequest
from .._ledger.shape import Shape
from .._ledger.table import DISK, GPU, HOST
from .._peer.tier import PeerPool
from .._policy.registry import POLICIES
from .._ray.launcher import RayLink, cluster_address, require_cluster
from .._ray.supervisor import Flushers
from .._runtime.messages import WorkerInfo
from .._runtime.rpc import RemoteError
from .._runtime.runtime import Runtime
from .._runtime.stats import log
from .._runtime.tasks import Signal, Task, TaskLoop, Wait, ask
from .event_source import LedgerEvents
from .lookup import Lookups
from .offload import Offloader
from .workers import Identity, Workers
from .write_behind import WriteBehind

T = TypeVar("T")
_START_SECONDS = 600.0
_WIPE_SECONDS = _SYNC_SECONDS = 10.0
_LOSSES = ("not_flushed", "disk_refused", "too_long", "untracked")


class Engine(NamedTuple):
    """What the cache is for."""

    identity: Identity
    shape: Shape
    device_blocks: int
    infos: Sequence[WorkerInfo]
    vet: Vet = lambda extras: True


def identify(model: str, facts: dict[str, Any]) -> Identity:
    text = json.dumps(facts, sort_keys=True)
    fingerprint = hashlib.sha256(text.encode()).hexdigest()[:24]
    return Identity(model, fingerprint, json.loads(text), fingerprint)


class Cache:
    """Methods that do not say that they block are called under `tasks.lock`."""

    def __init__(self, runtime: Runtime, settings: Settings, engine: Engine) -> None:
        """Blocks until the workers are ready, but not for the disk or Ray. Raises `SetupError`."""
        self.settings, self.engine = settings, engine
        self.pool: PeerPool | None = None
        require_cluster(settings)
        self.tasks = tasks = TaskLoop(runtime)
        self.workers = Workers(tasks, engine.infos, self._handlers(), settings, engine.shape)
        # First, as it refuses sizes that this machine cannot meet.
        self._set_up(self.workers.configure(settings, *engine[:2]))
        on_disk = self.workers.disk.slots * len(settings.disk_path) if self.workers.disk else 0
        if settings.disk_path and not settings.writes_disk:
            on_disk = stored_slots(settings.disk_path, engine.identity.store)
        blocks = engine.device_blocks + self.workers.host.slots + on_disk
        self.ledger = Ledger(engine.shape, blocks, POLICIES[settings.policy](blocks), runtime.now)
        self.offloader = Offloader(self.ledger, tasks, self.workers, engine.device_blocks + 1)
        self._set_up(self.workers.prepare(self.ledger.host))
        self.on_new_weights: Callable[[], None] = lambda: None
        self.on_adapter_loaded: Callable[..., object] = lambda *_: None
        self._expiry, self._losses = Signal(), 0
        self.publisher: Publisher | None = None
        self.disk: DiskTier | None = None
        self.flushers: Flushers | None = None
        self.writer: WriteBehind | None = None
        with tasks.lock:
            if settings.disk_path:
                self.disk = DiskTier(self.ledger, tasks, self.workers, settings, engine.vet)
            if settings.writes_disk or settings.pool:
                in_threads = settings.flush == "thread" or not settings.writes_disk
                self.flushers = Flushers(tasks, self.workers, self._ray(), in_threads)
            if self.disk and self.flushers and settings.writes_disk:
                parts = self.offloader, self.disk, self.flushers
                self.writer = WriteBehind(self.ledger, tasks, self.workers, settings, parts)
            readable = self.disk if settings.reads_disk else None
            self.lookups = Lookups(self.ledger, tasks, self.workers, self.offloader, readable)
            if settings.pool:
                self.pool = PeerPool(self)
            tasks.start(self.workers.prepare_rest(self.ledger.host, tasks))
            tasks.keep_running(self._expire)

    @property
    def served_tiers(self) -> int:
        return GPU | HOST | (DISK if self.settings.reads_disk else 0)

    def announcer(self, hash_block_size: int) -> LedgerEvents:
        identity, shape = self.engine[:2]
        on_disk = self.disk.capacity if self.disk and self.settings.disk_mode == "read-write" else 0
        if self.settings.disk_mode == "read-only":
            on_disk = stored_slots(self.settings.disk_path, identity.store)
        created = Created(
            identity.model,
            identity.fingerprint,
            {"gpu": self.engine.device_blocks, "cpu": self.workers.host.slots, "disk": on_disk},
            hash_block_size,
            shape.alignment,
            shape.lookahead,
            tuple(chain.group for chain in shape.chains),
        )
        with self.tasks.lock:
            announcer = LedgerEvents(self.ledger, self.tasks.lock, self.served_tiers, created)
            announcer.tracker.start_over()
        return announcer

    def publish(self, engine_id: str, dp_rank: int, hash_block_size: int) -> None:
        """Open the native event stream, if the settings ask for it. Raises `SetupError`."""
        if not (endpoint := self.settings.events_endpoint):
            return
        source = self.announcer(hash_block_size)
        try:
            address = rank_endpoint(endpoint, dp_rank)
            self.publisher = publisher = Publisher(
                address, source, engine_id=engine_id, dp_rank=dp_rank
            )
        except OSError as error:
            raise SetupError(f"kvtier: events_endpoint={endpoint!r}: {error}") from None
        self.tasks.runtime.on_close(publisher.close)

        def wake_for_news() -> None:
            if source.tracker.feed.rows or source.tracker.feed.cleared:
                publisher.wake()

        self.tasks.after_work.append(wake_for_news)

    def end(self, tracked: TrackedRequest, output_tokens: int) -> None:
        if self.writer:  # What the disk has evicted or refused gets another chance when used.
            for rows in tracked.rows:
                self.writer.add_missing(rows + self.ledger.blocks.leaves_of(rows))
        self.ledger.end(tracked, output_tokens)
        if tracked.retention is not DEFAULT_RETENTION:
            self._expiry.ring()

    def wait_for_disk(self, seconds: float) -> bool:
        """Blocks until the disk has been read back, or has failed."""
        disk = self.disk
        return not disk or self.tasks.runtime.wait(lambda: disk.state != "opening", seconds)

    def reset(self) -> None:
        """Drop the host tier and this engine's shard. Blocks until the shard is off the drive."""
        with self.tasks.lock:
            self._forget_host()
            wiped = self.disk.wipe() if self.disk else []
        self.tasks.wake()
        done = self.tasks.runtime.wait(lambda: all(w.done() for w in wiped), _WIPE_SECONDS)
        if not done or any(outcome.exception() for outcome in wiped):
            log.error("kvtier: the disk tier is not served, but its files could not be dropped yet")

    def forget_all(self) -> None:
        """Drop the host tier, and leave the disk's files alone until a restart."""
        self._forget_host()
        if self.disk:
            self.disk.turn_off()

    def flush(self, seconds: float) -> Task[bool]:
        """True if each block cached since the last flush has reached the drive."""
        if not self.writer or not self.disk:
            raise SetupError("kvtier: there is no disk tier to write to: set disk_path")
        deadline = self.tasks.runtime.now() + seconds
        while self.disk.state != "off" and not self.writer.idle:
            if self.tasks.runtime.now() >= deadline:
                return False
            yield Wait(seconds=0.005)
        try:
            yield from ask(self.workers.leaders, "sync", seconds=max(seconds, _SYNC_SECONDS))
        except RemoteError as error:
            self.disk.set_aside("disk_error", str(error))
        totals = self.tasks.stats.totals
        before, self._losses = self._losses, sum(totals[f"dropped_blocks:{r}"] for r in _LOSSES)
        return self.disk.state == "ready" and self._losses == before

    def run(self, task: Task[T], seconds: float) -> T:
        """Block until a task is done."""
        outcome = self.tasks.submit(task)
        if not self.tasks.runtime.wait(outcome.done, seconds):
            raise TimeoutError(f"kvtier: no answer from the workers in {seconds:g} s")
        return outcome.result()

    def _set_up(self, task: Task[None]) -> None:
        try:
            return self.run(task, _START_SECONDS) if self.workers.host.slots else None
        except RemoteError as error:
            problem = str(error)
        known = problem.startswith("kvtier: ")
        raise SetupError(problem if known else f"kvtier: a worker could not start: {problem}")

    def _ray(self) -> RayLink | None:
        if self.settings.flush != "ray" and not self.settings.pool:
            return None
        if not importlib.util.find_spec("ray"):
            log.warning("kvtier: Ray is not installed, so threads will flush: pip install ray")
            return None
        ray = RayLink(cluster_address(self.settings.ray_address))
        self.tasks.runtime.on_close(ray.close)
        return ray

    def _expire(self) -> Task[None]:
        while True:
            self.ledger.expire()
            yield self._expiry.wait(max(self.ledger.next_expiry - self.tasks.runtime.now(), 1.0))

    def _forget_host(self) -> None:
        if self.pool:
            self.pool.leave()
        self.offloader.void_copies()
        self.ledger.clear(HOST)

    def _handlers(self) -> dict[str, Callable[..., Any]]:
        def stored(number: int, error: str | None) -> None:
            with self.tasks.lock:
                try:
                    self.offloader.stored(number, error)
                except Exception as bug:  # The worker does not read the reply.
                    self.tasks.stats.fault("internal", f"store {number} did not end: {bug!r}")
            self.tasks.wake()

        def weights_changed() -> None:
            with self.tasks.lock:
                self.forget_all()
                self.on_new_weights()
            self.tasks.wake()

        def flush(seconds: float) -> Future[bool]:
            return self.tasks.submit(self.flush(seconds))

        def lend(keys: list[bytes]) -> Future[Any]:
            assert self.pool is not None
            return self.tasks.submit(self.pool.server.lend(keys))

        def give_back(lease: int, damaged: list[bytes]) -> bool:
            assert self.pool is not None
            with self.tasks.lock:
                return self.pool.server.give_back(lease, damaged)

        return {
            "stored": stored,
            "weights_changed": weights_changed,
            "adapter_loaded": lambda *args: self.on_adapter_loaded(*args),
            "flush": flush,
            "lend": lend,
            "give_back": give_back,
        }
