"""The scheduler's half of the connector: each request's way through the ledger, step by step."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakValueDictionary

from ..tiering._config.retention import DEFAULT_RETENTION, Retention, parse_retention
from ..tiering._ledger.ledger import TrackedRequest
from ..tiering._peer.source import Inquiry
from ..tiering._runtime.messages import LoadResult, Step
from ..tiering._runtime.stats import log
from ..tiering._runtime.tasks import ask
from ..tiering._scheduler.admission import Admission
from ..tiering._scheduler.lookup import Hit, NoHit, Patience
from ..tiering._scheduler.manager import Cache
from ._vllm.block_pool import BlockPoolHooks, Fill
from ._vllm.kv_events import CompatibleEvents
from ._vllm.request import RequestPrompt, adapter_of, has_steady_hashes, hit_limit
from ._weights.adapters import Adapters, Loaded

if TYPE_CHECKING:
    from vllm.config import SchedulerConfig
    from vllm.distributed.kv_events import KVCacheEvent
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.request import Request

# A request waits for blocks on their way to the host tier until both of these have passed.
_PATIENT_SECONDS, _PATIENT_LOOKUPS = 1.0, 4
_MOST_FAILED_LOADS = 2
_STOP_SECONDS = _ADAPTER_SECONDS = 5.0


class _Check(NamedTuple):
    digest: Future[bytes | None]
    began: float


@dataclass(slots=True, eq=False)
class _Stay:
    request: "Request"
    prompt: RequestPrompt
    check: _Check | None  # Of its adapter's files, until the result has been taken in.
    tracked: TrackedRequest | None = None
    on_device: int = 0
    outcome: NoHit | None = None
    deferrals: int = 0
    deferred_at: float = 0.0
    failed_loads: int = 0
    inquiry: Inquiry | None = None
    unwritten: list[int] = field(default_factory=list)


class SchedulerHalf:
    def __init__(
        self, cache: Cache, manager: "KVCacheManager", limits: "SchedulerConfig", adapters: Adapters
    ) -> None:
        self.cache = cache
        self.admission = Admission(cache, limits.max_num_inflight_kv_loads or limits.max_num_seqs)
        self.compatible: CompatibleEvents | None = None
        self._watch = BlockPoolHooks(manager, self._give_back_loads, self._device_reset)
        self._adapters = adapters
        self._stays: dict[str, _Stay] = {}
        # An aborted request holds its blocks until its load is over, and vLLM holds the request.
        self._loaders: WeakValueDictionary[str, Request] = WeakValueDictionary()
        # For each step under way, and the next: requests to end once their last blocks are noted.
        self._ending: deque[list[_Stay]] = deque([[]])
        self._step = self._evictions = 0
        # Two steps' worth of blocks, if the tiers are large enough to spare that many.
        shape, device = cache.engine.shape, cache.engine.device_blocks
        a_step = sum(
            -(-limits.max_num_batched_tokens // group.block_size) for group in shape.groups
        )
        self._ahead = min(2 * a_step, cache.workers.host.slots // 4, device // 4)
        with cache.tasks.lock:
            if manager.enable_kv_cache_events:
                self.compatible = CompatibleEvents(cache.ledger, cache.served_tiers, manager)
        cache.on_new_weights = self._weights_changed
        # A worker waits for this, so it must not queue behind the hashing of other adapters.
        reader = cache.tasks.runtime.thread_pool("adapters", 1)
        cache.on_adapter_loaded = lambda *load: reader.submit(
            partial(adapters.loaded, Loaded(*load))
        )

    def arrive(self, request: "Request") -> None:
        self._stays.pop(request.request_id, None)
        if not has_steady_hashes(request, self.cache.engine.shape):
            with self.cache.tasks.lock:
                self.cache.tasks.stats.missed("not_cacheable")
            return
        digest, check = b"", None
        if lora := request.lora_request:
            adapter = adapter_of(lora)
            check = _Check(self._adapters.check(adapter), self.cache.tasks.runtime.now())
            digest = self._adapters.last_known(adapter) or b""
        self._stays[request.request_id] = _Stay(request, self._prompt(request, digest), check)

    def expects_load(self, request: "Request") -> bool:
        """Peers are left out, since a wrong yes holds up the loads that are queued behind it."""
        stay = self._stays.get(request.request_id)
        if not stay or stay.check or stay.failed_loads >= _MOST_FAILED_LOADS:
            return False
        with self.cache.tasks.lock:
            return self.cache.lookups.would_load(stay.prompt, hit_limit(request))

    def look_up(self, request: "Request", on_device: int) -> int | None:
        """The tokens that can be loaded past `on_device`, or None to be asked again later."""
        if not (stay := self._stays.get(request.request_id)):
            return 0
        with self.cache.tasks.lock:
            self.admission.withdraw(request.request_id)
            if stay.check and not self._adapter_is_settled(stay, stay.check):
                return None if request.request_id in self._stays else 0
            stay.on_device, stay.outcome, limit = on_device, None, hit_limit(request)
            if request.request_id in self.admission.hopeless:
                stay.failed_loads = _MOST_FAILED_LOADS
            if stay.failed_loads >= _MOST_FAILED_LOADS:
                return 0
            found = self._find(stay, limit)
            if found is not NoHit.SOON:
                self._mark_junction(stay, found.end if isinstance(found, Hit) else on_device, limit)
            if isinstance(found, Hit):
                admitted = self.admission.offer(request.request_id, found)
                return found.end - on_device if admitted else None
            if found is not NoHit.SOON:
                stay.outcome = found
                return 0
            stay.deferred_at = (
                stay.deferred_at if stay.deferrals else self.cache.tasks.runtime.now()
            )
            stay.deferrals += 1
            return None

    def allocated(self, request: "Request", tokens: int) -> None:
        if not (stay := self._stays.get(request.request_id)) or stay.check:
            return
        with self.cache.tasks.lock:
            if tokens:
                tables = self._watch.tables_to_load(request, self.cache.engine.shape)
                self.admission.start(request.request_id, tokens, tables)
                self._loaders[request.request_id] = request
            else:
                self.admission.withdraw(request.request_id)
            stay.deferrals, stay.inquiry = 0, None
            if stay.tracked is None:
                self._begin(stay)

    def finished(self, request: "Request") -> None:
        if stay := self._stays.get(request.request_id):
            self._ending[-1 if len(self._ending) == 1 else -2].append(stay)
            with self.cache.tasks.lock:
                self.admission.withdraw(request.request_id)

    def plan_step(self, number: int, scheduled: dict[str, int]) -> Step:
        watch, offloader = self._watch, self.cache.offloader
        watch.step_dispatched(scheduled)
        self._ending.append([])
        self._step = number
        with self.cache.tasks.lock:
            self._note_lost()
            loads = self.admission.end_pass(computing=bool(scheduled))
            step = offloader.plan_step(self._step, watch.reused, loads)
            self._evictions += len(watch.reused)
            watch.reused.clear()
            if self._ahead and self._evictions > self._ahead // 2:
                self._evictions = 0
                offloader.look_ahead(watch.next_to_go(self._ahead))
        return step

    def loads_reported(self, results: Iterable[LoadResult], over: Iterable[str]) -> None:
        with self.cache.tasks.lock:
            for result in results:
                self.admission.heard(result)
            for request in sorted(self.admission.loading.keys() & over):
                if not self.admission.finish(request) and request in self._stays:
                    self._stays[request].failed_loads += 1

    def others_failed(self) -> None:
        """Another connector's load failed, and blocks of steps under way may rest on it."""
        self._watch.distrust_unconfirmed()

    def step_returned(self) -> "list[KVCacheEvent]":
        cache, fills = self.cache, self._watch.step_returned()
        ending = self._ending.popleft() if len(self._ending) > 1 else []
        with cache.tasks.lock:
            cache.offloader.written_by = self._step - len(self._ending) + 1
            self._note_lost()
            for fill in fills:
                self._note(fill)
            for stay in ending:
                self._end(stay)
            for notify in cache.tasks.after_work:
                notify()
            return self.compatible.take() if self.compatible else []

    def give_up(self) -> None:
        """No step will be fenced from here on, so nothing more may be copied or announced."""
        self._watch.unhook()
        self.cache.offloader.enabled = False
        self.cache.forget_all()
        self.cache.offloader.reset_device()

    def _prompt(self, request: "Request", adapter: bytes) -> RequestPrompt:
        return RequestPrompt(request, self.cache.engine.shape, self._watch.pool, adapter)

    def _adapter_is_settled(self, stay: _Stay, check: _Check) -> bool:
        """False if the request has to wait for the check, or if it is no longer to be cached."""
        request, tasks = stay.request, self.cache.tasks
        assert request.lora_request is not None
        if check.digest.done():
            if digest := check.digest.result():
                stay.prompt, stay.check = self._prompt(request, digest), None
                return True
            problem = "was replaced or cannot be read"
        elif tasks.runtime.now() < check.began + _ADAPTER_SECONDS:
            # A miss need not wait. If the worker reads changed files, it says so before the step.
            may_hit = self.cache.pool or self.cache.lookups.would_load(
                stay.prompt, hit_limit(request)
            )
            if settled := bool(stay.prompt.adapter) and not may_hit:
                stay.check = None
            return settled
        else:
            problem = f"has not been read in {_ADAPTER_SECONDS:g} s"
        del self._stays[request.request_id]
        tasks.stats.missed("not_cacheable")
        path = request.lora_request.lora_path
        tasks.stats.fault("adapter", f"the adapter at {path!a:.200} {problem}: not cached")
        return False

    def _find(self, stay: _Stay, limit: int) -> Hit | NoHit:
        terms = stay.prompt, stay.on_device, limit, self._patience(stay)
        if not self.cache.pool or stay.failed_loads:
            return self.cache.lookups.find(*terms)
        stay.inquiry = stay.inquiry or Inquiry()
        return self.cache.pool.peers.find(stay.inquiry, *terms)

    def _mark_junction(self, stay: _Stay, hit: int, limit: int) -> None:
        """vLLM keeps window and recurrent state where a prompt leaves an earlier one, but finds
        that place only on the device."""
        shape, request = self.cache.engine.shape, stay.request
        if not shape.sparse or limit - hit < shape.alignment:
            return
        junction = self.cache.lookups.junction(stay.prompt, hit, limit)
        junction = max(junction, stay.inquiry.junction if stay.inquiry else 0)
        if junction > max(hit, request.shared_prefix_boundary):
            request.shared_prefix_boundary = junction

    def _patience(self, stay: _Stay) -> Patience:
        if not stay.deferrals:
            return Patience.FETCH
        waited = self.cache.tasks.runtime.now() - stay.deferred_at
        tired = stay.deferrals >= _PATIENT_LOOKUPS and waited > _PATIENT_SECONDS
        return Patience.NONE if tired else Patience.WAIT

    def _begin(self, stay: _Stay) -> None:
        stay.tracked = self.cache.ledger.begin(stay.prompt, self._retention(stay.request))
        stats, tokens = self.cache.tasks.stats, stay.prompt.prompt_tokens
        stats.count("lookups")
        stats.count("lookup_tokens", amount=tokens)
        stats.hit("gpu", stay.on_device)
        if (
            stay.outcome
            and hit_limit(stay.request) - stay.on_device >= self.cache.engine.shape.alignment
        ):
            stats.missed("not_ready" if stay.outcome is NoHit.NOT_READY else "not_cached")

    def _retention(self, request: "Request") -> Retention:
        params = request.kv_transfer_params
        if not isinstance(params, dict) or params.get("kvtier") is None:
            return DEFAULT_RETENTION
        retention, complaints = parse_retention(params["kvtier"])
        if complaints:
            message = f"ignored in a request's kv_transfer_params: {'; '.join(complaints[:5])}"
            self.cache.tasks.stats.fault("retention", message, len(complaints))
        return retention

    def _note(self, fill: Fill) -> None:
        cache, stay = self.cache, self._stays.get(fill.request.request_id)
        lora = fill.request.lora_request
        # Also for a request that is not cached, as later ones can build on its blocks.
        if lora and not self._adapters.computed_with(lora.lora_int_id, adapter_of(lora)):
            if stay:
                message = f"other weights took the place of the adapter at {lora.lora_path!a:.200}"
                cache.tasks.stats.fault("adapter", f"{message}: not cached")
            return
        if not (fill.blocks and stay and stay.tracked and stay.request is fill.request):
            return
        rows = cache.ledger.fill(stay.tracked, fill.group, fill.blocks)
        tracked = {fill.blocks[number]: row for number, row in rows.items() if row}
        cache.tasks.stats.dropped("untracked", len(rows) - len(tracked))
        new = cache.offloader.arrive(list(tracked), list(tracked.values()))
        # Under a write limit they wait for the request's end, when the policy can rank them.
        if cache.writer and cache.writer.limited:
            stay.unwritten += new
        elif cache.writer:
            cache.writer.add(new)

    def _note_lost(self) -> None:
        if lost := self._watch.lost:
            self.cache.offloader.lose(lost)
            lost.clear()

    def _end(self, stay: _Stay) -> None:
        if self._stays.get(stay.request.request_id) is stay:
            del self._stays[stay.request.request_id]
        if stay.unwritten and self.cache.writer:
            self.cache.writer.add(stay.unwritten)
        if stay.tracked:
            self.cache.end(stay.tracked, stay.request.num_output_tokens)

    def _give_back_loads(self) -> None:
        """vLLM cannot reset its pool around a request that waits for a load, so end the wait."""
        cache, parked = self.cache, self.admission.parked
        requests = [
            self._loaders[request] for request in sorted({*parked, *self.admission.loading})
        ]
        if not requests or not self._watch.only_holders(requests):
            return
        stop = ask(cache.workers.links, "stop_loads", self._step, seconds=_STOP_SECONDS)
        stopped = cache.tasks.submit(stop)
        if cache.tasks.runtime.wait(stopped.done, 2 * _STOP_SECONDS) and not stopped.exception():
            for request in requests:
                self._watch.take_back(request)
            parked.clear()

    def _device_reset(self) -> None:
        with self.cache.tasks.lock:
            self.cache.offloader.reset_device()
            self.cache.offloader.enabled = self.cache.workers.host.slots > 0
            if self.compatible:  # vLLM is about to say that all blocks are gone, on every medium.
                self.compatible.tracker.start_over()
        self.cache.tasks.wake()

    def _weights_changed(self) -> None:
        # New KV that is computed on top of old is no better than the old.
        self.cache.offloader.enabled &= self._watch.is_empty()
        until = "now" if self.cache.offloader.enabled else "after the next prefix cache reset"
        log.warning(
            "kvtier: the weights are changing. The host tier starts afresh %s, and any disk tier is"
            " off until a restart",
            until,
        )
