"""Waits until the tiers have all that is cached, and adds up their receipts."""

from collections.abc import Sequence

from .._config.settings import SetupError
from .._interfaces import DrainTerms
from .._ledger.ledger import Ledger
from .._ledger.table import GPU
from .._runtime.receipts import Flushed, Receipt, problems_in
from .._runtime.rpc import RemoteError
from .._runtime.stats import Stats, log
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
        self._faults_at_flush = 0

    def run(self, terms: DrainTerms) -> Task[list[Receipt]]:
        """Drain all the tiers side by side, and give each one's receipt.

        If the weights cannot be checked in time, no tier is drained, and the one receipt says so.
        """
        self._deferred.finish()
        if not (yield from self._weights.confirm(terms.deadline)):
            problem = (
                "the latest blocks are not written, as the weights could not be checked in time"
            )
            return [Receipt("the weights", 0, "block", problem)]
        self._deferred.finish()  # The engine may have deferred more during the check.
        with self._weights.hurried():
            return (yield from self._tasks.gather(_drain(tier, terms) for tier in self._tiers))

    def run_for_a_command(self, terms: DrainTerms) -> Task[list[Receipt]]:
        """Drain as `run` does, and add advice on blocks that were lost before the drain."""
        earlier = [(loss, blocks) for loss, blocks in self._stats.losses.items() if loss.is_failure]
        receipts = yield from self.run(terms)
        for loss, blocks in earlier:
            advice = f"earlier, {blocks} blocks {loss.cause}"
            receipts.append(Receipt("the tiers", 0, "block", None, advice=advice))
        return receipts

    def flush(self, terms: DrainTerms) -> Task[Flushed]:
        """Drain the tiers, and also report the blocks that were lost since the last flush."""
        if not self._sinks:
            raise SetupError(
                "kvtier: there is no tier to write to: the settings give only host memory,"
                " or tiers that are only read"
            )
        receipts = yield from self.run(terms)
        faults = sum(n for name, n in self._stats.totals.items() if name.startswith("faults:"))
        # Blocks that were lost to overload count as a failure only if there has been a fault since
        # the last flush, as that fault may have held the writes up.
        is_healthy = faults == self._faults_at_flush
        self._faults_at_flush = faults
        failures: list[str] = []
        omissions: list[str] = []
        for receipt in receipts:
            if problem := problems_in([receipt]):
                causes = omissions if receipt.is_overload and is_healthy else failures
                causes.append(problem)
        for loss, blocks in self._stats.losses.items():
            is_excused = not loss.is_failure or (loss.is_overload and is_healthy)
            causes = omissions if is_excused else failures
            causes.append(f"{blocks} blocks {loss.cause}")
        self._stats.losses.clear()
        flushed = Flushed(failures, omissions)
        if not flushed.is_whole:
            log.warning("kvtier: not all is stored: %s", "; ".join(failures + omissions))
        return flushed

    def save_from_device(
        self, ledger: Ledger, offloader: Offloader, deadline: Deadline
    ) -> Task[None]:
        """The device is about to be emptied, so copy what a sink may still need to host memory."""
        is_checked = yield from self._weights.confirm(deadline, is_patient=False)
        # Once the weights have changed, no sink may have any more blocks.
        if not is_checked or ledger.vouching.is_over:
            return
        vouched = list(filter(ledger.vouching.is_vouched, ledger.where.all_in(GPU)))
        rows = sorted(self._sinks.wanted(vouched), key=ledger.blocks.depth.__getitem__)
        offloader.copy_to_host(rows, force=False)
        copies = offloader.copies_of(offloader.arriving)
        if copies:
            yield Wait([copy.settled for copy in copies], deadline.seconds_left)


def _drain(tier: Tier, terms: DrainTerms) -> Task[Receipt]:
    try:
        return (yield from tier.drain(terms))
    except (RemoteError, TimeoutError) as error:
        return Receipt(tier.name, 0, "block", f"the tier {tier.name} could not be drained: {error}")
