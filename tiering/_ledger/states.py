"""What the ledger thinks of each block: where it is, and how much it is worth keeping."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from ...events._types import DEFAULT_PRIORITY
from .._policy.base import UNSORTED, Policy
from .table import Blocks, Rows, column

# An eviction key packs the time of last use, the priority and the policy's kind into one integer,
# so that blocks of one request compare equal in a single step.
STAMP_SHIFT = 15
PRIORITY_SHIFT = 8
KIND_MASK = 0xFF
PRIORITY_MASK = 0x7F << PRIORITY_SHIFT
QUEUE_MASK = KIND_MASK | PRIORITY_MASK
TICKS_PER_SECOND = 16_000
USUAL = DEFAULT_PRIORITY << PRIORITY_SHIFT | UNSORTED
# A block that nobody has used for this long no longer counts as wanting its room.
UNWANTED_SECONDS = 3600

Worth = tuple[int, float, int]


class ChangeFeed:
    """Rows that one reader of the ledger has yet to look at, and tiers dropped whole."""

    def __init__(self) -> None:
        self.rows: deque[int] = deque()
        self.cleared = 0


class BlockStates:
    """Each row's tiers and its place in the order of eviction. The ledger owns it."""

    def __init__(
        self, blocks: Blocks, policy: Policy, clock: Callable[[], float], has_leaves: bool
    ) -> None:
        self.tiers = column(blocks.size, "B")
        self.eviction_key = column(blocks.size, "q")
        self.policy = policy
        # Rows whose key has changed since a lasting tier saved it, if there is such a tier.
        self.unsaved: memoryview | None = None
        self.any_unsaved = False
        self.any_raised = False  # Whether any row has ever had a priority above the usual one.
        self.clock = clock
        self.feeds: list[ChangeFeed] = []
        self._stamp = 0
        self._parents = blocks.parent if has_leaves else None

    def stamp(self) -> int:
        """The time in ticks, never the same twice."""
        self._stamp = max(self._stamp + 1, int(self.clock() * TICKS_PER_SECOND))
        return self._stamp

    def worth(self, eviction_key: int, now: float) -> Worth:
        """Lower goes first: by priority, then by the policy's value, then the least recent."""
        stamp = eviction_key >> STAMP_SHIFT
        age = max(now - stamp / TICKS_PER_SECOND, 0.0)
        return eviction_key & PRIORITY_MASK, self.policy.value(eviction_key & KIND_MASK, age), stamp

    def priority(self, row: int) -> int:
        return (self.eviction_key[row] & PRIORITY_MASK) >> PRIORITY_SHIFT

    def is_unwanted(self, row: int, now: float) -> bool:
        last_used = (self.eviction_key[row] >> STAMP_SHIFT) / TICKS_PER_SECOND
        return now - last_used >= UNWANTED_SECONDS

    def revalued(self, rows: Sequence[int] | Rows) -> None:
        if self.unsaved is not None and len(rows):
            np.asarray(self.unsaved)[rows] = True
            self.any_unsaved = True

    def tell_first(self, rows: Sequence[int]) -> None:
        """Readers must hear that these are gone before they hear of others with their hashes."""
        for feed in self.feeds:
            feed.rows.extendleft(rows)

    def changed(self, rows: Sequence[int]) -> None:
        if self._parents is not None:  # Events tell of a leaf as part of its link.
            rows = [*rows, *{self._parents[row]: None for row in rows}]
        for feed in self.feeds:
            feed.rows.extend(rows)
            # Readers compare states, so a stalled one needs each row only once.
            if len(feed.rows) > 2 * len(self.tiers):
                feed.rows = deque(dict.fromkeys(feed.rows))
