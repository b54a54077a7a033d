"""The rows that a sink is to get once a check of the weights has vouched for them."""

from collections import deque
from collections.abc import Iterator, Sequence

from .._ledger.ledger import Ledger
from .._ledger.table import column

_ROWS_AT_ONCE = 512


class Unchecked:
    """It holds its rows, so that each loss is counted. A sink's `Backlog` owns it."""

    def __init__(self, ledger: Ledger) -> None:
        self.rows: deque[int] = deque()
        self._ledger = ledger
        self._is_held = column(ledger.blocks.size, "B")
        self._late_step = 0  # The last step of a row that had been queued already.

    def __bool__(self) -> bool:
        return bool(self.rows)

    @property
    def is_due(self) -> bool:
        """Whether its oldest row has no more reason to wait."""
        return bool(self.rows) and not self._ledger.vouching.is_waiting(self.rows[0])

    @property
    def is_late(self) -> bool:
        """Whether it has a row that was computed again while it was queued."""
        return bool(self.rows) and self._late_step > self._ledger.vouching.checked

    def sift(self, rows: Sequence[int], is_late: bool = False) -> list[int]:
        """Gives the rows that are vouched for, and keeps those that a check may yet vouch for."""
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
        """All the rows that it has now, a few at a time. The caller releases them."""
        left = len(self.rows)
        while left:
            rows = [self.rows.popleft() for _ in range(min(left, _ROWS_AT_ONCE))]
            left -= len(rows)
            for row in rows:
                self._is_held[row] = False
            yield rows
