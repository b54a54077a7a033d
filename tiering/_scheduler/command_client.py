"""`CommandClient`: what `kvtier` commands ask of an engine, and the calls that come by a worker."""

from concurrent.futures import Future

from .._board.notes import Purge
from .._interfaces import DrainTerms
from .._runtime.control import Described, TenantUse
from .._runtime.receipts import Flushed, Receipt
from .._runtime.rpc import Handlers
from .._runtime.runtime import Runtime
from .._usage.recordings import Fetched
from .manager import CacheManager


class CommandClient:
    """Purges, drains, flushes and reports for callers in other processes.

    Any thread may call it. Its methods do not block, and `seconds` is how long the work may take.
    """

    def __init__(self, manager: CacheManager) -> None:
        self._manager = manager
        self._tasks = manager.parts.tasks

    def listen(self, runtime: Runtime, from_workers: Handlers) -> None:
        from_workers.add(self._manager.call_locked, flush=self.flush, purge=self.purge)
        commands = Handlers(
            describe=self.describe,
            purge=self.purge,
            count=self.count,
            drain=self.drain,
            announce_stop=self.announce_stop,
            tenants=self.tenants,
            record=self.record,
        )
        runtime.take_commands(commands)

    def describe(self) -> Described:
        manager = self._manager
        addresses = [address for tier in manager.tiers for address in tier.read_only_addresses()]
        return Described(manager.erasures.engine_name, addresses, has_sinks=bool(manager.sinks))

    def purge(self, purge: Purge, seconds: float) -> Future[list[Receipt]]:
        with self._manager.lock:
            return self._manager.erasures.purges.obey(purge, seconds)

    def count(self, tenant: int, seconds: float) -> Future[list[Receipt]]:
        """What a purge would find here. It changes nothing, so it needs no deadline."""
        return self._tasks.submit(self._manager.erasures.purges.count(tenant))

    def drain(self, seconds: float) -> Future[list[Receipt]]:
        """Have the tiers store all that is cached, including what they have refused before."""
        terms = DrainTerms(self._tasks.deadline(seconds), offers_again=True)
        return self._tasks.submit(self._manager.drain.run_for_a_command(terms))

    def announce_stop(self) -> bool:
        """Tell routers to send no new requests. False if the engine has no stream to say so on."""
        self._manager.events.announce_stop()
        return self._manager.events.address is not None

    def flush(self, seconds: float) -> Future[Flushed]:
        """Wait for the writes that are queued, and say what has been lost since the last flush."""
        terms = DrainTerms(self._tasks.deadline(seconds))
        return self._tasks.submit(self._manager.drain.flush(terms))

    def tenants(self) -> Future[list[TenantUse]]:
        return self._tasks.submit(self._manager.usage.by_tenant())

    def record(self, name: str, is_last: bool) -> Fetched:
        """The requests that have finished since the last call with this name."""
        usage = self._manager.usage
        with self._manager.lock:
            usage.catch_up()
            return usage.recordings.fetch(name, self._tasks.now(), is_last)
