"""Reads the hits of waiting requests from slower sources into host memory, in queue order."""

import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from .._interfaces import Segment, Source
from .._ledger.table import GPU
from .._runtime.messages import Read
from .._runtime.tasks import Signal, Task, Wait
from .core import Core
from .costs import Costs
from .loads import report_failures
from .lookup import Hit, find, new_query
from .memory_sources import held_in
from .request import RequestState

_HOST_DIVISOR = 4
# Each block that a request uses allows this much of one to be read in vain.
_WASTE = 0.15
_FIRST_CREDIT = 0.25
_PIECES_A_LANE = 4
_PATIENT_SECONDS = 0.1


@dataclass(slots=True, eq=False)
class _Waiting:
    request: RequestState
    limit: int
    from_pass: int  # It is left alone before this pass, in which vLLM may well start it.
    rows: list[int] = field(default_factory=list)  # Those that are pinned in host memory for it.
    blocks: Counter[str] = field(default_factory=Counter)  # The same, by source.
    reading_since: float | None = None


class ReadAhead:
    """The requests in vLLM's queue, and a task that reads for them. `LoadPlanner` owns it.

    What it has read stays pinned until the request starts or ends. Reading spends credit, which use
    gives back with a little on top. So clients that abort cannot make it waste much.
    """

    def __init__(
        self, core: Core, sources: Sequence[Source], costs: Costs, is_loading: Callable[[], bool]
    ) -> None:
        """`is_loading` tells whether a load is reading. That is more urgent."""
        self._core = core
        self._sources = sources
        self._costs = costs
        self._is_loading = is_loading
        self._enabled = any(not source.in_arena for source in sources)
        self._waiting: dict[str, _Waiting] = {}
        self._queue: list[tuple[int, int, _Waiting]] = []  # A heap of those still to be read for.
        self._arrivals = itertools.count()
        self._passes = 0
        self._more = Signal()
        self._pinned = 0
        self._credit = core.workers.host.slots // _HOST_DIVISOR * _FIRST_CREDIT
        if self._enabled:
            core.tasks.keep_running(self._run)

    def add(self, request: RequestState, limit: int, priority: int) -> None:
        if not self._enabled:
            return
        self.finish(request.name, None)
        self._waiting[request.name] = entry = _Waiting(request, limit, self._passes + 1)
        heapq.heappush(self._queue, (priority, next(self._arrivals), entry))
        if len(self._queue) > 2 * len(self._waiting) + 64:
            self._queue = sorted(item for item in self._queue if self._is_waiting(item[2]))

    def end_pass(self) -> None:
        self._passes += 1
        if self._next():
            self._more.ring()

    def leave_alone(self, request: str) -> None:
        """vLLM has room for the request, and may well start it in the next pass."""
        if entry := self._waiting.get(request):
            entry.from_pass = self._passes + 2

    def holds_up(self, request: str) -> bool:
        """Whether a lookup should wait a moment, so as not to read the same blocks again."""
        entry = self._waiting.get(request)
        if not entry or entry.reading_since is None:
            return False
        self.leave_alone(request)
        return self._core.now() < entry.reading_since + _PATIENT_SECONDS

    def finish(self, request: str, hit: Hit | None) -> Counter[str]:
        """The request waits no more. Gives the hit's blocks by the source that they came from."""
        blocks = hit.blocks_by_source() if hit else Counter[str]()
        segments = hit.segments.items() if hit else ()
        earned = _WASTE * sum(len(each.rows) for source, each in segments if not source.in_arena)
        if entry := self._waiting.pop(request, None):
            used = 0
            for source in (source for source, _ in segments if source.in_arena):
                for name, count in entry.blocks.items():
                    blocks[name] += (moved := min(count, blocks[source.name]))
                    blocks[source.name] -= moved
                    used += moved
            self._release(entry.rows, used)
            earned += (1 + _WASTE) * used
        self._credit = min(self._credit + earned, self._core.workers.host.slots // _HOST_DIVISOR)
        return blocks

    def void(self) -> None:
        """Nothing that has been read, or is being read, may be served."""
        for request in list(self._waiting):
            self.finish(request, None)

    def _is_waiting(self, entry: _Waiting) -> bool:
        return self._waiting.get(entry.request.name) is entry

    def _room(self) -> int:
        share = self._core.ledger.host.slots.limit // _HOST_DIVISOR
        return int(min(share - self._pinned, self._credit))

    def _next(self) -> _Waiting | None:
        """The request to read for now."""
        while self._queue and not self._is_waiting(self._queue[0][2]):
            heapq.heappop(self._queue)
        if not self._queue or self._room() < 1 or self._is_loading():
            return None
        return entry if (entry := self._queue[0][2]).from_pass <= self._passes else None

    def _run(self) -> Task[None]:
        while True:
            if not (entry := self._next()):
                yield self._more.wait()
                continue
            item = heapq.heappop(self._queue)
            if not (yield from self._read_hit(entry)):
                heapq.heappush(self._queue, item)
            yield Wait(seconds=0)

    def _read_hit(self, entry: _Waiting) -> Task[bool]:
        """False if it had to pause. It keeps no source's blocks while it does."""
        ledger = self._core.ledger
        query = new_query(ledger, entry.request.prompt, 0, entry.limit)
        query.cached = query.reach(held_in(query, ledger, GPU), 0)
        if not isinstance(hit := find(query, self._sources), Hit):
            return True
        try:
            for source, segment in hit.segments.items():
                at = len(segment.rows) if source.in_arena else 0
                while at < len(segment.rows) and self._is_waiting(entry):
                    if self._room() < 1 or self._is_loading() or entry.from_pass > self._passes:
                        return False
                    lanes = self._core.workers.host.lanes[source.name]
                    count = min(_PIECES_A_LANE * lanes.lanes * lanes.lane_buffers, self._room())
                    span = range(len(segment.rows))[at : at + count]
                    if not (yield from self._read_batch(entry, source, segment, span)):
                        return True
                    at += count
        finally:
            hit.release()
        return True

    def _read_batch(
        self, entry: _Waiting, source: Source, segment: Segment, span: range
    ) -> Task[bool]:
        core = self._core
        host = self._core.ledger.host
        indices = {segment.rows[index]: index for index in span}
        if not (rows := host.reserve(indices, force=True)):
            return all(map(host.slot.__getitem__, indices))
        at = [indices[row] for row in rows]
        groups = [segment.blocks.groups[i] for i in at]
        keys = [segment.keys[i] for i in at]
        buffers = core.workers.buffers(host, rows)
        places = [segment.places[i] for i in at]
        self._pinned += len(rows)
        self._credit -= len(rows)
        entry.reading_since = began = core.now()
        results = yield from core.workers.read_ahead(
            Read(source.name, segment.origin, groups, buffers, keys, places)
        )
        entry.reading_since = None
        self._costs.note(results)
        failures = [failure for result in results for failure in result.failures]
        report_failures(failures, {source: segment}, core.stats)
        if not failures:
            size = len(rows) * core.workers.slot_bytes
            core.stats.moved(f"{source.name}_to_host", size, core.now() - began)
        if failures or not self._is_waiting(entry):
            self._release(rows, used=0)
            return False
        host.commit(rows)
        entry.rows += rows
        entry.blocks[source.name] += len(rows)
        entry.request.repeat_answer_until = 0.0
        return True

    def _release(self, rows: list[int], used: int) -> None:
        self._pinned -= len(rows)
        self._core.ledger.host.unpin(rows)
        self._core.stats.count("read_ahead_blocks", "used", used)
        self._core.stats.count("read_ahead_blocks", "wasted", len(rows) - used)
