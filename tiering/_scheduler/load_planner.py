"""A request's way from vLLM's queue to its load: lookups, waiting, the choice to load, the plan."""

from collections.abc import Iterable, Mapping, Sequence

from .._interfaces import NoHit, Patience, Query, Source
from .._ledger.table import GPU
from .._runtime.messages import Load, LoadResult
from .admission import Admission
from .core import Core
from .costs import Costs
from .loads import Loading, Tables, plan_load
from .lookup import Hit, find, new_query, probe, share_tokens
from .memory_sources import held_in
from .read_ahead import ReadAhead
from .request import HeldBack, RequestState

# A request waits for blocks on their way to host memory until both of these have passed.
_PATIENT_SECONDS = 1.0
_PATIENT_LOOKUPS = 4
_MOST_FAILED_LOADS = 2
_ANSWER_SECONDS = 1.0


class LoadPlanner:
    """An engine's lookups and loads. The manager owns it, and calls it with the lock held.

    vLLM asks about each waiting request again in every step. So a request's prompt is searched only
    when the answer may have changed, and its blocks are pinned only when it may start.
    """

    def __init__(self, core: Core, sources: Sequence[Source]) -> None:
        self._core = core
        self.sources = sources
        self.local_sources = [source for source in sources if not source.remote]
        self.admission = Admission(core.engine)
        self.costs = Costs(core)
        self.read_ahead = ReadAhead(core, self.local_sources, self.costs, self._is_reading)
        self._planned: list[Load] = []

    def enqueue(self, request: RequestState, limit: int, priority: int) -> None:
        self.read_ahead.add(request, limit, priority)
        for source in (source for source in self.sources if source.asks_early):
            query = new_query(self._core.ledger, request.prompt, 0, limit)
            probe(query, self.local_sources)
            query.notes = request.notes
            query.reached = query.shape.whole_blocks(query.reach(query.found, 0))
            source.probe(query)

    def expects_load(self, request: RequestState, limit: int, if_in_doubt: bool) -> bool:
        if request.failed_loads >= _MOST_FAILED_LOADS:
            return False
        query = new_query(self._core.ledger, request.prompt, 0, limit)
        probe(query, self.local_sources)
        on_device = query.reach(held_in(query, self._core.ledger, GPU), 0)
        in_doubt = len(self.local_sources) < len(self.sources)
        return query.reach(query.found, 0) > on_device or (if_in_doubt and in_doubt)

    def lookup(self, request: RequestState, on_device: int, limit: int) -> int | None:
        admission = self.admission
        name = request.name
        if name in admission.hopeless:
            request.failed_loads = _MOST_FAILED_LOADS
        elif on_device == request.on_device:
            if request.held_back and admission.must_wait(request.held_back):
                return None
            if self._core.now() < request.repeat_answer_until:
                if hit := admission.offers.pop(name, None):
                    return self._offer(request, hit)
                if request.was_refused:
                    return 0
        was_offered = name in admission.offers
        admission.withdraw(name)
        request.on_device = on_device
        request.miss = None
        request.junction = 0
        request.held_back = None
        request.repeat_answer_until = 0.0
        if request.failed_loads >= _MOST_FAILED_LOADS:
            return 0
        if request.is_pending() or (not was_offered and self.read_ahead.holds_up(name)):
            return None
        if admission.queue_is_stopped and self._holds_next_block(request, limit):
            request.held_back = HeldBack(0)
            return None
        return self._search(request, limit)

    def admit(self, request: RequestState, tokens: int, tables: Tables) -> dict[str, int]:
        request.deferrals = 0
        request.notes = {}
        request.repeat_answer_until = 0.0
        if not tokens:
            self.withdraw(request)
            return {}
        hit = self.admission.offers[request.name]
        shape = self._core.engine.shape
        if request.tracked:
            self._core.ledger.backdate(request.tracked, hit.born)
        credited = self.read_ahead.finish(request.name, hit)
        self.admission.start(request.name, Loading(hit, credited, self._core, request))
        load = plan_load(shape, request.name, hit, tokens, tables, self.costs.limits(hit))
        self._planned.append(load)
        return share_tokens(hit.end - hit.start, credited)

    def withdraw(self, request: RequestState) -> None:
        self.admission.withdraw(request.name)
        self.read_ahead.finish(request.name, None)

    def let_go(self, request: RequestState) -> None:
        """Keep no blocks for the request, except those of a load that vLLM counts on."""
        self.admission.withdraw_old_offer(request.name)
        self.read_ahead.finish(request.name, None)

    def end_pass(self, computing: bool) -> list[Load]:
        self.admission.end_pass(computing)
        self.read_ahead.end_pass()
        planned = self._planned
        self._planned = []
        return planned

    def complete(
        self, results: Iterable[LoadResult], over: Mapping[str, RequestState | None]
    ) -> dict[str, int]:
        loading = self.admission.loading
        kept = {}
        self.costs.note(results := [each for each in results if each.request in loading])
        for result in results:
            loading[result.request].report(result)
        for name in sorted(loading.keys() & over):
            # Its device blocks still count against admission until vLLM runs or frees it.
            load = loading.pop(name)
            request = over[name]
            load.hit.release()
            if load.miss and name not in self.admission.parked:  # Its blocks have been taken back.
                load.end = load.hit.start
            load.count()
            saved = self.costs.prefill.seconds(load.hit.start, load.end)
            self._core.stats.seconds_saved += saved or 0.0
            if load.miss and request:
                request.failed_loads += 1
                if load.end > load.hit.start:
                    kept[name] = load.end
        return kept

    def void(self) -> None:
        """The tiers have been emptied, so no earlier answer holds."""
        self.admission.end_offers()
        self.read_ahead.void()

    def _is_reading(self) -> bool:
        hits = (load.hit for load in self.admission.loading.values())
        return any(not (each.in_arena or each.remote) for hit in hits for each in hit.segments)

    def _holds_next_block(self, request: RequestState, limit: int) -> bool:
        """With only full attention, the next block shows that there is something to load."""
        ledger = self._core.ledger
        start = request.on_device
        keys = request.prompt.keys(0)
        first = start // ledger.shape.groups[0].block_size
        if ledger.shape.sparse or limit - start < ledger.shape.alignment or first >= len(keys):
            return False
        row = ledger.blocks.find(keys[first])
        return bool(ledger.states.tiers[row] & self._core.served_tiers & ~GPU)

    def _search(self, request: RequestState, limit: int) -> int | None:
        on_device = request.on_device
        now = self._core.now()
        query = new_query(self._core.ledger, request.prompt, on_device, limit)
        query.patience = self._patience(request)
        query.notes = request.notes
        found = self._find_worth_loading(request, query)
        if found is NoHit.PENDING:
            request.deferred_at = request.deferred_at if request.deferrals else now
            request.deferrals = request.deferrals + 1
            request.is_pending = query.is_pending
            return None
        request.repeat_answer_until = now + _ANSWER_SECONDS
        request.was_refused = request.miss == "too_slow" and not isinstance(found, Hit)
        shape = query.shape
        end = found.end if isinstance(found, Hit) else on_device
        if shape.sparse and limit - end >= shape.step:
            junction = max(query.shared(query.found, end), query.junction)
            request.junction = junction if junction > end else 0
        if isinstance(found, Hit):
            return self._offer(request, found)
        if limit - on_device >= shape.step and not request.miss:
            request.miss = "not_ready" if found is NoHit.NOT_READY else "not_cached"
        return 0

    def _find_worth_loading(self, request: RequestState, query: Query) -> Hit | NoHit:
        sources = self.local_sources if request.failed_loads else self.sources
        loading = [load.hit for load in self.admission.loading.values()]
        while isinstance(found := find(query, sources), Hit):
            if not (slow := self.costs.too_slow(found, loading)):
                break
            self.costs.release_or_sample(slow, found.segments.pop(slow))
            found.release()
            request.miss = "too_slow"
            sources = [each for each in sources if each is not slow]
        return found

    def _offer(self, request: RequestState, hit: Hit) -> int | None:
        request.held_back = self.admission.offer(request.name, hit)
        if request.held_back:
            request.repeat_answer_until = 0.0
        return None if request.held_back else hit.end - hit.start

    def _patience(self, request: RequestState) -> Patience:
        if not request.deferrals:
            return Patience.FETCH
        waited = self._core.now() - request.deferred_at
        tired = request.deferrals >= _PATIENT_LOOKUPS and waited > _PATIENT_SECONDS
        return Patience.NONE if tired else Patience.WAIT
