"""A writing engine's claims to room in the bucket, and its reports. See `claims.py`."""

import itertools
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from xxhash import xxh32_intdigest

from ..._runtime.retries import Backoff
from ..._runtime.stats import Stats, log
from ..._runtime.tasks import TaskLoop
from ..._runtime.waiting import Condition, Deadline, Task, Wait
from ..blocking import BucketThreads
from ..bucket import Bucket
from ..errors import BucketError
from ..health import BucketHealth
from . import claims, sizes
from .caller import WriterTerms
from .changes import Changes, StoredObject, Times, pack_times
from .claims import Room
from .encoding import write_file
from .use_log import UseLog

CLAIM_SECONDS = 60.0
"""No more room is taken from a claim that is older than this."""
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0
_LONGEST_REPORT_PAUSE = 30.0
# A claim takes at most an equal share of the headroom (`sizes.headroom_of`), divided by this.
_HEADROOM_DIVISOR = 4
# More claims than this make their listing slow, so the collector is hurried to clear them.
_MANY_CLAIMS = 64
_MOST_REPORTED = 4096  # A claim is closed once this many objects have been written under it.


@dataclass(slots=True, eq=False)
class OpenClaim:
    """A claim that has been granted, and has not been replaced by its report."""

    path: str
    size: int  # What was granted, in bytes.
    room: int  # What is left of that. It is 0 once no more writes may start.
    writing: int = 0  # How many objects are under way.
    written: list[StoredObject] = field(default_factory=list)
    times: dict[str, Times] = field(default_factory=dict)
    reported: Future[None] = field(default_factory=Future)


class Writer(NamedTuple):
    """Who makes the claims."""

    terms: WriterTerms
    name: str  # Its `Runtime.name`.
    size: int  # The bucket's size, as far as start-up could tell.
    # True if start-up met an outage, and so could not raise the bucket's size to `remote_size`.
    must_grow: bool


