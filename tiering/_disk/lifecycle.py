"""The disk tier's life: opened, restored, grown, set aside after a fault, and tried again."""

from concurrent.futures import Future
from functools import partial
from typing import Any

from .._interfaces import SinkState
from .._ledger.extras import are_sound
from .._ledger.table import DISK
from .._runtime.rpc import RemoteError
from .._runtime.runtime import ThreadPool
from .._runtime.stats import Fault, log
from .._runtime.tasks import Signal, Task, Wait, ask, in_steps, replies
from .._scheduler.core import Core, Vet
from .budget import DiskBudget
from .links import Links
from .restore import Restorer
from .scan import Found, Restored

FIRST_PAUSE, _LONGEST_PAUSE = 5.0, 300.0
_CALL_SECONDS, _SCAN_SECONDS = 60.0, 1800.0
_MOST_SHARDS = 1024
_ROWS_AT_ONCE = 256
_GROWTH_BYTES = 256 << 20
_UNBOUNDED = (1 << 31) - 2
_ask = partial(ask, seconds=_CALL_SECONDS)


class DiskLifecycle:
    """The disk tier's state, in the scheduler's process. The manager's lock guards it."""

    def __init__(self, core: Core, budget: DiskBudget, vetting: ThreadPool) -> None:
        settings, ledger = core.settings, core.ledger
        self.state: SinkState = "opening"
        self.generation = 0  # It rises each time that the files close.
        self.changed = Signal()  # It opened, or grew.
        self.vacating = 0  # While it is not 0, the ledger has disk blocks that must not be served.
        self.summary = "still being read"
        drives = len(settings.disk_path)
        self.capacity = budget.slots * drives if settings.writes_disk else _UNBOUNDED
        self.links = Links(ledger, budget.links * drives)
        self._core, self._vetting = core, vetting
        self._shard = 0
        self._must_wipe = False
        self._restorer: Restorer | None = None
        self._pause = FIRST_PAUSE
        self._growing = False
        self._full_until = 0.0
        ledger.disk.on_vacate = self.links.detach
        self._reopen("opening", 0)

    def set_aside(self, kind: Fault, reason: str) -> None:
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
        """Drop the shard for good. It is gone from the drive when the results are done."""
        if not self._core.settings.writes_disk:
            self.turn_off()
            return []
        self._must_wipe = True
        wiped = [leader.call("wipe") for leader in self._core.workers.leaders]
        self._reopen("off" if self.state == "off" else "opening", 0)
        return wiped

    def room(self) -> int:
        """The blocks that can be written now. None is evicted while the files can still grow."""
        slots, now = self._core.ledger.disk.slots, self._core.now()
        if self.state != "ready":
            return 0
        if slots.limit >= self.capacity or now < self._full_until:
            return _UNBOUNDED
        if slots.limit - slots.used <= self._growth() // 2 and not self._growing:
            self._growing = True
            grow = self._grow(slots.limit + self._growth())
            self._core.tasks.start(self._guard(self.generation, grow))
        return slots.limit - slots.used

    def _reopen(self, state: SinkState, delay: float) -> None:
        self.state = state
        self.generation += 1
        self._core.tasks.start(self._vacate())
        if state != "off":
            self._core.tasks.start(self._guard(self.generation, self._open(delay)))
        self.changed.ring()

    def _vacate(self) -> Task[None]:
        """Empty a large tier in pieces, or a fault of the disk would stall the engine."""
        ledger, restorer, self._restorer = self._core.ledger, self._restorer, None
        self.vacating += 1
        withdrawn = []
        if ledger.disk.slots.used > _ROWS_AT_ONCE:
            for rows in ledger.blocks.where_in_pieces(ledger.states.tiers, DISK, 1 << 16):
                ledger.disk.withdraw(rows)
                withdrawn.append(rows)
                yield Wait(seconds=0)
        elif ledger.disk.slots.used:
            ledger.clear(DISK)
        yield from in_steps(restorer.close() if restorer else ())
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

    def _open(self, delay: float) -> Task[None]:
        yield Wait(seconds=delay)
        # A slot with a write still under way must not be taken for empty, or for whole.
        while self.vacating or self._core.ledger.disk.slots.used:
            yield Wait(seconds=0.25)
        self.state, workers = "opening", self._core.workers
        slots = self._core.ledger.disk.slots
        slots.start_over()  # The files may be shorter now than the slots that were handed out.
        if self._core.settings.writes_disk:
            slots.limit = yield from self._claim()
            self._must_wipe = False
            replicas = [worker.connection for worker in workers.all if worker.replica]
            yield from _ask(replicas, "view", [self._shard], self.generation)
            yield from self._grow(slots.limit or self._growth())
        else:
            (shards,) = yield from _ask(workers.leaders[:1], "shards")
            yield from _ask(workers.connections, "view", shards, self.generation)
            slots.limit = _UNBOUNDED
        yield from self._restore()
        self.state = "ready"
        self.changed.ring()

    def _claim(self) -> Task[int]:
        first, *others = self._core.workers.leaders
        for shard in dict.fromkeys((self._shard, *range(_MOST_SHARDS))):
            # Rank 0 goes first, so that two engines do not each get half of a shard.
            terms = shard, self.generation, self._must_wipe
            sizes = yield from _ask([first], "claim", *terms)
            if None not in sizes:
                sizes += yield from _ask(others, "claim", *terms)
            if None not in sizes:
                self._shard = shard
                return int(max(sizes))
        raise RemoteError(f"all {_MOST_SHARDS} shards are taken")

    def _growth(self) -> int:
        drives = len(self._core.settings.disk_path)
        step = min(_GROWTH_BYTES // self._core.workers.slot_bytes, self.capacity // drives // 8)
        return max(step, 2) * drives

    def _grow(self, limit: int) -> Task[None]:
        slots, limit = self._core.ledger.disk.slots, min(limit, self.capacity)
        try:
            yield from _ask(self._core.workers.leaders, "grow", limit)
            slots.limit, self._full_until = limit, 0.0
        except RemoteError as error:
            if error.kind == "stalled" or not slots.limit:
                raise
            self._full_until = self._core.now() + _CALL_SECONDS
            message = f"the disk tier cannot grow past {slots.limit} blocks: {error}"
            self._core.stats.fault("disk_full", message)
        self._growing = False
        self.changed.ring()

    def _restore(self) -> Task[None]:
        started, leaders = self._core.now(), self._core.workers.leaders
        scans = yield from ask(leaders, "scan", seconds=_SCAN_SECONDS, returns=Found)
        if damaged := sum(scan.damaged for scan in scans):
            self._core.stats.fault("checksum", f"{damaged} index entries are damaged", damaged)
        self._restorer = restorer = Restorer(self._core.ledger, self.links, scans[0])
        yield from self._read_back(restorer)
        yield from in_steps(restorer.close())
        self._restorer = None
        yield from _ask(leaders, "forget_scan")
        seconds = self._core.now() - started
        self.summary = f"found {restorer.count} blocks in {seconds:.1f} s"
        if unusable := scans[0].records - restorer.count:
            self._core.stats.dropped("not_restored", unusable)
        if not restorer.count and self.generation == 1:
            (why,) = yield from _ask(leaders[:1], "why_cold")
            self.summary += f"; other data there differs in {why}" if why else ""
        log.info("kvtier: the disk tier is open (shard %d): %s", self._shard, self.summary)

    def _read_back(self, restorer: Restorer) -> Task[None]:
        """The first rank names the records, and each of the others must have them too."""
        first, *others = self._core.workers.leaders
        reply = first.call("restore")
        while batch := (yield from replies([reply], "restore", _SCAN_SECONDS, Restored | None))[0]:
            reply = first.call("restore")  # It is read while this one is entered.
            confirmed = yield from _ask(others, "confirm", batch.records)
            refused = set[bytes]()
            if roots := restorer.roots_with_extras(batch):
                vetted = self._vetting.submit(partial(_refused, self._core.engine.vet, roots))
                yield Wait([vetted])
                refused = vetted.result()
            restorer.add(batch, confirmed, refused)


def _refused(vet: Vet, roots: set[bytes]) -> set[bytes]:
    return {extras for extras in roots if not (are_sound(extras) and vet(extras))}
