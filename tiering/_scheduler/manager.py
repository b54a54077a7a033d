"""`CacheManager`: puts the scheduler's side of a cache together, and owns its lock."""

import functools
import operator
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeVar

from .._config.budget import Staging
from .._config.settings import CommonSettings, SetupError
from .._interfaces import Source
from .._ledger.ledger import Ledger
from .._ledger.table import GPU, HOST
from .._policy.registry import POLICIES
from .._runtime.rpc import Handlers, RemoteError
from .._runtime.runtime import Runtime
from .._runtime.stats import Report, Stats, log
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Condition, Task, with_reply
from .deferred import DeferredWork
from .drain import Drain
from .engine import Engine
from .erasures import Erasures
from .event_source import Events
from .host_loans import HostLoans
from .load_planner import LoadPlanner
from .memory_eraser import MemoryEraser
from .memory_sources import DeviceSource, HostSource
from .metrics import Series, idle_levels
from .offload import Offloader
from .read_back import ReadBack
from .requests import Requests
from .sinks import Sinks
from .tier import Tier, TierParts
from .usage import Usage
from .weight_checks import WeightChecks
from .workers import Workers

T = TypeVar("T")

_START_SECONDS = 600.0


class TierSet(NamedTuple):
    """The tiers that are on, and what their specs have declared."""

    tiers: Sequence[Tier]  # The fastest first.
    staging: Mapping[str, Staging]
    is_lasting: bool  # Whether blocks can reach another engine or another run.
    series: Mapping[str, Series]  # Every metric, also those of the tiers that are off.


