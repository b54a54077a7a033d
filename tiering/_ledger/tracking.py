"""Gives a running request rows for its blocks, and holds them until the request ends.

To *hold* a row is to keep a reference to it, so that the ledger does not reuse the row. It does not
pin the block in any tier.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from .._policy.base import NO_ANSWER, Answer, Outcome
from .awaited import Awaited
from .origins import Origins
from .prompts import FinePrompt, Prompt, PromptFinder
from .residency import Residency
from .retention import DEFAULT_RETENTION, Retention
from .shape import Shape
from .states import PRIORITY_MASK, STAMP_SHIFT, USUAL, BlockStates
from .table import Blocks
from .tails import Tail
from .valuation import Valuation
from .vouching import Vouching

# Evictions for rows start when this much of the table is used. They have to start early, since an
# evicted block's row comes free only once events have told of it.
_CROWDED = 0.9


@dataclass(slots=True, eq=False)
class TrackedRequest:
    """A request's rows. It holds the last row of each chain, and so the whole chain."""

    prompt: Prompt
    retention: Retention
    arrived: float  # When it joined the engine's queue.
    stamp: int
    rows: list[list[int]]  # For each group, the links of its chain.
    leaves: list[int] = field(default_factory=list)  # It holds each leaf that it has filled.
    tails: list[Tail] = field(default_factory=list)  # It holds each that it has filled or can hit.
    born: int = 0  # When its first blocks were computed, if that was before their rows were made.
    # The request's KV after this many tokens may never leave the engine.
    vouchable_tokens: float = math.inf

    @property
    def tail_rows(self) -> list[int]:
        return [tail.row for tail in self.tails]

    def tokens_in(self, shape: Shape, groups: Iterable[int]) -> int:
        """How many tokens its chains cover in all of these groups."""
        return min(len(self.rows[n]) * shape.chains[n].group.block_size for n in groups)


