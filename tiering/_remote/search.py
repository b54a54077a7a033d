"""One request's search of the bucket for the longest hit.

`layout.py` defines *spans* and *checkpoints*, the two kinds of object. A *stem* is an object's
name, and its `born` is the time at which its chain was first computed.
"""

from dataclasses import dataclass
from itertools import islice

from .._interfaces import Coverage, PlaceInQueue
from .._runtime.waiting import Task
from .finder import ABSENT, Finder
from .layout import Stems

# How many ends are tried for a checkpoint in each round trip, going backwards.
_CHECKPOINT_WAVES = (4, 16, 64)


@dataclass(slots=True)
class Search:
    """What has been found so far. A task fills it in, and the request's lookups read it."""

    stems: Stems
    first: int  # The number of the span at which the search begins.
    # That span's stem when the search began. The stem changes if the request's adapter does.
    first_stem: str
    place: PlaceInQueue
    began: float
    patience: float  # How many seconds the request may be held back for it.
    spans: int = 0  # How many spans from the prompt's start are taken to be there.
    checkpoint: int = 0  # The token at which the checkpoint that was found ends.
    born: int = 0  # The earliest `born` of the objects that were found.
    is_over: bool = False  # It has ended, or the request has gone on with what had been found.

    def run(self, finder: Finder, reached: int, limit: int) -> Task[None]:
        """Look for a hit that ends after `reached` tokens and by `limit`. Raises `BucketError`."""
        most = self._most_spans(finder, limit)
        if most == self.first:
            return
        oldest = finder.oldest_allowed(self.stems)
        # The first span is asked for alone, so that a miss costs one request.
        born = yield from finder.ask_one(self.first_stem, oldest)
        if born == ABSENT:
            return
        self._found(self.first + 1, born)
        spans = yield from finder.count_spans(
            self.stems, self.first + 1, most, self._found, lambda: self.is_over
        )
        layout = self.stems.layout
        if layout.shape.sparse:
            # A checkpoint builds on all the spans before it, so it ends before the next one does.
            furthest = min(limit, (spans + 1) * layout.span - 1)
            step = layout.shape.alignment
            ends = range(furthest // step * step, reached, -step)
            yield from self._find_checkpoint(finder, ends, spans, oldest)

    def coverage(self) -> Coverage:
        """The blocks of the spans and the checkpoint that were found."""
        layout = self.stems.layout
        held = []
        for layers in layout.shape.groups:
            count = self.spans * layout.span // layers.block_size if layers.kind == "full" else 0
            held.append(bytearray(b"\1" * count))
        for group, number in layout.blocks("checkpoint", self.checkpoint):
            if number >= len(held[group]):
                held[group] += bytes(number + 1 - len(held[group]))
            held[group][number] = True
        return [bytes(blocks) for blocks in held]

    def _most_spans(self, finder: Finder, limit: int) -> int:
        """How many spans a hit can have, given its limit and that it stops at a suspect one."""
        most = limit // self.stems.layout.span
        suspect = finder.known.suspect
        if suspect:
            for number in range(self.first, most):
                if self.stems.span(number) in suspect:
                    return number
        return most

    def _find_checkpoint(self, finder: Finder, ends: range, spans: int, oldest: int) -> Task[None]:
        """Find the first of these ends that has a checkpoint."""
        untried = iter(ends)
        for size in _CHECKPOINT_WAVES:
            wave = list(islice(untried, size))
            if self.is_over or not wave:
                return
            borns = yield from finder.ask([self.stems.checkpoint(end) for end in wave], oldest)
            for end, born in zip(wave, borns, strict=True):
                if born != ABSENT:
                    self._found(spans, born, checkpoint=end)
                    return

    def _found(self, spans: int, born: int, checkpoint: int = 0) -> None:
        """Record an answer, unless the request has already gone on without it."""
        if not self.is_over:
            self.spans = spans
            self.checkpoint = checkpoint
            self.born = min(self.born, born) if self.born else born
