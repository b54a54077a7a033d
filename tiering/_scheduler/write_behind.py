"""Writes blocks to a sink soon after they fill, from the device or the host. It needs no step."""

import math
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from .._interfaces import Sink
from .._ledger.table import GPU, HOST
from .._runtime.tasks import Task, Wait
from .core import Core

_GATHER_SECONDS = 0.01
BATCH_BYTES, _BATCH_BLOCKS = 16 << 20, 256
_QUEUED_AT_ONCE = 2048
_DAY = 86_400


class Allowance:
    """A token bucket for a daily write limit, holding an hour's worth. `WriteBehind` owns it."""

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
    """Rows to write, oldest first, held so that each loss is counted. `WriteBehind` owns it."""

    def __init__(self, core: Core, sink: Sink) -> None:
        self._ledger, self._stats, self._sink = core.ledger, core.stats, sink
        self._rows: OrderedDict[int, None] = OrderedDict()
        self._swept_at = 0  # Its length after the last sweep.

    def __len__(self) -> int:
        return len(self._rows)

    def add(self, rows: Sequence[int], first: bool = False) -> None:
        ledger, queued = self._ledger, self._rows
        for row in self._sink.lacking(rows[::-1] if first else rows):
            if ledger.storable[row] and row not in queued:
                ledger.blocks.retain(row)
                queued[row] = None
                queued.move_to_end(row, last=not first)

    def take(self, count: int) -> list[int]:
        """Up to `count` rows that are still on the device or in host memory."""
        taken: list[int] = []
        ledger, tiers, pop = self._ledger, self._ledger.states.tiers, self._rows.popitem
        while self._rows and (wanted := min(count - len(taken), len(self._rows))) > 0:
            lacking = self._sink.lacking(popped := [pop(last=False)[0] for _ in range(wanted)])
            present = [row for row in lacking if tiers[row] & GPU or ledger.host.slot[row]]
            self._stats.dropped("not_flushed", len(lacking) - len(present))
            taken += present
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
        # Rows whose bytes are gone sort first, so that the next `take` drops them.
        present = np.asarray(states.tiers)[rows] != 0
        order = np.lexsort((np.asarray(blocks.depth)[rows], places[which], present))
        self._rows = OrderedDict.fromkeys(rows[order].tolist())


class WriteBehind:
    """Feeds one sink, from a task of the manager. Each block is written, or counted as dropped."""

    def __init__(self, core: Core, sink: Sink) -> None:
        self.sink, self.backlog = sink, Backlog(core, sink)
        self.writing = 0
        self._core, slot_bytes = core, core.workers.slot_bytes
        # Blocks on their way take host slots, and most of those are for blocks the device lacks.
        batch = min(max(BATCH_BYTES // slot_bytes, 1), _BATCH_BLOCKS)
        self._window = max(min(core.workers.host.slots // 4, batch * sink.writers), 1)
        self._batch = min(batch, -(-self._window // 2))
        limit = sink.daily_bytes
        self._allowance = Allowance(limit / slot_bytes, core.now()) if limit else None
        self._generation = 0  # The sink's last for which all that is cached was queued.
        core.tasks.keep_running(self._run)

    @property
    def limited(self) -> bool:
        return self._allowance is not None

    @property
    def idle(self) -> bool:
        return self._generation == self.sink.generation and not self.backlog and not self.writing

    def add(self, rows: Sequence[int]) -> None:
        self.backlog.add(rows)
        if self.backlog and not self._allowance:
            self.sink.changed.ring()

    def add_cached(self, rows: Sequence[int]) -> None:
        """Add those of these rows that are in any tier. The others are only links."""
        self.add(list(filter(self._core.ledger.states.tiers.__getitem__, self.sink.lacking(rows))))

    def _run(self) -> Task[None]:
        sink, backlog = self.sink, self.backlog
        while True:
            if sink.state == "off":
                self._core.stats.dropped("not_flushed", len(backlog.take(len(backlog))))
            elif sink.state != "ready":
                backlog.sweep()
            elif self._generation != sink.generation:
                yield from self._queue_all()
                continue
            if self._allowance and 0 < self._allowed() < len(backlog):
                backlog.put_best_first()
            self._dispatch()
            yield sink.changed.wait(1.0 if backlog or self._allowance else math.inf)
            yield Wait(seconds=_GATHER_SECONDS)

    def _queue_all(self) -> Task[None]:
        """The sink has opened, and lacks what was cached while it was closed."""
        generation, ledger = self.sink.generation, self._core.ledger
        cached = np.array(ledger.blocks.where(ledger.states.tiers, GPU | HOST), np.int64)
        cached = cached[np.argsort(np.asarray(ledger.blocks.depth)[cached], kind="stable")]
        for at in range(0, len(cached), _QUEUED_AT_ONCE):
            self.add_cached(cached[at : at + _QUEUED_AT_ONCE].tolist())
            yield Wait(seconds=0)
        self._generation = generation

    def _allowed(self) -> float:
        return self._allowance.left(self._core.now()) if self._allowance else math.inf

    def _dispatch(self) -> None:
        while self.backlog:
            room = min(self._window - self.writing, self.sink.room(self.writing), self._allowed())
            rows = self.backlog.take(int(min(room, self._batch)))
            if not rows or not self._start(self.sink.prepare_write(rows)):
                return

    def _start(self, rows: list[int]) -> bool:
        """False if host memory has no room for them now."""
        ledger, host, offloader = self._core.ledger, self._core.ledger.host, self._core.offloader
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
        core, sink, generation = self._core, self.sink, self.sink.generation
        ledger, arriving = core.ledger, core.offloader.arriving
        self.writing += len(rows)
        if self._allowance:
            self._allowance.spend(len(rows))
        if copies := [*dict.fromkeys(arriving[row].settled for row in rows if row in arriving)]:
            yield Wait(copies)
        written, started = [row for row in rows if ledger.states.tiers[row] & HOST], core.now()
        buffers = core.workers.buffers(ledger.host, written)
        if generation != sink.generation or not (
            written and (yield from sink.write(written, buffers))
        ):
            written = []
        core.stats.moved(
            sink.write_route, len(written) * core.workers.slot_bytes, core.now() - started
        )
        core.stats.dropped("not_flushed", len(rows) - len(written))
        ledger.host.unpin(rows)
        sink.complete_write(rows)
        self.writing -= len(rows)
        self._dispatch()
