"""The connector's half in vLLM's scheduler. It turns requests and steps into manager calls."""

import math
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from vllm.config import VllmConfig
from vllm.distributed.kv_events import KVCacheEvent
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.request import Request

from ..tiering._build import Settings, start_manager
from ..tiering._runtime import Handlers, LoadResult, Runtime, Step
from ..tiering._scheduler import Engine, EngineClient, Filled, Prefill, RequestState
from ._generated import GeneratedBlocks
from ._idle_steps import IdleSteps
from ._lulls import Lulls
from ._vllm.block_pool import BlockPoolHooks, Fill
from ._vllm.checkpoints import Checkpoints
from ._vllm.device_hits import DeviceHits
from ._vllm.engine_core import (
    after_each_pause,
    before_shutdown,
    is_pausing,
    stop_seconds,
    when_first_idle,
    when_told_to_stop,
)
from ._vllm.kv_events import vllm_events
from ._vllm.loading import digests_for, started_at
from ._vllm.named_media import has_named_media
from ._vllm.releases import release
from ._vllm.request import (
    RequestPrompt,
    SessionTerms,
    adapter_of,
    answer_of,
    end_of,
    has_steady_hashes,
    hit_limit,
    is_preempted,
    is_prefilled_elsewhere,
    keep_prefix,
    options_of,
    session_terms,
)
from ._weights.adapters import Adapters

_ADAPTER_SECONDS = 5.0


class _Check(NamedTuple):
    """A look at an adapter's files, on another thread."""

    digest: Future[bytes | None]
    began: float


@dataclass(slots=True, eq=False)
class _Entry:
    """A request that may be cached. Only the scheduler's thread uses it."""

    request: Request
    state: RequestState
    check: _Check | None  # Until its result has been taken in.
    # Set only for a streaming session. It has the options and named media of the first input, which
    # decide whether the KV may be stored.
    terms: SessionTerms | None
    has_foreign_kv: bool = False  # Another connector has loaded for it.
    has_new_terms: bool = False  # A later input changed the `terms`, so nothing more is stored.
    # While kvtier loads for it: the tokens from each source.
    sources: dict[str, int] = field(default_factory=dict)


