"""Writes blocks to disk soon after they fill, from the device or the host, with no step needed."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from .._config.settings import Settings
from .._disk.format import extras_room
from .._disk.tier import DiskTier
from .._ledger.ledger import Ledger
from .._ledger.states import STAMP_SHIFT
from .._ledger.table import DISK, GPU, HOST
from .._ray.supervisor import Flushers
from .._runtime.messages import Write
from .._runtime.tasks import Task, TaskLoop, Wait
from .._worker.worker import WRITERS_PER_DRIVE
from .offload import Offloader
from .workers import Workers

STALL_SECONDS = 30.0
_GATHER_SECONDS = 0.01
BATCH_BYTES, _BATCH_BLOCKS = 16 << 20, 256
_QUEUED_AT_ONCE = 2048
_DAY = 86_400


class Allowance:
    """A bucket of blocks. An hour's worth can be saved up, and no day exceeds the limit."""

    def __init__(self, blocks_a_day: float, now: float) -> None:
        self._most = max(blocks_a_day / 24, 1.0)
        self._rate = max(blocks_a_day - self._most, 0.0) / _DAY
        self._left, self._at = self._most, now

    def left(self, now: float) -> int:
        self._left = min(self._left + (now - self._at) * self._rate, self._most)
        self._at = now
        return int(self._left)

    def spend(self, blocks: int) -> None:
        self._left -= blocks


class Backlog:
    """Rows that wait to be written, oldest first. It holds them, so that each loss is counted."""

    def __init__(self, ledger: Ledger, tasks: TaskLoop) -> None:
        self._ledger, self._stats = ledger, tasks.stats
        self._rows: OrderedDict[int, None] = OrderedDict()
        self._swept_at = 0  # Its length after the last sweep.

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, rows: Sequence[int], first: bool = False) -> None:
        ledger, queued = self._ledger, self._rows
        for row in reversed(rows) if first else rows:
            if ledger.storable[row] and not ledger.disk.slot[row] and row not in queued:
                ledger.blocks.ref_count[row] += 1
                queued[row] = None
                queued.move_to_end(row, last=not first)

    def take(self, count: int) -> list[int]:
        """Rows whose bytes are still somewhere, which is then what holds them."""
        taken: list[int] = []
        ledger, tiers, popped = self._ledger, self._ledger.states.tiers, []
        while self._rows and len(taken) < count:
            popped.append(row := self._rows.popitem(last=False)[0])
            if ledger.disk.slot[row]:
                continue
            if tiers[row] & GPU or ledger.host.slot[row]:
                taken.append(row)
            else:
                self._stats.dropped("not_flushed", 1)
        ledger.blocks.release(popped)
        return taken

    def sweep(self) -> None:
        """Let go of rows whose bytes are gone, whenever the backlog has doubled."""
        if len(self._rows) <= 2 * self._swept_at:
            return
        rows, ledger = np.fromiter(self._rows, np.int64, len(self._rows)), self._ledger
        anywhere = np.asarray(ledger.states.tiers)[rows] | np.asarray(ledger.host.slot)[rows]
        for row in (gone := rows[anywhere == 0].tolist()):
            del self._rows[row]
        ledger.blocks.release(gone)
        self._stats.dropped("not_flushed", len(gone))
        self._swept_at = len(self._rows)

    def put_best_first(self) -> None:
        states, blocks = self._ledger.states, self._ledger.blocks
        rows, now = np.fromiter(self._rows, np.int64, len(self._rows)), states.clock()
        eviction_keys, which = np.unique(np.asarray(states.eviction_key)[rows], return_inverse=True)
        worths = [states.worth(eviction_key, now) for eviction_key in eviction_keys.tolist()]
        places = np.argsort(sorted(range(len(worths)), key=worths.__getitem__, reverse=True))
        # What is gone comes before all, so that the next `take` clears it out.
        present = np.asarray(states.tiers)[rows] != 0
        order = np.lexsort((np.asarray(blocks.depth)[rows], places[which], present))
        self._rows = OrderedDict.fromkeys(rows[order].tolist())


