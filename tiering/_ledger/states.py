"""What the ledger thinks of each block: where it is, and how much it is worth keeping."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...events._types import DEFAULT_PRIORITY
from .._policy.base import UNSORTED, Policy
from .table import Blocks, Rows, column

# An eviction key packs three things into one integer, so that they compare in a single step: the
# time of last use (the *stamp*), the priority, and the *kind*, which is the class that the eviction
# policy has put the block in. Priority and kind together select a *queue* of candidates for
# eviction.
STAMP_SHIFT = 15
PRIORITY_SHIFT = 8
KIND_MASK = 0xFF
PRIORITY_MASK = 0x7F << PRIORITY_SHIFT
QUEUE_MASK = KIND_MASK | PRIORITY_MASK
TICKS_PER_SECOND = 16_000
USUAL = DEFAULT_PRIORITY << PRIORITY_SHIFT | UNSORTED  # The default priority, and no kind yet.
# A block that nobody has used for this long no longer counts as wanting its room.
UNWANTED_SECONDS = 3600

# A block is *awaited* while a request that needs it waits in the engine's queue. Tiers then order
# it by an eviction key of its own, with this kind, and with the request's place for a stamp.
_AWAITED_KIND = KIND_MASK
_AWAITED_STAMP = 1 << 63  # No time has this bit.
_DEFAULT_PRIORITY_BITS = USUAL & PRIORITY_MASK

Worth = tuple[int, float, int]
"""A block's priority bits, the policy's value of it, and its last use. The lowest goes first.

It is a plain tuple because one is made for each comparison, on the engine's thread.
"""


def priority_in(packed: int) -> int:
    """The priority in an eviction key, or in a state that a `ChangeTracker` has told."""
    return (packed & PRIORITY_MASK) >> PRIORITY_SHIFT


class ChangeFeed:
    """The changes that one *reader* of the ledger, such as an event stream, has yet to look at."""

    def __init__(self, size: int) -> None:
        self.rows: deque[int] = deque()
        self.cleared = 0  # The mask of the tiers that have been emptied whole.
        # For a row that the reader knows, and so holds: 1, plus its children that the reader knows.
        self.known = column(size, "i")


class WorthFeed:
    """The rows whose eviction key has changed since one reader last took them."""

    def __init__(self, blocks: Blocks) -> None:
        self.has_rows = False
        self._blocks = blocks
        self._is_changed = column(blocks.size, "B")

    def add(self, rows: Sequence[int] | Rows) -> None:
        if len(rows):
            np.asarray(self._is_changed)[rows] = True
            self.has_rows = True

    def take_in_pieces(self, most: int) -> Iterator[Rows]:
        """Take the rows out of the feed, for a caller that pauses between pieces."""
        self.has_rows = False
        for rows in self._blocks.where_in_pieces(self._is_changed, -1, most):
            np.asarray(self._is_changed)[rows] = False
            yield rows


class BlockStates:
    """Each row's tiers and its place in the order of eviction. The ledger owns it."""

    def __init__(
        self, blocks: Blocks, policy: Policy, clock: Callable[[], float], has_leaves: bool
    ) -> None:
        self.tiers = column(blocks.size, "B")
        self.eviction_key = column(blocks.size, "q")
        # For an awaited row, a number that is higher the sooner its request runs. Otherwise 0.
        self.urgency = column(blocks.size, "q")
        self.policy = policy
        self.any_raised = False  # Whether any row has ever had a priority above the usual one.
        self.clock = clock
        self.feeds: list[ChangeFeed] = []
        self._worth_feeds: list[WorthFeed] = []
        self._blocks = blocks
        self._stamp = 0
        self._parents = blocks.parent if has_leaves else None

    def open_feed(self) -> ChangeFeed:
        """A new reader's feed of the rows whose tiers or priority may have changed."""
        feed = ChangeFeed(self._blocks.size)
        self.feeds.append(feed)
        return feed

    def open_worth_feed(self) -> WorthFeed:
        """A new feed of the rows whose eviction key has changed, for a tier that saves the keys."""
        feed = WorthFeed(self._blocks)
        self._worth_feeds.append(feed)
        return feed

    def stamp(self) -> int:
        """The time in ticks, never the same twice."""
        self._stamp = max(self._stamp + 1, int(self.clock() * TICKS_PER_SECOND))
        return self._stamp

    def present_key(self, row: int) -> int:
        """The eviction key by which tiers order a row now.

        An awaited row outranks all others of its priority, and counts as at least ordinary.
        """
        key = self.eviction_key[row]
        urgency = self.urgency[row]
        if not urgency:
            return key
        priority = max(key & PRIORITY_MASK, _DEFAULT_PRIORITY_BITS)
        return (_AWAITED_STAMP | urgency) << STAMP_SHIFT | priority | _AWAITED_KIND

    def worth(self, eviction_key: int, now: float) -> Worth:
        """What a block with this eviction key is worth now."""
        stamp = eviction_key >> STAMP_SHIFT
        if stamp >= _AWAITED_STAMP:
            return eviction_key & PRIORITY_MASK, math.inf, stamp
        age = max(now - stamp / TICKS_PER_SECOND, 0.0)
        return eviction_key & PRIORITY_MASK, self.policy.value(eviction_key & KIND_MASK, age), stamp

    def priority(self, row: int) -> int:
        return (self.eviction_key[row] & PRIORITY_MASK) >> PRIORITY_SHIFT

    def priorities(self, rows: Rows) -> Rows:
        keys: Rows = np.asarray(self.eviction_key)[rows]
        return (keys & PRIORITY_MASK) >> PRIORITY_SHIFT

    def is_unwanted(self, row: int, now: float) -> bool:
        """Whether nobody has used the row for so long that it has no claim to its room."""
        last_used = (self.eviction_key[row] >> STAMP_SHIFT) / TICKS_PER_SECOND
        return now - last_used >= UNWANTED_SECONDS and not self.urgency[row]

    def revalued(self, rows: Sequence[int] | Rows) -> None:
        """Tell the tiers that save eviction keys that these rows' keys need saving."""
        for feed in self._worth_feeds:
            feed.add(rows)

    def tell_first(self, rows: Sequence[int]) -> None:
        """Put these erased rows at the front of each reader's feed.

        Readers must hear that the blocks are gone before new blocks with the same hashes arrive.
        """
        for feed in self.feeds:
            feed.rows.extendleft(rows)

    def changed(self, rows: Sequence[int]) -> None:
        """Tell the readers that these rows' tiers or priorities may have changed."""
        if self._parents is not None:  # Events tell of a leaf as part of its link.
            rows = [*rows, *{self._parents[row]: None for row in rows}]
        for feed in self.feeds:
            feed.rows.extend(rows)
            # Readers compare states, so a stalled one needs each row only once.
            if len(feed.rows) > 2 * len(self.tiers):
                feed.rows = deque(dict.fromkeys(feed.rows))
