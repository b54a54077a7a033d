"""Writing to the disk tier: slots and links for the blocks, and a write on every rank."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import filterfalse
from typing import Any, NamedTuple

from .._interfaces import SinkState, WriteLimit
from .._ledger.ledger import Ledger
from .._ledger.states import STAMP_SHIFT
from .._runtime.stats import Loss, Stats
from .._runtime.tasks import TaskLoop
from .._runtime.typed_calls import Stub
from .._runtime.waiting import Deadline, Task, Wait
from .._scheduler.tier import TierParts
from .files import Write, WriteError
from .format import extras_room
from .lifecycle import DiskLifecycle
from .links import Links
from .settings import DiskSettings
from .side_files import JournalWriter
from .worker import WRITERS_PER_DRIVE, DiskWorker

STALL_SECONDS = 30.0
_DRIVE_FULL = Loss("were not written, as the drive is full")
_OUTRANKED = Loss("were worth less than those in the full disk tier", is_failure=False)
_TOO_LONG = Loss("had a chain or extra keys too long for the disk tier", is_failure=False)


class Flushers(ABC):
    """The flushers that are Ray actors. They write outside the engine's interpreter lock."""

    @property
    @abstractmethod
    def actors(self) -> int:
        """How many ranks have an actor now."""

    @abstractmethod
    def start(self, parts: TierParts) -> None:
        """Start the flushers, unless another tier has."""

    @abstractmethod
    def write(self, rank: int, job: Write) -> Task[tuple[bool, WriteError | None]]:
        """Whether a flusher did the write, and its error. If none did, none is still writing."""


class RankWriters(NamedTuple):
    """Gets a write done on each leader: by its actor if it has one, or by a worker's thread."""

    tasks: TaskLoop
    stats: Stats
    workers: dict[int, Stub[DiskWorker]]  # The leaders, by rank.
    flushers: Flushers | None

    def start(self, job: Write) -> Future[list[WriteError | None]]:
        """Start the write on each rank. The future is done when none is writing any more."""
        writes = [self._write(rank, job) for rank in self.workers]
        return self.tasks.submit(self.tasks.gather(writes))

    def _write(self, rank: int, job: Write) -> Task[WriteError | None]:
        if rank:  # Only the first rank's chain file is ever read.
            job = job._replace(chain=[])
        by_flusher = False
        error = None
        if self.flushers:
            by_flusher, error = yield from self.flushers.write(rank, job)
        if not by_flusher:
            (reply,) = self.workers[rank].send(DiskWorker.write, job).futures
            yield Wait([reply])
            failure = reply.exception()
            error = WriteError.of(failure) if failure else None
        written = 0 if error else len(job.slots)
        self.stats.count("flushed_blocks", "ray" if by_flusher else "thread", written)
        return error


