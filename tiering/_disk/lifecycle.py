"""The disk tier's life: opened, restored, set aside after a fault, and tried again."""

from concurrent.futures import Future
from typing import Any

import numpy as np

from .._interfaces import SinkState
from .._ledger.origins import Erasure
from .._ledger.table import DISK
from .._runtime.rpc import RemoteError
from .._runtime.stats import log
from .._runtime.tasks import ask, in_steps
from .._runtime.threads import ThreadPool
from .._runtime.waiting import Condition, Deadline, Task, Wait
from .._scheduler.tier import TierParts
from .budget import DiskBudget
from .links import Links
from .neighbours import Neighbours
from .readback import SCAN_SECONDS, ReadBack, call
from .restore import Restorer
from .scan import Found
from .settings import DiskSettings
from .space import FULL_SECONDS, UNBOUNDED, Space
from .upkeep import Upkeep

FIRST_PAUSE = 5.0
_LONGEST_PAUSE = 300.0
_MOST_SHARDS = 1024
_ROWS_AT_ONCE = 256


class DiskLifecycle:
    """The disk tier's state, in the scheduler's process. The manager's lock guards it."""

    def __init__(
        self,
        core: TierParts,
        settings: DiskSettings,
        budget: DiskBudget,
        unmaps: bool,
        helper: ThreadPool,
    ) -> None:
        self._settings = settings
        self.state: SinkState = "opening"
        self.generation = 0  # It rises each time that the files close.
        self.changed = Condition()  # It opened, or grew.
        self.vacating = 0  # While it is not 0, the ledger has disk blocks that must not be served.
        self.summary = "still being read"
        self.links = Links(core.ledger, budget.links * len(self._settings.disk_path))
        self._core = core
        self._read_back = ReadBack(core, helper)
        self.neighbours = Neighbours(core, settings, self._read_back)
        self.upkeep = Upkeep(core, settings, budget, helper)
        self.space = Space(
            core,
            len(settings.disk_path),
            budget,
            unmaps,
            self.links,
            self.neighbours,
            self.upkeep,
            self.changed,
        )
        self._shard = 0
        self._must_wipe = False
        self._reset_at = 0.0
        self._restorer: Restorer | None = None
        self._pause = FIRST_PAUSE
        core.ledger.disk.on_vacate = self.links.detach
        self._reopen("opening", 0)

    def set_aside(self, kind: str, reason: str) -> None:
        if self.state in ("opening", "ready"):
            message = f"the disk tier is set aside for {self._pause:g} s: {reason}"
            self._core.stats.fault(kind, message)
            self.summary = f"set aside: {reason}"
            self._reopen("aside", self._pause)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def worked(self) -> None:
        self._pause = FIRST_PAUSE

    def turn_off(self) -> None:
        self._reopen("off", 0)

    def wipe(self) -> list[Future[Any]]:
        """Drop its own and the idle shards. They are gone for good when the results are done."""
        if not self._settings.writes_disk:
            self.turn_off()
            return []
        self._must_wipe, self._reset_at = True, self._core.tasks.now()
        self.neighbours.may_read = False
        leaders = self._core.workers.leaders
        wiped = [leader.call(method) for leader in leaders for method in ("wipe", "remove_idle")]
        self._reopen("off" if self.state == "off" else "opening", 0)
        return wiped

    def room(self) -> int:
        """The blocks that it takes now. Without a shard it takes all, and refuses them."""
        if self.space.is_open:
            return self.space.room()
        return UNBOUNDED if self.state == "ready" else 0

    def places(self, rows: list[int]) -> list[int]:
        """Where to read each of these: in this engine's shard if it is there."""
        ledger = self._core.ledger
        at = np.array(rows, np.int64)
        own = np.asarray(ledger.states.tiers)[at] & DISK != 0
        slots = np.asarray(ledger.disk.slot)[at]
        places: list[int] = np.where(own, slots, self.neighbours.mirrors.locate(at)).tolist()
        return places

    def scrub(self, erasure: Erasure, deadline: Deadline) -> Task[int]:
        """Clear what the ledger has let go of, and what the erasure covers in idle shards.

        Gives the number of records that went from idle shards. Raises `RemoteError` or
        `TimeoutError`.
        """
        leaders = self._core.workers.leaders
        scrubbed: Future[None] | None = None
        while not (scrubbed and scrubbed.done()):
            if deadline.has_passed:
                raise TimeoutError(f"the disk tier is {self.state} ({self.summary})")
            if self.space.is_open:
                scrubbed = scrubbed or self.space.scrub()
            elif self.state in ("ready", "off") and not (yield from self.identities()):
                break  # It has no shard of its own.
            yield Wait([scrubbed] if scrubbed else (), 0.1)
        (kept,) = yield from ask(leaders[:1], "survivors", erasure, seconds=SCAN_SECONDS)
        if not kept:
            return 0
        return int(max((yield from ask(leaders, "keep_only", kept, seconds=SCAN_SECONDS))))

    def identities(self) -> Task[list[str]]:
        """Of the folders that this engine writes."""
        found = yield from call(self._core.workers.leaders, "identities")
        return [identity for each in found for identity in each]

    def _reopen(self, state: SinkState, delay: float) -> None:
        self.state = state
        self.generation += 1
        self.space.is_open = False
        self._core.tasks.start(self._vacate())
        self._start(self._let_go() if state == "off" else self._open(delay))
        self.changed.notify()

    def _start(self, task: Task[None]) -> None:
        self._core.tasks.start(self._guard(self.generation, task))

    def _vacate(self) -> Task[None]:
        """Empty a large tier in pieces, or a fault of the disk would stall the engine."""
        ledger = self._core.ledger
        restorer = self._restorer
        self._restorer = None
        self.vacating += 1
        withdrawn = []
        if ledger.disk.slots.used > _ROWS_AT_ONCE or self.neighbours.mirrors.by_shard:
            for rows in ledger.blocks.where_in_pieces(ledger.states.tiers, DISK, 1 << 16):
                ledger.disk.withdraw(rows)
                withdrawn.append(rows)
                yield Wait(seconds=0)
        elif ledger.disk.slots.used:
            ledger.clear(DISK)
        yield from in_steps(restorer.close() if restorer else ())
        yield from in_steps(self.neighbours.forget())
        self.vacating -= 1
        for rows in withdrawn:
            for at in range(0, len(rows), _ROWS_AT_ONCE):
                ledger.states.changed(piece := rows[at : at + _ROWS_AT_ONCE].tolist())
                ledger.disk.unpin(piece)
                yield Wait(seconds=0)

    def _guard(self, generation: int, task: Task[None]) -> Task[None]:
        """Run a task for as long as its generation lasts, and turn its faults into a pause."""
        try:
            for wait in task:
                yield wait
                if self.generation != generation:
                    task.close()
        except RemoteError as error:
            self.set_aside("disk_stalled" if error.kind == "stalled" else "disk_error", str(error))
        except Exception as bug:  # Or the tier would be opening, or growing, for ever.
            self.set_aside("internal", repr(bug))

    def _until_empty(self) -> Task[None]:
        """A slot with a write still under way must not be taken for empty, or for whole."""
        while self.vacating or self._core.ledger.disk.slots.used:
            yield Wait(seconds=0.25)

    def _let_go(self) -> Task[None]:
        """The shard becomes idle, so that other engines and `kvtier purge` can see to it."""
        yield from self._until_empty()
        yield from call(self._core.workers.connections, "watch", [])
        yield from call(self._core.workers.connections, "release")

    def _open(self, delay: float) -> Task[None]:
        yield Wait(seconds=delay)
        yield from self._until_empty()
        core = self._core
        started = self._core.tasks.now()
        self.state = "opening"
        for slots in (core.ledger.disk.slots, self.links.slots):
            slots.start_over()  # The files may be shorter now than the slots that were handed out.
        core.ledger.disk.slots.limit = 0
        yield from call(core.workers.connections, "watch", [])
        if self._settings.writes_disk:
            yield from self._open_shard()
        yield from self.neighbours.catch_up()
        yield from self._sum_up(core.tasks.now() - started)
        self.state = "ready"
        self.changed.notify()
        self._start(self.neighbours.follow())
        while self._settings.writes_disk and not self.space.is_open:
            yield Wait(seconds=FULL_SECONDS)
            yield from self._open_shard()

    def _open_shard(self) -> Task[None]:
        """It leaves `space` closed if the drive has no room even for a folder."""
        workers = self._core.workers
        try:
            yield from self._claim()
        except RemoteError as error:
            if error.kind != "full":
                raise
            self.space.note_full(str(error))
            yield from call(workers.connections, "release")
            return
        self._must_wipe = False
        replicas = [worker.connection for worker in workers.all if worker.replica]
        yield from call(replicas, "view", self._shard, self.generation)
        yield from self.upkeep.begin()
        yield from self._restore()
        yield from self.space.open()
        self._start(self.space.run())
        self._start(self.upkeep.run())
        self.changed.notify()

    def _claim(self) -> Task[None]:
        first, *others = self._core.workers.leaders
        for shard in dict.fromkeys((self._shard, *range(_MOST_SHARDS))):
            # Rank 0 goes first, so that two engines do not each get half of a shard.
            terms = shard, self.generation, self._must_wipe, self._reset_at
            if all((yield from call([first], "claim", *terms))) and all(
                (yield from call(others, "claim", *terms))
            ):
                self._shard = shard
                return
        raise RemoteError(f"all {_MOST_SHARDS} shards are taken")

    def _restore(self) -> Task[None]:
        ledger = self._core.ledger
        leaders = self._core.workers.leaders
        scans = yield from ask(leaders, "scan", seconds=SCAN_SECONDS, returns=Found)
        if damaged := sum(scan.damaged for scan in scans):
            self._core.stats.fault("checksum", f"{damaged} index entries are damaged", damaged)
        self._restorer = restorer = Restorer(ledger, self.links, scans[0], self.space.unmaps)
        yield from self._read_back.run(restorer.add, "restore", "confirm")
        yield from in_steps(restorer.close())
        self._restorer = None
        yield from call(leaders, "forget_scan")
        self._core.stats.dropped("not_restored", scans[0].records - restorer.count, is_loss=False)

    def _sum_up(self, seconds: float) -> Task[None]:
        own = self._core.ledger.disk.slots.used
        shared = self.neighbours.mirrors.blocks
        others = f", {shared} of them in other engines' shards" if shared else ""
        self.summary = f"found {own + shared} blocks in {seconds:.1f} s{others}"
        if not own + shared and self.generation == 1:
            (why,) = yield from call(self._core.workers.leaders[:1], "why_cold")
            self.summary += f"; other data there differs in {why}" if why else ""
        shard = f"shard {self._shard}" if self.space.is_open else "no shard of its own"
        log.info("kvtier: the disk tier is open (%s): %s", shard, self.summary)
