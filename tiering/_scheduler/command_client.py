"""`CommandClient`: purges and drains, for `kvtier` commands and for calls that come by a worker."""

from concurrent.futures import Future

from .._interfaces import DrainTerms
from .._runtime.control import Described
from .._runtime.receipts import Receipt
from .._runtime.rpc import Handlers
from .._runtime.runtime import Runtime
from .._runtime.waiting import Task
from .manager import CacheManager

_IS_OFF = "kvtier is off there, so the device can still serve it: restart it"


class CommandClient:
    """Carries out purges, drains and flushes for callers in other processes.

    Any thread may call it. Its methods do not block, and `seconds` is how long the work may take.
    """

    def __init__(self, manager: CacheManager) -> None:
        self._manager = manager
        self._tasks = manager.parts.tasks

    def listen(self, runtime: Runtime, from_workers: Handlers) -> None:
        from_workers.add(self._manager.call_locked, flush=self.flush, purge=self.purge)
        runtime.take_commands(Handlers(describe=self.describe, purge=self.purge, drain=self.drain))

    def describe(self) -> Described:
        addresses = [address for tier in self._manager.tiers for address in tier.addresses()]
        model = self._manager.parts.engine.identity.model
        return Described(model, addresses, has_sinks=bool(self._manager.sinks))

    def purge(self, tenant: int, seconds: float) -> Future[list[Receipt]]:
        return self._tasks.submit(self._purge(tenant, seconds))

    def drain(self, seconds: float) -> Future[list[Receipt]]:
        """Have the tiers store all that is cached, including what they have refused before."""
        terms = DrainTerms(self._tasks.deadline(seconds), offers_again=True)
        return self._tasks.submit(self._manager.drain.run(terms))

    def flush(self, seconds: float) -> Future[bool]:
        """Wait for the writes that are queued. False if any block was lost on the way."""
        terms = DrainTerms(self._tasks.deadline(seconds))
        return self._tasks.submit(self._manager.drain.flush(terms))

    def _purge(self, tenant: int, seconds: float) -> Task[list[Receipt]]:
        receipts = yield from self._manager.eraser.purge(tenant, self._tasks.deadline(seconds))
        if self._manager.is_off:
            receipts.append(Receipt("the device", 0, "block", _IS_OFF))
        return receipts
