"""vLLM's `cpu.*` hints.

A *lease* has a name and an expiry. It raises the priority of the prompts that are retained under
that name, until it expires or a client releases it.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .ledger import Ledger
from .table import Rows, column

LEASE_PRIORITY = 80
MOST_LEASES = 64_000  # As in vLLM.
_MOST_PROMPTS = 8  # A lease covers its last few prompts, so that renewing or ending it is quick.
_MOST_COVERED = 0.25  # The part of the ledger's rows that leases may hold.
_STALE_ENDS = 64  # The heap of ends is rebuilt at twice the number of leases, plus this.


class Hints(NamedTuple):
    """One request's hints."""

    message: str  # The id of the client's call, which makes several requests if its `n` is above 1.
    releases: Sequence[str]
    retains: Mapping[str, float]  # Seconds, by lease.
    invalidations: Sequence[str] = ()  # Leases that end, and whose blocks are to be dropped.
    invalidates_request: bool = False  # What this request computes is not to be kept.
    number: int = 0  # In the order of arrival.


class _Release(NamedTuple):
    """The `message` and the `number` of the hints that released a lease."""

    message: str
    number: int


@dataclass(slots=True)
class _Lease:
    until: int = 0
    # The last row of each leased chain. The lease keeps a reference to each, which keeps the whole
    # chain in the ledger.
    last_rows: list[int] = field(default_factory=list)


