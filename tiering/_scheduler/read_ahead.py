"""Reads the hits of waiting requests from slower sources into host memory, in queue order.

A *pass* is one walk of vLLM's scheduler through its queue, which happens once a step.

A request's blocks are read first from this machine's sources, and then from the remote ones. Remote
reads have a queue of their own, so that a slow answer from another machine holds up no read from
the disk.
"""

import contextlib
import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from .._interfaces import NoHit, Query, Segment, Source
from .._ledger.ledger import Ledger
from .._ledger.table import GPU
from .._runtime.messages import Read
from .._runtime.stats import Stats
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Condition, Task, Wait
from .costs import Costs
from .host_loans import Account, HostLoans, Loan
from .loads import report_failures
from .lookup import Hit, find, new_query
from .memory_sources import held_in
from .request import RequestState
from .workers import Workers

_HOST_SHARE = 0.25
_WASTE = 0.15  # The extra credit that a block earns when a request uses it.
_FIRST_CREDIT = 0.25  # The credit at the start, as a share of the most that can be saved up.
_PIECES_A_LANE = 4
_PATIENT_SECONDS = 0.1  # A lookup waits for a read until the read has taken this long.
_STALE_ENTRIES = 64  # The queue is cleared of finished requests when it has this many too many.


@dataclass(slots=True, eq=False)
class _Waiting:
    request: RequestState
    limit: int
    from_pass: int  # Nothing is read for it before this pass, as vLLM may start it first.
    loans: list[Loan] = field(default_factory=list)  # What has been read for it.
    blocks: Counter[str] = field(default_factory=Counter)  # How many of those each source gave.
    reading_since: float | None = None
    is_remote: bool = False  # Whether it has come to the remote sources.
    scratch: dict[str, Any] = field(default_factory=dict)  # See `Query.scratch`.
    is_pending: Callable[[], bool] = lambda: False  # Whether a remote source has yet to answer.


class _Queued(NamedTuple):
    priority: int
    arrival: int
    waiting: _Waiting


class _Outcome(Enum):
    READ = "what was asked for has been read"
    PAUSED = "it has to wait for a load or for an answer, and the request keeps its place"
    OVER = "nothing more can be read for the request"


