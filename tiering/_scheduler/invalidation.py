"""Handles vLLM's `cpu.invalidate` hint, which drops a lease's blocks from host and disk."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from .._ledger.leases import Hints, Leases
from .._ledger.ledger import Ledger
from .._ledger.table import Rows
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Task
from .tier import Tier


class Invalidator:
    """Applies a request's hints as it arrives. The manager's lock guards it."""

    def __init__(
        self, ledger: Ledger, tasks: TaskLoop, leases: Leases, tiers: Sequence[Tier]
    ) -> None:
        self.held: list[list[int]] = []  # Rows that are kept until no transfer uses them.
        self._ledger = ledger
        self._tasks = tasks
        self._leases = leases
        self._tiers = tiers

    def apply(self, hints: Hints) -> Hints:
        """Drop the blocks that the hints invalidate, and end the leases that they release.

        The caller gives the result to `Leases.grant` when the request ends.
        """
        blocks = self._ledger.blocks
        leased = self._leases.rows_of(hints.invalidations)
        blocks.retain_many(leased)
        hints = self._leases.arrive(hints)
        if rows := self._leases.uncovered(leased):
            # In a window group with small blocks, a row can have a few neighbouring blocks attached
            # to it, which are called its leaves. They are dropped with it.
            self._invalidate(rows + blocks.leaves_of(rows))
        blocks.release(leased)
        return hints

    def _invalidate(self, rows: list[int]) -> None:
        self._ledger.blocks.retain_many(rows)
        # The device keeps its copies, which must not be offloaded when it evicts them.
        self._ledger.forbid_storing(rows)
        self.held.append(rows)
        self._drop(rows)
        self._tasks.start(self._drop_after_transfers(rows))

    def _drop_after_transfers(self, rows: list[int]) -> Task[None]:
        """Wait for the copies and writes of these rows to end, and drop the rows again.

        A transfer that was under way puts its blocks back in a tier when it ends.
        """
        moving = self._ledger.those_in_transfer(np.array(rows, np.int64))
        yield from self._tasks.changed.until(partial(self._are_settled, moving))
        self._drop(rows)
        self.held.remove(rows)
        self._ledger.blocks.release(rows)

    def _are_settled(self, rows: Rows) -> bool:
        return not len(self._ledger.those_in_transfer(self._unwanted(rows)))

    def _drop(self, rows: list[int]) -> None:
        unwanted = self._unwanted(np.array(rows, np.int64)).tolist()
        self._ledger.host.drop(unwanted)
        for tier in self._tiers:
            tier.invalidate(unwanted)

    def _unwanted(self, rows: Rows) -> Rows:
        """The rows that are still to be dropped. A later request's use makes a row wanted again."""
        return self._ledger.those_storable(rows, are_storable=False)
