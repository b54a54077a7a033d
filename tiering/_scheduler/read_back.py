"""Reads blocks that have left memory back from a tier on this machine, for a slower sink."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from .._interfaces import NoHit, Patience, Positions, Query, Segment, Source
from .._ledger.ledger import Ledger, Prompt
from .._runtime.messages import Read
from .._runtime.stats import Stats
from .._runtime.waiting import Task
from .host_loans import Loan
from .loads import report_failures
from .workers import Workers


class _LooseBlocks(NamedTuple):
    """Stands in for a prompt. A source whose blocks are in the ledger asks only for their keys."""

    by_group: list[list[bytes]]

    def keys(self, group: int) -> Sequence[bytes]:
        return self.by_group[group]


class ReadBack:
    """Fills host slots from the tiers that the ledger tracks. The manager's lock guards it."""

    def __init__(
        self,
        ledger: Ledger,
        workers: Workers,
        stats: Stats,
        tier_bits: int,
        sources: Callable[[], Sequence[Source]],
    ) -> None:
        """`sources` gives those that serve the `tier_bits`, once the tiers are open."""
        self._ledger = ledger
        self._workers = workers
        self._stats = stats
        self._tier_bits = tier_bits
        self._sources = sources

    def has(self, row: int) -> bool:
        return self._ledger.where.is_in(row, self._tier_bits)

    def fill(self, loan: Loan, is_wanted: Callable[[], bool]) -> Task[bool]:
        """Fill the empty slots that `Account.reserve` has lent. False if any is not filled.

        `is_wanted` must turn false at an erasure or a reset that covers the blocks.
        """
        if not loan.rows:
            return True
        is_read = yield from self._read_from_any(loan)
        if not (is_read and is_wanted() and all(map(self.has, loan.rows))):
            return False
        # The slots are committed now, and not after the caller's write. An erasure waits for every
        # slot that is still being filled, and that write can take long.
        self._ledger.host.commit(loan.rows)
        return True

    def _read_from_any(self, loan: Loan) -> Task[bool]:
        query, blocks = self._query_for(loan.rows)
        for source in self._sources():
            held = source.probe(query)
            if isinstance(held, NoHit) or not all(held[g][n] for g, n in blocks.pairs()):
                continue
            segment = source.prepare_load(query, blocks)
            if isinstance(segment, Segment):
                try:
                    return (yield from self._read(source, segment, loan.buffers(loan.rows)))
                finally:
                    source.release(segment)
        return False

    def _query_for(self, rows: Sequence[int]) -> tuple[Query, Positions]:
        """A query that has just these rows, and where each of them is in it."""
        ledger = self._ledger
        by_group: list[list[int]] = [[] for _ in ledger.shape.groups]
        blocks = Positions([], [])
        for row in rows:
            group = ledger.blocks.contents.group(row)
            blocks.groups.append(group)
            blocks.numbers.append(len(by_group[group]))
            by_group[group].append(row)
        prompt = cast(Prompt, _LooseBlocks(list(map(ledger.keys_of, by_group))))
        return Query(ledger.shape, prompt, 0, 0, Patience.NONE, by_group, {}), blocks

    def _read(self, source: Source, segment: Segment, buffers: list[int]) -> Task[bool]:
        groups = segment.blocks.groups
        read = Read(source.name, segment.origin, groups, buffers, segment.keys, segment.places)
        results = yield from self._workers.read_ahead(read)
        failures = [failure for result in results for failure in result.failures]
        report_failures(failures, {source: segment}, self._stats)
        if not failures:
            self._stats.count("read_back_blocks", amount=len(buffers))
        return not failures