class ReadAhead:
    """The requests in vLLM's queue, and a task that reads for them. `LoadPlanner` owns it.

    The blocks read for a request stay pinned until it starts or ends. *Credit* is the number of
    blocks that may still be read ahead. Each block that is read costs one credit, and each that a
    request then uses earns a little more than one. So clients that abort cannot waste many reads.
    """

    def __init__(
        self,
        ledger: Ledger,
        workers: Workers,
        tasks: TaskLoop,
        stats: Stats,
        sources: Sequence[Source],
        costs: Costs,
        is_loading: Callable[[bool], bool],
    ) -> None:
        """`is_loading` tells whether a load reads from a remote source, or else a local one."""
        self._ledger = ledger
        self._workers = workers
        self._tasks = tasks
        self._stats = stats
        self._sources = sources
        self._costs = costs
        self._is_loading = is_loading
        self._account: Account | None = None  # Until it is started.
        self._waiting: dict[str, _Waiting] = {}
        # Heaps of the requests that are still to be read for: locally, and from remote sources.
        self._queues: tuple[list[_Queued], list[_Queued]] = [], []
        self._arrivals = itertools.count()
        self._passes = 0
        self._has_work = Condition()
        self._credit = self._most_credit * _FIRST_CREDIT

    def start(self, loans: HostLoans) -> None:
        self._account = loans.open_account(_HOST_SHARE)
        self._tasks.keep_running(self._run)

    def add(self, request: RequestState, limit: int, priority: int) -> None:
        if not self._account:
            return
        self.cancel(request.name)
        waiting = _Waiting(request, limit, self._passes + 1)
        self._waiting[request.name] = waiting
        has_local = any(not (source.remote or source.in_arena) for source in self._sources)
        queued = _Queued(priority, next(self._arrivals), waiting)
        if has_local:
            self._push(queued)
        else:
            self._move_on_to_remote(queued)

    def end_pass(self) -> None:
        self._passes += 1
        if self._next():
            self._has_work.notify()

    def leave_alone(self, request: str) -> None:
        """Put off reading for a request that vLLM has room for, and may start in the next pass."""
        if waiting := self._waiting.get(request):
            waiting.from_pass = self._passes + 2

    def holds_up(self, request: str) -> bool:
        """Whether a lookup should wait a moment, so as not to read the same blocks again."""
        waiting = self._waiting.get(request)
        if not waiting or waiting.reading_since is None:
            return False
        self.leave_alone(request)
        return self._tasks.now() < waiting.reading_since + _PATIENT_SECONDS

    def cancel(self, request: str) -> None:
        """Stop reading for a request that loads nothing, and unpin what was read for it."""
        if waiting := self._waiting.pop(request, None):
            self._give_back(waiting.loans, used=0)

    def finish(self, request: str, hit: Hit) -> Counter[str]:
        """Stop reading for a request, unpin what was read for it, and add the credit it earned.

        `hit` is what the request is going to load. The result has the number of the hit's blocks
        from each source. A block that was read ahead counts for the source that it was read from.
        """
        blocks = hit.blocks_by_source()
        segments = hit.segments
        unread = sum(blocks[source.name] for source in segments if not source.in_arena)
        # A block that the load reads for itself cost no credit, so it earns only the extra.
        earned = _WASTE * unread
        if waiting := self._waiting.pop(request, None):
            used = 0
            for source in segments:
                if source.in_arena:
                    used += _credit_origins(blocks, source.name, waiting.blocks)
            self._give_back(waiting.loans, used)
            earned += (1 + _WASTE) * used
        self._credit = min(self._credit + earned, self._most_credit)
        return blocks

    def void(self) -> None:
        """Stop reading for every request, and discard the reads that are under way."""
        for request in list(self._waiting):
            self.cancel(request)

    @property
    def _most_credit(self) -> int:
        return int(self._workers.host.slots * _HOST_SHARE)

    def _is_waiting(self, waiting: _Waiting) -> bool:
        return self._waiting.get(waiting.request.name) is waiting

    def _room(self) -> int:
        return int(min(self._account.room, self._credit)) if self._account else 0

    def _may_read(self, waiting: _Waiting) -> bool:
        if waiting.from_pass > self._passes or self._room() < 1:
            return False
        return not self._is_loading(waiting.is_remote) and not waiting.is_pending()

    def _push(self, queued: _Queued) -> None:
        queue = self._queues[queued.waiting.is_remote]
        heapq.heappush(queue, queued)
        if len(queue) > 2 * len(self._waiting) + _STALE_ENTRIES:
            queue[:] = sorted(each for each in queue if self._is_waiting(each.waiting))

    def _move_on_to_remote(self, queued: _Queued) -> None:
        """Blocks from elsewhere are new to this engine, so the request must allow storing them."""
        waiting = queued.waiting
        if waiting.request.retention.store and any(source.remote for source in self._sources):
            waiting.is_remote = True
            self._push(queued)

    def _next(self) -> list[_Queued] | None:
        """The queue whose first request is to be read for now."""
        for queue in self._queues:
            while queue and not self._is_waiting(queue[0].waiting):
                heapq.heappop(queue)
            if queue and self._may_read(queue[0].waiting):
                return queue
        return None

    def _run(self) -> Task[None]:
        while True:
            if queue := self._next():
                yield from self._serve(heapq.heappop(queue))
                yield Wait(seconds=0)
            else:
                yield self._has_work.wait()

    def _serve(self, queued: _Queued) -> Task[None]:
        outcome = yield from self._read_hit(queued.waiting)
        if outcome is _Outcome.PAUSED:
            self._push(queued)
        elif not queued.waiting.is_remote:
            self._move_on_to_remote(queued)

    def _read_hit(self, waiting: _Waiting) -> Task[_Outcome]:
        """Read a request's hit into host memory. A pause releases the hit's pins in the sources."""
        if waiting.request.is_erased:
            return _Outcome.OVER
        query = self._query_for(waiting)
        hit = find(query, [each for each in self._sources if waiting.is_remote or not each.remote])
        if hit is NoHit.PENDING:
            waiting.is_pending = query.is_pending
            return _Outcome.PAUSED
        if not isinstance(hit, Hit):
            return _Outcome.OVER
        try:
            for source, segment in hit.segments.items():
                if source.in_arena:
                    continue
                outcome = yield from self._read_segment(waiting, source, segment)
                if outcome is not _Outcome.READ:
                    return outcome
        finally:
            hit.release()
        return _Outcome.READ

    def _query_for(self, waiting: _Waiting) -> Query:
        request = waiting.request
        query = new_query(self._ledger, request.prompt, 0, waiting.limit)
        query.cached = query.reach(held_in(query, self._ledger, GPU), 0)
        # Other sources are asked afresh when the request starts, as they may have more by then.
        for source in self._sources:
            if source.asks_early and source.name in request.attempts.scratch:
                waiting.scratch.setdefault(source.name, request.attempts.scratch[source.name])
        query.scratch = waiting.scratch
        query.place = request.attempts.place
        return query

    def _read_segment(self, waiting: _Waiting, source: Source, segment: Segment) -> Task[_Outcome]:
        lanes = self._workers.host.lanes[source.name]
        most = _PIECES_A_LANE * lanes.lanes * lanes.lane_buffers
        left = range(len(segment.keys if source.remote else segment.rows))
        while left:
            if not self._is_waiting(waiting) or not self._is_allowed(waiting, segment):
                return _Outcome.OVER
            if not self._may_read(waiting):
                return _Outcome.PAUSED
            count = min(most, self._room())
            is_read = yield from self._read_batch(waiting, source, segment, left[:count])
            if not is_read:
                return _Outcome.OVER
            left = left[count:]
        return _Outcome.READ

    def _read_batch(
        self, waiting: _Waiting, source: Source, segment: Segment, span: range
    ) -> Task[bool]:
        """Bring this span of the segment's blocks into host memory. False if that failed."""
        assert self._account is not None
        host = self._ledger.host
        with self._rows_for(waiting, segment, span) as index_of:
            loan = self._account.reserve(index_of)
        if not loan.rows:
            return all(host.slot[row] for row in index_of)
        indices = [index_of[row] for row in loan.rows]
        read = Read(
            source.name,
            segment.origin,
            [segment.blocks.groups[index] for index in indices],
            loan.buffers(loan.rows),
            [segment.keys[index] for index in indices],
            [segment.places[index] for index in indices] if segment.places else [],
        )
        self._credit -= len(loan.rows)
        began = self._tasks.now()
        waiting.reading_since = began
        results = yield from self._workers.read_ahead(read)
        waiting.reading_since = None
        self._costs.note(results)
        failures = [failure for result in results for failure in result.failures]
        report_failures(failures, {source: segment}, self._stats)
        if not failures:
            size = len(loan.rows) * self._workers.slot_bytes
            self._stats.moved(f"{source.name}_to_host", size, self._tasks.now() - began)
        if failures or not self._is_waiting(waiting) or not self._is_allowed(waiting, segment):
            self._give_back([loan], used=0)
            return False
        if segment.born:
            self._ledger.origins.backdate_chains(loan.rows, segment.born)
        host.commit(loan.rows)
        waiting.loans.append(loan)
        waiting.blocks[source.name] += len(loan.rows)
        waiting.request.attempts.place.is_partly_read |= source.remote
        waiting.request.expire_answer()
        return True

    def _is_allowed(self, waiting: _Waiting, segment: Segment) -> bool:
        """Whether no erasure has covered the request, or the segment's blocks.

        An erasure cannot find blocks that the ledger does not have yet, so their age is checked
        here.
        """
        request = waiting.request
        oldest = self._ledger.origins.oldest_allowed(request.tenant)
        return not request.is_erased and not 0 < segment.born < oldest

    @contextlib.contextmanager
    def _rows_for(
        self, waiting: _Waiting, segment: Segment, span: range
    ) -> Iterator[dict[int, int]]:
        """Give a map from the row of each block in `span` to the block's index in the segment.

        Blocks that the ledger lacks get new rows. Such a row outlasts the context only if the
        caller gives it a host slot.
        """
        if segment.rows:
            yield {segment.rows[index]: index for index in span}
            return
        ledger = self._ledger
        groups, numbers, _ = segment.blocks
        tracked = ledger.begin(waiting.request.prompt)
        try:
            index_of: dict[int, int] = {}
            for group, indices in itertools.groupby(span, groups.__getitem__):
                by_number = {numbers[index]: index for index in indices}
                rows = ledger.fill(tracked, group, by_number)
                index_of |= {row: by_number[number] for number, row in rows.items() if row}
            # A request's keys change when its adapter has been identified.
            keys = zip(ledger.keys_of(index_of), index_of.items(), strict=True)
            yield {row: index for key, (row, index) in keys if key == segment.keys[index]}
        finally:
            ledger.release(tracked)

    def _give_back(self, loans: Sequence[Loan], used: int) -> None:
        read = 0
        for loan in loans:
            read += len(loan.rows)
            loan.give_back()
        self._stats.count("read_ahead_blocks", "used", used)
        self._stats.count("read_ahead_blocks", "wasted", read - used)


def _credit_origins(blocks: Counter[str], host: str, read_ahead: Counter[str]) -> int:
    """Move the blocks that were read ahead from the host's count to their own sources'.

    Returns how many were moved, which is how many the hit uses.
    """
    used = 0
    for origin, count in read_ahead.items():
        moved = min(count, blocks[host])
        blocks[origin] += moved
        blocks[host] -= moved
        used += moved
    return used
