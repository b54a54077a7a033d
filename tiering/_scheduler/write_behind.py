"""Writes blocks to a sink soon after they fill, from the device or the host. It needs no step."""

import math
from collections import deque
from collections.abc import Sequence

from .._interfaces import Sink
from .._ledger.ledger import TrackedRequest
from .._ledger.table import GPU, HOST
from .._runtime.tasks import Task, Wait, in_steps
from .backlog import Backlog, Finished
from .core import Core

_GATHER_SECONDS = 0.01
BATCH_BYTES = 128 << 20
_BATCH_BLOCKS = 256
_QUEUED_AT_ONCE = 1024
_MOST_UNRANKED = 1024
_QUICK_SECONDS = 0.25
_SLOW_SECONDS = 1.0
_DAY = 86_400


class Allowance:
    """A token bucket for a daily write limit, holding an hour's worth. `WriteBehind` owns it."""

    def __init__(self, blocks_a_day: float, now: float) -> None:
        self._most = max(blocks_a_day / 24, 1.0)
        self._rate = max(blocks_a_day - self._most, 0.0) / _DAY
        self._left = self._most
        self._at = now

    def left(self, now: float) -> int:
        self._left = min(self._left + (now - self._at) * self._rate, self._most)
        self._at = now
        return int(self._left)

    def spend(self, blocks: int) -> None:
        self._left -= blocks


