"""The bucket as a source. A search starts when the request arrives, and no step waits for it.

`layout.py` defines *spans* and *checkpoints*, the two kinds of object. An object's `born` is the
time at which its chain was first computed.
"""

import contextlib
import heapq
import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .._interfaces import Coverage, NoHit, Positions, Query, Segment, merge
from .._ledger.ledger import Prompt
from .._runtime.messages import Failure
from .._runtime.stats import Stats
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Task
from .errors import BucketError
from .finder import Finder
from .layout import Stems
from .search import Search
from .worker import PLACE_SHIFT, Origin

LOOKUP_SECONDS = 0.5
"""How long even a short request may be held back, counted from when it could have started."""
# A longer request may also be held back for this share of the time that its prompt would take.
_SHARE_OF_PREFILL = 0.25
_MOST_EXTRA_SECONDS = 4.5
_FAST_TOKENS_A_SECOND = 20_000  # It is assumed until the engine has timed a prefill.
SEARCHES_AT_ONCE = 32
_MOST_QUEUED = 16_384


class _Queued(NamedTuple):
    """A search that has yet to start. The first two fields are its request's order in the queue."""

    priority: int
    number: int
    search: Search
    reached: int
    limit: int


class _Located(NamedTuple):
    paths: list[str]  # Of the pieces that hold the blocks. Each lacks only the rank.
    places: list[int]  # One for each block. See `PLACE_SHIFT`.


