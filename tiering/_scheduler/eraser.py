"""Erases one tenant's blocks, or those past `max_age_s`: first from memory, then from the tiers."""

from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial

from .._ledger.origins import Erasure
from .._ledger.table import HOST
from .._runtime.receipts import Receipt
from .._runtime.rpc import RemoteError
from .._runtime.stats import Stats
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Deadline, Task, Wait
from .memory_eraser import ATTEMPT_SECONDS, MemoryEraser
from .tier import ErasureJob, Tier

_SWEEPS_AN_AGE = 16
_SHORTEST_PAUSE = 0.25
_LONGEST_PAUSE = 600.0
_RETRY_SECONDS = 0.02
_STILL_HELD = "some of its blocks are still held, or being copied"


class Eraser:
    """Runs purges, and the sweeps that keep `max_age_s`. The manager's lock guards it."""

    def __init__(
        self,
        memory: MemoryEraser,
        tiers: Sequence[Tier],
        tasks: TaskLoop,
        stats: Stats,
        max_age: float | None,
    ) -> None:
        self._memory = memory
        self._tiers = tiers
        self._tasks = tasks
        self._stats = stats
        self._sweeps: dict[str, Future[None]] = {}  # The latest sweep of staging and of each tier.
        if max_age:
            tasks.keep_running(partial(self._keep_age, max_age))

    def purge(self, tenant: int, deadline: Deadline) -> Task[list[Receipt]]:
        """Erase a tenant's blocks. Gives a receipt for memory, then one for each tier reached."""
        job = ErasureJob(Erasure(tenant), deadline, Counter())
        receipts = []
        try:
            yield from self._clear_memory(job)
            yield from self._memory.blank_staging(deadline)
            for tier in self._tiers:
                receipts.append((yield from _erase(tier, job)))
            # Until the tiers were done, reading one back could bring tokens into the ledger again.
            yield from self._clear_memory(job)
            problem = None
        except (RemoteError, TimeoutError) as error:
            problem = str(error)
        return [Receipt("host memory", job.dropped[HOST], "block", problem), *receipts]

    def _clear_memory(self, job: ErasureJob) -> Task[None]:
        """Clear the job's blocks from memory, and retry while any is in use.

        Other erasures can run between the attempts. Raises `TimeoutError` at the job's deadline.
        """
        while not (yield from self._memory.clear(job, ATTEMPT_SECONDS)):
            if job.deadline.has_passed:
                raise TimeoutError(_STILL_HELD)
            yield Wait(seconds=_RETRY_SECONDS)

    def _keep_age(self, max_age: float) -> Task[None]:
        """Erase expired blocks at intervals. One such erasure is a *sweep*.

        Each sweep also takes what would expire before the next, so no block outlives `max_age`.
        """
        pause = min(max(max_age / _SWEEPS_AN_AGE, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        while True:
            next_sweep = self._tasks.deadline(pause)
            erasure = Erasure(before=next_sweep.at - max_age)
            job = ErasureJob(erasure, self._tasks.deadline(pause + _LONGEST_PAUSE), Counter())
            yield from self._memory.clear(job, min(pause / 2, ATTEMPT_SECONDS))
            self._start_sweep("staging", self._expire_staging(job))
            for tier in self._tiers:
                self._start_sweep(tier.name, tier.expire(job))
            yield Wait(seconds=next_sweep.seconds_left)

    def _start_sweep(self, place: str, sweep: Task[None]) -> None:
        """Start a sweep of staging or of one tier, unless its last sweep is still running.

        Nothing waits for a sweep, so a slow or failed tier delays only its own next sweep.
        """
        last = self._sweeps.get(place)
        if last and not last.done():
            return
        if last and last.exception():
            message = f"expired blocks could not be erased from {place}: {last.exception()!r}"
            self._stats.fault("internal", message)
        self._sweeps[place] = self._tasks.submit(sweep)

    def _expire_staging(self, job: ErasureJob) -> Task[None]:
        try:
            yield from self._memory.blank_staging(job.deadline)
        except RemoteError as error:
            self._stats.fault("host_memory", f"expired blocks could not be erased: {error}")


def _erase(tier: Tier, job: ErasureJob) -> Task[Receipt]:
    """Erase from one tier. A failure becomes a receipt, so that the other tiers still erase."""
    try:
        return (yield from tier.erase(job))
    except (RemoteError, TimeoutError) as error:
        return Receipt(tier.name, 0, "block", str(error))
