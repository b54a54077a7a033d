"""`CacheManager`: the one way into an engine's cache. It owns the ledger and the lock."""

import math
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, TypeVar

from .._config.settings import Settings, SetupError
from .._interfaces import NoHit
from .._ledger.leases import Hints, Leases
from .._ledger.ledger import Ledger, Prompt, TrackedRequest
from .._ledger.origins import Erasure, tenant_of
from .._ledger.retention import DEFAULT_RETENTION, parse_retention
from .._ledger.table import HOST
from .._policy.registry import POLICIES
from .._runtime.control import Described
from .._runtime.messages import Load, LoadResult, Step
from .._runtime.rpc import Handlers, RemoteError
from .._runtime.runtime import Runtime
from .._runtime.stats import Fault, Report, Stats, log
from .._runtime.tasks import Signal, Task, TaskLoop, ask, in_steps
from .chores import Chores
from .core import Core, Engine, Tier
from .costs import Prefill
from .drain import Drain
from .eraser import Erased, Eraser
from .event_source import Events
from .insert import CopyIn, Insertion
from .invalidation import Invalidator
from .load_planner import LoadPlanner
from .loads import Loading, Tables, plan_load
from .lookup import Hit, find, new_query
from .memory_sources import DeviceSource, HostSource
from .metrics import report
from .offload import DeviceChanges, Offloader
from .request import RequestState
from .tier_changes import TierChange, TierChanges
from .weight_checks import WAIT_SECONDS, Verdict, WeightChecks
from .workers import Workers
from .write_behind import WriteBehind

T = TypeVar("T")
_START_SECONDS = 600.0
_ERASE_SECONDS = 10.0
_STOP_SECONDS = 5.0
_EXPIRY_SECONDS = 5.0


class Filled(NamedTuple):
    """Device blocks that a step has completed, by their number in the request's group."""

    request: RequestState
    group: int
    blocks: dict[int, int]
    tail_end: int = 0  # If set, its one block is a tail that ends at this token.
    is_loaded: bool = False  # They came from the tiers, and were not computed.


class Overview(NamedTuple):
    host_slots: int
    copy_paths: Sequence[str]
    events_address: str | None


