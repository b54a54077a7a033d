"""A request's way from vLLM's queue to its load: lookups, waiting, the choice to load, the plan.

`admission.py` defines the terms *pass*, *offer* and *parked*.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from .._interfaces import NoHit, Patience, PlaceInQueue, Query, Source
from .._ledger.table import GPU
from .._runtime.messages import Load, LoadResult
from .admission import Admission
from .costs import Costs
from .loads import Loading, Tables, plan_load
from .lookup import Hit, find, new_query, probe, share_tokens
from .memory_sources import held_in
from .needs import needs_of
from .read_ahead import ReadAhead
from .request import Attempts, HeldBack, LastAnswer, RequestState
from .tier import TierParts

# A request waits for blocks on their way to host memory until both of these have passed.
_PATIENT_SECONDS = 1.0
_PATIENT_LOOKUPS = 4
_MOST_FAILED_LOADS = 2
# For this long, an offer, or the refusal of a hit that is too slow, is repeated with no new search.
_ANSWER_SECONDS = 1.0


class LoadPlanner:
    """An engine's lookups and loads. The manager owns it, and its lock guards it.

    vLLM asks about each waiting request again in every step. So a prompt that has a hit is searched
    again only when the answer may have changed, and its blocks are pinned only when it may start.
    Throughout, `limit` is the most tokens that a request's hit may have.
    """

    def __init__(self, parts: TierParts, sources: Sequence[Source], served_bits: int) -> None:
        self.sources = sources
        self.local_sources = [source for source in sources if not source.remote]
        self.admission = Admission(parts.engine)
        self.costs = Costs(parts.engine, parts.workers, parts.tasks, parts.stats)
        self.read_ahead = ReadAhead(
            parts.ledger,
            parts.workers,
            parts.tasks,
            parts.stats,
            sources,
            self.costs,
            self._is_reading,
        )
        if parts.engine.device_blocks and not all(source.in_arena for source in sources):
            self.read_ahead.start(parts.loans)
        self._engine = parts.engine
        self._ledger = parts.ledger
        self._stats = parts.stats
        self._now = parts.tasks.now
        self._slot_bytes = parts.workers.slot_bytes
        self._below_device = served_bits & ~GPU
        self._planned: list[Load] = []
        self._deferred_tokens = 0  # Of the requests that this pass has told to ask again later.

    def enqueue(self, request: RequestState, limit: int, priority: int) -> None:
        """Mark a new request's blocks as awaited, and queue the request for reading ahead.

        A source that `asks_early` is probed now, so that its answer is ready for the lookup.
        """
        request.attempts.place = PlaceInQueue(priority, could_start_at=math.inf)
        awaited = self._ledger.awaited
        request.waiter = awaited.new_waiter(priority)
        awaited.join(request.waiter, partial(needs_of, self._ledger, request, limit))
        self.read_ahead.add(request, limit, priority)
        for source in self.sources:
            if source.asks_early:
                query = self._query_for(request, 0, limit)
                probe(query, self.local_sources)
                query.reached = query.shape.whole_blocks(query.reach(query.found, 0))
                source.probe(query)

    def requeue(self, request: RequestState, limit: int) -> None:
        """vLLM has preempted the request, which gets its old place in the queue back."""
        if request.waiter:
            find_needs = partial(needs_of, self._ledger, request, limit)
            self._ledger.awaited.join(request.waiter, find_needs)

    def expects_load(self, request: RequestState, limit: int, if_in_doubt: bool) -> bool:
        """Whether the tiers now have a longer hit than the device.

        Remote sources are not asked. If only they could have more, the answer is `if_in_doubt`.
        """
        if request.attempts.failed_loads >= _MOST_FAILED_LOADS:
            return False
        query = new_query(self._ledger, request.prompt, 0, limit)
        probe(query, self.local_sources)
        on_device = query.reach(held_in(query, self._ledger, GPU), 0)
        if query.reach(query.found, 0) > on_device:
            return True
        return if_in_doubt and len(self.local_sources) < len(self.sources)

    def lookup(self, request: RequestState, on_device: int, limit: int) -> int | None:
        """The tokens that the request can load, or None if vLLM is to ask again later."""
        # vLLM goes on to the next request after a deferred one. That one could have started only if
        # the deferred requests before it would not have filled the step.
        place = request.attempts.place
        if self._deferred_tokens < self._engine.step_tokens:
            place.could_start_at = min(place.could_start_at, self._now())
        tokens = self._answer(request, on_device, limit)
        if tokens is None:
            self._deferred_tokens += limit - on_device
        return tokens

    def _answer(self, request: RequestState, on_device: int, limit: int) -> int | None:
        """Repeat the request's last answer if that still holds, or else look afresh."""
        admission = self.admission
        name = request.name
        last = request.answer
        if name in admission.hopeless:
            # vLLM finds no room for this load though nothing else runs, so the request is computed.
            request.attempts.failed_loads = _MOST_FAILED_LOADS
        elif on_device == last.on_device:
            if last.held_back and admission.must_wait(last.held_back):
                return None
            if self._now() < last.good_until:
                if name in admission.offers:
                    return self._offer(request, admission.offers.pop(name))
                if last.was_refused:
                    return 0
        return self._look_afresh(request, on_device, limit)

    def admit(self, request: RequestState, tokens: int, tables: Tables) -> dict[str, int]:
        """Plan the load of the hit that was offered. Returns the tokens from each source."""
        request.attempts.deferrals = 0
        request.attempts.scratch = {}
        request.expire_answer()
        self._leave_queue(request)
        if not tokens:
            self.withdraw(request)
            return {}
        hit = self.admission.offers[request.name]
        request.attempts.begin_wait(self._now())
        if request.tracked:
            self._ledger.backdate(request.tracked, hit.born)
        credited = self.read_ahead.finish(request.name, hit)
        self.admission.start(request.name, Loading(hit, credited, self._engine, request))
        limits = self.costs.limits(hit)
        load = plan_load(self._engine.shape, request.name, hit, tokens, tables, limits)
        self._planned.append(load)
        return share_tokens(hit.end - hit.start, credited)

    def withdraw(self, request: RequestState) -> None:
        self.admission.withdraw(request.name)
        self.read_ahead.cancel(request.name)

    def abandon(self, request: RequestState) -> None:
        """The request has finished, so no source need look for it any more."""
        request.attempts.place.has_left = True
        self._leave_queue(request)
        self.withdraw(request)

    def let_go(self, request: RequestState) -> None:
        """Unpin a waiting request's blocks, so that an erasure can take them.

        A load under way keeps its blocks. So does an offer from this pass, which vLLM may take.
        """
        self.admission.withdraw_old_offer(request.name)
        self.read_ahead.cancel(request.name)
        request.expire_answer()

    def holds_blocks_for(self, request: RequestState) -> bool:
        """Whether the request has been offered a hit, or is loading one."""
        if request.name in self.admission.offers:
            return True
        load = self.admission.loading.get(request.name)
        return load is not None and load.request is request

    def end_pass(self, computing: bool) -> list[Load]:
        """vLLM has been through its queue. Returns the loads that the step is to start."""
        self.admission.end_pass(computing)
        self.read_ahead.end_pass()
        self._ledger.awaited.catch_up()
        self._deferred_tokens = 0
        planned = self._planned
        self._planned = []
        return planned

    def complete(
        self, results: Iterable[LoadResult], over: Mapping[str, RequestState | None]
    ) -> dict[str, int]:
        """Take in the workers' results, and end the loads of the requests in `over`.

        For each failed load that left a prefix on the device, the result has the prefix's tokens.
        """
        loading = self.admission.loading
        results = [each for each in results if each.request in loading]
        self.costs.note(results)
        for result in results:
            loading[result.request].report(result, self._stats)
        kept = {}
        for name in sorted(loading.keys() & over):
            load = self._end_load(name)
            request = over[name]
            if load.miss and request:
                request.attempts.failed_loads += 1
                if load.end > load.hit.start:
                    kept[name] = load.end
        return kept

    def void(self) -> None:
        """The tiers have been emptied, so no earlier answer holds."""
        self.admission.end_offers()
        self.read_ahead.void()

    def _leave_queue(self, request: RequestState) -> None:
        if request.waiter:
            self._ledger.awaited.leave(request.waiter)

    def _end_load(self, name: str) -> Loading:
        # The request stays parked, as its device blocks are taken until vLLM runs or frees it.
        load = self.admission.loading.pop(name)
        if load.request and load.request.tracked:
            self._ledger.backdate(load.request.tracked, load.hit.born)
        load.hit.release()
        # If the request has finished, or a reset has taken its blocks back, no prefix is kept.
        if load.miss and name not in self.admission.parked:
            load.end = load.hit.start
        served = load.count(self._stats, self._slot_bytes)
        if load.request:
            attempts = load.request.attempts
            attempts.loaded = served
            attempts.miss = load.miss or load.request.answer.miss
            attempts.end_wait(self._now())
        self.costs.prefill.note_loaded(load.hit.start, load.end)
        return load

    def _is_reading(self, remote: bool) -> bool:
        """Whether any load reads from a remote source, or with `remote` False from a local one."""
        sources = (each for load in self.admission.loading.values() for each in load.hit.segments)
        return any(not each.in_arena and each.remote == remote for each in sources)

    def _look_afresh(self, request: RequestState, on_device: int, limit: int) -> int | None:
        """Search the sources, unless a cheaper test shows that the request must wait or compute."""
        admission = self.admission
        was_offered = request.name in admission.offers
        admission.withdraw(request.name)
        request.answer = LastAnswer(on_device)
        if request.attempts.failed_loads >= _MOST_FAILED_LOADS:
            return 0
        if request.attempts.is_pending():
            return None
        if not was_offered and self.read_ahead.holds_up(request.name):
            return None
        if admission.queue_is_stopped and self._holds_next_block(request, limit):
            request.answer.held_back = HeldBack(0)  # With no search, the hit's size is unknown.
            return None
        return self._search(request, limit)

    def _holds_next_block(self, request: RequestState, limit: int) -> bool:
        """Whether a tier has the block after the device's hit: a cheap sign that there is a hit.

        That holds only if all groups have full attention, so for other models this is False.
        """
        shape = self._engine.shape
        start = request.answer.on_device
        keys = request.prompt.keys(0)
        first = start // shape.groups[0].block_size
        if shape.sparse or limit - start < shape.alignment or first >= len(keys):
            return False
        return self._ledger.where.is_in(self._ledger.blocks.find(keys[first]), self._below_device)

    def _query_for(self, request: RequestState, cached: int, limit: int) -> Query:
        query = new_query(self._ledger, request.prompt, cached, limit)
        query.scratch = request.attempts.scratch
        query.place = request.attempts.place
        query.prefill_seconds = self.costs.prefill.seconds
        return query

    def _search(self, request: RequestState, limit: int) -> int | None:
        """Search the sources, record what was found in `request.answer`, and offer any hit."""
        answer = request.answer
        attempts = request.attempts
        query = self._query_for(request, answer.on_device, limit)
        query.patience = self._patience(attempts)
        found = self._find_worth_loading(request, query)
        if found is NoHit.PENDING:
            if not attempts.deferrals:
                attempts.first_deferred_at = self._now()
            attempts.deferrals += 1
            attempts.is_pending = query.is_pending
            return None
        answer.good_until = self._now() + _ANSWER_SECONDS
        if isinstance(found, Hit):
            answer.junction = _junction(query, found.end)
            return self._offer(request, found)
        answer.junction = _junction(query, answer.on_device)
        answer.was_refused = answer.miss == "too_slow"
        if limit - answer.on_device >= query.shape.step and not answer.miss:
            answer.miss = "not_ready" if found is NoHit.NOT_READY else "not_cached"
        return 0

    def _find_worth_loading(self, request: RequestState, query: Query) -> Hit | NoHit:
        """Search again without each source that would take longer than computing."""
        sources = self.local_sources if request.attempts.failed_loads else self.sources
        loading = [load.hit for load in self.admission.loading.values()]
        while True:
            found = find(query, sources)
            if not isinstance(found, Hit):
                return found
            slow = self.costs.too_slow(found, loading)
            if not slow:
                return found
            self.costs.release_or_sample(slow, found.segments.pop(slow))
            found.release()
            request.answer.miss = "too_slow"
            sources = [each for each in sources if each is not slow]

    def _offer(self, request: RequestState, hit: Hit) -> int | None:
        request.answer.held_back = self.admission.offer(request.name, hit)
        if request.answer.held_back:
            request.expire_answer()
            return None
        return hit.end - hit.start

    def _patience(self, attempts: Attempts) -> Patience:
        if not attempts.deferrals:
            return Patience.FETCH
        waited = self._now() - attempts.first_deferred_at
        if attempts.deferrals >= _PATIENT_LOOKUPS and waited > _PATIENT_SECONDS:
            return Patience.NONE
        return Patience.WAIT


def _junction(query: Query, cached: int) -> int:
    """The token at which the prompt parts from earlier ones, or 0 if that is not past `cached`.

    If vLLM keeps a window or recurrent state at that token, the next prompt with this start can
    hit. A model with only full attention needs no such state, and always gets 0.
    """
    if not query.shape.sparse or query.limit - cached < query.shape.step:
        return 0
    junction = max(query.shared(query.found, cached), query.junction)
    return junction if junction > cached else 0