class CacheManager:
    """A cache's parts in the scheduler's process. It decides, and holds no bytes.

    Each of its three clients has a class of its own: `EngineClient`, `ScriptClient` and
    `CommandClient`. They hold `lock` while they use the parts. Any thread may call its methods.
    """

    def __init__(
        self,
        runtime: Runtime,
        settings: CommonSettings,
        engine: Engine,
        tier_set: TierSet,
        handlers: Handlers,
    ) -> None:
        """Blocks until the workers are ready, but not for the tiers. Raises `SetupError`."""
        self.lock = threading.RLock()
        self.tiers = tier_set.tiers
        self._idle_levels = idle_levels(tier_set.series)
        self._runtime = runtime
        stats = Stats(runtime.now)
        self._tasks = TaskLoop(runtime, self.lock, stats)
        connect = partial(runtime.connect, handlers=handlers)
        workers = Workers(connect, engine.workers, settings.host_size, tier_set.staging)
        # These come first, as they refuse sizes that the machine cannot meet.
        if settings.host_size:
            self._set_up(workers.configure(settings.copy_path))
        for tier in self.tiers:
            self._set_up(tier.prepare(engine, workers))
        ledger = _new_ledger(settings, engine, workers, self.tiers, runtime.now)
        if settings.host_size:
            self._set_up(workers.pin_more(ledger.host))
        self.offloader = Offloader(ledger, workers, stats, engine.device_blocks)
        loans = HostLoans(ledger, self.offloader, workers)
        tier_bits = functools.reduce(operator.or_, (tier.served_bits for tier in self.tiers), 0)
        self.served_bits = GPU | HOST | tier_bits
        read_back = ReadBack(ledger, workers, stats, tier_bits, self._sources_with_rows)
        self.parts = TierParts(
            runtime, engine, ledger, workers, self._tasks, stats, loans, read_back, Condition()
        )
        with self.lock:
            for tier in self.tiers:
                tier.open(self.parts)
                handlers.add(self.call_locked, **tier.handlers())
            self._assemble(settings, tier_set.is_lasting)
            handlers.add(self.call_locked, stored=self._stored, doubt_weights=self.weights.doubt)
            self._tasks.start(workers.pin_rest(ledger.host, stats))
        self.events.publish(runtime, settings)

    def _assemble(self, settings: CommonSettings, is_lasting: bool) -> None:
        """Make the parts that need the tiers to be open."""
        parts = self.parts
        _, engine, ledger, workers, tasks, stats, _, _, weights_checked = parts
        tiers = self.tiers
        capacities = {tier.name: tier.capacity for tier in tiers}
        capacities |= {"gpu": engine.device_blocks, "cpu": workers.host.slots}
        self.deferred = DeferredWork(tasks)
        self.usage = Usage(parts, capacities)
        self.sinks = Sinks(tiers)
        self.loads = LoadPlanner(parts, self._sources(), self.served_bits)
        self.events = Events(engine, ledger, tasks, self.lock, self.served_bits, capacities)
        self.weights = WeightChecks(
            ledger,
            self.offloader,
            workers,
            tasks,
            stats,
            weights_checked,
            is_lasting,
            self._weights_changed,
        )
        if engine.checks_weights and workers.host.slots:
            self.weights.start()
        self.drain = Drain(tiers, self.sinks, self.deferred, self.weights, tasks, stats)
        self.memory_eraser = MemoryEraser(
            parts, tiers, self.offloader, self.loads, self.deferred, self.events, self.usage
        )
        self.erasures = Erasures(parts, self.memory_eraser, tiers, settings.max_age_s)
        self.requests = Requests(ledger, self.sinks, self.memory_eraser, self.weights, tasks, stats)

    def run(self, task: Task[T], seconds: float) -> T:
        """Block for a task that was given `seconds`. Raises its error, or `TimeoutError`."""
        return self.await_outcome(self._tasks.submit(task), seconds)

    def await_outcome(self, outcome: Future[T], seconds: float) -> T:
        """Block for work that was given `seconds`. Raises its error, or `TimeoutError`."""
        if not self._runtime.wait_for(outcome, with_reply(seconds)):
            raise TimeoutError(f"kvtier: the workers or a tier are still busy after {seconds:g} s")
        return outcome.result()

    def call_locked(self, call: Callable[[], T]) -> T:
        """Make a call with the lock held, and then let the tasks see what it has changed."""
        try:
            with self.lock:
                return call()
        finally:
            self._tasks.wake()

    def drop(self, erase: bool) -> list[Future[Any]]:
        """Serve nothing that is cached below the device. See `Tier.drop`."""
        with self.lock:
            self.deferred.finish()
            self.offloader.void_copies()
            self.loads.void()
            self.usage.forget_prompts()
            self.requests.leases.end_all()
            self.parts.ledger.clear(HOST)
            return [erasure for tier in self.tiers for erasure in tier.drop(erase)]

    def join_boards(self, seconds: float) -> None:
        """Block until the purges that were given while the engine was down have been obeyed.

        After `seconds` they go on in the background, and their tenants' blocks are not served.
        """
        self.call_locked(self.erasures.join)

        def has_caught_up() -> bool:
            with self.lock:
                return self.erasures.has_caught_up

        self._runtime.wait(has_caught_up, seconds)
        with self.lock:
            self.erasures.purges.is_serving = True

    def leave_boards(self, seconds: float) -> None:
        """The cache is about to end. Block until no purge will wait for it."""
        left = self._tasks.submit(self.erasures.leave(self._tasks.deadline(seconds)))
        self._runtime.wait_for(left, seconds)

    def wait_until_open(self, seconds: float, with_all_memory: bool = False) -> bool:
        """Block until each tier has read back what it holds, or has failed. False on a timeout.

        `with_all_memory` also waits for the host tier to grow to its whole size.
        """
        slots = self.parts.ledger.host.slots
        budget = self.parts.workers.host.slots

        def is_open() -> bool:
            if with_all_memory and slots.limit < budget:
                return False
            return not any(tier.is_opening for tier in self.tiers)

        return self._runtime.wait(is_open, seconds)

    def report(self) -> Report:
        """The counts since the last report, and the gauges' present values."""
        with self.lock:
            self._update_totals()
            return self.parts.stats.report(self._levels())

    def urgent_report(self) -> Report | None:
        """The counts since the last report, if a request's hit or miss is among them.

        A busy engine makes one at most of its steps, so it leaves the gauges to `report`.
        """
        stats = self.parts.stats
        if not stats.urgent:
            return None
        with self.lock:
            self._update_totals()
            return stats.report(levels={})

    def totals(self) -> Counter[str]:
        with self.lock:
            return self.parts.stats.totals.copy()

    def _sources(self) -> list[Source]:
        """Every source, in the order in which a lookup prefers them."""
        ledger = self.parts.ledger
        workers = self.parts.workers
        sources = [tier.source for tier in self.tiers if tier.source]
        return [
            HostSource(ledger, workers),
            *(source for source in sources if not source.remote),
            DeviceSource(ledger, workers, self.offloader),
            *(source for source in sources if source.remote),
        ]

    def _sources_with_rows(self) -> list[Source]:
        return [tier.source for tier in self.tiers if tier.source and tier.served_bits]

    def _update_totals(self) -> None:
        stats = self.parts.stats
        for series, total in self._own_totals().items():
            stats.totals[series] = total
        stats.seconds_saved += self.loads.costs.prefill.take_saved()

    def _own_totals(self) -> dict[str, int]:
        """The counters that parts keep for themselves, because `Stats` would slow them down."""
        host = self.parts.ledger.host
        totals = {"evicted_blocks:cpu": host.evictions, "stored_blocks:cpu": host.commits}
        totals |= self.events.totals()
        for tier in self.tiers:
            totals |= tier.totals()
        return totals

    def _levels(self) -> dict[str, float]:
        workers = self.parts.workers
        slots = self.parts.ledger.host.slots
        loading = self.loads.admission.loading.values()
        levels = self._idle_levels | {
            "held_bytes:gpu": self.offloader.device_blocks * workers.slot_bytes,
            "held_bytes:cpu": slots.used * workers.slot_bytes,
            "budget_bytes:gpu": self.parts.engine.device_blocks * workers.slot_bytes,
            "budget_bytes:cpu": slots.limit * workers.slot_bytes,
            "erasure_overdue_seconds:": self.erasures.overdue_seconds,
            "queued_blocks:copying": len(self.offloader.arriving),
            "queued_blocks:to_flush": sum(writer.waiting for writer in self.sinks.writers),
            "queued_blocks:flushing": sum(writer.writing for writer in self.sinks.writers),
            "queued_blocks:loading": sum(load.hit.size for load in loading),
        }
        for path, ranks in workers.copy_paths.items():
            levels[f"copy_paths:{path}"] = ranks
        for tier in self.tiers:
            levels |= tier.levels()
        return levels

    def _set_up(self, task: Task[None]) -> None:
        try:
            return self.run(task, _START_SECONDS)
        except RemoteError as error:
            context = "" if error.kind == "setup" else "kvtier: a worker could not start: "
            problem = f"{context}{error}"
        # It is raised out here, so that the user sees one error and not a chain of them.
        raise SetupError(problem)

    def _stored(self, number: int, error: str | None, seconds: float) -> None:
        try:
            self.offloader.stored(number, error, seconds)
        except Exception as bug:  # The worker does not read the reply.
            self.parts.stats.fault("internal", f"store {number} did not end: {bug!r}")

    def _weights_changed(self, tensor: str) -> None:
        self.drop(erase=False)
        # KV that is computed on top of the device's old blocks depends on the old weights too. So
        # nothing is copied from the device until it has been reset.
        if not self.parts.engine.device_is_empty():
            self.offloader.enabled = False
        log.warning(
            "kvtier: the weights have changed, as %s shows. The host tier starts afresh %s, and any"
            " other tier is off until a restart",
            tensor,
            "now" if self.offloader.enabled else "after the next prefix cache reset",
        )


def _new_ledger(
    settings: CommonSettings,
    engine: Engine,
    workers: Workers,
    tiers: Sequence[Tier],
    now: Callable[[], float],
) -> Ledger:
    blocks = engine.device_blocks + workers.host.slots + sum(tier.capacity for tier in tiers)
    return Ledger(
        engine.shape,
        blocks,
        POLICIES[settings.policy](blocks),
        now,
        sum(tier.others_capacity for tier in tiers),
        settings.tenant_share,
        settings.priority_share,
    )
