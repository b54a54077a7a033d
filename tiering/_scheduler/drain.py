"""Waits until the tiers have all that is cached, and adds up their receipts."""

from collections.abc import Sequence

from .._config.settings import SetupError
from .._interfaces import DrainTerms
from .._ledger.ledger import Ledger
from .._ledger.table import GPU
from .._runtime.receipts import Receipt, problems_in
from .._runtime.rpc import RemoteError
from .._runtime.stats import Stats
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Deadline, Task, Wait
from .deferred import DeferredWork
from .offload import Offloader
from .sinks import Sinks
from .tier import Tier
from .weight_checks import WeightChecks


class Drain:
    """Drains and flushes all the tiers. The manager owns it, and runs its methods as tasks."""

    def __init__(
        self,
        tiers: Sequence[Tier],
        sinks: Sinks,
        deferred: DeferredWork,
        weights: WeightChecks,
        tasks: TaskLoop,
        stats: Stats,
    ) -> None:
        self._tiers = tiers
        self._sinks = sinks
        self._deferred = deferred
        self._weights = weights
        self._tasks = tasks
        self._stats = stats
        self._lost_at_last_flush = 0

    def run(self, terms: DrainTerms) -> Task[list[Receipt]]:
        """Drain all the tiers side by side, and give each one's receipt."""
        terms = terms._replace(totals_before=self._stats.totals.copy())
        self._deferred.finish()
        if not (yield from self._weights.confirm(terms.deadline)):
            problem = (
                "the latest blocks are not written, as the weights could not be checked in time"
            )
            return [Receipt("the weights", 0, "block", problem)]
        self._deferred.finish()
        with self._weights.hurried():
            return (yield from self._tasks.gather(_drain(tier, terms) for tier in self._tiers))

    def flush(self, terms: DrainTerms) -> Task[bool]:
        """Whether every receipt is clean, and no block has been lost since the last flush."""
        if not self._sinks:
            raise SetupError(
                "kvtier: there is no tier to write to: the settings give only host memory,"
                " or tiers that are only read"
            )
        receipts = yield from self.run(terms)
        lost = self._stats.lost_blocks - self._lost_at_last_flush
        self._lost_at_last_flush = self._stats.lost_blocks
        return problems_in(receipts) is None and not lost

    def save_from_device(
        self, ledger: Ledger, offloader: Offloader, deadline: Deadline
    ) -> Task[None]:
        """The device is about to be emptied, so copy what a sink may still need to host memory."""
        is_checked = yield from self._weights.confirm(deadline, is_patient=False)
        if not is_checked or ledger.vouching.is_over:
            return
        vouched = list(filter(ledger.vouching.is_vouched, ledger.where.all_in(GPU)))
        rows = sorted(self._sinks.wanted(vouched), key=ledger.blocks.depth.__getitem__)
        offloader.stage(rows, force=False)
        copies = offloader.copies_of(offloader.arriving)
        if copies:
            yield Wait([copy.settled for copy in copies], deadline.seconds_left)


def _drain(tier: Tier, terms: DrainTerms) -> Task[Receipt]:
    try:
        return (yield from tier.drain(terms))
    except (RemoteError, TimeoutError) as error:
        return Receipt(tier.name, 0, "block", f"the tier {tier.name} could not be drained: {error}")