class RemoteSource:
    """Serves hits from the bucket, in the scheduler's process. The manager's lock guards it."""

    name = "remote"
    route = "remote_to_device"
    in_arena = False
    remote = True
    asks_early = True

    def __init__(
        self,
        finder: Finder,
        stems_of: Callable[[Prompt], Stems],
        tasks: TaskLoop,
        stats: Stats,
    ) -> None:
        self._finder = finder
        self._stems_of = stems_of
        self._tasks = tasks
        self._stats = stats
        self._queue: list[_Queued] = []  # A heap.
        self._numbers = itertools.count()
        self._running = 0

    def probe(self, query: Query) -> Coverage | NoHit:
        """The blocks that the request's search has found, once that is over or out of time."""
        if self._finder.reads.state != "ready":
            return NoHit.MISS
        search = self._earlier_search(query) or self._start_search(query)
        if search is None:
            return NoHit.MISS
        if self._is_pending(search):
            query.is_pending = partial(self._is_pending, search)
            return NoHit.PENDING
        if not search.is_over:
            self._stats.count("late_lookups")
            query.place.was_answered_late = True
            search.is_over = True
        if not search.spans or search.born < self._finder.oldest_allowed(search.stems):
            return NoHit.MISS
        held = search.coverage()
        span = search.stems.layout.span
        if query.shape.sparse:
            query.junction = max(query.junction, search.spans * span)
        gain = query.reach(merge(query.found, held), query.reached) - query.reached
        return held if query.is_worth_asking(gain, span // 2) else NoHit.MISS

    def prepare_load(self, query: Query, blocks: Positions) -> Segment | NoHit:
        """Tell the workers where the blocks are. Nothing can be reserved in a bucket."""
        search: Search = query.scratch[self.name]
        paths, places = _locate(search, blocks)
        # The loaded blocks are entered with `search.born`. An object may have been rewritten with
        # an earlier `born` since the search. With a limit on age, the workers must refuse it, or
        # its blocks would pass for younger than they are.
        oldest = (
            search.born if self._finder.has_age_limit else self._finder.oldest_allowed(search.stems)
        )
        origin = Origin(paths, oldest)
        return Segment(blocks, query.keys_of(blocks), places, origin, born=search.born)

    def load_failed(self, segment: Segment, failure: Failure) -> None:
        """Blame the server if it could not be read, and otherwise the objects that failed."""
        if failure.kind == "unreadable":
            self._finder.reads.failed(failure.detail)
            return
        failed = set(failure.keys)
        paths = set[str]()
        for key, place in zip(segment.keys, segment.places, strict=True):
            if key in failed:
                paths.add(segment.origin.paths[place >> PLACE_SHIFT])
        for path in sorted(paths):
            stem, _, _ = path.rpartition(".")
            self._finder.known.distrust(stem)
        if failure.kind == "damaged":
            message = f"{len(failed)} remote records are damaged, and will be computed again"
            self._stats.fault("checksum", message, len(failed))

    def release(self, segment: Segment) -> None:
        """Nothing keeps an object from being deleted. A load that comes too late is a miss."""

    def _earlier_search(self, query: Query) -> Search | None:
        """The search from one of the request's earlier lookups, if it still applies."""
        search: Search | None = query.scratch.get(self.name)
        if search is None or search.first_stem != search.stems.span(search.first):
            return None
        # The search began after the prefix that the engine then had. If the engine has since lost
        # some of that prefix, a search that found nothing is repeated, as the bucket may have the
        # lost part.
        has_lost_prefix = query.reached // search.stems.layout.span < search.first
        if has_lost_prefix and not search.spans:
            return None
        return search

    def _is_pending(self, search: Search) -> bool:
        """Whether the request should still wait for its search."""
        if search.is_over:
            return False
        now = self._tasks.now()
        held_back_since = max(search.began, search.place.could_start_at)
        # While the server answers nothing, the wait counts from the request's arrival. Otherwise
        # each request of a queue would hold the engine up in turn.
        if now > max(search.began, self._finder.answered_at) + LOOKUP_SECONDS:
            held_back_since = search.began
        return now < held_back_since + search.patience

    def _start_search(self, query: Query) -> Search | None:
        """Queue a search, unless too many are queued or less than a span is left to compute."""
        if len(self._queue) >= _MOST_QUEUED or not len(query.prompt.keys(0)):
            return None
        stems = self._stems_of(query.prompt)
        limit = min(query.limit, stems.tokens)
        reached = query.reached
        span = stems.layout.span
        if limit - reached < span:
            return None
        prefill = query.prefill_seconds(reached, limit) or (limit - reached) / _FAST_TOKENS_A_SECOND
        patience = LOOKUP_SECONDS + min(_SHARE_OF_PREFILL * prefill, _MOST_EXTRA_SECONDS)
        first = reached // span
        search = Search(stems, first, stems.span(first), query.place, self._tasks.now(), patience)
        query.scratch[self.name] = search
        queued = _Queued(query.place.priority, next(self._numbers), search, reached, limit)
        heapq.heappush(self._queue, queued)
        if self._running < SEARCHES_AT_ONCE:
            self._tasks.start(self._run_searches())
        return search

    def _run_searches(self) -> Task[None]:
        """Run the queue's searches one after another. Several of these tasks share it."""
        self._running += 1
        try:
            while self._queue:
                *_, search, reached, limit = heapq.heappop(self._queue)
                is_wanted = not search.is_over and not search.place.has_left
                try:
                    if is_wanted and self._finder.reads.state == "ready":
                        with contextlib.suppress(BucketError):  # The finder has counted it.
                            yield from search.run(self._finder, reached, limit)
                finally:
                    search.is_over = True
        finally:
            self._running -= 1


def _locate(search: Search, blocks: Positions) -> _Located:
    """Find each block's piece, and its record there, among the objects that a search found."""
    stems = search.stems
    layout = stems.layout
    groups = layout.shape.groups
    # Every span has its records in the order of the first.
    in_span = {block: at for at, block in enumerate(layout.blocks("span", layout.span))}
    in_checkpoint = {}
    if search.checkpoint:
        ending = layout.blocks("checkpoint", search.checkpoint)
        in_checkpoint = {block: at for at, block in enumerate(ending)}
    # Each piece's index in the paths, by its span's number (None for the checkpoint) and its own.
    indices: dict[tuple[int | None, int], int] = {}
    places = []
    for group, number in blocks.pairs():
        span, offset = divmod(number, layout.span // groups[group].block_size)
        if groups[group].kind == "full" and span < search.spans:
            record = in_span[group, offset]
            index = indices.setdefault((span, 0), len(indices))
        else:
            piece, record = divmod(in_checkpoint[group, number], layout.piece_blocks)
            index = indices.setdefault((None, piece), len(indices))
        places.append(index << PLACE_SHIFT | record)
    paths = []
    for which, piece in indices:
        stem = stems.checkpoint(search.checkpoint) if which is None else stems.span(which)
        paths.append(f"{stem}.{piece}")
    return _Located(paths, places)
