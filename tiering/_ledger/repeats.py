"""Which blocks to announce again, for routers that joined after they were first announced."""

from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np

from .changes import ChangeTracker
from .ledger import Ledger
from .table import column

# A chain that a request used is repeated, unless it was announced within these seconds.
USED_SECONDS = 10
USED_TOKENS_A_SECOND = 131_072
# All other blocks are repeated in rounds, which start at least these seconds apart.
ROUND_SECONDS = 60
ROUND_TOKENS_A_SECOND = 32_768
_TOKENS_A_STEP = 16_384
_MOST_USED_ROWS = 1 << 16
_SCANNED_AT_ONCE = 1 << 14


class _Paced:
    """A queue of rows to announce at a limited rate.

    It keeps no reference to them. A row that is reused meanwhile only causes a needless repeat.
    """

    def __init__(self, tokens_a_second: int, width: int) -> None:
        self.rows: deque[int] = deque()
        self._rate = tokens_a_second / width
        self._most = max(_TOKENS_A_STEP // width, 1)
        self._paid_until = 0.0

    def allowance(self, now: float) -> int:
        """How many rows may go now. They go in lumps, so that most steps have none."""
        return self._most if now >= self._paid_until else 0

    def take(self, now: float) -> list[int]:
        rows = [self.rows.popleft() for _ in range(min(self.allowance(now), len(self.rows)))]
        if rows:
            self._paid_until = now + len(rows) / self._rate
        return rows


class Repeats:
    """Chooses the rows to announce again, parents first. The manager's lock guards it."""

    def __init__(self, ledger: Ledger, tracker: ChangeTracker) -> None:
        self._blocks = ledger.blocks
        self._clock = ledger.states.clock
        self._told = tracker.told
        self._said_at = column(ledger.blocks.size, "I")  # In whole seconds.
        self._used = _Paced(USED_TOKENS_A_SECOND, ledger.shape.width)
        self._round = _Paced(ROUND_TOKENS_A_SECOND, ledger.shape.width)
        # When the round began, and how far it has come. The first announcements count as one.
        self._began = int(self._clock())
        self._next_row = ledger.blocks.size

    @property
    def has_used(self) -> bool:
        """Whether rows that requests have used are waiting to be announced again."""
        return bool(self._used.rows)

    def note_said(self, rows: Sequence[int]) -> None:
        """Record that these rows have just been announced, so that they are not repeated soon."""
        np.asarray(self._said_at)[rows] = int(self._clock())

    def note_used(self, chains: Iterable[Sequence[int]]) -> None:
        """Queue a request's chains. What does not fit in the queue is left to the rounds."""
        said_at = np.asarray(self._said_at)
        now = int(self._clock())
        for chain in chains:
            if len(chain) and len(self._used.rows) < _MOST_USED_ROWS:
                rows = np.array(chain)
                rows = rows[np.asarray(self._told)[rows] != 0]
                rows = rows[said_at[rows] <= now - USED_SECONDS]
                said_at[rows] = now
                self._used.rows.extend(rows.tolist())

    def take(self) -> list[int]:
        """The rows that are due. The reader knows each of them to be in some tier."""
        now = self._clock()
        wanted = self._round.allowance(now)
        if wanted:
            self._continue_round(wanted, int(now))
        return [row for row in self._used.take(now) + self._round.take(now) if self._told[row]]

    def any_row(self) -> list[int]:
        """Choose a row to repeat, for a caller that must announce something.

        The reader knows the row to be in a tier, and knows none of its ancestors to be. The list is
        empty if there is no such row.
        """
        told = np.asarray(self._told)[: self._blocks.top + 1]
        found = list[int]()
        row = int(np.argmax(told != 0))
        while row:
            if told[row]:
                found = [row]
            row = self._blocks.parent[row]
        return found

    def _continue_round(self, wanted: int, now: int) -> None:
        """Queue about `wanted` more rows of this round, or begin the next if it is due."""
        if self._next_row > self._blocks.top:
            if now < self._began + ROUND_SECONDS or self._round.rows:
                return
            self._began = now
            self._next_row = 1
        said_at = self._said_at
        parent = self._blocks.parent
        queue = self._round.rows
        first = self._next_row
        span = slice(first, min(first + _SCANNED_AT_ONCE, self._blocks.top + 1))
        due = (np.asarray(self._told)[span] != 0) & (np.asarray(said_at)[span] < self._began)
        self._next_row = span.stop
        for row in (np.flatnonzero(due)[: wanted + 1] + first).tolist():
            if len(queue) >= wanted:
                self._next_row = row
                return
            chain = []
            while row and said_at[row] < self._began:
                said_at[row] = now
                chain.append(row)
                row = parent[row]
            queue.extend(reversed(chain))
