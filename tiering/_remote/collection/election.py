"""Chooses the one engine that runs a bucket's collector, by a lease that it keeps rewriting.

The last write of the lease wins. An engine that takes it waits a moment and reads it back, and its
holder reads it before each renewal. So two engines can both think that they hold it, but only until
their next look.
"""

import math
from enum import Enum
from functools import partial

import msgspec

from ..._runtime.runtime import Runtime
from ..._runtime.stats import Stats
from ..._runtime.tasks import TaskLoop
from ..._runtime.waiting import Condition, Task, Wait
from ..blocking import BucketThreads
from ..errors import BucketError
from .encoding import read_file, write_file

_PATH = "lease"
LOOK_SECONDS = 3.0
LEASE_SECONDS = 12.0
_READER_LOOK_SECONDS = 30.0
# A script that ends sooner than this, and has had room enough, starts no process.
_STAND_AFTER_SECONDS = 5.0
# A rival that has also found the lease free has written it within this many round trips.
_SETTLING_ROUND_TRIPS = 4
_LEAST_SETTLING_SECONDS = 0.05


class News(msgspec.Struct, array_like=True):
    """What the collectors have to tell every engine. Each takes it over from the one before."""

    size: int = 0
    held: int = 0
    evicted: int = 0  # The bytes that all collectors have evicted.
    swept: dict[str, float] = {}  # By fingerprint: no chain from before this time is left.


class CollectorLease(msgspec.Struct, array_like=True, frozen=True):
    machine: str
    holder: str  # Its `Runtime.name`.
    renewed_at: float
    news: News


class Role(Enum):
    FOLLOWER = "another engine holds the lease, or that is not known yet"
    HOLDER = "this engine holds the lease"
    UNLED = "no other engine holds the lease, and this one cannot"


class Election:
    """An engine's view of the lease. The manager's lock guards it."""

    def __init__(
        self,
        threads: BucketThreads,
        may_stand: bool,
        runtime: Runtime,
        tasks: TaskLoop,
        stats: Stats,
    ) -> None:
        """To *stand* is to try to take the lease. Without `may_stand`, the engine only reads it."""
        self.role = Role.FOLLOWER
        self.role_changed = Condition()
        self.news = News()  # While this engine holds the lease, it changes this.
        self.evicted = 0  # The bytes that have been evicted since this engine's first look.
        self._threads = threads
        self._runtime = runtime
        self._tasks = tasks
        self._stats = stats
        self._may_stand = may_stand
        self._stands_from = tasks.now() + _STAND_AFTER_SECONDS
        self._abstains_until = 0.0
        self._seen: tuple[CollectorLease | None, float] | None = None  # The lease, and since when.
        self._is_hurried = False
        self._hurried = Condition()
        tasks.keep_running(self._run)

    def stand(self) -> None:
        """End the wait that follows start-up, as the bucket needs a collector now.

        The engine then takes the lease if it is free.
        """
        if self._tasks.now() < self._stands_from:
            self._stands_from = -math.inf
            self.hurry()

    def hurry(self) -> None:
        """Look at the lease at once. If this engine holds it, that also publishes `news`."""
        self._is_hurried = True
        self._hurried.notify()

    def abstain(self, seconds: float) -> None:
        """Let the lease run out, because this engine's collector does not work."""
        self._abstains_until = self._tasks.now() + seconds
        if self.role is Role.HOLDER:
            self._enter(Role.UNLED)

    def add_evicted(self, size: int) -> None:
        self.news.evicted += size
        self.evicted += size

    def _run(self) -> Task[None]:
        seconds = LOOK_SECONDS if self._may_stand else _READER_LOOK_SECONDS
        while True:
            self._is_hurried = False
            next_look = self._tasks.deadline(seconds)
            try:
                yield from self._look()
            except BucketError as error:
                self._stats.fault("remote", f"the collector's lease cannot be kept: {error}")
            # The lease is polled, because its holder cannot tell this process.
            yield from self._hurried.until(lambda: self._is_hurried, next_look)

    def _look(self) -> Task[None]:
        began = self._tasks.now()
        lease = yield from self._read()
        if self._is_anothers(lease):
            self._enter(Role.FOLLOWER)
        elif self.role is Role.HOLDER:
            yield from self._write()
        elif self._may_stand and began >= max(self._stands_from, self._abstains_until):
            yield from self._take(began)

    def _take(self, began: float) -> Task[None]:
        try:
            yield from self._write()
        except BucketError:
            self._enter(Role.UNLED)
            raise
        # The time since `began` covers two round trips: the read and the write.
        settling = _SETTLING_ROUND_TRIPS * (self._tasks.now() - began) / 2
        yield Wait(seconds=min(max(settling, _LEAST_SETTLING_SECONDS), LOOK_SECONDS))
        lease = yield from self._read()
        self._enter(Role.FOLLOWER if self._is_anothers(lease) else Role.HOLDER)

    def _read(self) -> Task[CollectorLease | None]:
        lease = yield from self._threads.run(partial(read_file, path=_PATH, kind=CollectorLease))
        if lease and lease.holder != self._runtime.name:
            if self._seen:
                self.evicted += max(lease.news.evicted - self.news.evicted, 0)
            self.news = lease.news
        if not self._seen or lease != self._seen[0]:
            self._seen = lease, self._tasks.now()
        return lease

    def _write(self) -> Task[None]:
        runtime = self._runtime
        news = msgspec.structs.replace(self.news, swept=dict(self.news.swept))
        lease = CollectorLease(runtime.machine, runtime.name, self._tasks.now(), news)
        yield from self._threads.run(partial(write_file, path=_PATH, value=lease))

    def _is_anothers(self, lease: CollectorLease | None) -> bool:
        """Whether a live engine other than this one holds the lease that has just been read."""
        if lease is None or lease.holder == self._runtime.name:
            return False
        assert self._seen is not None
        # `_seen` has when this engine first read this renewal, by its own clock. Taking the earlier
        # time keeps a holder whose clock is ahead from prolonging its lease.
        renewed_at = min(lease.renewed_at, self._seen[1])
        has_run_out = self._tasks.now() > renewed_at + LEASE_SECONDS
        return not has_run_out and not self._runtime.has_ended(lease.machine, lease.holder)

    def _enter(self, role: Role) -> None:
        if role is not self.role:
            self.role = role
            self.role_changed.notify()
