"""The blocks that a sink has yet to get, and the order in which it gets them.

A *run* is a list of rows that were queued together. To *rank* a finished request is to give it a
position in the order of writes, by what its blocks are worth. A *sweep* drops the queued rows whose
KV has left both the device and host memory.
"""

import heapq
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, compress
from typing import NamedTuple

import numpy as np

from ...events._groups import longest_hit
from .._interfaces import Sink
from .._ledger.ledger import Ledger, TrackedRequest
from .._ledger.table import Rows, column
from .._ledger.tails import Tail
from .._runtime.stats import Loss, Stats
from .unchecked import Unchecked

_NEW_WEIGHTS = Loss("may have been computed with changed weights")
_ROWS_AT_ONCE = 512
_RANKED = 512  # When twice this many requests are ranked, only the best this many stay so.
_WALKED_FOR_ONE = 16  # Walking this many rows of a chain takes as long as taking one row.


class Finished(NamedTuple):
    """A finished request's rows.

    No reference to the rows is kept, so the ledger may since have reused them for other blocks.
    That affects only the order of writes.
    """

    place: tuple[float, ...]  # The lowest is written first. `Backlog.rank` works it out.
    prompt_tokens: int
    chains: list[list[int]]
    tails: list[Tail]

    @staticmethod
    def of(request: TrackedRequest) -> "Finished":
        return Finished((), request.prompt.prompt_tokens, request.rows, request.tails)


