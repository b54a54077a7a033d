"""What one reader has been told of the ledger, and the changes that bring it up to date.

It compares states and keeps no log, so it cannot overflow, however far behind it falls.

A *reader* is a consumer of the ledger's changes, such as an event stream.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .ledger import Ledger
from .states import PRIORITY_MASK, priority_in
from .table import DISK, SHARED, column

__all__ = ["Change", "ChangeTracker", "chains", "priority_in", "unknown_chain"]

# A state is a row's tiers and its priority, or 0 for a row that is in no tier.
TIERS_MASK = 0xFF
# For each mask of tiers, the one that readers are told. To them, others' shards are the disk too.
_AS_TOLD = bytes(tiers & ~SHARED | (DISK if tiers & SHARED else 0) for tiers in range(256))


class Change(NamedTuple):
    """Rows of one group that went from one state to another.

    A change from 0 to 0 introduces ancestors that no tier holds, so that children have parents.
    """

    group: int
    old: int
    new: int
    rows: list[int]


class ChangeTracker:
    """What one reader has been told. The manager's lock guards it.

    It holds a reference to each row that the reader knows, so that the row is not reused before the
    reader has heard that its block is gone.
    """

    def __init__(self, ledger: Ledger, tiers: int, priorities: bool = True) -> None:
        self.feed = ledger.states.open_feed()
        # By row: the last state that the reader was told.
        self.told = column(ledger.blocks.size, "i")
        self.known = self.feed.known
        # Rows that the reader no longer knows, held until `release`.
        self.forgotten: list[int] = []
        self._ledger = ledger
        self._shown_tiers = tiers
        self._priority_mask = PRIORITY_MASK if priorities else 0

    def take_cleared(self) -> int:
        """Take the mask of the tiers that were emptied whole since the last call.

        The caller must tell the reader of those before any change that `take` gives afterwards.
        """
        cleared = self.feed.cleared & self._shown_tiers
        self.feed.cleared = 0
        if cleared:
            for row in self._ledger.blocks.where(self.told, cleared):
                left = self.told[row] & ~cleared
                self.told[row] = left if left & TIERS_MASK else 0
                self._forget(row)
        return cleared

    def take(self, limit: int) -> list[Change]:
        """The changes of about `limit` rows, parents first. Read the result before `release`."""
        blocks = self._ledger.blocks
        states = self._ledger.states
        rows = self.feed.rows
        told = self.told
        known = self.known
        shown = self._shown_tiers
        priority_mask = self._priority_mask
        changes: list[Change] = []
        has_leaves = any(chain.leaves for chain in self._ledger.shape.chains)

        tails = blocks.tails.lengths

        def state(row: int) -> int:
            if tails and row in tails:  # Events tell of whole blocks only.
                return 0
            tiers = _AS_TOLD[states.tiers[row] & shown]
            if tiers and has_leaves:
                tiers = self._with_leaves(row, tiers)
            if not tiers:
                return 0
            return tiers | states.eviction_key[row] & priority_mask

        def tell(row: int, new: int) -> None:
            head = blocks.contents.group(row), told[row], new
            if not changes or changes[-1][:3] != head:
                changes.append(Change(*head, []))
            changes[-1].rows.append(row)
            told[row] = new

        while rows and limit > 0:
            limit -= 1
            row = rows.popleft()
            new = state(row)
            if new == told[row]:
                continue
            if not new:
                tell(row, new)
                self._forget(row)
                continue
            chain = self._with_ancestors(row, state)
            for each in chain:
                if not known[each]:
                    blocks.retain(each)
                    known[each] = 1
                    parent = blocks.parent[each]
                    if parent:
                        known[parent] += 1
                tell(each, state(each))
            limit -= len(chain) - 1
        return changes

    def release(self) -> None:
        """Let the ledger reuse the rows that the reader has forgotten."""
        self._ledger.blocks.release(self.forgotten)
        self.forgotten.clear()

    def start_over(self) -> None:
        """Tell everything again, to a reader that has forgotten it all."""
        blocks = self._ledger.blocks
        self.forgotten += blocks.where(self.known)
        for values in (self.told, self.known):
            np.asarray(values)[: blocks.top + 1] = 0
        self.feed.rows.extend(blocks.where(self._ledger.states.tiers, self._shown_tiers))

    def _with_ancestors(self, row: int, state: Callable[[int], int]) -> list[int]:
        """The row and the ancestors that the reader must hear of first, oldest first.

        An ancestor that the reader knows to be in no tier counts too, if it has reached one since.
        """
        chain = [row]
        parent = self._ledger.blocks.parent
        told = self.told
        known = self.known
        row = parent[row]
        while row and not told[row] and (not known[row] or state(row)):
            chain.append(row)
            row = parent[row]
        return chain[::-1]

    def _with_leaves(self, row: int, common: int) -> int:
        """The tiers to announce for a link, which is of use only together with its leaves.

        `Chain` in `shape.py` defines both words. `common` starts as the tiers that have the link.
        The result has the tiers that have the link and all its leaves, and the slowest tier that a
        load of them would need. It is 0 if any leaf is missing.
        """
        blocks = self._ledger.blocks
        tiers = self._ledger.states.tiers
        leaves = blocks.leaves.get(row, ())
        if len(leaves) < self._ledger.shape.chains[blocks.contents.group(row)].leaves:
            return 0  # The row lacks some of its leaves, or is a leaf itself.
        slowest = common & -common  # The lowest bit, which is the fastest tier that has the row.
        for leaf in leaves:
            held = _AS_TOLD[tiers[leaf] & self._shown_tiers]
            if not held:
                return 0
            common = common & held
            slowest = max(slowest, held & -held)
        return common | slowest

    def _forget(self, row: int) -> None:
        """Forget the row and then its ancestors, while they have no tier and no known child."""
        parent = self._ledger.blocks.parent
        while row and self.known[row] == 1 and not self.told[row]:
            self.known[row] = 0
            self.forgotten.append(row)
            row = parent[row]
            if row:
                self.known[row] -= 1


def unknown_chain(parent: Sequence[int], known: Sequence[int], row: int) -> list[int]:
    """A row and its ancestors up to the first that the reader knows, oldest first.

    The known one is left out, so the result is empty if the reader knows the row itself.
    """
    rows = []
    while row and not known[row]:
        rows.append(row)
        row = parent[row]
    return rows[::-1]


def chains(parent: Sequence[int], rows: list[int], longest: int) -> Iterator[list[int]]:
    """Split rows wherever one is not the child of the one before, and after `longest` rows."""
    start = 0
    for end in range(1, len(rows) + 1):
        if end == len(rows) or parent[rows[end]] != rows[end - 1] or end - start == longest:
            yield rows[start:end]
            start = end
