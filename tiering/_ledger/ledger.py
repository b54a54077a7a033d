"""The ledger: every block's places, priority and pins. It decides, holds no bytes, and does no I/O.

It is not thread-safe. Whoever shares it between threads gives it one lock.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

import numpy as np
import numpy.typing as npt

from ...events._types import DEFAULT_PRIORITY
from .._policy.base import Outcome, Policy
from .origins import Origins
from .residency import Residency
from .retention import DEFAULT_RETENTION, Retention
from .shape import Shape
from .states import (
    KIND_MASK,
    PRIORITY_MASK,
    PRIORITY_SHIFT,
    QUEUE_MASK,
    STAMP_SHIFT,
    USUAL,
    BlockStates,
)
from .table import DISK, GPU, HOST, IDLE, Blocks, Rows, column
from .tails import Tail
from .vouching import Vouching
from .whereabouts import Whereabouts

# Room for links: the ancestors of blocks in groups that keep only parts of a chain.
_ROWS_PER_BLOCK = 32
_SPARE_ROWS = 1 << 20
_MAX_ROWS = (1 << 31) - 2
_EXPIRED_AT_ONCE = 1024
_SCANNED_AT_ONCE = 1 << 16
_CROWDED = 0.9  # Evictions start early, since rows come free only once events have told of them.


class Prompt(Protocol):
    """A token sequence as chains of blocks. It may grow."""

    @property
    def prompt_tokens(self) -> int: ...

    def keys(self, group: int) -> Sequence[bytes]:
        """One for each full block."""

    def tokens(self, group: int, start: int, end: int) -> Iterable[bytes]:
        """For each of these blocks, its tokens and lookahead as little-endian 32-bit integers."""

    def extras(self, group: int, start: int, end: int) -> Iterable[bytes] | None:
        """For each of these blocks, whatever else is in its hash, packed; or None if nothing is."""


class FinePrompt(Prompt, Protocol):
    """A prompt of a shape with a match unit. Places are in tokens, and are multiples of it."""

    def key_at(self, group: int, end: int) -> bytes | None:
        """The key of a block that ends there, or None if the prompt is not hashed that far."""

    def tokens_between(self, start: int, end: int) -> bytes: ...

    def extras_between(self, start: int, end: int) -> bytes: ...


class _EveryNth(Sequence[bytes]):
    """The last key of each `stride`, without a copy."""

    def __init__(self, keys: Sequence[bytes], stride: int) -> None:
        self._keys = keys
        self._stride = stride

    def __len__(self) -> int:
        return len(self._keys) // self._stride

    def __getitem__(self, index: Any) -> Any:
        at = range(self._stride - 1, len(self._keys), self._stride)[index]
        return [self._keys[each] for each in at] if isinstance(at, range) else self._keys[at]


@dataclass(slots=True, eq=False)
class TrackedRequest:
    """A request's rows. It holds the last row of each chain, and so the whole chain."""

    prompt: Prompt
    retention: Retention
    stamp: int
    rows: list[list[int]]
    leaves: list[int] = field(default_factory=list)  # Those that it has filled. It holds each.
    tails: list[Tail] = field(default_factory=list)  # Those it has filled or can hit, held too.
    born: int = 0  # When its first blocks were computed, if that was before their rows were made.
    vouchable_tokens: float = math.inf  # Its blocks after these may never leave the engine.

    @property
    def tail_rows(self) -> list[int]:
        return [tail.row for tail in self.tails]


