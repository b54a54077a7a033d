"""Lends host slots to background work, which must never crowd out the blocks that serve hits."""

import math
from collections.abc import Callable, Collection, Sequence

from .._ledger.ledger import Ledger
from .._ledger.table import GPU, HOST
from .._runtime.waiting import Task, Wait
from .offload import Offloader
from .workers import Workers

MOST_LENT = 0.75
"""The share of the host tier that all borrowers together may pin."""


class HostLoans:
    """The one account of the host slots that are pinned for background work.

    Each borrower asks for a share of the tier. If the shares come to more than `MOST_LENT`, all of
    them shrink in proportion. So the total is bounded, and no borrower can starve another. The
    manager's lock guards it.
    """

    def __init__(self, ledger: Ledger, offloader: Offloader, workers: Workers) -> None:
        self.accounts: list[Account] = []
        self.ledger = ledger
        self.offloader = offloader
        self.workers = workers
        self.scale = 1.0  # How much of the share that it asked for each borrower gets.

    def open_account(self, share: float) -> "Account":
        account = Account(self, share)
        self.accounts.append(account)
        self.scale = min(MOST_LENT / sum(each.share for each in self.accounts), 1.0)
        return account

    @property
    def can_copy(self) -> bool:
        """Whether blocks may be copied from the device now."""
        return self.offloader.enabled

    def can_lend(self, row: int) -> bool:
        """Whether the row is on the device, in host memory, or being copied between them."""
        return self.ledger.where.is_in(row, GPU | HOST) or row in self.offloader.arriving


class Account:
    """One borrower's loans.

    A borrower must keep within `room`. But a borrower that has no loans may always take its
    smallest unit of work, or a very small host tier would stop it for good.
    """

    def __init__(self, lender: HostLoans, share: float) -> None:
        self.share = share
        self.held = 0  # How many host slots it has on loan.
        self.lender = lender

    @property
    def quota(self) -> int:
        lender = self.lender
        return int(lender.ledger.host.slots.limit * self.share * lender.scale)

    @property
    def room(self) -> int:
        return max(self.quota - self.held, 0)

    def borrow(self, rows: Sequence[int]) -> "Loan":
        """Pin these rows in host memory, and start to copy those that only the device has.

        The loan leaves out each row that could get no slot.
        """
        host = self.lender.ledger.host
        rows = list(dict.fromkeys(rows))  # Each row must be pinned as often as it is unpinned.
        # The rows that have slots are pinned first, or making room for the others could evict them.
        host.pin(row for row in rows if host.slot[row])
        host.pin(self.lender.offloader.copy_to_host(rows))
        return Loan(self, [row for row in rows if host.slot[row]])

    def make_way(self, rows: Sequence[int], is_stored: Callable[[int], bool]) -> None:
        """Drop ancestors of these rows from host memory, if they can also be had elsewhere.

        The host tier never evicts a block for its own descendant. Without this, the end of a chain
        that is longer than the tier could never pass through it.
        """
        ledger = self.lender.ledger
        wanted = set(rows)
        ancestors = ledger.where.those_in(ledger.blocks.chain(rows[0]), HOST)
        spare = [
            row
            for row in ancestors
            if row not in wanted and (ledger.where.is_in(row, GPU) or is_stored(row))
        ]
        ledger.host.drop(spare[-len(rows) :])

    def reserve(self, rows: Collection[int]) -> "Loan":
        """Lend empty slots for these rows, to be read into. It leaves out rows that have one."""
        return Loan(self, self.lender.ledger.host.reserve(rows, force=True))

    def copy_from_device(self, rows: Sequence[int]) -> None:
        """Copy as many of these rows as there is room for. Each slot is lent until it is filled."""
        offloader = self.lender.offloader
        copied = offloader.copy_to_host(rows, force=False, most=self.room)
        if copied:
            self.held += len(copied)
            for copy in offloader.copies_of(copied):
                copy.settled.add_done_callback(self._repayer(len(copy.rows)))

    def _repayer(self, slots: int) -> Callable[[object], None]:
        def repay(_: object) -> None:
            self.held -= slots

        return repay


class Loan:
    """Rows that keep their host slots until `give_back`."""

    def __init__(self, account: Account, pinned: list[int]) -> None:
        self.rows = pinned
        self._account = account
        self._lender = account.lender
        account.held += len(pinned)

    def filled(self, seconds: float = math.inf) -> Task[list[int]]:
        """Wait for the copies from the device, and give the rows whose bytes are there."""
        copies = self._lender.offloader.copies_of(self.rows)
        if copies:
            yield Wait([copy.settled for copy in copies], seconds)
        return self._lender.ledger.where.those_in(self.rows, HOST)

    def buffers(self, rows: Sequence[int]) -> list[int]:
        """Where in the arena each of these rows is."""
        return self._lender.workers.buffers(self._lender.ledger.host, rows)

    def give_back(self) -> None:
        self._account.held -= len(self.rows)
        self._lender.ledger.host.unpin(self.rows)