class Backlog:
    """The rows that one sink has yet to write. `WriteBehind` owns it.

    The backlog keeps a reference to each row, so that it can count the blocks that are evicted
    before they are written.

    A sink that keeps up gets blocks in the order in which they fill. In that order, a sink that
    falls behind would get only the start of every prompt, which is no use to a window or recurrent
    model. So finished requests go first, each one whole, starting with the most valuable.
    """

    def __init__(self, ledger: Ledger, stats: Stats, sink: Sink) -> None:
        self._ledger = ledger
        self._stats = stats
        self._sink = sink
        self._queued = column(ledger.blocks.size, "B")
        self._count = 0
        # Every queued row is in one of these three, and can be in them after it has been taken.
        self._next: list[int] = []  # The rows to write next. They are taken from the end.
        self._swept: deque[list[int]] = deque()  # Runs that a sweep under way has looked at.
        self._runs: deque[list[int]] = deque()
        self._finished: list[Finished] = []  # A heap.
        self._until_sweep = 0  # How many more rows may be queued before a sweep is due.
        self._took_fewer = False
        self.unchecked = Unchecked(ledger)
        self.evicted = 0  # How many rows have left memory while they were queued.
        delay = f"{sink.limit.setting} let them be" if sink.limit else "they were"
        cause = f"left memory before {delay} written to {sink.title}"
        self._too_late = Loss(cause, is_overload=not sink.limit)

    def __len__(self) -> int:
        """The number of queued rows, without those that wait for a check of the weights."""
        return self._count

    @property
    def has_paused(self) -> bool:
        """Whether the last `take` stopped early, with rows left, so as not to keep the lock."""
        return self._took_fewer and self._count > 0

    def snapshot(self) -> Rows:
        """All the rows that are now queued, or that wait for a check of the weights."""
        used = slice(self._ledger.blocks.top + 1)
        return np.flatnonzero(np.asarray(self._queued)[used] | self.unchecked.flags()[used])

    def has(self, row: int) -> bool:
        return bool(self._queued[row]) or row in self.unchecked

    def add(self, rows: Sequence[int], first: bool = False) -> None:
        """Queue those of these rows that the sink lacks. With `first`, they are written next.

        A row that still needs a check of the weights goes to `unchecked` instead.
        """
        storable = self._ledger.storable
        queued = self._queued
        run = []
        for row in self.unchecked.sift(self._sink.lacking(rows)):
            if storable[row] and not queued[row]:
                queued[row] = True
                run.append(row)
        self._ledger.blocks.retain_many(run)
        self._count += len(run)
        if first:
            self._next += reversed(run)
        elif run:
            self._runs.append(run)
            self._until_sweep -= len(run)

    def add_checked(self) -> Iterator[None]:
        """Queue the rows that a check has now vouched for. It yields between short steps."""
        for rows in self.unchecked.take():
            present = self._still_here(rows)
            vouching = self._ledger.vouching
            if vouching.is_over:
                refused = sum(not vouching.is_vouched(row) for row in present)
                self._stats.dropped("not_flushed", refused, _NEW_WEIGHTS)
            self.add(present)
            self._ledger.blocks.release(rows)
            yield

    def rank(self, request: Finished) -> None:
        """Put a finished request in the order of writes, now that the policy has valued it."""
        row = self._first_queued(request)
        if not row:
            return
        states = self._ledger.states
        worth = states.worth(states.eviction_key[row], states.clock())
        place = tuple(-each for each in worth)
        heapq.heappush(self._finished, request._replace(place=place))
        if len(self._finished) > 2 * _RANKED:
            self._finished = sorted(self._finished)[:_RANKED]

    def take(self, count: int) -> list[int]:
        """Up to `count` rows that are still on the device or in host memory.

        It stops early if it meets many that are not, so as not to hold the lock for long.
        """
        taken: list[int] = []
        effort = 0
        while self._count and len(taken) < count and effort < _ROWS_AT_ONCE:
            if not self._next:
                effort += self._choose_next()
            rows = self._pop_next(count - len(taken))
            effort += len(rows)
            taken += self._let_go(rows)
        self._took_fewer = self._count > 0 and len(taken) < count
        if not self._count:
            self._runs.clear()
            self._swept.clear()
            self._finished.clear()
        return taken

    def sweep(self) -> Iterator[None]:
        """Let go of the rows whose bytes are gone, whenever the backlog may have doubled.

        It yields between short steps.
        """
        if self._until_sweep >= 0:
            return
        runs_left = len(self._runs)
        while runs_left and self._runs:
            rows: list[int] = []
            while runs_left and self._runs and len(rows) < _ROWS_AT_ONCE:
                rows += self._runs.popleft()
                runs_left -= 1
            self._swept.append(self._keep_present(rows))
            if runs_left:
                yield
        self._runs.extendleft(reversed(self._swept))
        self._swept.clear()
        self._until_sweep = self._count

    def _first_queued(self, request: Finished) -> int:
        """The request's first row that is in the backlog, or 0."""
        tail_rows = (tail.row for tail in request.tails)
        return next(filter(self._queued.__getitem__, chain(*request.chains, tail_rows)), 0)

    def _choose_next(self) -> int:
        """Line up the best finished request, or else the oldest run. Returns the effort spent."""
        walked = 0
        if self._finished:
            best = heapq.heappop(self._finished)
            walked = sum(map(len, best.chains))
            self._next = self._useful_rows(best)
        else:
            runs = self._swept or self._runs
            self._next = runs.popleft()[::-1]
        return 1 + (walked + len(self._next)) // _WALKED_FOR_ONE

    def _pop_next(self, count: int) -> list[int]:
        queued = self._queued
        rows: list[int] = []
        while self._next and len(rows) < count:
            row = self._next.pop()
            if queued[row]:
                queued[row] = False
                rows.append(row)
        return rows

    def _keep_present(self, rows: list[int]) -> list[int]:
        """Gives the queued ones among these rows that are in memory, and lets the others go."""
        queued = self._queued
        is_at_hand = self._ledger.where.is_at_hand
        kept = []
        gone = []
        for row in filter(queued.__getitem__, rows):
            if is_at_hand(row):
                kept.append(row)
            else:
                queued[row] = False
                gone.append(row)
        self._let_go(gone)
        return kept

    def _let_go(self, rows: list[int]) -> list[int]:
        """Release rows that have left the queue, and return those that can be written now.

        A row that was computed again while it was queued goes back to wait for a check.
        """
        present = self.unchecked.sift(self._still_here(rows), is_late=True)
        self._count -= len(rows)
        self._ledger.blocks.release(rows)
        return present

    def _still_here(self, rows: list[int]) -> list[int]:
        """The rows that are to be written and are in memory. It counts the others as dropped."""
        # A row that has been erased is no longer storable, and is no loss.
        wanted = list(filter(self._ledger.storable.__getitem__, self._sink.lacking(rows)))
        present = self._ledger.where.those_at_hand(wanted)
        self.evicted += len(wanted) - len(present)
        self._stats.dropped("not_flushed", len(wanted) - len(present), self._too_late)
        return present

    def _useful_rows(self, request: Finished) -> list[int]:
        """The request's queued rows that can still be part of a hit, in the order of `_next`."""
        end, tails = self._longest_hit(request)
        full: list[int] = []
        others: list[int] = []
        for rows, of_group in zip(request.chains, self._ledger.shape.chains, strict=True):
            useful = rows[: end // of_group.group.block_size]
            if of_group.group.kind == "full":
                full += reversed(useful)
            else:
                # Such a group's blocks are written before those of full attention, and from the
                # chain's end, since the device gives them up first.
                others += self._ledger.blocks.leaves_of(useful) + useful
        others += [tail.row for tail in tails]
        return list(filter(self._queued.__getitem__, full + others))

    def _longest_hit(self, request: Finished) -> tuple[int, list[Tail]]:
        """The longest hit that the sink could come to hold, and the tails that can serve one."""
        shape = self._ledger.shape
        groups = [each.group for each in shape.chains]
        held = [self._obtainable(rows) for rows in request.chains]
        most = max(len(rows) * group.block_size for rows, group in zip(held, groups, strict=True))
        end = longest_hit(groups, held, most, shape.alignment, 0, request.prompt_tokens)
        tails = list(compress(request.tails, self._obtainable([t.row for t in request.tails])))
        if not tails:
            return end, tails
        # Some models keep their only state in a tail, which needs the full blocks before it.
        dense_end = shape.junction(held, most, 0)
        tails = [tail for tail in tails if shape.whole_blocks(tail.end) <= dense_end]
        return max([end, *(tail.end for tail in tails)]), tails

    def _obtainable(self, rows: list[int]) -> list[bool]:
        """For each row, whether the sink has it or can still get it."""
        lacking = self._sink.lacking(rows)
        lost = set(lacking).difference(self._ledger.where.those_at_hand(lacking))
        return [row not in lost for row in rows]
