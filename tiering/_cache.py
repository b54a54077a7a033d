"""One engine's cache, put together: the ledger, its workers, and the work between them."""

import hashlib
import importlib.util
import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from ..events._endpoints import rank_endpoint
from ..events._publisher import Publisher
from ..events._types import Created
from ._announcer import Announcer
from ._blocks import DISK, GPU, HOST
from ._channel import RemoteError
from ._clerk import Clerk, Signal, Task, Wait, ask
from ._disk_tier import DiskTier
from ._flushers import Flushers
from ._folders import stored_slots
from ._jobs import Hello
from ._ledger import Ledger, Visit
from ._lookups import Lookups
from ._offload import Offloader
from ._policies import POLICIES
from ._pool.pool import PeerPool
from ._ray_link import RayLink, cluster_address, require_cluster
from ._restore import Vet
from ._retention import DEFAULT_RETENTION
from ._runtime import Runtime
from ._settings import Settings, SetupError
from ._shape import Shape
from ._stats import log
from ._workers import Identity, Workers
from ._write_behind import WriteBehind

T = TypeVar("T")
_START_SECONDS = 600.0
_WIPE_SECONDS = _SYNC_SECONDS = 10.0
_LOSSES = ("not_flushed", "disk_refused", "too_long", "untracked")


class Engine(NamedTuple):
    """What the cache is for."""

    identity: Identity
    shape: Shape
    device_blocks: int
    hellos: Sequence[Hello]
    vet: Vet = lambda extras: True


def identify(model: str, facts: dict[str, Any]) -> Identity:
    text = json.dumps(facts, sort_keys=True)
    fingerprint = hashlib.sha256(text.encode()).hexdigest()[:24]
    return Identity(model, fingerprint, json.loads(text), fingerprint)