class RequestTracker:
    """Makes, holds and values the rows of requests. The ledger owns it."""

    def __init__(
        self,
        shape: Shape,
        blocks: Blocks,
        states: BlockStates,
        origins: Origins,
        vouching: Vouching,
        storable: memoryview,
        finder: PromptFinder,
        valuation: Valuation,
        awaited: Awaited,
        own_tiers: Sequence[Residency],
    ) -> None:
        self._shape = shape
        self._blocks = blocks
        self._states = states
        self._origins = origins
        self._vouching = vouching
        self._storable = storable
        self._finder = finder
        self._valuation = valuation
        self._awaited = awaited
        self._own_tiers = own_tiers

    def begin(
        self,
        prompt: Prompt,
        retention: Retention = DEFAULT_RETENTION,
        arrived: float | None = None,
    ) -> TrackedRequest:
        """Count the known part of a prompt as used now. Every `begin` needs its `release`."""
        chains = self._finder.chains(prompt)
        if arrived is None:
            arrived = self._states.clock()
        tracked = TrackedRequest(prompt, retention, arrived, self._states.stamp(), chains)
        for group, rows in enumerate(chains):
            if rows:
                self._blocks.retain(rows[-1])
                self._valuation.mark_used(rows, tracked.stamp)
                self._apply_retention(tracked, group, 0)
        # Only what each group's longest hit needs counts as used, so earlier turns' tails age.
        tails = self._finder.tails_on(prompt, chains)
        longest = {tail.group: tail.end for tail in tails}
        for tail in tails:
            if longest[tail.group] - tail.end < (self._shape.groups[tail.group].window or 1):
                self._use_tail(tracked, tail)
        return tracked

    def extend(self, tracked: TrackedRequest, group: int, count: int) -> list[int]:
        """The request's chain in a group, grown to `count` rows unless the table is full."""
        rows = tracked.rows[group]
        start = len(rows)
        if count <= start:
            return rows
        blocks = self._blocks
        keys = self._finder.link_keys(tracked.prompt, group)
        held = rows[-1] if rows else 0
        while len(rows) < count:
            row = blocks.find(keys[len(rows)])
            if not row:
                break
            rows.append(row)  # Another request got here first.
        first_new = len(rows)
        # A link that stands for several blocks has the tokens of a block of the widest group.
        token_group = group if self._shape.chains[group].stride == 1 else self._shape.widest
        tokens = tracked.prompt.tokens(token_group, first_new, count)
        added = blocks.add(rows[-1] if rows else 0, keys[first_new:count], tokens)
        self._introduce(added, tracked)
        extras = tracked.prompt.extras(token_group, first_new, count)
        if extras:
            for row, extra in zip(added, extras, strict=False):
                if extra:
                    blocks.contents.extras[row] = extra
        if added:
            self._awaited.note_known(blocks.contents.key(added[0]))
            if not first_new:
                self._origins.begin(added[0], tracked.born or self._states.clock())
        rows += added
        if rows:
            blocks.retain(rows[-1])
            blocks.release((held,))
        if first_new > start or tracked.retention is not DEFAULT_RETENTION:
            self._apply_retention(tracked, group, start)
        if added and blocks.used > _CROWDED * blocks.size:
            self._evict_for_rows(added)
        return rows

    def backdate(self, tracked: TrackedRequest, born: int) -> None:
        """Make the request's chains as old as blocks that it loads. A `born` of 0 is unknown."""
        if born:
            tracked.born = min(tracked.born or born, born)
            for rows in tracked.rows:
                if rows:
                    self._origins.backdate(rows[0], born)

    def chains_of(self, tracked: TrackedRequest) -> list[list[int]]:
        """The request's rows: each group's chain, and the chain that ends in each of its tails."""
        return tracked.rows + [self._blocks.chain(row) for row in tracked.tail_rows]

    def fill(self, tracked: TrackedRequest, group: int, numbers: Collection[int]) -> dict[int, int]:
        """Find or make the rows for these blocks of a request. The result is by block number.

        A block that no hit can need, since it is not a link, a leaf or a tail, is left out. A row
        is 0 if the table is full.
        """
        shape = self._shape
        _, stride, leaves = shape.chains[group]
        links = len(self._finder.link_keys(tracked.prompt, group))
        count = min(max(numbers) // stride + 1, links)
        chain = self.extend(tracked, group, count)
        rows = {}
        for number in numbers:
            at = number // stride
            # The distance in blocks from here to the link.
            before_link = stride - 1 - number % stride
            if shape.match_unit and before_link and (before_link > leaves or at >= count):
                end = (number + 1) * shape.groups[group].block_size
                rows[number] = self.fill_tail(tracked, group, end)
            elif before_link <= leaves:
                link = chain[at] if at < len(chain) else 0
                if link and before_link:
                    rows[number] = self._fill_leaf(tracked, group, number, link)
                else:
                    rows[number] = link
        return rows

    def fill_tail(self, tracked: TrackedRequest, group: int, end: int) -> int:
        """The row for a request's tail that ends at this token. It is 0 if the table is full."""
        prompt = cast(FinePrompt, tracked.prompt)
        depth, length = divmod(end, self._shape.chains[group].group.block_size)
        chain = self.extend(tracked, group, depth)
        key = prompt.key_at(group, end)
        if len(chain) < depth or key is None:
            return 0
        row = self._blocks.find(key)
        if not row:
            parent = chain[depth - 1] if depth else 0
            tokens = prompt.tokens_between(end - length, end)
            row = self._blocks.add_tail(parent, key, tokens, length)
            if not row:
                return 0
            self._introduce((row,), tracked)
            extras = prompt.extras_between(end - length, end)
            if extras:
                self._blocks.contents.extras[row] = extras
            if not parent:
                self._origins.begin(row, tracked.born or self._states.clock())
        self._use_tail(tracked, Tail(group, end, row))
        return row

    def end(self, tracked: TrackedRequest, answer: Answer = NO_ANSWER) -> None:
        self.classify(tracked, answer)
        self.release(tracked)

    def classify(self, tracked: TrackedRequest, answer: Answer) -> None:
        """Tell the policy how the request went, and value its blocks by that."""
        groups = [chain.group for chain in self._shape.chains]
        prompt = tracked.prompt
        size = groups[0].block_size
        keys = self._finder.link_keys(prompt, 0)
        now = self._states.clock()
        outcome = Outcome(keys, size, prompt.prompt_tokens, answer, tracked.arrived, now)
        kinds = self._states.policy.classify(outcome)
        stamp = self._states.stamp()

        def mark_used(rows: list[int], ends: np.ndarray) -> None:
            # The policy sorts the first group's blocks. A row goes with the one that it ends in.
            row_kinds = None
            if kinds is not None and len(kinds):
                row_kinds = np.asarray(kinds)[np.minimum((ends - 1) // size, len(kinds) - 1)]
            self._valuation.mark_used(rows, stamp, row_kinds)

        for group, rows in zip(groups, tracked.rows, strict=True):
            if rows:
                mark_used(rows, np.arange(1, len(rows) + 1) * group.block_size)
        if tracked.tails:
            mark_used(tracked.tail_rows, np.array([tail.end for tail in tracked.tails]))

    def release(self, tracked: TrackedRequest) -> None:
        ends = [rows[-1] for rows in tracked.rows if rows]
        self._blocks.release(ends + tracked.leaves + tracked.tail_rows)

    def _introduce(self, rows: Iterable[int], tracked: TrackedRequest) -> None:
        """Give a request's new rows their first states."""
        eviction_key = self._states.eviction_key
        expires = self._valuation.expires
        computed_in = self._vouching.computed_in
        storable = self._storable
        usual = tracked.stamp << STAMP_SHIFT | USUAL
        may_store = tracked.retention.store
        for row in rows:
            eviction_key[row] = usual
            storable[row] = may_store
            # A page that is only read takes no memory, so zeros are not written again.
            if expires[row]:
                expires[row] = 0
            if computed_in[row]:
                computed_in[row] = 0

    def _fill_leaf(self, tracked: TrackedRequest, group: int, number: int, link: int) -> int:
        """The row for a block that is a leaf of this link. It is 0 if the table is full."""
        key = tracked.prompt.keys(group)[number]
        row = self._blocks.own_leaf(link, key)
        if row:
            for values in (self._states.eviction_key, self._storable, self._valuation.expires):
                values[row] = values[link]
            self._blocks.retain(row)
            tracked.leaves.append(row)
            self._valuation.recount((row,))
            for tier in self._own_tiers:
                tier.offer((row,))
        return row

    def _use_tail(self, tracked: TrackedRequest, tail: Tail) -> None:
        """Have the request hold a tail, and apply the request's retention to it."""
        if tail in tracked.tails:
            return
        tracked.tails.append(tail)
        self._blocks.retain(tail.row)
        self._valuation.mark_used([tail.row], tracked.stamp)
        if not self._blocks.parent[tail.row]:
            # The request's first whole block will have this tail's KV in it, and so its age.
            self.backdate(tracked, self._origins.born(tail.row))
        if tracked.retention.store:
            self._storable[tail.row] = True
        first_token = tail.end - tail.end % self._shape.chains[tail.group].group.block_size
        for span in tracked.retention.spans(tracked.prompt.prompt_tokens):
            if span.start <= first_token and (span.end is None or first_token < span.end):
                self._valuation.prioritise([tail.row], span.priority, self._end_of(span.ttl_s))

    def _apply_retention(self, tracked: TrackedRequest, group: int, first: int) -> None:
        """Apply what the request asked for to its rows from `first` on."""
        rows = tracked.rows[group]
        size = self._shape.chains[group].group.block_size
        if tracked.retention.store:
            np.asarray(self._storable)[rows[first:] + self._blocks.leaves_of(rows[first:])] = True
        for span in tracked.retention.spans(tracked.prompt.prompt_tokens):
            # A block takes the priority of its first token, so both bounds are rounded up.
            start = max(first, -(-span.start // size))
            end = None if span.end is None else -(-span.end // size)
            self._valuation.prioritise(rows[start:end], span.priority, self._end_of(span.ttl_s))

    def _end_of(self, ttl_s: float | None) -> int:
        """When a priority that is given now ends, or 0 for never."""
        return math.ceil(self._states.clock() + ttl_s) if ttl_s else 0

    def _evict_for_rows(self, added: list[int]) -> None:
        """Evict a few blocks, because the table is running out of rows.

        That can happen while the tiers still have free slots, since each block's ancestors take
        rows too. No block of a higher priority than the `added` rows goes, unless it is beyond a
        share.
        """
        blocks = self._blocks
        priority = self._states.eviction_key[added[0]] & PRIORITY_MASK
        for tier in self._own_tiers:
            for _ in range(2 * len(added)):
                if blocks.used <= _CROWDED * blocks.size or not tier.evict_up_to(priority):
                    break