class Allowance:
    """Claims room for uploads a little before they need it. The manager's lock guards it."""

    def __init__(
        self,
        writer: Writer,
        threads: BucketThreads,
        health: BucketHealth,
        hurry_collector: Callable[[], None],
        changed: Condition,
        tasks: TaskLoop,
        stats: Stats,
    ) -> None:
        self.use_log = UseLog(changed)
        self.is_paused = False  # Uploads are waiting, because the bucket has no room.
        self._writer = writer
        self._threads = threads
        self._health = health
        self._hurry_collector = hurry_collector
        self._changed = changed
        self._tasks = tasks
        self._stats = stats
        self._numbers = itertools.count()
        self._claims: list[OpenClaim] = []
        self._waiting: list[int] = []  # The size of each object that waits for room.
        self._ungranted: list[str] = []  # The paths of claims that may have to be deleted.
        self._wanted = 0  # The size of the next claim, if that is to be made ahead of need.
        self._rivals = 0  # About how many other claims there have lately been.
        tasks.keep_running(self._keep_claiming)
        tasks.keep_running(self._keep_reporting_uses)

    @property
    def size(self) -> int:
        """The bucket's size, as this engine last read it."""
        return self._writer.size

    def take(self, size: int, is_wanted: Callable[[], bool]) -> Task[OpenClaim | None]:
        """Wait for room for an object of `size` bytes, and give the claim that the room is from.

        The result is None if `is_wanted` turns false first. Otherwise `end` must follow.
        """
        if not self._claim_for(size):
            self._waiting.append(size)
            self._changed.notify()
            try:
                yield from self._changed.until(lambda: self._claim_for(size) or not is_wanted())
            finally:
                self._waiting.remove(size)
        claim = self._claim_for(size)
        if claim is None:
            return None
        claim.room -= size
        claim.writing += 1
        if claim.room < size or len(claim.written) >= _MOST_REPORTED:
            claim.room = 0
        # When the newest claim falls below half of its room, ask ahead for one twice its size.
        if claim is self._claims[-1] and claim.room < claim.size // 2 <= claim.room + size:
            self._wanted = 2 * claim.size
            self._changed.notify()
        return claim

    def end(self, claim: OpenClaim, written: StoredObject | None, times: Times) -> None:
        """End the write that `take` gave room for, and add its object to the claim's report.

        `written` is None only if no part of the object can have reached the bucket.
        """
        claim.writing -= 1
        if written:
            claim.written.append(written)
            claim.times[written.stem] = times
        self._changed.notify()

    def report(self, deadline: Deadline) -> Task[None]:
        """Give back the unused room, and report all that has been written and used.

        If that fails, no block is lost. The collector only has to find the objects by a survey.
        """
        self._wanted = 0
        reports = [claim.reported for claim in self._claims]
        self._close_claims()
        yield Wait([*reports, self._tasks.submit(self._report_uses())], deadline.seconds_left)

    def _claim_for(self, size: int) -> OpenClaim | None:
        return next((claim for claim in self._claims if claim.room >= size), None)

    def _close_claims(self) -> None:
        for claim in self._claims:
            claim.room = 0
        self._changed.notify()

    def _is_short(self) -> bool:
        """Whether an object is waiting that fits no claim."""
        return bool(self._waiting) and not self._claim_for(max(self._waiting))

    def _keep_claiming(self) -> Task[None]:
        def needs_claim() -> bool:
            return self._health.state == "ready" and (self._wanted > 0 or self._is_short())

        backoff = Backoff(_FIRST_PAUSE, _LONGEST_PAUSE)
        # Writers whose claims have crowded each other out must not try again together.
        spread = 0.5 + xxh32_intdigest(self._writer.name.encode()) / 2**32
        while True:
            if not needs_claim():
                self.is_paused = False
                backoff.reset()
                yield from self._changed.until(needs_claim)
            try:
                is_granted = yield from self._claim()
            except BucketError as error:
                self._health.writes.failed(f"no room could be claimed: {error}")
            else:
                if is_granted or not self._is_short():
                    self.is_paused = False
                    backoff.reset()
                    continue
                if not self.is_paused:
                    self._stats.count("remote_pauses")
                self.is_paused = True
                self._close_claims()
            # The retry is timed, because the collector cannot tell this process of new room.
            yield Wait(seconds=spread * backoff.take())

    def _claim(self) -> Task[bool]:
        """Make one claim, and tell whether it has been granted."""
        wanted = self._wanted
        self._wanted = 0
        yield from self._withdraw_ungranted()
        yield from self._learn_size()
        size = self.size
        least = max(self._waiting, default=1)
        if self.is_paused and not (yield from self._has_room_again(least)):
            return False
        share = sizes.headroom_of(size) // (_HEADROOM_DIVISOR * (self._rivals + 1))
        amount = max(min(max(wanted, 2 * sum(self._waiting)), share), least)
        path = self._new_path(amount)
        expiry = self._tasks.deadline(CLAIM_SECONDS)

        def put_and_count(bucket: Bucket) -> Room:
            bucket.write(path, b"")
            return claims.read_room(bucket, size, path)

        self._ungranted.append(path)
        room = yield from self._threads.run(put_and_count)
        self._note(room, amount)
        if not room.fits(least, size):
            yield from self._withdraw_ungranted()
            return False
        self._ungranted.clear()
        granted = max(min(amount, room.free), least)
        claim = OpenClaim(path, granted, granted)
        self._claims.append(claim)
        self._tasks.start(self._settle(claim, expiry))
        self._changed.notify()
        return True

    def _withdraw_ungranted(self) -> Task[None]:
        if paths := self._ungranted:
            yield from self._threads.run(lambda bucket: bucket.delete(paths))
            self._ungranted = []

    def _has_room_again(self, least: int) -> Task[bool]:
        """Whether an object of `least` bytes would fit now. This makes no claim."""
        room = yield from self._threads.run(partial(claims.read_room, size=self.size))
        self._note(room, least)
        fits = room.fits(least, self.size)
        if not fits and not room.claims:
            # The collector evicts nothing from a bucket that seems to have no writers.
            yield from self._write_report(self._new_path(0), [], {})
        return fits

    def _note(self, room: Room, amount: int) -> None:
        """Note how many other claims there are, and hurry the collector if it is needed soon.

        `amount` is the bytes that this writer wants of the room.
        """
        self._rivals = max(room.claims, self._rivals // 2)
        if room.free - amount < sizes.headroom_of(self.size) // 2 or room.claims > _MANY_CLAIMS:
            self._hurry_collector()

    def _learn_size(self) -> Task[None]:
        """Take up the bucket's size, which a command or another writer may have changed."""
        writer = self._writer
        url, setting = writer.terms
        read = partial(sizes.size_for_writer, setting=setting, must_grow=writer.must_grow)
        size = yield from self._threads.run(read)
        if size not in (writer.size, setting):
            log.warning("kvtier: %s", sizes.explain_difference(url, setting, size))
        self._writer = writer._replace(size=size, must_grow=False)

    def _settle(self, claim: OpenClaim, expiry: Deadline) -> Task[None]:
        """Replace a claim with its report, once it is used up or old and its writes have ended."""
        yield from self._changed.until(lambda: not claim.room, expiry)
        claim.room = 0
        self._changed.notify()
        yield from self._changed.until(lambda: not claim.writing)
        times = self.use_log.take()
        for stem, (used, written, born) in claim.times.items():
            times[stem] = Times(max(used, times.get(stem, Times()).used), written, born)
        backoff = Backoff(_LONGEST_PAUSE, _LONGEST_REPORT_PAUSE)
        while not claim.reported.done():
            try:
                yield from self._write_report(claim.path, claim.written, times)
            except BucketError as error:
                self._health.writes.failed(f"uploads could not be reported: {error}")
                # The retry is timed, because nothing tells this process that the server is back.
                yield Wait(seconds=backoff.take())
            else:
                self._claims.remove(claim)
                claim.reported.set_result(None)
        if self.is_paused:
            self._hurry_collector()

    def _keep_reporting_uses(self) -> Task[None]:
        while True:
            due = self._tasks.deadline(CLAIM_SECONDS)
            yield from self._changed.until(lambda: self.use_log.is_full, due)
            yield from self._report_uses()

    def _report_uses(self) -> Task[None]:
        """Uses that cannot be reported are dropped, as they decide only the order of eviction."""
        times = self.use_log.take()
        if times and self._health.state == "ready":
            try:
                yield from self._write_report(self._new_path(0), [], times)
            except BucketError as error:
                self._health.writes.failed(f"uses could not be reported: {error}")

    def _write_report(
        self, path: str, written: list[StoredObject], times: dict[str, Times]
    ) -> Task[None]:
        def write(bucket: Bucket) -> None:
            write_file(bucket, path, Changes(written, pack_times(times)))

        return self._threads.run(write)

    def _new_path(self, size: int) -> str:
        return claims.path_of(self._tasks.now(), self._writer.name, next(self._numbers), size)