class SchedulerHalf:
    """An engine's requests and steps, as the manager needs them. The scheduler's thread owns it."""

    def __init__(
        self,
        runtime: Runtime,
        config: VllmConfig,
        settings: Settings,
        engine: Engine,
        blocks: KVCacheManager,
    ) -> None:
        self._now = runtime.now
        self._shape = engine.shape
        self._blocks = blocks
        self._generated = GeneratedBlocks(self._shape)
        self._by_priority = config.scheduler_config.policy == "priority"
        self._pool = BlockPoolHooks(blocks, self._before_reset, self._reset_device)
        self.lulls = Lulls(runtime.now)
        self._device_hits = DeviceHits(blocks)
        shares = any(spec.feeds_other_machines for spec in settings.tiers)
        self._checkpoints = Checkpoints(config, blocks, self._shape, shares)
        started = started_at(config) if settings.lasting else 0.0
        has_first_store = engine.identity.store != engine.identity.fingerprint
        threads = runtime.thread_pool("adapters", 4)
        self._adapters = Adapters(threads, digests_for(config), started, has_first_store)
        handlers = Handlers()
        # A worker waits for this, so it must not queue behind the hashing of other adapters.
        handlers.add(
            runtime.thread_pool("adapters", 1).submit, adapter_loaded=self._adapters.loaded
        )
        engine = engine._replace(vet=self._vet, device_is_empty=self._pool.is_empty)
        self.manager = start_manager(runtime, settings, engine, handlers)
        self.cache = EngineClient(self.manager)
        self._entries: dict[str, _Entry] = {}
        # The requests that kvtier has started a load for. Weak references are enough, because vLLM
        # keeps even an aborted request until its load is over.
        self._loaders: WeakValueDictionary[str, Request] = WeakValueDictionary()
        # There is one list for each step under way, and one for the next step. Each has the
        # finished requests to close when that step returns.
        self._closing: deque[list[_Entry]] = deque([[]])
        self._step = 0
        # Whether a `MultiConnector` asks another connector before kvtier.
        self.is_behind_others = False
        runtime.on_close(before_shutdown(blocks, partial(self.cache.stop, stop_seconds(config))))
        runtime.on_close(when_told_to_stop(blocks, self.manager.events.announce_stop))
        runtime.on_close(after_each_pause(blocks, self._resumed))
        self.idle_steps = IdleSteps(runtime, self._has_news)
        if blocks.enable_kv_cache_events:
            runtime.on_close(when_first_idle(blocks, self.idle_steps.start))

    def add_request(self, request: Request) -> None:
        self._entries.pop(request.request_id, None)
        # Check the weights again if the device has nothing cached, since a trainer can then change
        # them without resetting vLLM's prefix cache. Even if it did reset the cache, a health probe
        # may have set off that reset's check before the weights changed.
        can_hit = hit_limit(request) >= self._shape.step
        if can_hit and self.lulls.has_finished_any and not self._pool.has_cached_blocks():
            self.cache.doubt_weights()
        self.lulls.request_arrived(request.request_id)
        self._evict_erased()
        if not has_steady_hashes(request, self._shape):
            self.cache.count_uncacheable()
            return
        digest = b""
        check = None
        if lora := request.lora_request:
            adapter = adapter_of(lora)
            check = _Check(self._adapters.check(adapter), self._now())
            digest = self._adapters.last_known(adapter) or b""
        prompt = RequestPrompt(request, self._shape, self._pool.pool, digest)
        state = self.cache.open_request(
            request.request_id,
            prompt,
            options_of(request),
            request.cache_salt,
            release.hints_of(request),
            math.inf if prompt.public_tokens is None else prompt.public_tokens,
        )
        if not state.retention.store:
            self._pool.tails.keep_private(request)
        terms = session_terms(request) if request.resumable else None
        self._entries[request.request_id] = _Entry(request, state, check, terms)
        self.cache.enqueue(
            state, self._limit(request), request.priority if self._by_priority else 0
        )

    def expects_load(self, request: Request) -> bool:
        """Whether kvtier expects to load for the request.

        In doubt the answer is no, since a wrong yes holds up the loads that are queued behind it.
        """
        entry = self._entries.get(request.request_id)
        if not entry or entry.check:
            return False
        return self.cache.expects_load(entry.state, self._limit(request))

    def look_up(self, request: Request, on_device: int) -> int | None:
        """The tokens that can be loaded past `on_device`, or None to be asked again later."""
        self.lulls.request_looked_up()
        if self._evict_erased():  # vLLM's own hit may have had those blocks.
            return None
        entry = self._entries.get(request.request_id)
        if not entry:
            return 0
        if entry.check and not self._adapter_is_settled(entry, entry.check):
            return None if request.request_id in self._entries else 0
        own = self._device_hits.of(request)
        tokens = self.cache.lookup(entry.state, own.tokens, min(self._limit(request), own.limit))
        cached = on_device + tokens if tokens else own.tokens
        # vLLM's own hit ends inside a block, and no load replaces that part. So vLLM gives the
        # request a copy of that block, which may hold KV that must not be stored.
        if own.tokens > on_device and not tokens:
            self._pool.tails.copy_for(request, own.last_blocks, on_device + self._shape.alignment)
        self._checkpoints.plan(request, entry.state.junction, cached)
        return tokens

    def allocated(self, request: Request, tokens: int) -> None:
        """vLLM has given the request its blocks. Start kvtier's load of `tokens`, if any."""
        entry = self._entries.get(request.request_id)
        external = self._device_hits.take_external(request)
        # If vLLM made room for more tokens than kvtier will load, another connector loads them.
        if entry and len(external) > tokens:
            entry.has_foreign_kv = True
            self.cache.note_foreign(entry.state, external.start)
        if entry and not entry.check:
            tables = self._pool.tables_to_load(request, self._shape) if tokens else ()
            entry.sources = self.cache.admit(entry.state, tokens, tables)
            if tokens:
                self._loaders[request.request_id] = request
            else:
                cached = external.stop if external else request.num_computed_tokens
                self.cache.note_start(entry.state, cached)

    def sources(self, request: Request) -> dict[str, int]:
        entry = self._entries.get(request.request_id)
        return entry.sources if entry else {}

    def finished(self, request: Request) -> dict[str, Any] | None:
        """Withdraw a request that has ended, and have it closed when its last step returns.

        The result is added to the response's `kv_transfer_params`.
        """
        self._checkpoints.forget(request)
        self.lulls.request_finished(request.request_id)
        entry = self._entries.get(request.request_id)
        if not entry:
            return None
        # Its last blocks come with the newest step under way, or with the next if none is.
        is_step_under_way = len(self._closing) > 1
        self._closing[-2 if is_step_under_way else -1].append(entry)
        report = self.cache.report_of(entry.state) if entry.state.retention.report else None
        self.cache.withdraw(entry.state, end_of(request))
        return {"kvtier": report} if report else None

    def plan_step(self, number: int, scheduled: dict[str, int], preempted: Iterable[str]) -> Step:
        self._evict_erased()
        for entry in filter(None, map(self._entries.get, sorted(preempted))):
            if is_preempted(entry.request):
                self.cache.requeue(entry.state, self._limit(entry.request))
        self._closing.append([])
        self._step = number
        self._checkpoints.step_scheduled(scheduled)
        changes = self._pool.step_dispatched(scheduled)
        self._generated.forget(changes.lost)
        if filled := self._generated.take_any_of(changes.reused):
            self.cache.note_filled(filled)
        return self.cache.plan_step(number, self._prefill(scheduled), changes)

    def loads_reported(self, results: Iterable[LoadResult], over: Iterable[str]) -> None:
        """Take in workers' results. `over` has the requests whose loads ended on every rank."""
        entries = {name: self._entries.get(name) for name in over}
        states = {name: entry.state if entry else None for name, entry in entries.items()}
        for name, tokens in self.cache.complete_loads(results, states).items():
            keep_prefix(self._loaders[name], tokens)
        for entry in entries.values():
            # Let vLLM try again after a failed load, but only if the load was kvtier's. The manager
            # limits its own retries, and another connector might retry for ever.
            if entry and entry.sources:
                entry.sources = {}
                release.allow_another_load(entry.request)

    def others_failed(self) -> None:
        """Another connector's load failed. Store no block that the steps under way compute.

        Those blocks may depend on KV that never arrived.
        """
        # The ledger will never record those blocks, so it cannot trace which requests reuse them.
        # Evict the ones that depend on another connector's KV. If there were any, let no started
        # request's KV leave the engine.
        started = [entry for entry in self._entries.values() if entry.request.num_computed_tokens]
        foreign = {entry.request for entry in started if entry.has_foreign_kv}
        if self._pool.evict(self._pool.unconfirmed_blocks(foreign)):
            for entry in started:
                self.cache.note_foreign(entry.state, 0)
        self._pool.distrust_unconfirmed()

    def step_returned(self) -> list[KVCacheEvent]:
        """A step's output has come back. Returns the events for vLLM's stream.

        This reports the blocks that the step has filled, and closes its finished requests.
        """
        closing = self._closing.popleft() if len(self._closing) > 1 else []
        self.lulls.step_returned(is_last=len(self._closing) == 1)
        accepted = list(filter(None, map(self._accept, self._pool.step_returned())))
        lost = self._pool.take_lost()
        number = self._step - len(self._closing) + 1
        self._generated.forget(lost)
        # An engine can go idle before its last step returns. So a finished request's blocks are
        # offered to the sinks now, although the request is closed only when that step returns.
        ending = [entry.state for step in (closing, *self._closing) for entry in step]
        filled = self._generated.gather(accepted, ending)
        self.cache.complete_step(number, lost, filled)
        for state in ending[len(closing) :]:
            self.cache.offer_request(state)
        for entry in closing:
            if self._entries.get(entry.state.name) is entry:
                del self._entries[entry.state.name]
            self.cache.close_request(entry.state, answer_of(entry.request))
        if not self._blocks.enable_kv_cache_events:
            return []
        changes = self.cache.tier_changes(at_least_one=self.idle_steps.step_returned())
        return vllm_events(changes, self._shape, self._blocks)

    def reset_tiers(self) -> bool:
        """Erase the tiers, unless vLLM resets its cache only in order to pause or sleep.

        If the weights change during such a pause, the next check of the weights notices.
        """
        return is_pausing(self._blocks) or self.cache.reset()

    def turn_off(self, reason: str) -> None:
        self._pool.unhook()
        self._device_hits.unhook()
        self.idle_steps.stop()
        self.cache.turn_off(reason)

    def _limit(self, request: Request) -> int:
        """The most tokens that kvtier may load for the request."""
        # A connector that is listed before kvtier in a `MultiConnector` will load the whole prompt,
        # so a lookup here would only delay the request.
        if self.is_behind_others and is_prefilled_elsewhere(request):
            return 0
        return hit_limit(request)

    def _vet(self, extras: bytes) -> bool:
        """Whether a stored block with these extra keys may be served.

        It may not if a client named its media by UUID, or if its adapter's files have changed.
        """
        return not has_named_media(extras) and self._adapters.vet(extras)

    def _has_news(self) -> bool:
        return bool(self._pool.pool.kv_event_queue) or self.cache.has_news()

    def _evict_erased(self) -> bool:
        """Take erased blocks out of vLLM's prefix cache, and give whether there were any.

        Only this thread may touch vLLM's pool, so an idle engine does it when it next wakes.
        """
        erased = self.cache.take_erased()
        if not erased:
            return False
        blocks = erased.blocks
        if erased.tenants:
            blocks += self._pool.blocks_of(erased.tenants)
            self._pool.stop_caching(e.request for e in self._entries.values() if e.state.is_erased)
        return self._pool.evict(blocks)

    def _prefill(self, scheduled: dict[str, int]) -> Prefill:
        largest = max(scheduled, key=scheduled.__getitem__, default="")
        entry = self._entries.get(largest)
        tokens = sum(scheduled.values())
        if not entry:
            return Prefill(tokens, len(scheduled))
        chunk = scheduled[largest]
        position = entry.request.num_computed_tokens + chunk // 2
        return Prefill(tokens, len(scheduled), chunk, position)

    def _resumed(self) -> None:
        """Ask for a new check of the weights after a pause, if the device has nothing cached.

        The weights may have changed after the check that waiting requests asked for.
        """
        if not self._pool.has_cached_blocks():
            self.cache.doubt_weights_anew()

    def _adapter_is_settled(self, entry: _Entry, check: _Check) -> bool:
        """Whether the request's LoRA adapter is identified well enough for a lookup.

        False if the request has to wait for the check of its files, or is no longer to be cached.
        """
        request = entry.request
        prompt = entry.state.prompt
        assert request.lora_request is not None and isinstance(prompt, RequestPrompt)
        if check.digest.done():
            if digest := check.digest.result():
                prompt.use_adapter(digest)
                entry.check = None
                return True
            problem = "was replaced or cannot be read"
        elif self._now() < check.began + _ADAPTER_SECONDS:
            # If the adapter's last known digest gives no hit, the request need not wait for the
            # check. Should the worker load changed files, it reports that before the step runs, and
            # the blocks are not stored.
            if prompt.adapter and not self.cache.expects_load(
                entry.state, self._limit(request), if_in_doubt=True
            ):
                entry.check = None
            return not entry.check
        else:
            problem = f"has not been read in {_ADAPTER_SECONDS:g} s"
        del self._entries[request.request_id]
        self.cache.withdraw(entry.state)
        message = f"the adapter at {request.lora_request.lora_path!a:.200} {problem}: not cached"
        self.cache.count_fault("adapter", message)
        self.cache.count_uncacheable()
        return False

    def _accept(self, fill: Fill) -> Filled | None:
        """The blocks that a step has filled, as the manager takes them, or None to skip them."""
        entry = self._entries.get(fill.request.request_id)
        lora = fill.request.lora_request
        # `computed_with` stops trusting an adapter whose weights were replaced. Call it even for a
        # request that kvtier does not cache, as later requests can reuse its device blocks.
        if lora and not self._adapters.computed_with(lora.lora_int_id, adapter_of(lora)):
            if entry:
                message = f"other weights took the place of the adapter at {lora.lora_path!a:.200}"
                self.cache.count_fault("adapter", f"{message}: not cached")
            return None
        if not (entry and fill.blocks and entry.request is fill.request):
            return None
        if entry.terms:
            entry.has_new_terms |= session_terms(entry.request) != entry.terms
        if entry.has_new_terms:
            return None
        if fill.tail_end and not self._shape.match_unit:
            return None  # vLLM hashes tails for its own connector even if no hit can end there.
        is_loaded = fill.is_loaded and not entry.has_foreign_kv
        return Filled(entry.state, fill.group, fill.blocks, fill.tail_end, is_loaded)

    def _before_reset(self) -> None:
        if self._pool.is_in_use():
            self._stop_loads()
        if not self._pool.is_in_use():  # vLLM refuses to reset a pool that is in use.
            self.cache.before_device_reset()

    def _reset_device(self) -> None:
        self._generated = GeneratedBlocks(self._shape)
        self.cache.reset_device()

    def _stop_loads(self) -> None:
        """Fail the loads that requests wait for, since vLLM cannot reset its pool during one."""
        loaders = dict(self._loaders)

        def is_enough(names: list[str]) -> bool:
            return self._pool.only_holders(loaders[name] for name in names)

        for name in self.cache.stop_loads(self._step, is_enough):
            self._pool.take_back(loaders[name])