class Ledger:
    """Every block that a cache knows, in the scheduler's process. The manager's lock guards it."""

    def __init__(
        self,
        shape: Shape,
        blocks: int,
        policy: Policy,
        clock: Callable[[], float],
        shared: int = 0,
        tenant_share: float = 1.0,
        priority_share: float = 0.5,
    ) -> None:
        """`blocks` is the most that the tiers hold together. Their `slots.limit` starts at 0.
        It also has rows for `shared` blocks of other engines."""
        each = _ROWS_PER_BLOCK if shape.sparse else 3
        rows = min(blocks * each + shared * max(each // 4, 2) + _SPARE_ROWS, _MAX_ROWS)
        self.shape = shape
        self.blocks = Blocks(rows, (blocks + shared // 8) * len(shape.groups), shape.width)
        self.states = BlockStates(self.blocks, policy, clock, any(c.leaves for c in shape.chains))
        self.origins = Origins(self.blocks)
        self.host, self.disk, self.idle = self._residencies = tuple(
            Residency(bit, self.blocks, self.states, self.origins, tenant_share, priority_share)
            for bit in (HOST, DISK, IDLE)
        )
        self.disk.raised.partner = self.idle.raised
        self.idle.raised.partner = self.disk.raised
        self.where = Whereabouts(self.blocks, self.states.tiers, self.host.slot)
        self.storable = column(self.blocks.size, "B")
        self.vouching = Vouching(self.blocks.size)
        self.expires = column(self.blocks.size, "q")
        self.next_expiry = math.inf

    def links(self, prompt: Prompt, group: int) -> Sequence[bytes]:
        """The keys of a prompt's chain in a group."""
        keys = prompt.keys(group)
        stride = self.shape.chains[group].stride
        return keys if stride == 1 else _EveryNth(keys, stride)

    def rows(self, prompt: Prompt, group: int) -> list[int]:
        """For each of a prompt's blocks in a group, as far as its chain is known: its row, or 0."""
        blocks = self.blocks
        _, stride, leaves = self.shape.chains[group]
        links = blocks.known(self.links(prompt, group))
        if stride == 1:
            return links
        rows = [0] * (stride * len(links))
        keys = prompt.keys(group)
        rows[stride - 1 :: stride] = links
        for last, link in zip(range(stride - 1, len(rows), stride), links, strict=True):
            if leaves and (link in blocks.leaves or self.states.tiers[link]):
                before = slice(last - leaves, last)
                rows[before] = (blocks.find_leaf(link, key) for key in keys[before])
        return rows

    def tails(self, prompt: Prompt) -> list[Tail]:
        """The known tails that a prompt starts with, by group and then by length."""
        if not self.blocks.tails.lengths:
            return []
        blocks = self.blocks
        key_at = cast(FinePrompt, prompt).key_at
        found = []
        for group, chain in enumerate(self.shape.chains):
            for depth, parent in enumerate([0, *blocks.known(self.links(prompt, group))]):
                for length in blocks.tails.lengths_after(group, parent):
                    end = depth * chain.group.block_size + length
                    if (key := key_at(group, end)) and (row := blocks.find(key)):
                        found.append(Tail(group, end, row))
        return sorted(found)

    def begin(self, prompt: Prompt, retention: Retention = DEFAULT_RETENTION) -> TrackedRequest:
        """Count the known part of a prompt as used now. Every `begin` needs its `release`."""
        chains = [self.blocks.known(self.links(prompt, g)) for g in range(len(self.shape.groups))]
        tracked = TrackedRequest(prompt, retention, self.states.stamp(), chains)
        for group, rows in enumerate(chains):
            if rows:
                self.blocks.ref_count[rows[-1]] += 1
                self._restamp(rows, tracked.stamp)
                self._retain(tracked, group, 0)
        # Only what each group's longest hit needs counts as used. Earlier turns' tails age.
        tails = self.tails(prompt)
        longest = {tail.group: tail.end for tail in tails}
        for tail in tails:
            if longest[tail.group] - tail.end < (self.shape.groups[tail.group].window or 1):
                self._use_tail(tracked, tail)
        return tracked

    def extend(self, tracked: TrackedRequest, group: int, count: int) -> list[int]:
        """The request's chain in a group, grown to `count` rows unless the table is full."""
        rows = tracked.rows[group]
        start = len(rows)
        if count <= start:
            return rows
        blocks = self.blocks
        keys = self.links(tracked.prompt, group)
        like = group if self.shape.chains[group].stride == 1 else self.shape.widest
        held = rows[-1] if rows else 0
        while len(rows) < count and (row := blocks.find(keys[len(rows)])):
            rows.append(row)  # Another request got here first.
        first = len(rows)
        tokens = tracked.prompt.tokens(like, first, count)
        added = blocks.add(rows[-1] if rows else 0, keys[first:count], tokens)
        self.introduce(added, tracked.stamp, storable=tracked.retention.store)
        for row, extra in zip(added, tracked.prompt.extras(like, first, count) or (), strict=False):
            if extra:
                blocks.contents.extras[row] = extra
        if added and not first:
            self.origins.begin(added[0], tracked.born or self.states.clock())
        rows += added
        if rows:
            blocks.ref_count[rows[-1]] += 1
            blocks.release((held,))
        if first > start or tracked.retention is not DEFAULT_RETENTION:
            self._retain(tracked, group, start)
        if added and blocks.used > _CROWDED * blocks.size:
            self._make_room(added)
        return rows

    def backdate(self, tracked: TrackedRequest, born: int) -> None:
        """The request loads blocks of that age, so its chains are no younger. 0 changes nothing."""
        if born:
            tracked.born = min(tracked.born or born, born)
            for rows in filter(None, tracked.rows):
                self.origins.backdate(rows[0], born)

    def chains_of(self, tracked: TrackedRequest) -> list[list[int]]:
        """The request's rows: each group's chain, and the chain that ends in each of its tails."""
        return tracked.rows + [self.blocks.chain(row) for row in tracked.tail_rows]

    def fill(self, tracked: TrackedRequest, group: int, numbers: Collection[int]) -> dict[int, int]:
        """Rows for these blocks of a request, by number, leaving out those that no hit can need.

        A row is 0 if the table is full.
        """
        _, stride, leaves = self.shape.chains[group]
        count = min(max(numbers) // stride + 1, len(self.links(tracked.prompt, group)))
        chain = self.extend(tracked, group, count)
        rows = {}
        for number in numbers:
            at = number // stride
            before_link = stride - 1 - number % stride
            if self.shape.match_unit and before_link and (before_link > leaves or at >= count):
                end = (number + 1) * self.shape.groups[group].block_size
                rows[number] = self.fill_tail(tracked, group, end)
            elif before_link <= leaves:
                link = chain[at] if at < len(chain) else 0
                rows[number] = (
                    self._leaf(tracked, group, number, link) if link and before_link else link
                )
        return rows

    def fill_tail(self, tracked: TrackedRequest, group: int, end: int) -> int:
        """The row for a request's tail that ends at this token. It is 0 if the table is full."""
        prompt = cast(FinePrompt, tracked.prompt)
        depth, length = divmod(end, self.shape.chains[group].group.block_size)
        chain = self.extend(tracked, group, depth)
        key = prompt.key_at(group, end)
        if len(chain) < depth or key is None:
            return 0
        if not (row := self.blocks.find(key)):
            parent = chain[depth - 1] if depth else 0
            tokens = prompt.tokens_between(end - length, end)
            if not (row := self.blocks.add_tail(parent, key, tokens, length)):
                return 0
            self.introduce((row,), tracked.stamp, storable=tracked.retention.store)
            if extras := prompt.extras_between(end - length, end):
                self.blocks.contents.extras[row] = extras
            if not parent:
                self.origins.begin(row, tracked.born or self.states.clock())
        self._use_tail(tracked, Tail(group, end, row))
        return row

    def introduce(self, rows: Iterable[int], stamp: int, storable: bool = True) -> None:
        """Give new rows their first states."""
        eviction_key = self.states.eviction_key
        expiring = self.expires
        usual = stamp << STAMP_SHIFT | USUAL
        computed_in = self.vouching.computed_in
        for row in rows:
            eviction_key[row] = usual
            self.storable[row] = storable
            if expiring[row]:
                expiring[row] = 0
            if computed_in[row]:
                computed_in[row] = 0

    def note_computed(self, rows: Iterable[int], step: int) -> None:
        """These rows are about to get new copies on the device, beside any that they have."""
        computed_in = self.vouching.computed_in
        tiers = self.states.tiers
        host_slot = self.host.slot
        for row in rows:
            if step > computed_in[row] or not (tiers[row] & GPU or host_slot[row]):
                computed_in[row] = step

    def has_refused_blocks(self, prompt: Prompt) -> bool:
        """Whether memory holds any block of this prompt that cannot be vouched for."""
        rows = [row for group in range(len(self.shape.groups)) for row in self.rows(prompt, group)]
        rows += [tail.row for tail in self.tails(prompt)]
        refused = filter(self.vouching.is_refused, rows)
        return any(self.states.tiers[row] & GPU or self.host.slot[row] for row in refused)

    def introduce_stored(self, rows: Rows, keys: npt.NDArray[np.int64]) -> None:
        """The same for many rows that a lasting tier has, with the eviction keys that it saved."""
        np.asarray(self.states.eviction_key)[rows] = keys & ~QUEUE_MASK | USUAL
        np.asarray(self.storable)[rows] = True
        for values in map(np.asarray, (self.expires, self.vouching.computed_in)):
            values[rows[values[rows] != 0]] = 0  # A page that is only read takes no memory.

    def recall(
        self, rows: Rows, keys: npt.NDArray[np.int64], until: npt.NDArray[np.uint32]
    ) -> None:
        """Take in what a lasting tier saved: a later use, and a priority where a row has none."""
        eviction_key = np.asarray(self.states.eviction_key)
        now = self.states.clock()
        old = eviction_key[rows]
        usual = USUAL & PRIORITY_MASK
        keys = np.minimum(keys, self.states.stamp() << STAMP_SHIFT | keys & QUEUE_MASK)
        ranked = (old & PRIORITY_MASK == usual) & (keys & PRIORITY_MASK != usual)
        ranked &= (until == 0) | (until > now)
        latest = np.where(keys >> STAMP_SHIFT >= old >> STAMP_SHIFT, keys, old)
        new = latest & ~PRIORITY_MASK | np.where(ranked, keys, old) & PRIORITY_MASK
        eviction_key[rows] = new
        if (timed := ranked & (until > 0)).any():
            np.asarray(self.expires)[rows[timed]] = until[timed]
            self.next_expiry = min(self.next_expiry, float(until[timed].min()))
        self.states.changed(rows[ranked].tolist())
        if (new & PRIORITY_MASK > usual).any():
            self.states.any_raised = True
        self._recount(rows[ranked].tolist())
        for tier in self._residencies:
            tier.offer_ends(rows[new != old])

    def is_erasing(self, prompt: Prompt) -> bool:
        """Whether an erasure under way covers what the ledger has of this prompt."""
        if not self.origins.erasing:
            return False
        chains = (self.links(prompt, group) for group in range(len(self.shape.groups)))
        rows = [self.blocks.find(keys[0]) for keys in chains if len(keys)]
        rows += [tail.row for tail in self.tails(prompt)]
        return bool(self.origins.are_erasing(np.array(rows, np.int64)).any())

    def erasing_in_pieces(self, most: int) -> Iterator[Rows]:
        """The rows that the erasure under way covers, for a caller that pauses between pieces."""
        blocks = self.blocks
        for live in blocks.where_in_pieces(blocks.ref_count, -1, _SCANNED_AT_ONCE):
            covered = live[self.origins.are_erasing(live)]
            for at in range(0, max(len(covered), 1), most):
                rows = covered[at : at + most]
                # A row may have been freed or reused during the caller's last pause.
                is_live = np.asarray(blocks.ref_count)[rows] > 0
                yield rows[is_live & self.origins.are_erasing(rows)]

    def forbid_storing(self, rows: Sequence[int] | Rows) -> None:
        """No tier takes these rows in until a request uses them again."""
        np.asarray(self.storable)[rows] = False

    def discard(self, rows: Rows) -> bool:
        """Stop serving these rows from the engine's own slots. False if none had a slot."""
        self.forbid_storing(rows)
        had_slots = False
        for tier in (self.host, self.disk):
            had_slots |= bool(np.asarray(tier.slot)[rows].any())
            tier.drop(rows.tolist())
        return had_slots

    def those_in_transfer(self, rows: Rows) -> Rows:
        """The rows that have a slot which they are on their way into, or out of."""
        return np.union1d(self.host.unsettled(rows), self.disk.unsettled(rows))

    def those_storable(self, rows: Rows, are_storable: bool = True) -> Rows:
        return np.asarray(rows[(np.asarray(self.storable)[rows] != 0) == are_storable])

    def keys_of(self, rows: Iterable[int]) -> list[bytes]:
        return list(map(self.blocks.contents.key, rows))

    def tell_computed_after(self, step: int, most: int) -> Iterator[None]:
        """Have the readers look again at the rows of later steps. It yields between pieces."""
        computed_in = self.vouching.computed_in
        for rows in self.blocks.where_in_pieces(computed_in, -1, most):
            self.states.changed(rows[np.asarray(computed_in)[rows] > step].tolist())
            yield

    def end(self, tracked: TrackedRequest, output_tokens: int = 0) -> None:
        self.classify(tracked, output_tokens)
        self.release(tracked)

    def classify(self, tracked: TrackedRequest, output_tokens: int) -> None:
        """Tell the policy how the request went, and value its blocks by that."""
        groups = [chain.group for chain in self.shape.chains]
        prompt = tracked.prompt
        size = groups[0].block_size
        now = self.states.clock()
        outcome = Outcome(self.links(prompt, 0), size, prompt.prompt_tokens, output_tokens, now)
        kinds = self.states.policy.classify(outcome)
        stamp = self.states.stamp()

        def restamp(rows: list[int], ends: np.ndarray) -> None:
            sorted_as = None
            if kinds is not None and len(kinds):
                sorted_as = np.asarray(kinds)[np.minimum((ends - 1) // size, len(kinds) - 1)]
            self._restamp(rows, stamp, sorted_as)

        for group, rows in zip(groups, tracked.rows, strict=True):
            if rows:
                restamp(rows, np.arange(1, len(rows) + 1) * group.block_size)
        if tracked.tails:
            restamp(tracked.tail_rows, np.array([tail.end for tail in tracked.tails]))

    def release(self, tracked: TrackedRequest) -> None:
        ends = [rows[-1] for rows in tracked.rows if rows]
        self.blocks.release(ends + tracked.leaves + tracked.tail_rows)

    def enter_device(self, rows: Sequence[int]) -> None:
        tiers = self.states.tiers
        ref_count = self.blocks.ref_count
        for row in rows:
            tiers[row] |= GPU
            ref_count[row] += 1
        self.host.offer(rows)
        self.states.changed(rows)

    def leave_device(self, rows: Sequence[int], offload: Sequence[int] = ()) -> list[int]:
        """Reserves host slots for `offload`, some of `rows`, and returns those that got one."""
        tiers = self.states.tiers
        for row in rows:
            tiers[row] &= ~GPU
        self.host.offer(rows)
        self.states.changed(rows)
        placed = self.host.reserve(offload) if offload else []
        self.blocks.release(rows)
        return placed

    def clear(self, tiers: int) -> None:
        for feed in self.states.feeds:
            feed.cleared |= tiers
        if tiers & GPU:
            self.leave_device(self.blocks.where(self.states.tiers, GPU))
        for tier in (self.host, self.disk):
            if tiers & tier.bit:
                tier.drop(self.blocks.where(self.states.tiers, tier.bit))

    def expire(self) -> Iterator[None]:
        """Return priorities whose time is up to the usual one. It yields between short steps."""
        now = self.states.clock()
        if now < self.next_expiry:
            return
        self.next_expiry = math.inf
        for number, rows in enumerate(
            self.blocks.where_in_pieces(self.expires, -1, _EXPIRED_AT_ONCE)
        ):
            if number:
                yield
            times = np.asarray(self.expires)[rows]
            due = (times > 0) & (times <= now)
            self.prioritise(rows[due].tolist(), DEFAULT_PRIORITY, 0)
            self.next_expiry = float(times[times > now].astype(float).min(initial=self.next_expiry))

    def prioritise(self, rows: list[int], priority: int, until: int) -> None:
        """An `until` of 0 is for good."""
        eviction_key = self.states.eviction_key
        rows = rows + self.blocks.leaves_of(rows)
        for row in rows:
            eviction_key[row] = eviction_key[row] & ~PRIORITY_MASK | priority << PRIORITY_SHIFT
            self.expires[row] = until
        if until and rows:
            self.next_expiry = min(self.next_expiry, until)
        if priority > DEFAULT_PRIORITY:
            self.states.any_raised = True
        self._recount(rows)
        for tier in self._residencies:
            tier.offer(rows if tier.slots.top else ())
        self.states.revalued(rows)
        self.states.changed(rows)

    def prolong(self, rows: Rows, until: int) -> None:
        """Make these rows' priorities last at least until then."""
        expires = np.asarray(self.expires)
        rows = np.append(rows, np.array(self.blocks.leaves_of(rows.tolist()), np.int64))
        expires[rows := rows[(expires[rows] > 0) & (expires[rows] < until)]] = until
        self.states.revalued(rows)

    def _leaf(self, tracked: TrackedRequest, group: int, number: int, link: int) -> int:
        key = tracked.prompt.keys(group)[number]
        if row := self.blocks.own_leaf(link, key):
            for states in (self.states.eviction_key, self.storable, self.expires):
                states[row] = states[link]
            self.blocks.ref_count[row] += 1
            tracked.leaves.append(row)
            self._recount((row,))
            self.host.offer((row,))
            self.disk.offer((row,))
        return row

    def _use_tail(self, tracked: TrackedRequest, tail: Tail) -> None:
        """Have the request hold a tail, and apply what it asked for."""
        if tail in tracked.tails:
            return
        tracked.tails.append(tail)
        self.blocks.retain(tail.row)
        self._restamp([tail.row], tracked.stamp)
        if not self.blocks.parent[tail.row]:
            # The request's first whole block will have this tail's KV in it, and so its age.
            self.backdate(tracked, self.origins.born(tail.row))
        if tracked.retention.store:
            self.storable[tail.row] = True
        first_token = tail.end - tail.end % self.shape.chains[tail.group].group.block_size
        for start, end, priority, ttl_s in tracked.retention.spans(tracked.prompt.prompt_tokens):
            if start <= first_token and (end is None or first_token < end):
                self.prioritise([tail.row], priority, self._deadline(ttl_s))

    def _recount(self, rows: Sequence[int]) -> None:
        """These rows' priorities may have changed."""
        if self.states.any_raised:
            for tier in self._residencies:
                tier.recount(filter(tier.slot.__getitem__, rows))

    def _deadline(self, ttl_s: float | None) -> int:
        return math.ceil(self.states.clock() + ttl_s) if ttl_s else 0

    def _make_room(self, added: list[int]) -> None:
        """Evict for rows, which links can use up while the tiers still have free slots."""
        blocks = self.blocks
        priority = self.states.eviction_key[added[0]] & PRIORITY_MASK
        for tier in (self.host, self.disk):
            for _ in range(2 * len(added)):
                if blocks.used <= _CROWDED * blocks.size or not tier.evict_up_to(priority):
                    break

    def _restamp(self, rows: list[int], stamp: int, kinds: np.ndarray | None = None) -> None:
        eviction_key = np.asarray(self.states.eviction_key)
        at = np.array(rows)
        kept = eviction_key[at] & QUEUE_MASK
        if kinds is not None:
            kept = kept & ~KIND_MASK | kinds
        eviction_key[at] = kept | stamp << STAMP_SHIFT
        if leaves := self.blocks.leaves_of(rows):
            eviction_key[leaves] = eviction_key[np.asarray(self.blocks.parent)[leaves]]
            self._recount(leaves)
            at = np.append(at, leaves)
        self.states.revalued(at)
        for tier in self._residencies:
            tier.offer_ends(at)

    def _retain(self, tracked: TrackedRequest, group: int, first: int) -> None:
        """Apply what the request asked for to its rows from `first` on."""
        rows = tracked.rows[group]
        size = self.shape.chains[group].group.block_size
        if tracked.retention.store:
            np.asarray(self.storable)[rows[first:] + self.blocks.leaves_of(rows[first:])] = True
        for start, end, priority, ttl_s in tracked.retention.spans(tracked.prompt.prompt_tokens):
            # A block takes the priority of its first token.
            span = rows[max(first, -(-start // size)) : None if end is None else -(-end // size)]
            self.prioritise(span, priority, self._deadline(ttl_s))
