"""How the disk tier's half in the scheduler reaches its halves in the workers."""

from typing import Generic, TypeVar

from .._runtime.typed_calls import Stub
from .._scheduler.workers import Workers

Service = TypeVar("Service")
Other = TypeVar("Other")


class Ranks(Generic[Service]):
    """Stubs for one class that each worker has, by the workers that a call is to reach.

    Of the ranks on a machine that hold the same bytes, the *leader* writes the files. The others
    are its *replicas*, which only read them.
    """

    def __init__(self, service: type[Service], workers: Workers) -> None:
        replicas = [worker.connection for worker in workers.all if worker.replica]
        self.all = Stub(service, workers.connections)
        self.leaders = Stub(service, workers.leaders)
        self.replicas = Stub(service, replicas)
        # Only the first leader has the chains and the side files.
        self.first = Stub(service, workers.leaders[:1])
        self.other_leaders = Stub(service, workers.leaders[1:])
        # Where the leaders' results are among those of `all`.
        self.leader_ranks = [rank for rank, worker in enumerate(workers.all) if not worker.replica]
        self._leaders = workers.leaders

    def leaders_as(self, service: type[Other]) -> Stub[Other]:
        """A stub for another class that the leaders have."""
        return Stub(service, self._leaders)