class WriteBehind:
    def __init__(
        self,
        ledger: Ledger,
        tasks: TaskLoop,
        workers: Workers,
        settings: Settings,
        parts: tuple[Offloader, DiskTier, Flushers],
    ) -> None:
        self.backlog = Backlog(ledger, tasks)
        self.writing = 0
        self.reading = 0  # Loads from disk under way. They go before writes.
        self._ledger, self._tasks, self._workers = ledger, tasks, workers
        self._offloader, self._disk, self._flushers = parts
        # Blocks on their way take host slots, and most of those are for blocks the device lacks.
        lanes = (WRITERS_PER_DRIVE + 1) * len(settings.disk_path)
        batch = min(max(BATCH_BYTES // workers.slot_bytes, 1), _BATCH_BLOCKS)
        self._window = max(min(workers.host.slots // 4, batch * lanes), 1)
        self._batch = min(batch, -(-self._window // 2))
        limit, now = settings.disk_write_limit, tasks.runtime.now()
        self._allowance = Allowance(limit / workers.slot_bytes, now) if limit else None
        self._generation = 0  # The last in which all that is cached was queued.
        tasks.keep_running(self._run)

    @property
    def limited(self) -> bool:
        return self._allowance is not None

    @property
    def idle(self) -> bool:
        return self._generation == self._disk.generation and not self.backlog and not self.writing

    def add(self, rows: Sequence[int]) -> None:
        """They wait also while the disk is closed, so that each is either written or counted."""
        self.backlog.add(rows)
        if self.backlog and not self._allowance:
            self._disk.changed.ring()

    def add_missing(self, rows: Sequence[int]) -> None:
        """The same for a long chain, most of which is on disk already."""
        at = np.array(rows, np.int64)
        tiers = np.asarray(self._ledger.states.tiers)[at]
        self.add(at[(tiers != 0) & (tiers & DISK == 0)].tolist())

    def _run(self) -> Task[None]:
        while True:
            if self._disk.state == "off":
                self._tasks.stats.dropped("not_flushed", len(self.backlog.take(len(self.backlog))))
            elif self._disk.state != "ready":
                self.backlog.sweep()
            elif self._generation != self._disk.generation:
                yield from self._queue_all()
                continue
            if self._allowance and 0 < self._allowed() < len(self.backlog):
                self.backlog.put_best_first()
            self._dispatch()
            yield self._disk.changed.wait(1.0 if self.backlog or self._allowance else math.inf)
            yield Wait(seconds=_GATHER_SECONDS)

    def _queue_all(self) -> Task[None]:
        """The disk has opened, and lacks what was cached while it was closed."""
        generation, blocks = self._disk.generation, self._ledger.blocks
        cached = np.array(blocks.where(self._ledger.states.tiers, GPU | HOST), np.int64)
        cached = cached[np.argsort(np.asarray(blocks.depth)[cached], kind="stable")]
        for at in range(0, len(cached), _QUEUED_AT_ONCE):
            self.add_missing(cached[at : at + _QUEUED_AT_ONCE].tolist())
            yield Wait(seconds=0)
        self._generation = generation

    def _allowed(self) -> float:
        return self._allowance.left(self._tasks.runtime.now()) if self._allowance else math.inf

    def _dispatch(self) -> None:
        while self.backlog and not (self.reading and self.writing):
            room = min(self._window - self.writing, self._disk.room(), self._allowed())
            if not (rows := self.backlog.take(int(min(room, self._batch)))):
                return
            if not self._start(rows):
                return

    def _start(self, rows: list[int]) -> bool:
        """False if the host tier has no room for now."""
        host, disk = self._ledger.host, self._ledger.disk
        rows = self._reserve(rows)
        host.pin(present := [row for row in rows if host.slot[row]])
        host.pin(staged := self._offloader.stage(rows))
        if rows and not (present or staged or self.writing):
            # The host tier can be full of this block's own ancestors, which it never evicts for it.
            if self._ledger.states.tiers[parent := self._ledger.blocks.parent[rows[0]]] & DISK:
                host.drop((parent,))
            host.pin(staged := self._offloader.stage(rows))
        if stuck := [row for row in rows if not host.slot[row]]:
            disk.unpin(stuck)
            if self._offloader.enabled:
                self.backlog.add(stuck, first=True)
            else:
                self._tasks.stats.dropped("not_flushed", len(stuck))
        if present or staged:
            self._tasks.start(self._flush([row for row in rows if host.slot[row]]))
        return not stuck

    def _reserve(self, rows: list[int]) -> list[int]:
        ledger, links, stats = self._ledger, self._disk.links, self._tasks.stats
        extras, room = ledger.blocks.contents.extras, extras_room(ledger.shape.width)
        linked = []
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
        return placed

    def _flush(self, rows: list[int]) -> Task[None]:
        """The rows are pinned in both tiers, and stay so until the write has truly ended."""
        ledger, generation, arriving = self._ledger, self._disk.generation, self._offloader.arriving
        self.writing += len(rows)
        if self._allowance:
            self._allowance.spend(len(rows))
        if copies := [*dict.fromkeys(arriving[row].settled for row in rows if row in arriving)]:
            yield Wait(copies)
        present = [row for row in rows if ledger.states.tiers[row] & HOST]
        written = (
            generation == self._disk.generation
            and present
            and (yield from self._write(present, generation))
        )
        self._tasks.stats.dropped("not_flushed", len(rows) - (len(present) if written else 0))
        ledger.host.unpin(rows)
        ledger.disk.unpin(rows)
        self.writing -= len(rows)
        self._dispatch()

    def _write(self, rows: list[int], generation: int) -> Task[bool]:
        ledger, disk, started = self._ledger, self._disk, self._tasks.runtime.now()
        chain = disk.links.unwritten(rows)
        job = Write(
            generation,
            self._workers.buffers(ledger.host, rows),
            [ledger.disk.slot[row] for row in rows],
            [ledger.blocks.contents.key(row) for row in rows],
            [ledger.states.eviction_key[row] >> STAMP_SHIFT for row in rows],
            list(chain.values()),
        )
        outcomes = self._flushers.write(job)
        yield Wait(outcomes, STALL_SECONDS)
        if not all(outcome.done() for outcome in outcomes):
            if generation == disk.generation:
                disk.set_aside("disk_stalled", f"a write has taken over {STALL_SECONDS:g} s")
            yield Wait(outcomes)
        if generation != disk.generation:
            return False
        if errors := [error for outcome in outcomes if (error := outcome.result())]:
            disk.set_aside("disk_error", errors[0])
            return False
        disk.worked()
        disk.links.wrote(chain)
        ledger.disk.commit(rows)
        self._tasks.stats.moved("host_to_disk", len(rows) * self._workers.slot_bytes, started)
        return True