class Cache:
    """Methods that do not say that they block are called under `clerk.lock`."""

    def __init__(self, runtime: Runtime, settings: Settings, engine: Engine) -> None:
        """Blocks until the workers are ready, but not for the disk or Ray. Raises `SetupError`."""
        self.settings, self.engine = settings, engine
        self.pool: PeerPool | None = None
        require_cluster(settings)
        self.clerk = clerk = Clerk(runtime)
        self.workers = Workers(clerk, engine.hellos, self._handlers(), settings, engine.shape)
        # First, as it refuses sizes that this machine cannot meet.
        self._set_up(self.workers.configure(settings, *engine[:2]))
        on_disk = self.workers.disk.slots * len(settings.disk_path) if self.workers.disk else 0
        if settings.disk_path and not settings.writes_disk:
            on_disk = stored_slots(settings.disk_path, engine.identity.store)
        blocks = engine.device_blocks + self.workers.host.slots + on_disk
        self.ledger = Ledger(engine.shape, blocks, POLICIES[settings.policy](blocks), runtime.now)
        self.offloader = Offloader(self.ledger, clerk, self.workers, engine.device_blocks + 1)
        self._set_up(self.workers.prepare(self.ledger.host))
        self.on_new_weights: Callable[[], None] = lambda: None
        self.on_adapter_loaded: Callable[..., object] = lambda *_: None
        self._expiry, self._losses = Signal(), 0
        self.publisher: Publisher | None = None
        self.disk: DiskTier | None = None
        self.flushers: Flushers | None = None
        self.writer: WriteBehind | None = None
        with clerk.lock:
            if settings.disk_path:
                self.disk = DiskTier(self.ledger, clerk, self.workers, settings, engine.vet)
            if settings.writes_disk or settings.pool:
                in_threads = settings.flush == "thread" or not settings.writes_disk
                self.flushers = Flushers(clerk, self.workers, self._ray(), in_threads)
            if self.disk and self.flushers and settings.writes_disk:
                parts = self.offloader, self.disk, self.flushers
                self.writer = WriteBehind(self.ledger, clerk, self.workers, settings, parts)
            readable = self.disk if settings.reads_disk else None
            self.lookups = Lookups(self.ledger, clerk, self.workers, self.offloader, readable)
            if settings.pool:
                self.pool = PeerPool(self)
            clerk.start(self.workers.prepare_rest(self.ledger.host, clerk))
            clerk.keep_running(self._expire)

    @property
    def served_tiers(self) -> int:
        return GPU | HOST | (DISK if self.settings.reads_disk else 0)

    def announcer(self, hash_block_size: int) -> Announcer:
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
        with self.clerk.lock:
            announcer = Announcer(self.ledger, self.clerk.lock, self.served_tiers, created)
            announcer.mirror.start_over()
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
        self.clerk.runtime.on_close(publisher.close)

        def wake_for_news() -> None:
            if source.mirror.feed.rows or source.mirror.feed.cleared:
                publisher.wake()

        self.clerk.after_work.append(wake_for_news)

    def end(self, visit: Visit, output_tokens: int) -> None:
        if self.writer:  # What the disk has evicted or refused gets another chance when used.
            for rows in visit.rows:
                self.writer.add_missing(rows + self.ledger.blocks.leaves_of(rows))
        self.ledger.end(visit, output_tokens)
        if visit.retention is not DEFAULT_RETENTION:
            self._expiry.ring()

    def wait_for_disk(self, seconds: float) -> bool:
        """Blocks until the disk has been read back, or has failed."""
        disk = self.disk
        return not disk or self.clerk.runtime.wait(lambda: disk.state != "opening", seconds)

    def reset(self) -> None:
        """Drop the host tier and this engine's shard. Blocks until the shard is off the drive."""
        with self.clerk.lock:
            self._forget_host()
            wiped = self.disk.wipe() if self.disk else []
        self.clerk.wake()
        done = self.clerk.runtime.wait(lambda: all(w.done() for w in wiped), _WIPE_SECONDS)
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
        deadline = self.clerk.runtime.now() + seconds
        while self.disk.state != "off" and not self.writer.idle:
            if self.clerk.runtime.now() >= deadline:
                return False
            yield Wait(seconds=0.005)
        try:
            yield from ask(self.workers.leaders, "sync", seconds=max(seconds, _SYNC_SECONDS))
        except RemoteError as error:
            self.disk.set_aside("disk_error", str(error))
        totals = self.clerk.stats.totals
        before, self._losses = self._losses, sum(totals[f"dropped_blocks:{r}"] for r in _LOSSES)
        return self.disk.state == "ready" and self._losses == before

    def run(self, task: Task[T], seconds: float) -> T:
        """Block until a task is done."""
        outcome = self.clerk.submit(task)
        if not self.clerk.runtime.wait(outcome.done, seconds):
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
        self.clerk.runtime.on_close(ray.close)
        return ray

    def _expire(self) -> Task[None]:
        while True:
            self.ledger.expire()
            yield self._expiry.wait(max(self.ledger.next_expiry - self.clerk.runtime.now(), 1.0))

    def _forget_host(self) -> None:
        if self.pool:
            self.pool.leave()
        self.offloader.void_copies()
        self.ledger.clear(HOST)

    def _handlers(self) -> dict[str, Callable[..., Any]]:
        def stored(number: int, error: str | None) -> None:
            with self.clerk.lock:
                try:
                    self.offloader.stored(number, error)
                except Exception as bug:  # The worker does not read the reply.
                    self.clerk.stats.fault("internal", f"store {number} did not end: {bug!r}")
            self.clerk.wake()

        def weights_changed() -> None:
            with self.clerk.lock:
                self.forget_all()
                self.on_new_weights()
            self.clerk.wake()

        def flush(seconds: float) -> Future[bool]:
            return self.clerk.submit(self.flush(seconds))

        def lend(keys: list[bytes]) -> Future[Any]:
            assert self.pool is not None
            return self.clerk.submit(self.pool.lender.lend(keys))

        def give_back(lease: int, damaged: list[bytes]) -> bool:
            assert self.pool is not None
            with self.clerk.lock:
                return self.pool.lender.give_back(lease, damaged)

        return {
            "stored": stored,
            "weights_changed": weights_changed,
            "adapter_loaded": lambda *args: self.on_adapter_loaded(*args),
            "flush": flush,
            "lend": lend,
            "give_back": give_back,
        }
