"""`EngineClient`: what an engine's scheduler calls for each request and each step."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._interfaces import DrainTerms
from .._ledger.leases import Hints
from .._ledger.ledger import Prompt
from .._policy.base import NO_ANSWER, Answer
from .._runtime.messages import LoadResult, Step
from .._runtime.receipts import problems_in
from .._runtime.stats import UNTRACKED, log
from .._runtime.tasks import ask
from .._runtime.waiting import with_reply
from .copy_ahead import CopyAhead
from .invalidation import Invalidator
from .loads import Tables
from .manager import CacheManager
from .memory_eraser import Erased
from .offload import DeviceChanges
from .prefill import Prefill
from .request import LastAnswer, RequestState
from .tier_changes import TierChange, TierChanges
from .usage import End
from .weight_checks import WAIT_SECONDS, Verdict

_RESET_SECONDS = 10.0
_STOP_LOADS_SECONDS = 5.0
# vLLM kills a stopping engine when its time is up, so a late receipt is awaited only this long.
_STOP_REPLY_SECONDS = 1.0
_LEAVE_SECONDS = 0.5


class Filled(NamedTuple):
    """Device blocks of one request and cache group that a step or a load has completed."""

    request: RequestState
    group: int
    blocks: dict[int, int]  # Each device block, by its number in the request's chain.
    tail_end: int = 0  # If set, its one block is a tail that ends at this token.
    is_loaded: bool = False  # They came from the tiers, and were not computed.


class EngineClient:
    """The cache as vLLM's scheduler thread uses it. Only the methods that say so block.

    For each request an engine calls `open_request`, `enqueue`, `lookup`, `admit`, `note_start`,
    `withdraw` and `close_request`. For each step it calls `plan_step`, `complete_loads` and
    `complete_step`.
    """

    def __init__(self, manager: CacheManager) -> None:
        parts = manager.parts
        self._manager = manager
        self._lock = manager.lock
        self._ledger = parts.ledger
        self._tasks = parts.tasks
        self._stats = parts.stats
        self._loads = manager.loads
        self._offloader = manager.offloader
        self._deferred = manager.deferred
        self._usage = manager.usage
        self._changes: TierChanges | None = None  # The first call of `tier_changes` makes it.
        with self._lock:
            self._copy_ahead = CopyAhead(parts.engine, parts.ledger, manager.offloader, parts.loans)
        self._invalidator = Invalidator(
            parts.ledger, parts.tasks, manager.requests.leases, manager.tiers
        )

    # A request.

    def open_request(
        self,
        name: str,
        prompt: Prompt,
        options: object = None,
        salt: str | None = None,
        hints: Hints | None = None,
        vouchable_tokens: float = math.inf,
    ) -> RequestState:
        """Begin a request. `options` is the client's `kv_transfer_params["kvtier"]`.

        Only the KV of its first `vouchable_tokens` may ever leave the engine.
        """
        with self._lock:
            request = self._manager.requests.open(name, prompt, options, salt, vouchable_tokens)
            if hints:
                if hints.invalidates_request:
                    request.retention = request.retention.model_copy(update={"store": False})
                self._deferred.finish()  # The lease that a hint ends may not be granted yet.
                request.hints = self._invalidator.apply(hints)
        return request

    def enqueue(self, request: RequestState, limit: int, priority: int = 0) -> None:
        """The request has joined vLLM's queue, behind those whose `priority` is no higher.

        Here and in the methods below, `limit` is the most tokens that the request's hit may have.
        """
        with self._lock:
            self._usage.arrived(request, limit)
            if not request.is_erased:
                self._loads.enqueue(request, limit, priority)

    def requeue(self, request: RequestState, limit: int) -> None:
        """vLLM has preempted the request."""
        with self._lock:
            self._loads.requeue(request, limit)

    def expects_load(self, request: RequestState, limit: int, if_in_doubt: bool = False) -> bool:
        """Whether the tiers now have a longer hit than the device. No blocks are pinned."""
        with self._lock:
            return not request.is_erased and self._loads.expects_load(request, limit, if_in_doubt)

    def lookup(self, request: RequestState, on_device: int, limit: int) -> int | None:
        """The tokens that can be loaded past the whole blocks of `on_device`.

        None says to ask again later. A hit is offered only if it ends after `on_device`.
        """
        with self._lock:
            tokens = self._look_up(request, on_device, limit)
            if tokens is None:
                request.attempts.begin_wait(self._tasks.now())
            else:
                request.attempts.end_wait(self._tasks.now())
            return tokens

    def admit(self, request: RequestState, tokens: int, tables: Tables) -> dict[str, int]:
        """vLLM has given the request its blocks. Returns the tokens that each source will load."""
        with self._lock:
            if request.tracked is None:
                self._manager.requests.track(request)
                self._count_lookup(request, is_loading=tokens > 0)
            self._manager.memory_eraser.covers(request)
            request.is_traced = False
            return self._loads.admit(request, tokens, tables)

    def note_start(self, request: RequestState, cached: int) -> None:
        """vLLM is about to compute the request, after its first `cached` tokens.

        A `cached` of 0 stands for the length of vLLM's own hit on the device.
        """
        with self._lock:
            self._usage.started(request, cached or request.answer.on_device)

    def report_of(self, request: RequestState) -> dict[str, Any] | None:
        """What a client that asked for a report is told. Ask before `withdraw`."""
        with self._lock:
            return self._usage.report(request)

    def note_foreign(self, request: RequestState, start: int) -> None:
        """Another connector brings the request's KV from this token on, from unknown weights."""
        with self._lock:
            request.vouchable_tokens = min(request.vouchable_tokens, start)
            self._ledger.vouching.has_foreign = True

    def withdraw(self, request: RequestState, end: End | None = None) -> None:
        """The request has finished. Steps under way can still fill its blocks."""
        with self._lock:
            self._loads.abandon(request)
            self._usage.finished(request, end)
            self._tasks.changed.retest()

    def offer_request(self, request: RequestState) -> None:
        """Give a finished request to the sinks that take whole requests, before it is closed.

        `close_request` does that too, but only when a step returns, and an idle engine may never
        take that step's output.
        """
        if self._manager.sinks.request_sinks and not request.is_offered:
            with self._lock:
                self._deferred.add(partial(self._manager.requests.offer, request))

    def close_request(self, request: RequestState, answer: Answer = NO_ANSWER) -> None:
        with self._lock:
            self._deferred.add(partial(self._close, request, answer))

    # A step.

    def plan_step(self, number: int, prefill: Prefill, changes: DeviceChanges) -> Step:
        with self._lock:
            self._deferred.note_step(prefill.requests)
            self._deferred.finish_for(changes.reused, changes.lost)
            self._loads.costs.prefill.dispatched(number, prefill)
            loads = self._loads.end_pass(computing=prefill.step_tokens > 0)
            step = self._offloader.plan_step(number, changes, loads)
            if blocks := self._copy_ahead.next_to_copy(changes):
                self._deferred.add(partial(self._copy_ahead.copy, blocks))
            self._tasks.changed.retest()
            return step

    def complete_loads(
        self, results: Iterable[LoadResult], over: Mapping[str, RequestState | None]
    ) -> dict[str, int]:
        """Take in the workers' results, and end the loads of the requests in `over`.

        `over` has the requests whose loads every worker has now reported. For each load that failed
        but left a prefix on the device, the result has the length of that prefix in tokens.
        """
        with self._lock:
            kept = self._loads.complete(results, over)
            self._tasks.changed.retest()
            return kept

    def complete_step(self, number: int, lost: Sequence[int], filled: Sequence[Filled]) -> None:
        """This step's output has come back. `lost` blocks have lost their hashes since the plan."""
        with self._lock:
            self._deferred.finish_for(lost)
            self._offloader.written_by = number
            self._loads.costs.prefill.returned(number)
            self._offloader.lose(lost)
            self.note_filled(filled)

    def note_filled(self, filled: Sequence[Filled]) -> None:
        """Enter these device blocks in the ledger. The steps that wrote them have come back."""
        blocks = [each.blocks.values() for each in filled]
        with self._lock:
            self._deferred.add(partial(self._enter, filled), blocks)

    def take_erased(self) -> Erased | None:
        """What the device may no longer serve. Ask before vLLM looks at its prefix cache."""
        eraser = self._manager.memory_eraser
        if not eraser.on_device:
            return None
        with self._lock:
            erased = eraser.on_device
            eraser.on_device = None
        return erased

    def stop_loads(self, last_step: int, may_stop: Callable[[list[str]], bool]) -> list[str]:
        """Fail the loads of all requests that wait for one, if `may_stop` agrees to those names.

        It blocks until no worker writes to their device blocks any more, and returns the names. The
        result is empty if `may_stop` refuses, or if a worker fails or is late.
        """
        admission = self._loads.admission
        names = sorted({*admission.parked, *admission.loading})
        if not names or not may_stop(names):
            return []
        parts = self._manager.parts
        seconds = _STOP_LOADS_SECONDS
        stopping = ask(parts.workers.connections, "stop_loads", last_step, seconds=seconds)
        stopped = self._tasks.submit(stopping)
        if not parts.runtime.wait_for(stopped, with_reply(seconds)) or stopped.exception():
            return []
        with self._lock:
            admission.parked.clear()
        return names

    def tier_changes(self, at_least_one: bool = False) -> list[TierChange]:
        """Arrivals and departures below the device since the last call, a bounded number."""
        with self._lock:
            if self._changes is None:
                self._changes = TierChanges(self._ledger, self._manager.served_bits)
            return self._changes.take(at_least_one)

    def has_news(self) -> bool:
        """Whether `tier_changes` or `take_erased` has anything urgent. Any thread may ask."""
        if self._changes is None or self._changes.has_news:
            return True
        return self._manager.memory_eraser.on_device is not None

    # The whole cache.

    def doubt_weights(self) -> None:
        """Have the next lookup wait for a check of the weights, unless one is due already."""
        with self._lock:
            if not self._manager.weights.is_in_doubt:
                self._manager.weights.doubt()

    def doubt_weights_anew(self) -> None:
        """Have the next lookup wait for a new check of the weights, even if one is under way."""
        with self._lock:
            self._manager.weights.doubt()

    def before_device_reset(self) -> None:
        """Block while host memory gets the blocks that the sinks have yet to write."""
        manager = self._manager
        with self._lock:
            self._deferred.finish()
            if not self._ledger.vouching.needs_check and not manager.sinks.has_work:
                return
        deadline = self._tasks.deadline(WAIT_SECONDS)
        saving = manager.drain.save_from_device(self._ledger, self._offloader, deadline)
        manager.parts.runtime.wait_for(self._tasks.submit(saving), with_reply(WAIT_SECONDS))

    def reset_device(self) -> None:
        """vLLM has emptied its prefix cache."""
        with self._lock:
            self._deferred.finish()
            self._offloader.reset_device()
            self._offloader.enabled = self._manager.parts.workers.host.slots > 0
            self._manager.weights.doubt()
            if self._changes:  # vLLM is about to say that every block is gone, from every tier.
                self._changes.tracker.start_over()
        self._tasks.wake()

    def reset(self) -> bool:
        """Erase what the tiers hold. It blocks, and gives whether that is done."""
        erasures = self._manager.drop(erase=True)
        self._tasks.wake()
        wait = self._manager.parts.runtime.wait
        is_done = wait(lambda: all(each.done() for each in erasures), _RESET_SECONDS)
        if is_done and not any(each.exception() for each in erasures):
            return True
        log.error("kvtier: the cache is no longer served, but its files could not be erased yet")
        return False

    def turn_off(self, reason: str) -> None:
        """Turn the cache off until a restart, and stop copying and announcing blocks.

        Steps will no longer wait for copies from the device, so a copy could read a block while a
        step overwrites it.
        """
        with self._lock:
            self._stats.fault("internal", f"off until a restart: {reason}")
            self._manager.erasures.eraser.is_off = True
            self._offloader.enabled = False
            self._deferred.discard()
            self._manager.drop(erase=False)
            self._offloader.reset_device()

    def stop(self, seconds: float) -> None:
        """The engine is about to stop its workers. Block while the sinks get what they lack."""
        self._manager.events.announce_stop()
        terms = DrainTerms(
            self._tasks.deadline(seconds),
            offers_again=True,
            awaits_recovery=False,
            awaits_allowance=False,
        )
        drained = self._tasks.submit(self._manager.drain.run(terms))
        if self._manager.parts.runtime.wait_for(drained, seconds + _STOP_REPLY_SECONDS):
            problem = problems_in(drained.result())
            if problem:
                log.info("kvtier: stopping, though %s", problem)
        self._manager.leave_boards(_LEAVE_SECONDS)
        self._stats.is_stopping = True

    def count_fault(self, kind: str, message: str) -> None:
        with self._lock:
            self._stats.fault(kind, message)

    def count_uncacheable(self) -> None:
        with self._lock:
            self._stats.missed("not_cacheable")

    def _look_up(self, request: RequestState, on_device: int, limit: int) -> int | None:
        verdict = self._manager.weights.before_lookup()
        if verdict is Verdict.KNOWN and not request.is_erased:
            return self._loads.lookup(request, on_device, limit)
        if verdict is Verdict.PENDING:
            self._loads.read_ahead.leave_alone(request.name)
            return None
        self._loads.withdraw(request)
        if verdict is Verdict.UNKNOWN:
            request.answer = LastAnswer(on_device, "not_ready")
        return 0

    def _count_lookup(self, request: RequestState, is_loading: bool) -> None:
        on_device = request.answer.on_device
        if is_loading:  # A load replaces the part of the device's hit that is inside a block.
            on_device = self._ledger.shape.whole_blocks(on_device)
        self._stats.count("lookups")
        self._stats.count("lookup_tokens", amount=request.prompt.prompt_tokens)
        self._stats.hit("gpu", on_device)
        if request.answer.miss:
            self._stats.missed(request.answer.miss)

    def _enter(self, filled: Iterable[Filled]) -> None:
        eraser = self._manager.memory_eraser
        for each in filled:
            if eraser.covers(each.request):
                eraser.evict_from_device(list(each.blocks.values()))
            elif each.request.tracked:
                self._enter_blocks(each)
        self._tasks.changed.notify()

    def _enter_blocks(self, filled: Filled) -> None:
        """Give these device blocks their rows in the ledger, and offer those to the sinks."""
        request, group, blocks, tail_end, is_loaded = filled
        assert request.tracked is not None
        ledger = self._ledger
        if tail_end:
            rows = dict.fromkeys(blocks, ledger.fill_tail(request.tracked, group, tail_end))
        else:
            rows = ledger.fill(request.tracked, group, blocks)
        row_of = {blocks[number]: row for number, row in rows.items() if row}
        self._stats.dropped("untracked", len(rows) - len(row_of), UNTRACKED)
        if not is_loaded:
            size = ledger.shape.groups[group].block_size
            ends = {row: tail_end or (number + 1) * size for number, row in rows.items() if row}
            self._manager.weights.note_computed(request, ends)
        new = self._offloader.arrive(list(row_of), list(row_of.values()), as_tails=tail_end > 0)
        self._manager.sinks.offer_rows(request, new)
        self._manager.requests.offer_running(request)

    def _close(self, request: RequestState, answer: Answer) -> None:
        if self._changes and request.tracked and not self._manager.memory_eraser.covers(request):
            self._changes.note_used(request.tracked)
        self._manager.requests.close(request, answer)
        self._usage.classified(request)
