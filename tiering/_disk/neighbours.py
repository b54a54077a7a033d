"""Follows the other shards of this fingerprint: what they hold, and which have no writer.

A *survey* is the periodic look at those shards' locks and journals. A *scan* reads one shard's
whole index. A *mirror* is what this engine then knows of that shard (`mirrors.py`).
"""

from collections.abc import Callable, Iterator
from functools import partial

from .._runtime.rpc import RemoteError
from .._runtime.stats import Stats
from .._runtime.tasks import TaskLoop, in_steps
from .._runtime.waiting import Task, Wait
from . import reclaim
from .mirrors import Mirrors
from .ranks import Ranks
from .readback import ReadBack
from .records import Restored
from .settings import DiskSettings
from .views import Seen, Views

# Another engine's changes show only in its files, so a survey polls them this often.
SURVEY_SECONDS = 2.0
_PAUSE_AFTER_A_FAULT = 30.0
# After a scan, a shard is not scanned again for this many times as long as the scan took.
_PAUSE_FOR_A_SCAN = 4


class Neighbours:
    """The other shards as of the last survey, in the scheduler's process."""

    def __init__(
        self,
        mirrors: Mirrors,
        tasks: TaskLoop,
        stats: Stats,
        views: Ranks[Views],
        read_back: ReadBack,
        settings: DiskSettings,
    ) -> None:
        self.mirrors = mirrors
        self.idle: dict[int, int] = {}  # The bytes of each shard that this engine may evict from.
        self.spare = 0  # The bytes that the other writers leave of their budgets.
        self._now = tasks.now
        self._stats = stats
        self._views = views
        self._read_back = read_back
        self._settings = settings
        self._may_read = True
        self._idle_since: dict[int, float] = {}
        self._next_scan: dict[int, float] = {}
        self._watched: list[int] = []

    def follow(self) -> Task[None]:
        while True:
            yield Wait(seconds=SURVEY_SECONDS)
            yield from self.catch_up()

    def catch_up(self) -> Task[None]:
        """Bring the mirrors up to date, and find out which shards are idle."""
        try:
            yield from self._survey()
        except RemoteError as error:
            self.note_fault(error)
            yield from self.close_files()

    def close_files(self) -> Task[None]:
        """Have the workers close the other shards' files, until the next survey."""
        yield from self._views.all.ask(Views.watch, [])

    def stop_reading(self) -> None:
        """Never serve another shard again. After a reset, their blocks may be of other weights."""
        self._may_read = False

    def leave_alone(self, shard: int) -> None:
        """Evict no more from this shard, unless a later survey finds it idle."""
        self.idle.pop(shard, None)

    def note_fault(self, error: RemoteError) -> None:
        """Count a fault in another shard, which costs only that shard's blocks.

        If a worker has stalled, the error is raised again, so that the whole tier is set aside.
        """
        if error.kind == "stalled":
            raise error
        self._stats.fault("disk_error", f"another shard cannot be used: {error}")

    def measure(self) -> Task[dict[int, int]]:
        """Give the bytes of each other shard over all ranks, and update the sizes in `idle`.

        Each rank also opens the shards that the last survey found, and closes any others.
        """
        shards = self._watched
        sizes = dict.fromkeys(shards, 0)
        if shards:
            by_rank = yield from self._views.all.ask(Views.watch, shards)
            for rank in self._views.leader_ranks:
                for shard, size in zip(shards, by_rank[rank], strict=True):
                    sizes[shard] += size
        self.idle = {shard: sizes[shard] for shard in self.idle if sizes.get(shard)}
        return sizes

    def forget(self) -> Iterator[None]:
        """Drop all mirrors. It yields between short steps."""
        self.idle = {}
        self._next_scan = {}
        for shard in list(self.mirrors.by_shard):
            yield from self.mirrors.drop(shard)

    def _survey(self) -> Task[None]:
        seen = yield from self._views.first.ask_one(Views.survey)
        had_neighbours = bool(self._watched)
        self._watched = [each.shard for each in seen]
        if had_neighbours and not seen:
            yield from self.close_files()
        self._note_writers(seen)
        sizes = yield from self.measure()
        outdated = yield from self._update_mirrors([each for each in seen if self._is_wanted(each)])
        grace_began = self._now() - reclaim.GRACE_SECONDS
        idle = {
            shard: sizes[shard]
            for shard, since in self._idle_since.items()
            if since <= grace_began and shard not in outdated
        }
        if self._settings.writes_disk:
            for shard, mirror in list(self.mirrors.by_shard.items()):
                if mirror.is_idle != (shard in idle):
                    yield from in_steps(self.mirrors.set_idle(mirror, shard in idle))
        # A shard that was idle before may have been cut and measured again during this survey.
        self.idle = {shard: self.idle.get(shard, size) for shard, size in idle.items()}

    def _note_writers(self, seen: list[Seen]) -> None:
        idle_since = {}
        for each in seen:
            if not each.has_writer:
                idle_since[each.shard] = self._idle_since.get(each.shard, self._now())
            elif each.shard in self._idle_since:  # A new writer's shard may be scanned at once.
                self._next_scan.pop(each.shard, None)
        self._idle_since = idle_since
        self.idle = {shard: size for shard, size in self.idle.items() if shard in idle_since}
        self.spare = sum(each.spare for each in seen)

    def _is_wanted(self, seen: Seen) -> bool:
        """Whether the shard is to have a mirror."""
        # An engine that only writes still has to know what an idle shard's blocks are worth.
        is_useful = self._settings.reads_disk or not seen.has_writer
        return self._may_read and seen.is_readable and is_useful

    def _update_mirrors(self, wanted: list[Seen]) -> Task[set[int]]:
        """Mirror just these shards. Gives those whose mirror is still out of date."""
        for shard in sorted(self.mirrors.by_shard.keys() - {each.shard for each in wanted}):
            yield from in_steps(self.mirrors.drop(shard))
        outdated = set()
        for each in wanted:
            try:
                is_current = yield from self._update_mirror(each)
            except RemoteError as error:
                self.note_fault(error)
                self._next_scan[each.shard] = self._now() + _PAUSE_AFTER_A_FAULT
                yield from in_steps(self.mirrors.drop(each.shard))
                is_current = False
            if not is_current:
                outdated.add(each.shard)
        return outdated

    def _update_mirror(self, seen: Seen) -> Task[bool]:
        """Read what has changed in a shard. False if it needs a scan, and had one too lately."""
        shard = seen.shard
        if seen.needs_scan or shard not in self.mirrors.by_shard:
            if self._now() < self._next_scan.get(shard, 0.0):
                return False
            yield from self._scan(shard)
        elif seen.has_news:
            yield from self._read(shard, Views.news)
        return True

    def _scan(self, shard: int) -> Task[None]:
        began = self._now()
        mirror = self.mirrors.of(shard)
        self.leave_alone(shard)
        if mirror.is_idle:
            yield from in_steps(self.mirrors.set_idle(mirror, False))
        found = yield from self._views.first.ask_one(Views.scan_other, shard)
        self.mirrors.begin_scan(mirror, found.last_slot, found.last_link)
        yield from self._read(shard, Views.restore_other)
        yield from in_steps(self.mirrors.end_scan(mirror))
        ended = self._now()
        self._next_scan[shard] = ended + _PAUSE_FOR_A_SCAN * (ended - began)

    def _read(self, shard: int, next_batch: Callable[[Views, int], Restored | None]) -> Task[None]:
        views = self._views
        return self._read_back.run(
            fetch=lambda: views.first.send(next_batch, shard),
            confirm=lambda records: views.other_leaders.ask(Views.confirm_other, shard, records),
            enter=partial(self.mirrors.add, self.mirrors.of(shard)),
        )