class BatchSize:
    """A batch costs the engine's process several messages, so it grows while the sink is quick. On
    a slow one it shrinks, or a healthy write would miss its deadline. `WriteBehind` owns it."""

    def __init__(self, slot_bytes: int, writers: int, host_slots: int) -> None:
        self._least, self._most = (
            min(max(size // slot_bytes, 1), _BATCH_BLOCKS)
            for size in (BATCH_BYTES // 8, BATCH_BYTES)
        )
        self._wanted = self._least
        self._writers = writers
        self._host_slots = host_slots

    @property
    def window(self) -> int:
        """Blocks under way take host slots, and most of those are for blocks the device lacks."""
        return max(min(self._host_slots // 4, self._wanted * self._writers), 1)

    @property
    def blocks(self) -> int:
        return min(self._wanted, -(-self.window // 2))

    def note(self, blocks: int, seconds: float) -> None:
        if seconds > _SLOW_SECONDS:
            self._wanted = max(self._wanted // 2, self._least)
        elif seconds < _QUICK_SECONDS and blocks >= self._wanted:
            self._wanted = min(self._wanted * 2, self._most)


class WriteBehind:
    """Feeds one sink, from a task of the manager. Each block is written, or counted as dropped."""

    def __init__(self, core: Core, sink: Sink) -> None:
        self.sink = sink
        self.backlog = Backlog(core, sink)
        self.writing = 0
        self._core = core
        slot_bytes = core.workers.slot_bytes
        self._batch = BatchSize(slot_bytes, sink.writers, core.workers.host.slots)
        limit = sink.daily_bytes
        self._allowance = Allowance(limit / slot_bytes, core.now()) if limit else None
        self._generation = 0  # The sink's last for which all that is cached was queued.
        # Finished requests that are to be ranked when a check has let their blocks be queued.
        self._unranked: deque[Finished] = deque(maxlen=_MOST_UNRANKED)
        self._is_checked = False  # A check has ended that the backlog has yet to hear of.
        core.after_check.append(self._note_check)
        core.tasks.keep_running(self._run)

    @property
    def limited(self) -> bool:
        return self._allowance is not None

    @property
    def is_held_back(self) -> bool:
        return self._allowed() < 1

    @property
    def waiting(self) -> int:
        """The blocks still to be written, also those that wait for a check of the weights."""
        return len(self.backlog) + len(self.backlog.unchecked.rows)

    @property
    def idle(self) -> bool:
        """Whether it has nothing to do but wait for a check of blocks that are new."""
        is_busy = self.backlog or self.writing or self._is_checked or self.backlog.unchecked.is_late
        return self._generation == self.sink.generation and not is_busy

    def add(self, rows: Sequence[int]) -> None:
        self.backlog.add(rows)
        if self.backlog and not self._allowance:
            self.sink.changed.ring()

    def offer_again(self) -> None:
        """Queue all that is cached and that the sink lacks, including what it has refused."""
        self._generation = 0
        self.sink.changed.ring()

    def add_cached(self, rows: Sequence[int]) -> None:
        """Add those of these rows that are on the device or in host memory."""
        tiers = self._core.ledger.states.tiers
        self.add([row for row in self.sink.lacking(rows) if tiers[row] & (GPU | HOST)])

    def add_finished(self, request: TrackedRequest) -> None:
        """What the sink has evicted or refused of the request's blocks gets another chance."""
        for rows in request.rows:
            self.add_cached(rows + self._core.ledger.blocks.leaves_of(rows))
        self.add_cached(request.tail_rows)
        if self.backlog.unchecked:
            self._unranked.append(Finished.of(request))
        else:
            self._rank(Finished.of(request))

    def _rank(self, request: Finished) -> None:
        if self.limited or len(self.backlog) > self._batch.blocks:
            self.backlog.rank(request)

    def _note_check(self) -> None:
        if self.backlog.unchecked:
            self._is_checked = True
            self.sink.changed.ring()

    def _add_checked(self) -> Task[None]:
        finished = len(self._unranked)
        yield from in_steps(self.backlog.add_checked())
        for _ in range(min(finished, len(self._unranked))):
            self._rank(self._unranked.popleft())
            yield Wait(seconds=0)

    def _run(self) -> Task[None]:
        sink = self.sink
        backlog = self.backlog
        while True:
            if sink.state == "ready" and self._generation != sink.generation:
                yield from self._queue_all()
                continue
            if self._is_checked:
                yield from self._add_checked()
                self._is_checked = backlog.unchecked.is_due
            if sink.state == "off":
                self._core.stats.dropped("not_flushed", len(backlog.take(_QUEUED_AT_ONCE)))
            self._dispatch()
            has_work = backlog.has_paused or self._is_checked or (backlog and sink.state == "off")
            if not has_work:
                yield sink.changed.wait(1.0 if backlog or self._allowance else math.inf)
            yield Wait(seconds=_GATHER_SECONDS)
            yield from in_steps(backlog.sweep())

    def _queue_all(self) -> Task[None]:
        """The sink has opened, and lacks what was cached while it was closed."""
        generation = self.sink.generation
        ledger = self._core.ledger
        for rows in ledger.blocks.where_in_pieces(ledger.states.tiers, GPU | HOST, _QUEUED_AT_ONCE):
            self.add_cached(sorted(rows.tolist(), key=ledger.blocks.depth.__getitem__))
            yield Wait(seconds=0)
        self._generation = generation

    def _allowed(self) -> float:
        return self._allowance.left(self._core.now()) if self._allowance else math.inf

    def _dispatch(self) -> None:
        while self.backlog:
            room = min(
                self._batch.window - self.writing, self.sink.room(self.writing), self._allowed()
            )
            rows = self.backlog.take(int(min(room, self._batch.blocks)))
            if not rows or not self._start(self.sink.prepare_write(rows)):
                return

    def _start(self, rows: list[int]) -> bool:
        """False if host memory has no room for them now."""
        ledger = self._core.ledger
        host = self._core.ledger.host
        offloader = self._core.offloader
        host.pin(present := [row for row in rows if host.slot[row]])
        host.pin(staged := offloader.stage(rows))
        if rows and not (present or staged or self.writing):
            # Host memory can be full of this block's own ancestors, which it never evicts for it.
            if not self.sink.lacking(parent := [ledger.blocks.parent[rows[0]]]):
                host.drop(parent)
            host.pin(staged := offloader.stage(rows))
        if stuck := [row for row in rows if not host.slot[row]]:
            self.sink.complete_write(stuck)
            if offloader.enabled:
                self.backlog.add(stuck, first=True)
            else:
                self._core.stats.dropped("not_flushed", len(stuck))
        if present or staged:
            self._core.tasks.start(self._flush([row for row in rows if host.slot[row]]))
        return not stuck

    def _flush(self, rows: list[int]) -> Task[None]:
        """The rows stay pinned in host memory until the write has truly ended."""
        core = self._core
        sink = self.sink
        generation = self.sink.generation
        ledger = core.ledger
        arriving = core.offloader.arriving
        self.writing += len(rows)
        if self._allowance:
            self._allowance.spend(len(rows))
        if copies := [*dict.fromkeys(arriving[row].settled for row in rows if row in arriving)]:
            yield Wait(copies)
        written = [row for row in rows if ledger.states.tiers[row] & HOST]
        started = core.now()
        buffers = core.workers.buffers(ledger.host, written)
        if generation != sink.generation or not (
            written and (yield from sink.write(written, buffers))
        ):
            written = []
        core.stats.moved(
            sink.write_route, len(written) * core.workers.slot_bytes, core.now() - started
        )
        self._batch.note(len(written), core.now() - started)
        if len(written) < len(rows):  # A block that has been erased is not lost.
            lost = set(rows).difference(written)
            core.stats.dropped("not_flushed", sum(map(ledger.storable.__getitem__, lost)))
        ledger.host.unpin(rows)
        sink.complete_write(rows)
        self.writing -= len(rows)
        self._dispatch()
        if self.backlog.has_paused:
            sink.changed.ring()
