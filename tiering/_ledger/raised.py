"""How many of one tier's slots each raised priority protects."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from ...events._types import DEFAULT_PRIORITY
from .states import BlockStates
from .table import Blocks, Rows, column


class RaisedCounts:
    """Counts one tier's blocks by level. The tier's `PriorityShare` owns it.

    A block cannot be evicted before those that follow it in the tier, so their priorities protect
    it too. Its *level* is the highest raised priority among itself and them, or 0. If only its own
    priority counted, a client could keep a long chain for the price of its last block.
    """

    def __init__(self, blocks: Blocks, states: BlockStates, slot: memoryview) -> None:
        self.by_level = Counter[int]()  # It has no entry for level 0, and none that is 0.
        self._parent = blocks.parent
        self._states = states
        self._slot = slot
        self._level = column(blocks.size, "B")
        self._inherited = column(blocks.size, "B")  # The highest level among a row's children.
        # The children's levels, for the few rows that have more than one child with a level.
        self._forks: dict[int, Counter[int]] = {}

    def at_least(self, priority: int) -> int:
        """How many slots this priority and higher ones protect."""
        return sum(count for level, count in self.by_level.items() if level >= priority)

    def recount(self, rows: Iterable[int]) -> None:
        """Update the levels of these rows and their ancestors.

        Call it when rows gain or lose a slot or change priority, and before they are freed.
        """
        for row in rows:
            while row:
                old = self._level[row]
                new = self._level_of(row)
                if new == old:
                    break
                self._level[row] = new
                _move(self.by_level, old, new)
                row = self._parent[row]
                if row:
                    self._inherit(row, old, new)

    def recount_new(self, rows: Rows) -> None:
        """Do `recount` for many rows that have just got slots, few of which may have a level."""
        priorities = self._states.priorities(rows)
        has_level = (priorities > DEFAULT_PRIORITY) | (np.asarray(self._inherited)[rows] > 0)
        self.recount(rows[has_level].tolist())

    def _level_of(self, row: int) -> int:
        if not self._slot[row]:
            return 0
        priority = self._states.priority(row)
        if priority <= DEFAULT_PRIORITY:
            return self._inherited[row]
        return max(priority, self._inherited[row])

    def _inherit(self, parent: int, old: int, new: int) -> None:
        """Record that one of the parent's children has gone from one level to another."""
        if parent not in self._forks:
            if old or not self._inherited[parent]:  # No other child has a level.
                self._inherited[parent] = new
                return
            self._forks[parent] = Counter([self._inherited[parent]])
        levels = self._forks[parent]
        _move(levels, old, new)
        self._inherited[parent] = max(levels)
        if levels.total() == 1:
            del self._forks[parent]


def _move(counts: Counter[int], old: int, new: int) -> None:
    """Move one block from a level to another. Level 0 is not counted."""
    if new:
        counts[new] += 1
    if old:
        counts[old] -= 1
        if not counts[old]:
            del counts[old]
