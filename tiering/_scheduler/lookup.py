"""Finding the longest prefix that the sources can serve together, and keeping it for the load."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import filterfalse
from typing import NamedTuple

from .._interfaces import Coverage, NoHit, Patience, Positions, Query, Segment, Source, merge
from .._ledger.ledger import Ledger, Prompt
from .._ledger.tails import Tail


class Hit(NamedTuple):
    """Tokens `start` to `end` of a prompt. The sources keep the hit's blocks until `release`."""

    prompt: Prompt
    start: int
    end: int
    segments: dict[Source, Segment]  # The fastest source first.

    @property
    def size(self) -> int:
        return sum(len(segment.blocks.groups) for segment in self.segments.values())

    @property
    def born(self) -> int:
        """When its oldest blocks were computed, if a source has said so. Otherwise 0."""
        return min(filter(None, (segment.born for segment in self.segments.values())), default=0)

    def blocks_by_source(self) -> Counter[str]:
        return Counter(
            {source.name: len(each.blocks.groups) for source, each in self.segments.items()}
        )

    def release(self) -> None:
        for source, segment in self.segments.items():
            source.release(segment)


def share_tokens(tokens: int, blocks: Counter[str]) -> dict[str, int]:
    """Divide a hit's tokens among its sources, in proportion to their blocks.

    With several cache groups, one token's KV can come from several sources.
    """
    shares = {}
    left = tokens
    size = blocks.total()
    for name, count in reversed(blocks.items()):
        if count <= 0:
            continue
        shares[name] = min(-(-tokens * count // size), left)
        left -= shares[name]
    return shares


def new_query(ledger: Ledger, prompt: Prompt, cached: int, limit: int) -> Query:
    """A query that waits for nothing, unless the caller sets its `patience`."""
    shape = ledger.shape
    groups = range(len(ledger.shape.groups))
    query = Query(shape, prompt, cached, limit, Patience.NONE, [[] for _ in groups], {})
    # With only full attention, a miss shows at the first block, and no chain need be walked.
    keys = prompt.keys(0)
    first = cached // shape.groups[0].block_size
    may_hit = shape.sparse or (first < len(keys) and ledger.blocks.find(keys[first]))
    if may_hit and not ledger.is_erasing(prompt):
        query.rows = [ledger.rows(prompt, group) for group in groups]
        if shape.match_unit:
            _add_tails(ledger, query)
    return query


def _add_tails(ledger: Ledger, query: Query) -> None:
    """Add the rows that let a hit end inside a block."""
    shape = query.shape
    found = ledger.tails(query.prompt, query.rows)
    query.tails = [tail for tail in found if shape.groups[tail.group].kind != "window"]
    # A window of small blocks has rows only before the ends of links, unless it is asked for more.
    for number, (group, chain) in enumerate(zip(shape.groups, shape.chains, strict=True)):
        if group.kind == "window" and chain.stride > 1:
            keys = query.prompt.keys(number)
            rows = query.rows[number]
            rows += [0] * (len(keys) - len(rows))
            for end in query.ends_inside():
                for n in query.needed(number, 0, end):
                    rows[n] = rows[n] or ledger.blocks.find(keys[n])
    query.rows.append([tail.row for tail in query.tails])


def probe(query: Query, sources: Iterable[Source]) -> dict[Source, Coverage] | NoHit:
    """What each source holds. It leaves their union in `query.found`."""
    query.found = [b""] * len(query.rows)
    answers = {}
    for source in sources:
        held = source.probe(query)
        if held is NoHit.PENDING:
            return held
        if not isinstance(held, NoHit):
            answers[source] = held
            query.found = merge(query.found, held)
    return answers


def find(query: Query, sources: Sequence[Source]) -> Hit | NoHit:
    """The longest hit. Each block comes from the first source that holds it.

    A remote source is asked only once it is settled how far the others can load.
    """
    answers = probe(query, (source for source in sources if not source.remote))
    if isinstance(answers, NoHit):
        return answers
    found = _prepare(query, query.found, answers)
    for source in sources:
        if not source.remote or found is NoHit.PENDING:
            continue
        end = found.end if isinstance(found, Hit) else query.start
        query.reached = query.shape.whole_blocks(end)
        held = source.probe(query)
        if held is NoHit.MISS or held is NoHit.NOT_READY:
            continue
        if isinstance(found, Hit):
            found.release()
        if held is NoHit.PENDING:
            return held
        answers[source] = held
        found = _prepare(query, functools.reduce(merge, answers.values()), answers)
    return found


def _prepare(query: Query, held: Coverage, answers: Mapping[Source, Coverage]) -> Hit | NoHit:
    """Pin and return the longest hit within `held`, which is the union of the answers.

    If a source says that its blocks are not ready, the hit is worked out again without that source.
    If one says `PENDING`, so does the result.
    """
    outcome = NoHit.MISS
    while True:
        end = query.reach(held, query.start)
        if end <= query.cached:
            return outcome
        hit = Hit(query.prompt, query.start, end, {})
        refusals = {}
        for source, blocks in _share_out(query, end, answers):
            segment = source.prepare_load(query, blocks)
            if isinstance(segment, NoHit):
                refusals[source] = segment
            else:
                hit.segments[source] = segment
        if not refusals:
            return hit if hit.segments else outcome
        hit.release()
        if NoHit.PENDING in refusals.values():
            return NoHit.PENDING
        answers = {source: each for source, each in answers.items() if source not in refusals}
        held = functools.reduce(merge, answers.values(), [b""] * len(held))
        outcome = NoHit.NOT_READY


def _share_out(
    query: Query, end: int, answers: Mapping[Source, Coverage]
) -> Iterator[tuple[Source, Positions]]:
    """Give each block that a hit up to `end` needs to the first source that holds it."""
    groups = range(len(query.shape.groups))
    left: list[Sequence[int]] = [query.needed(group, query.start, end) for group in groups]
    for source, coverage in answers.items():
        tails: dict[int, Tail] = {}
        blocks = Positions([], [], tails)
        for group in groups:
            held, tail = query.serving(coverage, group, end)
            taken = list(filter(held.__getitem__, left[group]))
            blocks.numbers.extend(taken)
            blocks.groups.extend([group] * len(taken))
            if tail and taken and taken[-1] == len(held) - 1:
                tails[len(blocks.numbers) - 1] = tail
            left[group] = list(filterfalse(held.__getitem__, left[group]))
        if blocks.groups:
            yield source, blocks
