"""The disk tier's life: opened, restored, set aside after a fault, and tried again."""

from concurrent.futures import Future
from typing import Any

import numpy as np

from .._interfaces import SinkState
from .._ledger.ledger import Ledger
from .._ledger.origins import Erasure
from .._ledger.table import DISK
from .._runtime.retries import Backoff, Breaker
from .._runtime.rpc import RemoteError
from .._runtime.stats import Stats, log
from .._runtime.tasks import TaskLoop, in_steps
from .._runtime.waiting import Condition, Deadline, Task, Wait
from .allotment import FULL_SECONDS
from .neighbours import Neighbours
from .own_shard import OwnShard
from .ranks import Ranks
from .side_files import SideFileWriter
from .space import UNBOUNDED, Space
from .views import Views

_LEAST_SYNC_SECONDS = 30.0
FIRST_PAUSE = 5.0
_LONGEST_PAUSE = 300.0
_ROWS_AT_ONCE = 256
_WITHDRAWN_AT_ONCE = 1 << 16


class DiskLifecycle:
    """The disk tier's state, in the scheduler's process. The manager's lock guards it."""

    def __init__(
        self,
        ledger: Ledger,
        tasks: TaskLoop,
        stats: Stats,
        views: Ranks[Views],
        shard: OwnShard,
        space: Space,
        neighbours: Neighbours,
        side_files: SideFileWriter | None,
        changed: Condition,
    ) -> None:
        """Start to open the tier. One that is only read has no `side_files`."""
        self.state: SinkState = "opening"
        self.generation = 0  # It rises each time that the files close.
        self.changed = changed  # Notified when the state changes, or when there may be more room.
        # The number of `_vacate` tasks under way. While there is one, the ledger has disk blocks
        # that must not be served.
        self.vacating = 0
        self.summary = "still being read"
        self.shard = shard
        self.space = space
        self.neighbours = neighbours
        self._ledger = ledger
        self._tasks = tasks
        self._stats = stats
        self._views = views
        self._side_files = side_files
        self._breaker = Breaker(tasks.now, Backoff(FIRST_PAUSE, _LONGEST_PAUSE))
        self._reopen("opening", 0)

    def set_aside(self, kind: str, reason: str) -> None:
        """Count a fault of this kind, close the tier, and open it again after a pause."""
        if self.state in ("opening", "ready"):
            pause = self._breaker.trip()
            self._stats.fault(kind, f"the disk tier is set aside for {pause:g} s: {reason}")
            self.summary = f"set aside: {reason}"
            self._reopen("aside", pause)

    def worked(self) -> None:
        """Note that a write has succeeded, so that the next pause is a short one."""
        self._breaker.worked()

    def turn_off(self) -> None:
        """Close the tier until a restart. What it has stored stays."""
        self._reopen("off", 0)

    def wipe(self) -> list[Future[Any]]:
        """Erase the engine's shard and the idle ones. They are gone when the futures are done."""
        if not self._side_files:
            self.turn_off()
            return []
        self.neighbours.stop_reading()
        own = self.shard.wipe(self._tasks.now())
        idle = self._views.leaders.send(Views.remove_idle)
        self._reopen("off" if self.state == "off" else "opening", 0)
        return own.futures + idle.futures

    def room(self) -> int:
        """How many blocks the tier can be offered now.

        A ready tier that has no shard accepts any number and drops them, so that no backlog builds
        up.
        """
        if self.space.is_open:
            return self.space.room()
        return UNBOUNDED if self.state == "ready" else 0

    def places(self, rows: list[int]) -> list[int]:
        """Each row's shard and slot, packed as `SHARD_SHIFT` says. The own shard is preferred."""
        wanted = np.array(rows, np.int64)
        is_own = self._ledger.where.are_in(wanted, DISK)
        own_slots = np.asarray(self._ledger.disk.slot)[wanted]
        elsewhere = self.neighbours.mirrors.locate(wanted)
        places: list[int] = np.where(is_own, own_slots, elsewhere).tolist()
        return places

    def sync(self, deadline: Deadline) -> Task[None]:
        """Save the side files, and make all that was written outlast a loss of power."""
        try:
            if self._side_files and self.space.is_open:
                yield from self._side_files.save(with_policy=True)
            # A drain that is nearly out of time must not make a healthy drive look stalled.
            yield from self.shard.sync(max(deadline.seconds_left, _LEAST_SYNC_SECONDS))
        except RemoteError as error:
            self.set_aside("disk_error", str(error))

    def scrub(self, erasure: Erasure, deadline: Deadline) -> Task[int]:
        """Clear what the ledger has let go of, and what the erasure covers in idle shards.

        Gives the number of blocks that went from idle shards. Raises `RemoteError` or
        `TimeoutError`.
        """
        yield from self._scrub_own_shard(deadline)
        kept = yield from self._views.first.ask_one(Views.survivors, erasure)
        if not kept:
            return 0
        # Only the first rank has a journal, so readers hear of the change before any rank makes it.
        counts = yield from self._views.first.ask(Views.keep_only, erasure, kept)
        counts += yield from self._views.other_leaders.ask(Views.keep_only, erasure, kept)
        return max(counts)

    def _scrub_own_shard(self, deadline: Deadline) -> Task[None]:
        scrubbed: Future[None] | None = None
        while scrubbed is None or not scrubbed.done():
            if deadline.has_passed:
                raise TimeoutError(f"the disk tier is {self.state} ({self.summary})")
            # The wait is made first, so that a change while the workers are asked is not missed.
            next_change = self.changed.wait()
            if self.space.is_open:
                scrubbed = scrubbed or self.space.scrub()
            elif self.state in ("ready", "off"):
                is_claimed = yield from self.shard.is_claimed()
                if not is_claimed:  # The engine has no shard, or it has become an idle one.
                    return
            yield Wait(next_change.futures, deadline.seconds_left)

    def _reopen(self, state: SinkState, delay: float) -> None:
        """End this generation and its tasks. Unless the state is "off", open after the delay."""
        self.state = state
        self.generation += 1
        self.space.close()
        self._tasks.start(self._vacate())
        self._start(self._let_go() if state == "off" else self._open(delay))
        self.changed.notify()

    def _start(self, task: Task[None]) -> None:
        self._tasks.start(self._guard(self.generation, task))

    def _guard(self, generation: int, task: Task[None]) -> Task[None]:
        """Run a task for as long as its generation lasts, and turn its faults into a pause."""
        try:
            for wait in task:
                yield wait
                if self.generation != generation:
                    task.close()
        except RemoteError as error:
            self.set_aside("disk_stalled" if error.kind == "stalled" else "disk_error", str(error))
        except Exception as bug:  # Otherwise the tier would stay opening, or growing, for ever.
            self.set_aside("internal", repr(bug))

    def _vacate(self) -> Task[None]:
        """Take all disk blocks out of the ledger. A large tier goes in pieces, to stall no step."""
        ledger = self._ledger
        unfinished_restore = self.shard.abandon_restore()
        self.vacating += 1
        withdrawn = []
        if ledger.disk.slots.used > _ROWS_AT_ONCE or self.neighbours.mirrors.by_shard:
            for rows in ledger.where.all_in_pieces(DISK, _WITHDRAWN_AT_ONCE):
                ledger.disk.withdraw(rows)
                withdrawn.append(rows)
                yield Wait(seconds=0)
        elif ledger.disk.slots.used:
            ledger.clear(DISK)
        yield from in_steps(unfinished_restore)
        yield from in_steps(self.neighbours.forget())
        self.vacating -= 1
        for rows in withdrawn:
            for at in range(0, len(rows), _ROWS_AT_ONCE):
                ledger.disk.finish_withdrawal(rows[at : at + _ROWS_AT_ONCE].tolist())
                yield Wait(seconds=0)

    def _until_empty(self) -> Task[None]:
        """Wait until the last generation's blocks have left the ledger, and its I/O has ended.

        A write that is still under way could land in a slot after the shard had been read back or
        given up.
        """
        slots = self._ledger.disk.slots
        yield from self._tasks.changed.until(lambda: not self.vacating and not slots.used)

    def _let_go(self) -> Task[None]:
        """Make the shard idle, so that other engines and `kvtier purge` can see to it."""
        yield from self._until_empty()
        yield from self.neighbours.close_files()
        yield from self.shard.release()
        self.changed.notify()

    def _open(self, delay: float) -> Task[None]:
        yield Wait(seconds=delay)
        yield from self._until_empty()
        started = self._tasks.now()
        self.state = "opening"
        self.shard.forget_places()
        yield from self.neighbours.close_files()
        if self._side_files:
            yield from self._open_shard(self._side_files)
        yield from self.neighbours.catch_up()
        yield from self._sum_up(self._tasks.now() - started)
        self.state = "ready"
        self.changed.notify()
        self._start(self.neighbours.follow())
        while self._side_files and not self.space.is_open:
            # Nothing tells when another process has made room on the drive.
            yield Wait(seconds=FULL_SECONDS)
            yield from self._open_shard(self._side_files)

    def _open_shard(self, side_files: SideFileWriter) -> Task[None]:
        """Claim and read a shard. `space` stays closed if there is no room even for a folder."""
        try:
            yield from self.shard.claim(self.generation)
        except RemoteError as error:
            if error.kind != "full":
                raise
            self.space.shortage.note_full(str(error))
            yield from self.shard.release()
        else:
            self._start(self.shard.keep_claim())
            yield from side_files.begin()
            yield from self.shard.restore()
            yield from self.space.open()
            self._start(self.space.run())
            self._start(side_files.run())
        self.changed.notify()

    def _sum_up(self, seconds: float) -> Task[None]:
        """Say what was found, in the summary and in the log."""
        shared = self.neighbours.mirrors.blocks
        blocks = self._ledger.disk.slots.used + shared
        self.summary = f"found {blocks} blocks in {seconds:.1f} s"
        if shared:
            self.summary += f", {shared} of them in other engines' shards"
        if not blocks and self.generation == 1:
            differences = yield from self.shard.why_cold()
            if differences:
                self.summary += f"; other data there differs in {differences}"
        shard = f"shard {self.shard.number}" if self.space.is_open else "no shard of its own"
        log.info("kvtier: the disk tier is open (%s): %s", shard, self.summary)
