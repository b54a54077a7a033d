"""Writing to the disk tier: slots and links for the blocks, and a write on every rank."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import filterfalse
from typing import Any

from .._interfaces import SinkState, WriteLimit
from .._ledger.states import STAMP_SHIFT
from .._runtime.rpc import RemoteError
from .._runtime.tasks import ask
from .._runtime.waiting import Deadline, Task, Wait, with_reply
from .._scheduler.tier import TierParts
from .files import Write, WriteError
from .format import extras_room
from .lifecycle import DiskLifecycle
from .settings import DiskSettings
from .worker import WRITERS_PER_DRIVE

STALL_SECONDS = 30.0


class Flushers(ABC):
    """Processes that write in the workers' place, outside the engine's interpreter lock."""

    @property
    @abstractmethod
    def actors(self) -> int:
        """How many ranks have one now."""

    @abstractmethod
    def start(self, parts: TierParts) -> None:
        """Start them, unless another tier has."""

    @abstractmethod
    def write(self, rank: int, job: Write) -> Task[tuple[bool, WriteError | None]]:
        """Whether one of them did the write, and its error. If not, none is still writing."""


class DiskSink:
    """The disk as a `Sink`, in the scheduler's process. The manager's lock guards it."""

    title = "the disk tier"
    write_route = "host_to_disk"

    def __init__(
        self,
        core: TierParts,
        settings: DiskSettings,
        files: DiskLifecycle,
        flushers: Flushers | None,
        is_loading: Callable[[], bool],
    ) -> None:
        self.writers = (WRITERS_PER_DRIVE + 1) * len(settings.disk_path)
        limit = settings.disk_write_limit
        self.limit = WriteLimit(limit, "disk_write_limit") if limit else None
        self.changed = files.changed
        self._core = core
        self._files = files
        self._flushers = flushers
        self._is_loading = is_loading

    @property
    def state(self) -> SinkState:
        """It takes writes while the other shards are still being read."""
        return "ready" if self._files.space.is_open else self._files.state

    @property
    def generation(self) -> int:
        return self._files.generation + self._files.space.revivals

    def lacking(self, rows: Sequence[int]) -> list[int]:
        return list(filterfalse(self._core.ledger.disk.slot.__getitem__, rows))

    def room(self, writing: int) -> int:
        """Loads go first: while there are any, only one batch is written at a time."""
        return 0 if writing and self._is_loading() else self._files.room()

    def prepare_write(self, rows: list[int]) -> list[int]:
        ledger = self._core.ledger
        links = self._files.links
        stats = self._core.stats
        extras = ledger.blocks.contents.extras
        room = extras_room(ledger.shape.width)
        linked = []
        space = self._files.space
        if not space.takes_writes:
            stats.dropped("disk_refused", len(rows))
            return []
        for row in rows:
            missing = links.missing(row)
            if len(missing) > links.slots.limit or (
                extras and any(len(extras.get(each, b"")) > room for each in missing)
            ):
                stats.dropped("too_long", 1)
                continue
            while not (attached := links.attach(row)) and ledger.disk.evict_for(row):
                pass
            linked += [row] * attached
            stats.dropped("disk_refused", not attached)
        placed = ledger.disk.reserve(linked)
        for row in set(linked).difference(placed):
            links.detach(row)
        stats.dropped("disk_refused", len(linked) - len(placed))
        space.writing += len(placed)
        return placed

    def write(self, rows: list[int], buffers: list[int]) -> Task[bool]:
        ledger = self._core.ledger
        files = self._files
        generation = self._files.generation
        chain = files.links.unwritten(rows)
        job = Write(
            generation,
            buffers,
            [ledger.disk.slot[row] for row in rows],
            self._core.ledger.keys_of(rows),
            [ledger.states.eviction_key[row] >> STAMP_SHIFT for row in rows],
            list(chain.values()),
            list(map(ledger.origins.born, rows)),
        )
        leaders = (rank for rank, worker in enumerate(self._core.workers.all) if not worker.replica)
        # Only the first rank's chain file is ever read.
        writes = (self._write_on(rank, job._replace(chain=[]) if rank else job) for rank in leaders)
        yield Wait(outcomes := list(map(self._core.tasks.submit, writes)), STALL_SECONDS)
        if not all(outcome.done() for outcome in outcomes):
            if generation == files.generation:
                files.set_aside("disk_stalled", f"a write has taken over {STALL_SECONDS:g} s")
            yield from self._outlast(outcomes)
        if generation != files.generation:
            return False
        if errors := [error for outcome in outcomes if (error := outcome.result())]:
            self._failed(min(errors, key=lambda error: error.is_full))
            return False
        files.worked()
        files.links.wrote(chain)
        ledger.disk.commit(rows)
        ledger.states.revalued(rows)
        files.upkeep.note(job.slots, [entry.link for entry in job.chain])
        return True

    def complete_write(self, rows: list[int]) -> None:
        self._core.ledger.disk.unpin(rows)
        self._files.space.writing -= len(rows)

    def sync(self, deadline: Deadline) -> Task[None]:
        try:
            if self._files.space.is_open:
                yield from self._files.upkeep.save(with_policy=True)
            yield from ask(
                self._core.workers.leaders, "sync", seconds=with_reply(deadline.seconds_left)
            )
        except RemoteError as error:
            self._files.set_aside("disk_error", str(error))

    def _failed(self, error: WriteError) -> None:
        if error.is_full:
            self._files.space.note_full(error.message, in_write=True)
        else:
            self._files.set_aside("disk_error", error.message)

    def _outlast(self, writes: Sequence[Future[Any]]) -> Task[None]:
        """A stuck write can still land, so its slots and buffers stay taken until it returns."""
        yield Wait(writes)

    def _write_on(self, rank: int, job: Write) -> Task[WriteError | None]:
        by_actor, error = (
            (yield from self._flushers.write(rank, job)) if self._flushers else (False, None)
        )
        if not by_actor:
            yield Wait([reply := self._core.workers.all[rank].connection.call("write", job)])
            error = WriteError.of(failure) if (failure := reply.exception()) else None
        written = 0 if error else len(job.slots)
        self._core.stats.count("flushed_blocks", "ray" if by_actor else "thread", written)
        return error
