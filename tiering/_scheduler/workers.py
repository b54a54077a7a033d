"""The workers as the ledger sees them: who holds bytes, how the budgets divide, and their links."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .._config.budget import divide_disk, divide_host
from .._config.settings import Settings
from .._disk.folding import folds_for
from .._disk.shard import ShardPlan
from .._ledger.residency import Residency
from .._ledger.shape import Shape
from .._runtime.messages import WorkerInfo
from .._runtime.rpc import Connection, Handlers, RemoteError
from .._runtime.tasks import Task, TaskLoop, ask
from .._worker.streams import CopyPath
from .._worker.worker import RankPlan

_START_SECONDS = 120.0
_GROWTH_BYTES = 256 << 20


class Identity(NamedTuple):
    """Whose KV this is. The fingerprint is of the facts: all that changes its bytes."""

    model: str
    fingerprint: str
    facts: dict[str, Any]
    store: str  # What its folders are named by: the fingerprint, or an earlier release's for it.


class Worker(NamedTuple):
    link: Connection
    info: WorkerInfo
    leader: int  # Of the workers on a machine that hold the same bytes, the one that keeps them.
    seat: int


class Workers:
    def __init__(
        self,
        tasks: TaskLoop,
        infos: Sequence[WorkerInfo],
        handlers: Handlers,
        settings: Settings,
        shape: Shape,
    ) -> None:
        self.all: list[Worker] = []
        self.copy_paths: Counter[CopyPath] = Counter()
        alike: dict[tuple[str, str], list[int]] = {}
        for rank, info in enumerate(infos):
            ranks = alike.setdefault((info.machine, info.copy_of), [])
            ranks.append(rank)
            link = tasks.runtime.connect(info.address, handlers)
            self.all.append(Worker(link, info, ranks[0], len(ranks) - 1))
        self.leaders = [worker.link for worker in self.all if not worker.seat]
        self.followers = [worker.link for worker in self.all if worker.seat]
        sizes = [worker.info.slot_bytes for worker in self.all if not worker.seat]
        self.slot_bytes = sum(sizes)
        self.host = divide_host(settings, sizes, max(map(len, alike.values())))
        self.disk = divide_disk(settings, sizes, shape) if settings.disk_path else None

    @property
    def links(self) -> list[Connection]:
        return [worker.link for worker in self.all]

    def buffers(self, host: Residency, rows: Iterable[int]) -> list[int]:
        slot, first = host.slot, self.host.buffer(0)
        return [first + slot[row] for row in rows]

    def configure(self, settings: Settings, identity: Identity, shape: Shape) -> Task[None]:
        """Have each worker make its arena, and check its copies."""
        # One at a time, since those who share an arena check their copies in the same rows.
        for worker in self.all:
            info, shard = worker.info, None
            if self.disk:
                notes = {**identity._asdict(), "slot_bytes": info.slot_bytes, "width": shape.width}
                notes["block_size"] = shape.groups[0].block_size
                roots = [str(path) for path in settings.disk_path]
                shard = ShardPlan(
                    roots, notes.pop("store"), worker.leader, notes, self.disk, folds_for(shape)
                )
            # Arenas take their memory only later, so each worker checks for all on its machine.
            nearby = [w for w in self.all if not w.seat and w.info.machine == info.machine]
            memory = (self.host.staging + self.host.slots) * sum(w.info.slot_bytes for w in nearby)
            leader = self.all[worker.leader].info.arena_address if worker.seat else None
            writes = settings.writes_disk and not worker.seat
            plan = RankPlan(
                self.host, memory, leader, worker.seat, shard, writes, settings.copy_path
            )
            paths = yield from ask([worker.link], "configure", plan, seconds=_START_SECONDS)
            self.copy_paths.update(paths)

    def prepare(self, host: Residency) -> Task[None]:
        """Fault in and pin more of the arenas, and let the host tier use it."""
        more = max(_GROWTH_BYTES // max(worker.info.slot_bytes for worker in self.all), 1)
        limit = min(host.slots.limit + more, self.host.slots)
        yield from ask(self.links, "prepare", self.host.buffer(limit + 1), seconds=_START_SECONDS)
        host.slots.limit = limit

    def prepare_rest(self, host: Residency, tasks: TaskLoop) -> Task[None]:
        try:
            while host.slots.limit < self.host.slots:
                yield from self.prepare(host)
        except RemoteError as error:
            tasks.stats.fault(
                "host_memory", f"the host tier stays at {host.slots.limit} blocks: {error}"
            )
