"""vLLM's `cpu.invalidate` hint: the host and disk tiers drop the blocks of a lease."""

from collections.abc import Sequence

import numpy as np

from .._ledger.leases import Hints, Leases
from .._ledger.table import Rows
from .._runtime.tasks import Task, Wait
from .core import Core, Tier

_POLL_SECONDS = 0.01


class Invalidator:
    """Applies a request's hints as it arrives. The manager owns it, and its lock guards it."""

    def __init__(self, core: Core, leases: Leases, tiers: Sequence[Tier]) -> None:
        self._core = core
        self._leases = leases
        self._tiers = tiers
        self.held: list[list[int]] = []  # Rows that are kept until no transfer uses them.

    def apply(self, hints: Hints) -> Hints:
        """Give the result to `Leases.grant` when the request ends."""
        blocks = self._core.ledger.blocks
        leased = self._leases.rows_of(hints.invalidations)
        for row in leased:
            blocks.retain(row)
        hints = self._leases.arrive(hints)
        if rows := self._leases.uncovered(leased):
            self._invalidate(rows + blocks.leaves_of(rows))
        blocks.release(leased)
        return hints

    def _invalidate(self, rows: list[int]) -> None:
        ledger = self._core.ledger
        for row in rows:
            ledger.blocks.retain(row)
        # The device keeps its copies, which must not be offloaded when it evicts them.
        np.asarray(ledger.storable)[rows] = False
        self.held.append(rows)
        self._drop(rows)
        self._core.tasks.start(self._drop_after_transfers(rows))

    def _drop_after_transfers(self, rows: list[int]) -> Task[None]:
        """A copy or a write that is under way would bring its blocks back when it lands."""
        ledger = self._core.ledger
        tiers = (ledger.host, ledger.disk)
        while any(len(tier.unsettled(self._unwanted(rows))) for tier in tiers):
            yield Wait(seconds=_POLL_SECONDS)
        self._drop(rows)
        self.held.remove(rows)
        ledger.blocks.release(rows)

    def _drop(self, rows: list[int]) -> None:
        unwanted = self._unwanted(rows).tolist()
        self._core.ledger.host.drop(unwanted)
        for tier in self._tiers:
            tier.invalidate(unwanted)

    def _unwanted(self, rows: list[int]) -> Rows:
        """A later request that uses a block makes it worth storing again."""
        storable = self._core.ledger.storable
        return np.array([row for row in rows if not storable[row]], np.int64)
