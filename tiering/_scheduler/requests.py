"""A request's life in the ledger, which is the same for an engine's requests and a script's."""

import math

from .._ledger.leases import Leases
from .._ledger.ledger import Ledger, Prompt, TrackedRequest
from .._ledger.origins import tenant_of
from .._ledger.retention import DEFAULT_RETENTION, parse_retention
from .._policy.base import NO_ANSWER, Answer
from .._runtime.stats import Loss, Stats
from .._runtime.tasks import TaskLoop, in_steps
from .._runtime.waiting import Condition, Task
from .memory_eraser import MemoryEraser
from .request import RequestState
from .sinks import Sinks
from .weight_checks import WeightChecks

_SHOWN_COMPLAINTS = 5
_SPANS_AT_ONCE = 8  # Each offer costs a sink a look at the whole prompt.
_SHORTEST_PAUSE = 1.0
# Blocks that are read back from a tier can have priorities that expire, and nothing wakes the
# expiry task for those. So the task looks at least this often.
_LONGEST_PAUSE = 5.0


class Requests:
    """Opens and closes requests, and ends the priorities that they set. The lock guards it."""

    def __init__(
        self,
        ledger: Ledger,
        sinks: Sinks,
        eraser: MemoryEraser,
        weights: WeightChecks,
        tasks: TaskLoop,
        stats: Stats,
    ) -> None:
        self.leases = Leases(ledger)
        self._ledger = ledger
        self._sinks = sinks
        self._eraser = eraser
        self._weights = weights
        self._tasks = tasks
        self._stats = stats
        self._has_new_expiry = Condition()
        tasks.keep_running(self._expire)

    def open(
        self,
        name: str,
        prompt: Prompt,
        options: object,
        salt: str | None,
        vouchable_tokens: float = math.inf,
    ) -> RequestState:
        """Begin a request. `options` is the client's `kv_transfer_params["kvtier"]`."""
        request = RequestState(name, prompt, DEFAULT_RETENTION, tenant_of(salt), self._tasks.now())
        request.vouchable_tokens = vouchable_tokens
        if options is not None:
            request.retention, complaints = parse_retention(options)
            if complaints:
                problems = "; ".join(complaints[:_SHOWN_COMPLAINTS])
                message = f"a request is not stored, as its kvtier options are invalid: {problems}"
                self._stats.fault("retention", message, len(complaints))
        self._eraser.add(request)
        return request

    def track(self, request: RequestState) -> TrackedRequest:
        """Count the known part of the prompt as used, and hold its rows until `close`."""
        if request.tracked is None:
            request.tracked = self._ledger.begin(request.prompt, request.retention, request.arrived)
        return request.tracked

    def offer_running(self, request: RequestState) -> None:
        """Let the sinks that take whole requests begin on one, as its blocks fill.

        They hear of it when its prompt is computed, and after every so many tokens.
        """
        tracked = request.tracked
        if not tracked or request.is_offered or not self._sinks.request_sinks:
            return
        shape = self._ledger.shape
        tokens = tracked.tokens_in(shape, shape.dense_groups)
        whole_prompt = shape.whole_blocks(request.prompt.prompt_tokens)
        ends_prompt = request.offered_tokens < whole_prompt <= tokens
        stretch = _SPANS_AT_ONCE * min(sink.span for sink in self._sinks.request_sinks)
        if ends_prompt or tokens >= request.offered_tokens + stretch:
            request.offered_tokens = tokens
            tracked.vouchable_tokens = self._weights.vouchable_tokens(request)
            for sink in self._sinks.request_sinks:
                sink.add_running(tracked)

    def offer(self, request: RequestState) -> None:
        """Give a finished request to the sinks that take whole requests, once."""
        if not request.tracked or request.is_offered or self._eraser.covers(request):
            return
        request.is_offered = True
        request.tracked.vouchable_tokens = self._weights.vouchable_tokens(request)
        for sink in self._sinks.request_sinks:
            sink.add(request.tracked, request.junction)
            if request.retention.store and not request.only_reads:
                self._count_if_too_short(request.tracked, sink.span)

    def _count_if_too_short(self, tracked: TrackedRequest, span: int) -> None:
        """Count a request that has whole blocks, but too few for a sink to store any."""
        chains = zip(tracked.rows, self._ledger.shape.chains, strict=True)
        if max(len(rows) * chain.group.block_size for rows, chain in chains) < span:
            cause = f"were of prompts under {span} tokens, too short for a tier to store"
            loss = Loss(cause, is_failure=False)
            self._stats.dropped("too_short", sum(map(len, tracked.rows)), loss)

    def close(self, request: RequestState, answer: Answer = NO_ANSWER) -> None:
        """Have the policy value a request's blocks, offer them to the sinks, and release the rows.

        The sinks come after the policy and the leases, since they order their writes by value. An
        erased request's rows are only released.
        """
        tracked = request.tracked
        if not tracked:
            return
        if self._eraser.covers(request):
            self._ledger.release(tracked)
            return
        self._ledger.classify(tracked, answer)
        if request.hints:
            refused = self.leases.grant(request.hints, self._ledger.chains_of(tracked))
            if refused:
                self._stats.fault("retention", "a cpu.retain hint is over the limits", refused)
        self._sinks.offer_finished(request, tracked)
        self.offer(request)
        self._ledger.release(tracked)
        if request.hints or request.retention is not DEFAULT_RETENTION:
            self._has_new_expiry.notify()
        self._tasks.changed.notify()

    def _expire(self) -> Task[None]:
        while True:
            yield from in_steps(self.leases.expire())
            yield from in_steps(self._ledger.expire())
            left = min(self._ledger.next_expiry, self.leases.next_expiry) - self._tasks.now()
            yield self._has_new_expiry.wait(min(max(left, _SHORTEST_PAUSE), _LONGEST_PAUSE))
