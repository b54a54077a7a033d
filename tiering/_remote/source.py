"""The bucket as a source. A search starts when the request arrives, and no step waits for it.

`layout.py` defines *spans* and *checkpoints*, the two kinds of object. An object's `born` is the
time at which its chain was first computed.
"""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from .._interfaces import Coverage, NoHit, Positions, Query, Segment, merge
from .._ledger.ledger import Prompt
from .._runtime.messages import Failure
from .._runtime.stats import Stats
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Task
from .bucket import BucketError
from .finder import Finder
from .layout import Stems
from .search import Search
from .worker import PLACE_SHIFT, Origin

LOOKUP_SECONDS = 0.5
"""The longest that a request is held back, counted from its arrival."""
_MOST_SEARCHES = 256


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
        self._searches = 0  # How many are running.

    def probe(self, query: Query) -> Coverage | NoHit:
        """The blocks that the request's search has found, once that is over or out of time."""
        if self._finder.reads.state != "ready":
            return NoHit.MISS
        search = self._earlier_search(query) or self._start_search(query)
        if search is None:
            return NoHit.MISS
        if search.is_pending():
            query.is_pending = search.is_pending
            return NoHit.PENDING
        if not search.is_over:
            self._stats.count("late_lookups")
            search.is_over = True
        if not search.spans or search.born < self._finder.oldest_allowed(search.stems):
            return NoHit.MISS
        held = search.coverage()
        span = search.stems.layout.span
        if query.shape.sparse:
            query.junction = max(query.junction, search.spans * span)
        gain = query.reach(merge(query.found, held), query.reached) - query.reached
        return held if gain >= span // 2 else NoHit.MISS

    def prepare_load(self, query: Query, blocks: Positions) -> Segment | NoHit:
        """Tell the workers where the blocks are. Nothing can be reserved in a bucket."""
        search: Search = query.scratch[self.name]
        paths, places = _locate(search, blocks)
        # With a limit on age, the engine must not take any block for younger than it is.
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

    def _start_search(self, query: Query) -> Search | None:
        """Start a search, unless too many are running or less than a span is left to compute."""
        if self._searches >= _MOST_SEARCHES or not len(query.prompt.keys(0)):
            return None
        stems = self._stems_of(query.prompt)
        limit = min(query.limit, stems.tokens)
        span = stems.layout.span
        if limit - query.reached < span:
            return None
        first = query.reached // span
        search = Search(stems, first, stems.span(first), self._tasks.deadline(LOOKUP_SECONDS))
        query.scratch[self.name] = search
        self._tasks.start(self._run(search, query.reached, limit))
        return search

    def _run(self, search: Search, reached: int, limit: int) -> Task[None]:
        self._searches += 1
        try:
            with contextlib.suppress(BucketError):  # The finder has counted it.
                yield from search.run(self._finder, reached, limit)
        finally:
            self._searches -= 1
            search.is_over = True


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