class CacheManager:
    """An engine's cache, in the scheduler's process. Any thread may call it.

    An engine calls `open_request`, `enqueue`, `lookup` and `admit` for each request, and
    `plan_step`, `complete_loads` and `complete_step` for each step. A script calls `hold`, `read`
    and `insert`.
    """

    def __init__(
        self,
        runtime: Runtime,
        settings: Settings,
        engine: Engine,
        tiers: Sequence[Tier],
        handlers: Handlers,
    ) -> None:
        """Blocks until the workers are ready, but not for the tiers. Raises `SetupError`."""
        self._runtime = runtime
        self._tiers = tiers
        self._is_off = False
        self._lock = threading.RLock()
        stats = Stats(runtime.now)
        self._tasks = tasks = TaskLoop(runtime, self._lock, stats)
        staging = {tier.name: tier.staging for tier in tiers if tier.staging}
        connect = partial(runtime.connect, handlers=handlers)
        workers = Workers(connect, engine.workers, settings.host_size, staging)
        # These come first, as they refuse sizes that the machine cannot meet.
        if settings.host_size:
            self._set_up(workers.configure(settings.copy_path))
        for tier in tiers:
            self._set_up(tier.prepare(engine, workers))
        blocks = engine.device_blocks + workers.host.slots + sum(tier.capacity for tier in tiers)
        policy = POLICIES[settings.policy](blocks)
        shared = sum(tier.shared for tier in tiers)
        ledger = Ledger(
            engine.shape,
            blocks,
            policy,
            runtime.now,
            shared,
            settings.tenant_share,
            settings.priority_share,
        )
        offloader = Offloader(ledger, workers, stats, engine.device_blocks, engine.step_tokens)
        self._core = core = Core(settings, engine, ledger, workers, tasks, stats, offloader)
        if settings.host_size:
            self._set_up(workers.pin_more(ledger.host))
        self._expiry = Signal()
        self._leases = Leases(ledger)
        self._changes: TierChanges | None = None
        with self._lock:
            for tier in tiers:
                tier.open(core, runtime)
                handlers.add(self._locked, **tier.handlers())
            self._weights = WeightChecks(core, self._weights_changed)
            handlers.add(self._locked, stored=self._stored, doubt_weights=self._weights.doubt)
            handlers.add(
                self._locked, flush=self._start_flush, purge=partial(self._start_purge, True)
            )
            local = [tier.source for tier in tiers if tier.source and not tier.source.remote]
            remote = [tier.source for tier in tiers if tier.source and tier.source.remote]
            self._loads = LoadPlanner(core, [HostSource(core), *local, DeviceSource(core), *remote])
            self._chores = Chores(core)
            self._invalidator = Invalidator(core, self._leases, tiers)
            self._writers = [WriteBehind(core, tier.sink) for tier in tiers if tier.sink]
            self._request_sinks = [tier.request_sink for tier in tiers if tier.request_sink]
            self._events = Events(core, self._lock, {tier.name: tier.capacity for tier in tiers})
            self._drain = Drain(
                core, self._chores, self._weights, self._writers, self._request_sinks
            )
            self._eraser = Eraser(core, tiers, self._loads, self._chores, self._events)
            tasks.start(workers.pin_rest(ledger.host, stats))
            tasks.keep_running(self._expire)
        self._events.publish(runtime)
        runtime.take_commands(
            Handlers(
                describe=self._describe,
                purge=partial(self._start_purge, False),
                drain=self._start_drain,
            )
        )

    # A request of an engine.

    def open_request(
        self,
        name: str,
        prompt: Prompt,
        options: object = None,
        salt: str | None = None,
        hints: Hints | None = None,
        vouchable_tokens: float = math.inf,
    ) -> RequestState:
        """`options` is what the client gave as `kv_transfer_params["kvtier"]`."""
        request = RequestState(name, prompt, DEFAULT_RETENTION, tenant_of(salt))
        request.vouchable_tokens = vouchable_tokens
        if options is not None:
            request.retention, complaints = parse_retention(options)
            if complaints:
                problems = "; ".join(complaints[:5])
                message = f"a request is not stored, as its kvtier options are invalid: {problems}"
                self.count_fault("retention", message, len(complaints))
        if hints and hints.invalidates_request:
            request.retention = request.retention.model_copy(update={"store": False})
        with self._lock:
            if hints:
                self._chores.finish()  # The lease that it ends may be waiting there.
                request.hints = self._invalidator.apply(hints)
            self._eraser.add(request)
        return request

    def enqueue(self, request: RequestState, limit: int, priority: int = 0) -> None:
        """The request has joined vLLM's queue, behind those whose `priority` is no higher."""
        with self._lock:
            if not request.is_erased:
                self._loads.enqueue(request, limit, priority)

    def expects_load(self, request: RequestState, limit: int, if_in_doubt: bool = False) -> bool:
        """Whether the sources now reach further than the device. It keeps nothing."""
        with self._lock:
            return not request.is_erased and self._loads.expects_load(request, limit, if_in_doubt)

    def lookup(self, request: RequestState, on_device: int, limit: int) -> int | None:
        """The tokens that can be loaded past the whole blocks of `on_device`, or None to be asked
        again later. A hit is offered only if it ends after `on_device`."""
        with self._lock:
            verdict = self._weights.before_lookup()
            if verdict is Verdict.KNOWN and not request.is_erased:
                return self._loads.lookup(request, on_device, limit)
            if verdict is Verdict.PENDING:
                self._loads.read_ahead.leave_alone(request.name)
                return None
            self._loads.withdraw(request)
            if verdict is Verdict.UNKNOWN:
                request.on_device = on_device
                request.miss = "not_ready"
            return 0

    def admit(self, request: RequestState, tokens: int, tables: Tables) -> dict[str, int]:
        """vLLM has given the request its blocks. Returns the tokens that each source will load."""
        with self._lock:
            if request.tracked is None:
                self._track(request)
                stats = self._core.stats
                stats.count("lookups")
                stats.count("lookup_tokens", amount=request.prompt.prompt_tokens)
                whole = self._core.engine.shape.whole_blocks(request.on_device)
                stats.hit("gpu", whole if tokens else request.on_device)
                if request.miss:
                    stats.missed(request.miss)
            self._eraser.covers(request)
            request.is_traced = False
            return self._loads.admit(request, tokens, tables)

    def note_foreign(self, request: RequestState, start: int) -> None:
        """Another connector brings the request's KV from this token on, from unknown weights."""
        with self._lock:
            request.vouchable_tokens = min(request.vouchable_tokens, start)
            self._core.ledger.vouching.has_foreign = True

    def withdraw(self, request: RequestState) -> None:
        """The request has finished. Steps under way can still fill its blocks."""
        with self._lock:
            self._loads.withdraw(request)

    def offer_request(self, request: RequestState) -> None:
        """It has finished, but cannot be closed until a step returns, which may never happen."""
        if self._request_sinks and not request.is_offered:
            with self._lock:
                self._chores.add(partial(self._offer, request))

    def close_request(self, request: RequestState, output_tokens: int = 0) -> None:
        with self._lock:
            self._chores.add(partial(self._close, request, output_tokens))

    # A step of an engine.

    def plan_step(self, number: int, prefill: Prefill, changes: DeviceChanges) -> Step:
        with self._lock:
            offloader = self._core.offloader
            self._chores.note_step(prefill.requests)
            self._chores.finish_for(changes.reused, changes.lost)
            self._loads.costs.prefill.dispatched(number, prefill)
            loads = self._loads.end_pass(computing=prefill.step_tokens > 0)
            step = offloader.plan_step(number, changes, loads)
            if blocks := offloader.next_to_copy(changes):
                self._chores.add(partial(offloader.copy_ahead, blocks))
            return step

    def complete_loads(
        self, results: Iterable[LoadResult], over: Mapping[str, RequestState | None]
    ) -> dict[str, int]:
        """`over` has the requests whose loads every worker has now reported.

        For each load that failed but has left a prefix on the device, it returns its tokens.
        """
        with self._lock:
            return self._loads.complete(results, over)

    def complete_step(self, number: int, lost: Sequence[int], filled: Sequence[Filled]) -> None:
        """This step's output has come back. `lost` blocks have lost their hashes since the plan."""
        with self._lock:
            self._chores.finish_for(lost)
            self._core.offloader.written_by = number
            self._loads.costs.prefill.returned(number)
            self._core.offloader.lose(lost)
            self.note_filled(filled)

    def note_filled(self, filled: Sequence[Filled]) -> None:
        """These blocks were written by steps that have come back."""
        with self._lock:
            self._chores.add(partial(self._enter, filled), [f.blocks.values() for f in filled])

    def take_erased(self) -> Erased | None:
        """What the device may no longer serve. Ask before vLLM looks at its prefix cache."""
        if not self._eraser.on_device:
            return None
        with self._lock:
            erased = self._eraser.on_device
            self._eraser.on_device = None
        return erased

    def stop_loads(self, last_step: int, may_stop: Callable[[list[str]], bool]) -> list[str]:
        """Fail the loads of all requests that wait for one, if `may_stop` agrees for these.

        It blocks, and returns the requests whose blocks no worker writes to any more.
        """
        admission = self._loads.admission
        workers = self._core.workers.connections
        names = sorted({*admission.parked, *admission.loading})
        if not names or not may_stop(names):
            return []
        stopped = self._tasks.submit(ask(workers, "stop_loads", last_step, seconds=_STOP_SECONDS))
        if not self._runtime.wait(stopped.done, 2 * _STOP_SECONDS) or stopped.exception():
            return []
        with self._lock:
            admission.parked.clear()
        return names

    # A script, which has no steps and no device.

    def hold(self, request: RequestState, limit: int, use: bool = True) -> Hit | None:
        """The longest hit, which is kept until `release`. It waits only for a remote source."""
        ledger = self._core.ledger
        notes = dict[str, Any]()
        while True:
            with self._lock:
                if self._eraser.covers(request):
                    return None
                tracked = self._track(request) if use else None
                query = new_query(ledger, request.prompt, 0, limit)
                query.notes = notes
                if isinstance(found := find(query, self._loads.sources), Hit) and tracked:
                    ledger.backdate(tracked, found.born)
            if found is not NoHit.PENDING:
                return found if isinstance(found, Hit) else None
            self._runtime.wait(lambda: not query.is_pending(), math.inf)  # noqa: B023

    def release(self, hit: Hit) -> None:
        with self._lock:
            hit.release()

    def read(self, name: str, hit: Hit, tables: Tables, run: Callable[[Load], LoadResult]) -> bool:
        """Have `run` carry out a load of the hit. False if it failed."""
        core = self._core
        loading = Loading(hit, hit.blocks_by_source(), self._core)
        result = run(plan_load(core.engine.shape, name, hit, hit.end, tables))
        with self._lock:
            loading.report(result)
            loading.count()
            self._tasks.notify()
        return not loading.miss

    def insert(self, request: RequestState, numbers: range, copy: CopyIn, must_last: bool) -> None:
        """Put these blocks of the request into host memory, and so into the sinks. It blocks."""
        with self._lock:
            tracked = self._track(request)
        wait = self._runtime.wait
        is_erased = partial(self._eraser.covers, request)
        insertion = Insertion(
            self._core, self._lock, wait, self._writers, self._request_sinks, copy, is_erased
        )
        insertion.run(tracked, numbers, must_last)
        self._tasks.wake()

    # The whole cache.

    def doubt_weights(self) -> None:
        """The next lookup waits for a check of the weights, unless it would already."""
        with self._lock:
            if not self._weights.is_in_doubt:
                self._weights.doubt()

    def before_device_reset(self) -> None:
        """Block while host memory gets the blocks that the sinks have yet to write."""
        with self._lock:
            self._chores.finish()
            if not self._drain.has_work:
                return
        saved = self._tasks.submit(self._drain.save_from_device(WAIT_SECONDS))
        self._runtime.wait(saved.done, WAIT_SECONDS + 1)

    def reset_device(self) -> None:
        """vLLM has emptied its prefix cache."""
        with self._lock:
            self._chores.finish()
            self._core.offloader.reset_device()
            self._core.offloader.enabled = self._core.workers.host.slots > 0
            self._weights.doubt()
            if self._changes:  # vLLM is about to say that every block is gone, from every tier.
                self._changes.tracker.start_over()
        self._tasks.wake()

    def reset(self) -> bool:
        """Erase what the tiers hold. It blocks, and gives whether that is done."""
        with self._lock:
            erasures = self._drop(erase=True)
        self._tasks.wake()
        done = self._runtime.wait(lambda: all(each.done() for each in erasures), _ERASE_SECONDS)
        if not done or any(each.exception() for each in erasures):
            log.error(
                "kvtier: the cache is no longer served, but its files could not be erased yet"
            )
            return False
        return True

    def turn_off(self, reason: str) -> None:
        """No step will be fenced from here on, so nothing more may be copied or announced."""
        with self._lock:
            self._core.stats.fault("internal", f"off until a restart: {reason}")
            self._is_off = True
            self._core.offloader.enabled = False
            self._chores.discard()
            self._drop(erase=False)
            self._core.offloader.reset_device()

    def flush(self, seconds: float) -> bool:
        """Block until the sinks have all that is cached. False if any block was lost on the way."""
        return self._run(self._drain.flush(seconds), 2 * seconds + 20)

    def purge(self, tenant: int, seconds: float) -> None:
        """Block until a tenant's blocks are gone. Raises `RemoteError` or `TimeoutError`."""
        self._run(self._purge(tenant, seconds, is_alone=True), seconds + _STOP_SECONDS)

    def stop(self, seconds: float) -> None:
        """The engine is about to stop its workers. Block while the sinks get what they lack."""
        drained = self._tasks.submit(self._drain.run(seconds, is_patient=False))
        if self._runtime.wait(drained.done, seconds + 1) and (problem := drained.result()):
            log.info("kvtier: stopping, though %s", problem)
        self._core.stats.is_stopping = True

    def wait_until_open(self, seconds: float, with_all_memory: bool = False) -> bool:
        """Block until each tier has read back what it holds, or has failed."""
        slots = self._core.ledger.host.slots
        budget = self._core.workers.host.slots

        def is_open() -> bool:
            pinned = not with_all_memory or slots.limit == budget
            return pinned and not any(tier.opening for tier in self._tiers)

        return self._runtime.wait(is_open, seconds)

    def tier_changes(self, at_least_one: bool = False) -> list[TierChange]:
        """Arrivals and departures below the device since the last call, a bounded number."""
        with self._lock:
            self._changes = self._changes or TierChanges(self._core)
            return self._changes.take(at_least_one)

    def has_news(self) -> bool:
        """Whether `tier_changes` or `take_erased` has anything that should not wait."""
        return not self._changes or self._changes.has_news or bool(self._eraser.on_device)

    def count_fault(self, kind: Fault, message: str, amount: int = 1) -> None:
        with self._lock:
            self._core.stats.fault(kind, message, amount)

    def count_uncacheable(self) -> None:
        with self._lock:
            self._core.stats.missed("not_cacheable")

    def report(self, only_if_urgent: bool = False) -> Report | None:
        """The counts since the last report, and the present levels."""
        if only_if_urgent and not self._core.stats.urgent:
            return None
        with self._lock:
            loading = sum(load.hit.size for load in self._loads.admission.loading.values())
            return report(self._core, self._tiers, self._writers, loading, self._events.counts())

    def overview(self) -> Overview:
        workers = self._core.workers
        publisher = self._events.publisher
        return Overview(
            workers.host.slots, sorted(workers.copy_paths), publisher.address if publisher else None
        )

    def totals(self) -> Counter[str]:
        with self._lock:
            return self._core.stats.totals.copy()

    def _track(self, request: RequestState) -> TrackedRequest:
        if request.tracked is None:
            request.tracked = self._core.ledger.begin(request.prompt, request.retention)
        return request.tracked

    def _enter(self, filled: Iterable[Filled]) -> None:
        ledger = self._core.ledger
        offloader = self._core.offloader
        for request, group, blocks, tail_end, is_loaded in filled:
            if self._eraser.covers(request):
                self._eraser.evict_from_device(list(blocks.values()))
            if request.is_erased or not request.tracked:
                continue
            if tail_end:
                rows = dict.fromkeys(blocks, ledger.fill_tail(request.tracked, group, tail_end))
            else:
                rows = ledger.fill(request.tracked, group, blocks)
            known = {blocks[position]: row for position, row in rows.items() if row}
            self._core.stats.dropped("untracked", len(rows) - len(known))
            if not is_loaded:
                size = ledger.shape.groups[group].block_size
                ends = {row: tail_end or (number + 1) * size for number, row in rows.items() if row}
                self._weights.note_computed(request, ends)
            new = offloader.arrive(list(known), list(known.values()), as_tails=bool(tail_end))
            for writer in self._writers:
                # Under a limit they wait for the request's end, when the policy can rank them.
                (request.unwritten.extend if writer.limited else writer.add)(new)
        self._tasks.notify()

    def _offer(self, request: RequestState) -> None:
        if request.tracked and not request.is_offered and not self._eraser.covers(request):
            request.is_offered = True
            request.tracked.vouchable_tokens = self._weights.vouchable_tokens(request)
            for sink in self._request_sinks:
                sink.add(request.tracked, request.junction)

    def _close(self, request: RequestState, output_tokens: int) -> None:
        if not (tracked := request.tracked):
            return
        if self._eraser.covers(request):
            self._core.ledger.release(tracked)
            return
        self._core.ledger.classify(tracked, output_tokens)
        if self._changes:
            self._changes.note_used(tracked)
        if request.hints:
            refused = self._leases.grant(request.hints, self._core.ledger.chains_of(tracked))
            if refused:
                self._core.stats.fault("retention", "a cpu.retain hint is over the limits", refused)
        for writer in self._writers:
            writer.add(request.unwritten if writer.limited else ())
            writer.add_finished(tracked)
        self._offer(request)
        self._core.ledger.release(tracked)
        if request.hints or request.retention is not DEFAULT_RETENTION:
            self._expiry.ring()
        self._tasks.notify()

    def _drop(self, erase: bool) -> list[Future[Any]]:
        self._chores.finish()
        self._core.offloader.void_copies()
        self._loads.void()
        self._leases.end_all()
        self._core.ledger.clear(HOST)
        return [erasure for tier in self._tiers for erasure in tier.drop(erase)]

    def _purge(self, tenant: int, seconds: float, is_alone: bool) -> Task[list[str]]:
        """With `is_alone`, no command will see to the shards that this engine cannot write."""
        places = yield from self._eraser.erase(Erasure(tenant), seconds)
        settings = self._core.settings
        if self._is_off:
            raise RemoteError("kvtier is off there, so the device can still serve it: restart it")
        if is_alone and settings.disk_path and not settings.writes_disk:
            raise RemoteError("disk_mode is read-only, so run `kvtier purge` to erase the files")
        if is_alone and settings.remote_url and settings.remote_url not in places:
            why = "it has objects of another key" if settings.writes_remote else "it is read-only"
            raise RemoteError(f"erase the remote tier with `kvtier purge`, as {why}")
        return places

    def _expire(self) -> Task[None]:
        ledger = self._core.ledger
        while True:
            yield from in_steps(self._leases.expire())
            yield from in_steps(ledger.expire())
            # What the disk tier reads back has priorities that expire too, and rings no signal.
            left = min(ledger.next_expiry, self._leases.next_expiry) - self._core.now()
            yield self._expiry.wait(min(max(left, 1.0), _EXPIRY_SECONDS))

    def _run(self, task: Task[T], seconds: float) -> T:
        outcome = self._tasks.submit(task)
        if not self._runtime.wait(outcome.done, seconds):
            raise TimeoutError(f"kvtier: the workers or a tier are still busy after {seconds:g} s")
        return outcome.result()

    def _set_up(self, task: Task[None]) -> None:
        try:
            return self._run(task, _START_SECONDS)
        except RemoteError as error:
            context = "" if error.kind == "setup" else "kvtier: a worker could not start: "
            problem = f"{context}{error}"
        raise SetupError(problem)  # Out here, so that the user sees one error and not a chain.

    # Calls from the workers, and from commands.

    def _locked(self, call: Callable[[], T]) -> T:
        try:
            with self._lock:
                return call()
        finally:
            self._tasks.wake()

    def _stored(self, number: int, error: str | None, seconds: float) -> None:
        try:
            self._core.offloader.stored(number, error, seconds)
        except Exception as bug:  # The worker does not read the reply.
            self._core.stats.fault("internal", f"store {number} did not end: {bug!r}")

    def _start_flush(self, seconds: float) -> Future[bool]:
        return self._tasks.submit(self._drain.flush(seconds))

    def _start_drain(self, seconds: float) -> Future[str | None]:
        return self._tasks.submit(self._drain.run(seconds))

    def _start_purge(self, is_alone: bool, tenant: int, seconds: float) -> Future[list[str]]:
        return self._tasks.submit(self._purge(tenant, seconds, is_alone))

    def _describe(self) -> Described:
        settings = self._core.settings
        model = self._core.engine.identity.model
        roots = list(map(os.fsencode, settings.disk_path))
        return Described(model, roots, settings.pool, settings.remote_url)

    def _weights_changed(self, tensor: str) -> None:
        self._drop(erase=False)
        # New KV that is computed on top of old is no better than the old.
        self._core.offloader.enabled &= self._core.engine.device_is_empty()
        log.warning(
            "kvtier: the weights have changed, as %s shows. The host tier starts afresh %s, and any"
            " disk tier, bucket or pool is off until a restart",
            tensor,
            "now" if self._core.offloader.enabled else "after the next prefix cache reset",
        )