class DiskSink:
    """The disk as a `Sink`, in the scheduler's process. The manager's lock guards it."""

    title = "the disk tier"
    write_route = "host_to_disk"

    def __init__(
        self,
        ledger: Ledger,
        stats: Stats,
        settings: DiskSettings,
        files: DiskLifecycle,
        links: Links,
        journal: JournalWriter,
        ranks: RankWriters,
        is_loading: Callable[[], bool],
    ) -> None:
        # Batches under way at once: one for each writing thread, and a spare for each drive.
        self.writers = (WRITERS_PER_DRIVE + 1) * len(settings.disk_path)
        limit = settings.disk_write_limit
        self.limit = WriteLimit(limit, "disk_write_limit") if limit else None
        self.changed = files.changed
        self._ledger = ledger
        self._stats = stats
        self._files = files
        self._links = links
        self._journal = journal
        self._ranks = ranks
        self._is_loading = is_loading

    @property
    def state(self) -> SinkState:
        """The tier's state, but ready once the engine's own shard is open.

        Writes need not wait until the other engines' shards have been read.
        """
        return "ready" if self._files.space.is_open else self._files.state

    @property
    def generation(self) -> int:
        """A number that rises when the files close, or a shard with no room gets its first slots.

        In both cases the disk may lack blocks that it was offered, so all are queued again.
        """
        return self._files.generation + self._files.space.revivals

    def lacking(self, rows: Sequence[int]) -> list[int]:
        return list(filterfalse(self._ledger.disk.slot.__getitem__, rows))

    def room(self, writing: int) -> int:
        """How many blocks the disk takes now. While loads read, it writes one batch at a time."""
        return 0 if writing and self._is_loading() else self._files.room()

    def prepare_write(self, rows: list[int]) -> list[int]:
        """Reserve a disk slot and links for each row that fits, and return those rows."""
        space = self._files.space
        if not space.takes_writes:
            self._stats.dropped("disk_refused", len(rows), _DRIVE_FULL)
            return []
        linked = []
        too_long = 0
        for row in rows:
            if self._is_too_long(row):
                too_long += 1
            elif self._attach(row):
                linked.append(row)
        placed = self._ledger.disk.reserve(linked)
        for row in set(linked).difference(placed):
            self._links.detach(row)
        if too_long:
            self._stats.dropped("too_long", too_long, _TOO_LONG)
        refusal = _DRIVE_FULL if space.is_short else _OUTRANKED
        self._stats.dropped("disk_refused", len(rows) - too_long - len(placed), refusal)
        # An erasure's scrub must wait, as these slots keep old bytes until they are written.
        space.clearer.begin_writes(len(placed))
        return placed

    def write(self, rows: list[int], buffers: list[int]) -> Task[bool]:
        ledger = self._ledger
        files = self._files
        chain = self._links.unwritten(rows)
        job = Write(
            generation=files.generation,
            buffers=buffers,
            slots=[ledger.disk.slot[row] for row in rows],
            keys=ledger.keys_of(rows),
            # The times of last use, by which the blocks are evicted after a restart.
            stamps=[ledger.states.eviction_key[row] >> STAMP_SHIFT for row in rows],
            chain=list(chain.values()),
            born=list(map(ledger.origins.born, rows)),
        )
        outcome = self._ranks.start(job)
        yield Wait([outcome], STALL_SECONDS)
        if not outcome.done():
            if job.generation == files.generation:
                files.set_aside("disk_stalled", f"a write has taken over {STALL_SECONDS:g} s")
            yield from self._await_stuck_write(outcome)
        if job.generation != files.generation:
            return False
        errors = [error for error in outcome.result() if error]
        if errors:
            self._note_errors(errors)
            return False
        files.worked()
        self._links.wrote(chain)
        ledger.disk.commit(rows)
        ledger.states.revalued(rows)
        self._journal.note_changed(job.slots, [entry.link for entry in job.chain])
        return True

    def complete_write(self, rows: list[int]) -> None:
        """Unpin the rows' disk slots, and let any scrub go on that has waited for this write."""
        self._ledger.disk.unpin(rows)
        self._files.space.clearer.end_writes(len(rows))

    def sync(self, deadline: Deadline) -> Task[None]:
        return self._files.sync(deadline)

    def _is_too_long(self, row: int) -> bool:
        """Whether the row needs more new links than the file holds, or has extras that fit none."""
        missing = self._links.missing(row)
        if len(missing) > self._links.slots.limit:
            return True
        extras = self._ledger.blocks.contents.extras
        if not extras:
            return False
        room = extras_room(self._ledger.shape.width)
        return any(len(extras.get(each, b"")) > room for each in missing)

    def _attach(self, row: int) -> bool:
        """Get links for the row's chain, evicting blocks that are worth less if need be."""
        while not self._links.attach(row):
            if not self._ledger.disk.evict_for(row):
                return False
        return True

    def _note_errors(self, errors: list[WriteError]) -> None:
        """Refuse writes for a while if the drives are only full, or else set the tier aside."""
        faults = [error for error in errors if not error.is_full]
        if faults:
            self._files.set_aside("disk_error", faults[0].message)
        else:
            self._files.space.shortage.note_full(errors[0].message, in_write=True)

    def _await_stuck_write(self, outcome: Future[Any]) -> Task[None]:
        """Wait with no deadline. The write can still land, so its slots and buffers stay taken."""
        yield Wait([outcome])
