"""The rows that a sink is to get once a check of the weights has vouched for them.

A check *vouches for* a block by finding the weights unchanged after the step that computed it.
"""

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
import numpy.typing as npt

from .._ledger.ledger import Ledger
from .._ledger.table import column

_ROWS_AT_ONCE = 512


class Unchecked:
    """A queue of rows that wait for a check of the weights. A sink's `Backlog` owns it.

    The queue keeps a reference to each row, so that a block that is evicted while it waits can be
    counted as lost.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.rows: deque[int] = deque()
        self._ledger = ledger
        self._is_held = column(ledger.blocks.size, "B")
        self._late_step = 0  # The latest step that computed a row which was in the backlog already.

    def __bool__(self) -> bool:
        return bool(self.rows)

    def __contains__(self, row: int) -> bool:
        return bool(self._is_held[row])

    def flags(self) -> npt.NDArray[np.uint8]:
        """For each row of the ledger, whether it is queued here."""
        return np.asarray(self._is_held)

    @property
    def is_due(self) -> bool:
        """Whether the oldest row can stop waiting: it is vouched for, or never will be."""
        return bool(self.rows) and not self._ledger.vouching.is_waiting(self.rows[0])

    @property
    def is_late(self) -> bool:
        """Whether a row waits here because it was computed again after it joined the backlog."""
        return bool(self.rows) and self._late_step > self._ledger.vouching.checked

    def sift(self, rows: Sequence[int], is_late: bool = False) -> list[int]:
        """Return the rows that are vouched for, and queue those that a check may yet vouch for.

        `is_late` says that the rows come out of the backlog, so any that needs a check was computed
        again while it waited there.
        """
        ledger = self._ledger
        vouching = self._ledger.vouching
        computed_in = vouching.computed_in
        checked = vouching.checked
        vouched = [row for row in rows if computed_in[row] <= checked]
        if len(vouched) == len(rows):
            return vouched
        for row in filter(vouching.is_waiting, rows):
            if is_late:
                self._late_step = max(self._late_step, computed_in[row])
            if ledger.storable[row] and not self._is_held[row]:
                self._is_held[row] = True
                ledger.blocks.retain(row)
                self.rows.append(row)
        return vouched

    def take(self) -> Iterator[list[int]]:
        """Remove and yield the rows now queued, a few at a time. The caller must release them."""
        left = len(self.rows)
        while left:
            rows = [self.rows.popleft() for _ in range(min(left, _ROWS_AT_ONCE))]
            left -= len(rows)
            for row in rows:
                self._is_held[row] = False
            yield rows
