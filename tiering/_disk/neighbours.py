"""Follows the other shards of this fingerprint: what they hold, and which have no writer."""

from collections.abc import Iterator
from functools import partial

from .._runtime.rpc import RemoteError
from .._runtime.tasks import ask, in_steps
from .._runtime.waiting import Task, Wait
from .._scheduler.tier import TierParts
from . import leftovers
from .mirrors import Mirrors
from .readback import SCAN_SECONDS, ReadBack, call
from .scan import Found
from .settings import DiskSettings
from .views import Seen

SURVEY_SECONDS = 2.0
_PAUSE_AFTER_A_FAULT = 30.0
_PAUSE_FOR_A_SCAN = 4  # Times its duration, before the same shard is read whole again.


class Neighbours:
    """The other shards as of the last survey. `DiskLifecycle`'s tasks own it."""

    def __init__(self, core: TierParts, settings: DiskSettings, read_back: ReadBack) -> None:
        self._settings = settings
        self.mirrors = Mirrors(core.ledger)
        self.may_read = True
        self.idle: dict[int, int] = {}  # The bytes of each shard that this engine may evict from.
        self.spare = 0  # The bytes that the other writers leave of their budgets.
        self._core = core
        self._read_back = read_back
        self._idle_since: dict[int, float] = {}
        self._next_scan: dict[int, float] = {}
        self._watched: list[int] = []

    def follow(self) -> Task[None]:
        while True:
            yield Wait(seconds=SURVEY_SECONDS)
            yield from self.catch_up()

    def catch_up(self) -> Task[None]:
        try:
            yield from self._survey()
        except RemoteError as error:
            self.note_fault(error)
            yield from call(self._core.workers.connections, "watch", [])

    def note_fault(self, error: RemoteError) -> None:
        """A fault in another engine's shard costs its blocks, and not this engine's."""
        if error.kind == "stalled":
            raise error
        self._core.stats.fault("disk_error", f"another shard cannot be used: {error}")

    def measure(self) -> Task[dict[int, int]]:
        """The bytes of each shard. It also brings the other ranks' open files up to date."""
        workers = self._core.workers
        shards = self._watched
        sizes = yield from call(workers.connections if shards else (), "watch", shards)
        own = [each for each, worker in zip(sizes, workers.all, strict=False) if not worker.replica]
        found = dict(zip(shards, map(sum, zip(*own, strict=True)), strict=True))
        self.idle = {shard: size for shard in self.idle if (size := found.get(shard))}
        return found

    def forget(self) -> Iterator[None]:
        self.idle = {}
        self._next_scan = {}
        for shard in list(self.mirrors.by_shard):
            yield from self.mirrors.drop(shard)

    def _survey(self) -> Task[None]:
        core = self._core
        first = self._core.workers.leaders[:1]
        (seen,) = yield from ask(first, "survey", seconds=SCAN_SECONDS, returns=list[Seen])
        before = self._watched
        self._watched = [each.shard for each in seen]
        if before and not seen:
            yield from call(core.workers.connections, "watch", [])
        for each in seen:
            if each.has_writer and each.shard in self._idle_since:  # It has started again.
                self._next_scan.pop(each.shard, None)
        self._idle_since = {
            each.shard: self._idle_since.get(each.shard, core.tasks.now())
            for each in seen
            if not each.has_writer
        }
        self.idle = {shard: size for shard, size in self.idle.items() if shard in self._idle_since}
        self.spare = sum(each.spare for each in seen)
        sizes = yield from self.measure()
        wanted = [each for each in seen if self._is_wanted(each)]
        for shard in sorted(self.mirrors.by_shard.keys() - {each.shard for each in wanted}):
            yield from in_steps(self.mirrors.drop(shard))
        unread = set[int]()
        for each in wanted:
            try:
                unread.update(() if (yield from self._read(each)) else (each.shard,))
            except RemoteError as error:
                self.note_fault(error)
                self._next_scan[each.shard] = core.tasks.now() + _PAUSE_AFTER_A_FAULT
                unread.add(each.shard)
                yield from in_steps(self.mirrors.drop(each.shard))
        latest = core.tasks.now() - leftovers.GRACE_SECONDS
        due = (shard for shard, since in self._idle_since.items() if since <= latest)
        idle = {shard: sizes[shard] for shard in due if shard not in unread}
        for shard, mirror in list(self.mirrors.by_shard.items()):
            if mirror.is_idle != (shard in idle) and self._settings.writes_disk:
                yield from in_steps(self.mirrors.set_idle(mirror, shard in idle))
        self.idle = idle | {shard: size for shard, size in self.idle.items() if shard in idle}

    def _is_wanted(self, seen: Seen) -> bool:
        """An engine that only writes still has to know what an idle shard's blocks are worth."""
        useful = self._settings.reads_disk or not seen.has_writer
        return self.may_read and seen.is_readable and useful

    def _read(self, seen: Seen) -> Task[bool]:
        """False if the shard's mirror is still out of date."""
        core = self._core
        shard = seen.shard
        began = self._core.tasks.now()
        needs_scan = seen.needs_scan or shard not in self.mirrors.by_shard
        if needs_scan and began < self._next_scan.get(shard, 0.0):
            return False
        enter = partial(self.mirrors.add, mirror := self.mirrors.of(shard))
        if needs_scan:
            self.idle.pop(shard, None)
            if mirror.is_idle:
                yield from in_steps(self.mirrors.set_idle(mirror, False))
            first = core.workers.leaders[:1]
            (found,) = yield from ask(
                first, "scan_other", shard, seconds=SCAN_SECONDS, returns=Found
            )
            self.mirrors.begin_scan(mirror, found.last_slot, found.last_link)
            yield from self._read_back.run(enter, "restore_other", "confirm_other", shard)
            yield from in_steps(self.mirrors.end_scan(mirror))
            self._next_scan[shard] = core.tasks.now() + _PAUSE_FOR_A_SCAN * (
                core.tasks.now() - began
            )
        elif seen.has_news:
            yield from self._read_back.run(enter, "news", "confirm_other", shard)
        return True
