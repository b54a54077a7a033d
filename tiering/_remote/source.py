"""The bucket as a source. A search starts when the request arrives, and no step waits for it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from .._interfaces import Coverage, NoHit, Positions, Query, Segment, merge
from .._ledger.ledger import Prompt
from .._runtime.messages import Failure
from .._runtime.waiting import Task
from .._scheduler.tier import TierParts
from .bucket import BucketError
from .layout import Stems
from .link import Link
from .worker import PLACE_SHIFT, Origin

LOOKUP_SECONDS = 0.5
"""The longest that a request is held back, counted from its arrival."""
_MOST_SEARCHES = 256
_CHECKPOINT_WAVES = (4, 16, 64)  # The places that are tried in each round trip, going backwards.


@dataclass(slots=True)
class _Search:
    """One request's, kept from one lookup to the next. Its task fills it in."""

    stems: Stems
    first: int  # The span that it began with.
    name: str  # That one's stem, which changes if the request's adapter does.
    deadline: float
    spans: int = 0
    checkpoint: int = 0
    born: int = 0  # The oldest that it has seen.
    is_over: bool = False  # The request has gone on with what had been found.

    def found(self, spans: int, born: int) -> None:
        if not self.is_over:
            self.spans, self.born = spans, min(self.born or born, born)


class RemoteSource:
    """It is in the scheduler's process, under the manager's lock."""

    name = "remote"
    route = "remote_to_device"
    in_arena = False
    remote = True
    asks_early = True

    def __init__(
        self, core: TierParts, link: Link, stems_of: Callable[[Prompt], Stems], has_max_age: bool
    ) -> None:
        self._core = core
        self._has_max_age = has_max_age
        self._link = link
        self._stems_of = stems_of
        self._searches = 0

    def probe(self, query: Query) -> Coverage | NoHit:
        if self._link.reads.state != "ready" or not (search := self._search_for(query)):
            return NoHit.MISS
        if not search.is_over and self._core.tasks.now() < search.deadline:
            query.is_pending = lambda: (
                not search.is_over and self._core.tasks.now() < search.deadline
            )
            return NoHit.PENDING
        self._core.stats.count("late_lookups", amount=not search.is_over)
        search.is_over = True
        if not search.spans or search.born < self._link.oldest_allowed(search.stems):
            return NoHit.MISS
        held = self._coverage(search)
        span = search.stems.layout.span
        if query.shape.sparse:
            query.junction = max(query.junction, search.spans * span)
        gain = query.reach(merge(query.found, held), query.reached) - query.reached
        return held if gain >= span // 2 else NoHit.MISS

    def prepare_load(self, query: Query, blocks: Positions) -> Segment | NoHit:
        search: _Search = query.scratch[self.name]
        stems = search.stems
        layout = search.stems.layout
        groups = query.shape.groups
        in_span = {block: at for at, block in enumerate(layout.blocks("span", layout.span))}
        ending = layout.blocks("checkpoint", search.checkpoint) if search.checkpoint else ()
        in_checkpoint = {block: at for at, block in enumerate(ending)}
        objects = dict[tuple[int, int], int]()
        places = []
        for group, number in blocks.pairs():
            span, offset = divmod(number, layout.span // groups[group].block_size)
            if groups[group].kind == "full" and span < search.spans:
                piece = 0
                record = in_span[group, offset]
            else:
                span = -1
                piece, record = divmod(in_checkpoint[group, number], layout.piece_blocks)
            places.append(objects.setdefault((span, piece), len(objects)) << PLACE_SHIFT | record)
        paths = [
            f"{stems.span(span) if span >= 0 else stems.checkpoint(search.checkpoint)}.{piece}"
            for span, piece in objects
        ]
        # With a limit on age, the engine must not take any block for younger than it is.
        oldest = search.born if self._has_max_age else self._link.oldest_allowed(stems)
        origin = Origin(paths, oldest)
        return Segment(blocks, query.keys_of(blocks), places, origin, born=search.born)

    def load_failed(self, segment: Segment, failure: Failure) -> None:
        if failure.kind == "unreadable":
            self._link.reads.failed(failure.detail)
            return
        failed = set(failure.keys)
        pairs = zip(segment.keys, segment.places, strict=True)
        paths = {
            segment.origin.paths[place >> PLACE_SHIFT] for key, place in pairs if key in failed
        }
        for path in sorted(paths):
            self._link.distrust(path.rpartition(".")[0])
        if failure.kind == "damaged":
            message = f"{len(failed)} remote records are damaged, and will be computed again"
            self._core.stats.fault("checksum", message, len(failed))

    def release(self, segment: Segment) -> None:
        """Nothing keeps an object from being deleted. A load that comes too late is a miss."""

    def _search_for(self, query: Query) -> _Search | None:
        search: _Search | None = query.scratch.get(self.name)
        if search and search.name == search.stems.span(search.first):
            has_lost_prefix = query.reached // search.stems.layout.span < search.first
            if search.spans or not has_lost_prefix:
                return search
        if self._searches >= _MOST_SEARCHES or not len(query.prompt.keys(0)):
            return None
        stems = self._stems_of(query.prompt)
        limit = min(query.limit, stems.tokens)
        span = stems.layout.span
        if limit - query.reached < span:
            return None
        first = query.reached // span
        deadline = self._core.tasks.now() + LOOKUP_SECONDS
        query.scratch[self.name] = search = _Search(stems, first, stems.span(first), deadline)
        self._core.tasks.start(self._run(search, limit, query.reached))
        return search

    def _run(self, search: _Search, limit: int, reached: int) -> Task[None]:
        self._searches += 1
        try:
            with contextlib.suppress(BucketError):
                yield from self._find(search, limit, reached)
        finally:
            self._searches -= 1
            search.is_over = True

    def _find(self, search: _Search, limit: int, reached: int) -> Task[None]:
        link = self._link
        stems = search.stems
        first = search.first
        layout = stems.layout
        oldest = link.oldest_allowed(stems)
        spans = range(first, limit // layout.span)
        suspects = (n for n in spans if stems.span(n) in link.suspect) if link.suspect else ()
        if (high := min(suspects, default=spans.stop)) == first:
            return
        (born,) = yield from link.ask([search.name], oldest)  # So that a miss costs one request.
        if not born:
            return
        search.found(first + 1, born)
        count = yield from link.search(stems, first + 1, high, search.found, lambda: search.is_over)
        step = layout.shape.alignment
        places = iter(
            range(min(limit, (count + 1) * layout.span - 1) // step * step, reached, -step)
        )
        for size in _CHECKPOINT_WAVES if layout.shape.sparse else ():
            if search.is_over or not (ends := list(islice(places, size))):
                return
            answers = yield from link.ask(list(map(stems.checkpoint, ends)), oldest)
            for end, born in zip(ends, answers, strict=True):
                if born:
                    search.found(count, born)
                    search.checkpoint = end
                    return

    def _coverage(self, search: _Search) -> Coverage:
        layout = search.stems.layout
        tokens = search.spans * layout.span
        groups = layout.shape.groups
        held = [bytearray(b"\1" * (tokens // g.block_size) * (g.kind == "full")) for g in groups]
        for group, number in layout.blocks("checkpoint", search.checkpoint):
            held[group] += bytes(max(number + 1 - len(held[group]), 0))
            held[group][number] = True
        return list(map(bytes, held))
