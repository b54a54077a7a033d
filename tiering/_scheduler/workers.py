"""The workers as the manager sees them: their connections, and which of them hold bytes.

Of the ranks on a machine that have identical KV, only one stores it. That rank is the *leader*.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from .._config.budget import Staging, divide_host
from .._ledger.residency import Residency
from .._runtime.messages import CopyPath, Failure, LoadResult, Read, WorkerInfo, WorkerPlan
from .._runtime.rpc import Address, Connection, RemoteError
from .._runtime.stats import Stats
from .._runtime.tasks import ask
from .._runtime.waiting import Task

START_SECONDS = 120.0
_GROWTH_BYTES = 256 << 20


class WorkerHandle(NamedTuple):
    connection: Connection
    info: WorkerInfo
    leader: int  # The rank that stores this worker's bytes, which may be its own.
    replica: int  # Its number among the ranks that have that leader. The leader is 0.


class Workers:
    """The manager's connection to each worker, and the layout of their arenas. Its tasks use it."""

    def __init__(
        self,
        connect: Callable[[Address], Connection],
        infos: Sequence[WorkerInfo],
        host_size: int,
        staging: Mapping[str, Staging],
    ) -> None:
        self.all: list[WorkerHandle] = []
        self.copy_paths: Counter[CopyPath] = Counter()
        alike: dict[tuple[str, str], list[int]] = {}
        for rank, info in enumerate(infos):
            ranks = alike.setdefault((info.machine, info.copy_of), [])
            ranks.append(rank)
            self.all.append(WorkerHandle(connect(info.address), info, ranks[0], len(ranks) - 1))
        self.connections = [worker.connection for worker in self.all]
        self.leaders = [worker.connection for worker in self.all if not worker.replica]
        self.slot_sizes = [worker.info.slot_bytes for worker in self.all if not worker.replica]
        self.slot_bytes = sum(self.slot_sizes)
        self.host = divide_host(host_size, self.slot_sizes, staging, max(map(len, alike.values())))

    def buffers(self, host: Residency, rows: Iterable[int]) -> list[int]:
        """The arena buffer of each of these rows, which all have host slots."""
        slot = host.slot
        first = self.host.buffer(0)
        return [first + slot[row] for row in rows]

    def read_ahead(self, read: Read) -> Task[list[LoadResult]]:
        """Read into the arena buffers that `read.blocks` names, and not to the device.

        It has no deadline, since the buffers cannot be reused while a worker may write to them.
        """
        reading = ask(self.leaders, "read_ahead", read, seconds=math.inf, returns=LoadResult)
        try:
            return (yield from reading)
        except RemoteError as error:
            return [LoadResult("", [Failure("stopped", detail=str(error))])]

    def configure(self, copy_path: str) -> Task[None]:
        """Have each worker make its arena, and check its copies."""
        # One at a time, since those that share an arena check their copies in the same buffers.
        buffers = self.host.staging + self.host.slots
        for rank, (connection, info, leader, replica) in enumerate(self.all):
            # Arenas take their memory only later, so each worker checks for all on its machine.
            arena_bytes = {
                number: buffers * other.info.slot_bytes
                for number, other in enumerate(self.all)
                if not other.replica and other.info.machine == info.machine
            }
            plan = WorkerPlan(
                host=self.host,
                machine_bytes=sum(arena_bytes.values()),
                leader=self.all[leader].info.arena_address if replica else None,
                replica=replica,
                copy_path=copy_path,
                made_bytes=sum(size for number, size in arena_bytes.items() if number <= rank),
            )
            paths = yield from ask([connection], "configure", plan, seconds=START_SECONDS)
            self.copy_paths.update(paths)

    def pin_more(self, host: Residency) -> Task[None]:
        """Fault in and pin more of the arenas, and let the host tier use it."""
        growth = max(_GROWTH_BYTES // max(self.slot_sizes), 1)
        limit = min(host.slots.limit + growth, self.host.slots)
        yield from ask(self.connections, "pin", self.host.buffer(limit + 1), seconds=START_SECONDS)
        host.slots.limit = limit

    def pin_rest(self, host: Residency, stats: Stats) -> Task[None]:
        """Grow the host tier to its whole size, while the engine serves."""
        try:
            while host.slots.limit < self.host.slots:
                yield from self.pin_more(host)
        except RemoteError as error:
            stats.fault("host_memory", f"the host tier stays at {host.slots.limit} blocks: {error}")
