"""Carries an erasure out in all that one engine holds itself: first in memory, then in the tiers.

What a shared place holds besides is erased through its board (`purges.py` and `ageing.py`).
"""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from .._ledger.ledger import Ledger
from .._ledger.origins import Erasure
from .._ledger.table import GPU, HOST
from .._runtime.receipts import Receipt
from .._runtime.rpc import RemoteError
from .._runtime.waiting import Deadline, Task, Wait
from .memory_eraser import ATTEMPT_SECONDS, MemoryEraser
from .tier import ErasureJob, Tier

_RETRY_SECONDS = 0.02
_SCANNED_AT_ONCE = 1 << 16
_STILL_HELD = "some of its blocks are still held, or being copied"
_DEVICE = "the device"
_HOST = "host memory"
_IS_OFF = "kvtier is off there, so the device can still serve it: restart it"


class Eraser:
    """Erases from one engine's memory and tiers. The manager's lock guards it.

    The tasks that give receipts report a failure or a timeout in a receipt, and do not raise it.
    """

    def __init__(self, ledger: Ledger, memory: MemoryEraser, tiers: Sequence[Tier]) -> None:
        self.tiers = tiers
        self.is_off = False  # After a bug, the device may serve what kvtier knows nothing of.
        self._ledger = ledger
        self._memory = memory

    def purge(self, erasure: Erasure, deadline: Deadline) -> Task[list[Receipt]]:
        """Erase some tenants' blocks. Gives receipts for memory, and then for each tier reached."""
        job = ErasureJob(erasure, deadline, Counter())
        receipts = []
        try:
            yield from self._clear_memory(job)
            yield from self._memory.blank_staging(deadline)
            for tier in self.tiers:
                receipts += yield from erase_tier(tier, job)
            # Until the tiers were done, reading one back could bring tokens into the ledger again.
            yield from self._clear_memory(job)
            problem = None
        except (RemoteError, TimeoutError) as error:
            problem = str(error)
        return [*self._memory_receipts(job.dropped, problem), *receipts]

    def count(self, tenant: int) -> Task[list[Receipt]]:
        """Count a tenant's blocks in memory, and change nothing."""
        ledger = self._ledger
        found = Counter[int]()
        for rows in ledger.where.all_in_pieces(GPU | HOST, _SCANNED_AT_ONCE):
            theirs = rows[ledger.origins.tenants_of(rows) == tenant]
            for bit in (GPU, HOST):
                found[bit] += int(np.count_nonzero(ledger.where.are_in(theirs, bit)))
            yield Wait(seconds=0)
        return self._memory_receipts(found, None)

    def expire_in_memory(self, job: ErasureJob, seconds: float) -> Task[bool]:
        """Clear the expired blocks. False if one was still in use after `seconds`."""
        return self._memory.clear(job, min(seconds, ATTEMPT_SECONDS))

    def clear_remnants(self, tenants: Collection[int]) -> Task[None]:
        return self._memory.clear_remnants(tenants)

    def blank_staging(self, deadline: Deadline) -> Task[list[Receipt]]:
        try:
            yield from self._memory.blank_staging(deadline)
        except RemoteError as error:
            return [Receipt(_HOST, 0, "block", str(error))]
        return []

    def _memory_receipts(self, blocks: Counter[int], problem: str | None) -> list[Receipt]:
        host = Receipt(_HOST, blocks[HOST], "block", problem)
        if self.is_off:
            return [Receipt(_DEVICE, 0, "block", _IS_OFF, is_permanent=True), host]
        if self._memory.has_device:
            return [Receipt(_DEVICE, blocks[GPU], "block", None), host]
        return [host]

    def _clear_memory(self, job: ErasureJob) -> Task[None]:
        """Clear the job's blocks from memory, and retry while any is in use.

        Other erasures can run between the attempts. Raises `TimeoutError` at the job's deadline.
        """
        while not (yield from self._memory.clear(job, ATTEMPT_SECONDS)):
            if job.deadline.has_passed:
                raise TimeoutError(_STILL_HELD)
            yield Wait(seconds=_RETRY_SECONDS)


def erase_tier(tier: Tier, job: ErasureJob) -> Task[list[Receipt]]:
    """Erase from one tier. A failure becomes a receipt, so that the other tiers still erase."""
    try:
        return (yield from tier.erase(job))
    except (RemoteError, TimeoutError) as error:
        return [Receipt(f"the {tier.name} tier", 0, "block", str(error))]