class Leases:
    """The leases of `cpu.retain` hints. The manager's lock guards it."""

    def __init__(self, ledger: Ledger) -> None:
        self.by_name: dict[str, _Lease] = {}
        self._ledger = ledger
        self._numbers = itertools.count(1)
        self._covers = column(ledger.blocks.size, "i")  # By row: how many leased chains have it.
        self._covered = 0  # How many rows are in at least one leased chain.
        # For a row that a lease has raised: its earlier priority plus 1, and when that ends.
        self._earlier = column(ledger.blocks.size, "B")
        self._earlier_until = column(ledger.blocks.size, "I")
        self._ends: list[tuple[int, str]] = []  # A heap, with one entry or more for each lease.
        self._released: dict[str, _Release] = {}  # The latest release of each recent lease.

    @property
    def next_expiry(self) -> float:
        return self._ends[0][0] if self._ends else math.inf

    def arrive(self, hints: Hints) -> Hints:
        """End the leases that a new request releases or invalidates.

        The result is the hints with their `number`. Give it to `grant` when the request ends.
        """
        hints = hints._replace(number=next(self._numbers))
        for name in (*hints.invalidations, *hints.releases):
            self._end(name)
            self._released.pop(name, None)
            self._released[name] = _Release(hints.message, hints.number)
            if len(self._released) > MOST_LEASES:
                del self._released[next(iter(self._released))]
        return hints

    def rows_of(self, names: Sequence[str]) -> list[int]:
        """The rows that these leases cover, unless they have expired."""
        blocks = self._ledger.blocks
        now = self._ledger.states.clock()
        leases = [self.by_name[name] for name in names if name in self.by_name]
        ends = [row for lease in leases if lease.until > now for row in lease.last_rows]
        return list(dict.fromkeys(row for end in ends for row in blocks.chain(end)))

    def uncovered(self, rows: Sequence[int]) -> list[int]:
        """The rows among these that no lease covers."""
        return [row for row in rows if not self._covers[row]]

    def grant(self, hints: Hints, chains: Sequence[list[int]]) -> int:
        """Lease a finished request's chains. Gives how many leases there was no room for."""
        if not any(chains):
            return 0
        refused = 0
        for name, seconds in hints.retains.items():
            # A release that came while this request ran cancels its retain. One from the same call
            # does not, since it is only a copy of this request's own hints.
            release = self._released.get(name)
            if release and release.number > hints.number and release.message != hints.message:
                continue
            crowded = self._covered > self._ledger.blocks.size * _MOST_COVERED
            if crowded or (name not in self.by_name and len(self.by_name) >= MOST_LEASES):
                refused += 1
                continue
            self._extend(name, math.ceil(self._ledger.states.clock() + seconds), chains)
        return refused

    def expire(self) -> Iterator[None]:
        """End the leases whose time is up. It yields after each."""
        while self.next_expiry <= self._ledger.states.clock():
            until, name = heapq.heappop(self._ends)
            if name in self.by_name and self.by_name[name].until == until:
                self._end(name)
                yield

    def end_all(self) -> None:
        for name in list(self.by_name):
            self._end(name)

    def _extend(self, name: str, until: int, chains: Sequence[list[int]]) -> None:
        """Add these chains to a lease, which may be new, and make it last at least until then."""
        lease = self.by_name.setdefault(name, _Lease())
        blocks = self._ledger.blocks
        others = lease.last_rows
        for chain in filter(None, chains):
            # A conversation's new turn takes the place of the one before.
            replaced = set(others).intersection(chain)
            others = [last for last in others if last not in replaced]
            blocks.retain(chain[-1])
            self._cover(chain, 1)
            for last in replaced:
                self._let_go(last)
            others.append(chain[-1])
        most = _MOST_PROMPTS * len(chains)  # A prompt has a chain in each cache group.
        # Older chains leave the lease, but keep their priority until the expiry that they have now.
        for last in others[:-most]:
            self._let_go(last, lowers=False)
        lease.last_rows = others[-most:]
        if until > lease.until:
            lease.until = until
            heapq.heappush(self._ends, (until, name))
            if len(self._ends) > 2 * len(self.by_name) + _STALE_ENDS:
                self._ends = sorted((each.until, key) for key, each in self.by_name.items())
        for last in lease.last_rows:
            self._raise(np.array(blocks.chain(last)), lease.until)

    def _raise(self, rows: Rows, until: int) -> None:
        """Give these rows a lease's priority, and remember the lower ones that they had."""
        ledger = self._ledger
        priorities = ledger.states.priorities(rows)
        is_lower = priorities < LEASE_PRIORITY
        lower = rows[is_lower]
        np.asarray(self._earlier)[lower] = priorities[is_lower] + 1
        np.asarray(self._earlier_until)[lower] = np.asarray(ledger.valuation.expires)[lower]
        ledger.valuation.prioritise(lower.tolist(), LEASE_PRIORITY, until)
        ledger.valuation.prolong(rows[priorities == LEASE_PRIORITY], until)

    def _end(self, name: str) -> None:
        lease = self.by_name.pop(name, None)
        if lease:
            for last in lease.last_rows:
                self._let_go(last)

    def _let_go(self, last: int, lowers: bool = True) -> None:
        """Take a lease off the chain that ends in this row.

        With `lowers`, the rows that no other lease covers go back to their earlier priorities.
        """
        chain = self._ledger.blocks.chain(last)
        self._cover(chain, -1)
        uncovered = np.array(chain)[np.asarray(self._covers)[chain] == 0]
        if lowers:
            self._lower(uncovered)
        np.asarray(self._earlier)[uncovered] = 0
        self._ledger.blocks.release((last,))

    def _lower(self, rows: Rows) -> None:
        """Give rows that are still at a lease's priority the one that they had before it."""
        earlier = np.asarray(self._earlier)
        is_leased = self._ledger.states.priorities(rows) == LEASE_PRIORITY
        raised = rows[(earlier[rows] > 0) & is_leased]
        untils = np.asarray(self._earlier_until)[raised]
        priorities = earlier[raised] - 1
        for priority, until in sorted(set(zip(priorities.tolist(), untils.tolist(), strict=True))):
            alike = raised[(priorities == priority) & (untils == until)]
            self._ledger.valuation.prioritise(alike.tolist(), priority, until)

    def _cover(self, chain: list[int], change: int) -> None:
        covers = np.asarray(self._covers)
        before = np.count_nonzero(covers[chain])
        covers[chain] += change
        self._covered += int(np.count_nonzero(covers[chain]) - before)
