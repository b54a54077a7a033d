"""The blocks that a sink has yet to get, and the order in which it gets them."""

import heapq
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...events._groups import longest_hit
from .._interfaces import Sink
from .._ledger.ledger import TrackedRequest
from .._ledger.table import DISK, GPU, column
from .._ledger.tails import Tail
from .core import Core
from .unchecked import Unchecked

_ROWS_AT_ONCE = 512
_RANKED = 512  # Finished requests. With twice as many, the worse half loses its rank.


class Finished(NamedTuple):
    """A finished request's rows. It does not hold them, so they may since have become other blocks.
    That only affects the order of writes."""

    place: tuple[float, ...]  # The lowest is written first. `Backlog.rank` works it out.
    prompt_tokens: int
    chains: list[list[int]]
    tails: list[Tail]

    @staticmethod
    def of(request: TrackedRequest) -> "Finished":
        return Finished((), request.prompt.prompt_tokens, request.rows, request.tails)


class Backlog:
    """Rows to write, held so that each loss is counted. `WriteBehind` owns it.

    A sink that keeps up gets them as they fill. One that falls behind would then get only the start
    of every prompt, which is no use to a window or recurrent model. So finished requests go first,
    each one whole, and the most valuable before the others.
    """

    def __init__(self, core: Core, sink: Sink) -> None:
        self._ledger = core.ledger
        self._stats = core.stats
        self._sink = sink
        self._queued = column(core.ledger.blocks.size, "B")
        self._count = 0
        # Every queued row is in one of these three, and can be in them after it has been taken.
        self._next: list[int] = []  # The last goes first.
        self._swept: deque[list[int]] = deque()  # Runs that a sweep under way has looked at.
        self._runs: deque[list[int]] = deque()
        self._finished: list[Finished] = []  # A heap.
        self._until_sweep = 0
        self._took_fewer = False
        self.unchecked = Unchecked(core.ledger)

    def __len__(self) -> int:
        """It leaves out the rows that wait for a check of the weights."""
        return self._count

    @property
    def has_paused(self) -> bool:
        """Whether the last `take` stopped only so as to be brief."""
        return self._took_fewer and self._count > 0

    def add(self, rows: Sequence[int], first: bool = False) -> None:
        storable = self._ledger.storable
        queued = self._queued
        run = []
        ref_count = self._ledger.blocks.ref_count
        for row in self.unchecked.sift(self._sink.lacking(rows)):
            if storable[row] and not queued[row]:
                queued[row] = True
                ref_count[row] += 1
                run.append(row)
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
                self._stats.dropped("not_flushed", sum(not vouching.is_vouched(r) for r in present))
            self.add(present)
            self._ledger.blocks.release(rows)
            yield

    def rank(self, request: Finished) -> None:
        """The request has finished, so the policy can tell what its blocks are worth."""
        states = self._ledger.states
        queued = self._queued.__getitem__
        parts = (*request.chains, [tail.row for tail in request.tails])
        if row := next((row for rows in parts for row in filter(queued, rows)), 0):
            place = tuple(-each for each in states.worth(states.eviction_key[row], states.clock()))
            heapq.heappush(self._finished, request._replace(place=place))
            if len(self._finished) > 2 * _RANKED:
                self._finished = sorted(self._finished)[:_RANKED]

    def take(self, count: int) -> list[int]:
        """Up to `count` rows that are still on the device or in host memory. So as to be brief, it
        may stop early if many are not."""
        taken = list[int]()
        queued = self._queued
        effort = 0
        while self._count and len(taken) < count and effort < _ROWS_AT_ONCE:
            if not self._next:
                walked = sum(map(len, self._finished[0].chains)) if self._finished else 0
                self._next = self._best_prefix() if self._finished else self._oldest_run()
                effort += 1 + (walked + len(self._next)) // 16
            rows: list[int] = []
            while self._next and len(taken) + len(rows) < count:
                if queued[row := self._next.pop()]:
                    queued[row] = False
                    rows.append(row)
            effort += len(rows)
            taken += self._let_go(rows)
        self._took_fewer = self._count > 0 and len(taken) < count
        if not self._count:
            self._runs.clear()
            self._swept.clear()
            self._finished.clear()
        return taken

    def sweep(self) -> Iterator[None]:
        """Let go of rows whose bytes are gone, whenever the backlog may have doubled. It yields
        between short steps."""
        if self._until_sweep >= 0:
            return
        queued = self._queued
        tiers = self._ledger.states.tiers
        slot = self._ledger.host.slot
        left = len(self._runs)
        while left > 0 and self._runs:
            rows = list[int]()
            kept = []
            gone = []
            while left and self._runs and len(rows) < _ROWS_AT_ONCE:
                rows += self._runs.popleft()
                left -= 1
            for row in filter(queued.__getitem__, rows):
                if tiers[row] & GPU or slot[row]:
                    kept.append(row)
                else:
                    queued[row] = False
                    gone.append(row)
            self._let_go(gone)
            self._swept.append(kept)
            if left:
                yield
        self._runs.extendleft(reversed(self._swept))
        self._swept.clear()
        self._until_sweep = self._count

    def _let_go(self, rows: list[int]) -> list[int]:
        """Gives those that are still to be written, and can be."""
        present = self.unchecked.sift(self._still_here(rows), is_late=True)
        self._count -= len(rows)
        self._ledger.blocks.release(rows)
        return present

    def _still_here(self, rows: list[int]) -> list[int]:
        """Those that are to be written, and are in memory. It counts the others as dropped."""
        ledger = self._ledger
        lacking = list(filter(ledger.storable.__getitem__, self._sink.lacking(rows)))  # Or erased.
        tiers = ledger.states.tiers
        slot = ledger.host.slot
        present = [row for row in lacking if tiers[row] & GPU or slot[row]]
        self._stats.dropped("not_flushed", len(lacking) - len(present))
        return present

    def _oldest_run(self) -> list[int]:
        return (self._swept or self._runs).popleft()[::-1]

    def _best_prefix(self) -> list[int]:
        """The best request's rows, as far as they can still give a hit."""
        _, prompt_tokens, chains, tails = heapq.heappop(self._finished)
        ledger = self._ledger
        tiers = ledger.states.tiers
        slot = ledger.host.slot
        groups = [chain.group for chain in ledger.shape.chains]
        held = [[tiers[row] & (GPU | DISK) or slot[row] for row in chain] for chain in chains]
        most = max(len(rows) * group.block_size for rows, group in zip(held, groups, strict=True))
        end = longest_hit(groups, held, most, ledger.shape.alignment, 0, prompt_tokens)
        # Some models keep their only state in a tail, which needs the full blocks before it.
        tails = [tail for tail in tails if tiers[tail.row] & (GPU | DISK) or slot[tail.row]]
        dense_end = ledger.shape.junction(held, most, 0) if tails else 0
        tails = [tail for tail in tails if ledger.shape.whole_blocks(tail.end) <= dense_end]
        end = max([end, *(tail.end for tail in tails)])
        full = list[int]()
        others = list[int]()
        for group, chain in zip(groups, chains, strict=True):
            rows = chain[: end // group.block_size]
            if group.kind == "full":
                full += reversed(rows)
            else:  # They go first, and from the end, since the device gives them up first.
                others += ledger.blocks.leaves_of(rows) + rows
        others += [tail.row for tail in tails]
        return list(filter(self._queued.__getitem__, full + others))
