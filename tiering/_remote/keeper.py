"""An engine's part in keeping the bucket within its size: its notes, and its collections."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from .._runtime.stats import log
from .._runtime.threads import ThreadPool
from .._runtime.waiting import Condition, Task, Wait
from .._scheduler.tier import TierParts
from . import notes, sizes
from .bucket import Bucket, BucketError
from .collector import KEPT_SHARE, Collected, Expiry, collect, inferred_size
from .link import Link
from .marks import leave_mark, read_marks
from .opening import Opened
from .settings import RemoteSettings

T = TypeVar("T")
NOTE_SECONDS = 30.0
_COLLECT_SECONDS = 3600.0
_RETRY_SECONDS = 1.0
_FOLLOW_SECONDS = 300.0
_FOLLOW_WHILE_PAUSED_SECONDS = 10.0
_MOST_USES = 1 << 17
_LEAST_SHARE = 1.0  # It lets one object through, and that brings on a collection.


class _Share:
    """The bytes that an engine may add to what the last collection left."""

    def __init__(self, now: float) -> None:
        self.size = 0.0
        self.started = 0
        self.ended = 0
        self.since = now  # Engines that have come and gone since an earlier one are not counted.
        self.by_second = Counter[int]()  # Of those that have ended.

    @property
    def is_half_used(self) -> bool:
        return self.ended >= self.size / 2

    def renew(self, size: float, since: float, counted: Counter[int]) -> None:
        self.size = size
        self.since = since
        self.started, self.ended = self.started - counted.total(), self.ended - counted.total()
        self.by_second -= counted


class Keeper:
    """Engines share the room that a collection leaves. Each needs another when it has used half of
    its share, and stops writing if it has used all. The manager's lock guards it."""

    def __init__(
        self,
        core: TierParts,
        settings: RemoteSettings,
        link: Link,
        bucket: Bucket,
        threads: ThreadPool,
        opened: Opened,
    ) -> None:
        self._settings = settings
        self.changed = Future[None]()  # It is replaced each time that there may be more room.
        self._core = core
        self._link = link
        self._bucket = bucket
        self._threads = threads
        self._author = opened.author
        self._uses = dict[str, notes.Times]()
        self._size = opened.larger_size or settings.remote_size or 0  # The bucket's.
        self._must_grow = opened.outage is not None  # Start-up could not record the setting.
        self._share = _Share(core.tasks.now())
        self._oldest = 0.0  # No object of this engine's fingerprint has an earlier `born`.
        self._expired_before = 0.0
        self._due = Condition()
        self._took = 0.0  # The seconds of this engine's last collection.
        core.tasks.keep_running(self._run)

    @property
    def has_room(self) -> bool:
        return self._share.started < self._share.size

    def note_use(self, stems: Iterable[str]) -> None:
        now = int(self._core.tasks.now())
        uses = self._uses
        uses.update({stem: (now, *uses.get(stem, (0, 0, 0))[1:]) for stem in stems})
        if len(uses) > _MOST_USES:
            self._due.notify()

    def note_write(self, stem: str, born: int) -> None:
        """It is no use, or the end of a chain would seem more recent than its start."""
        self._uses[stem] = self._uses.get(stem, (0,))[0], int(self._core.tasks.now()), born
        self._oldest = min(self._oldest, born)

    def start_write(self, size: int) -> None:
        self._share.started += size

    def end_write(self, size: int) -> None:
        self._share.ended += size
        self._share.by_second[int(self._core.tasks.now())] += size
        if self._share.is_half_used:
            self._due.notify()
        self._wake_writers()

    def save_notes(self, seconds: float = math.inf) -> Task[None]:
        """Raises `BucketError`, and the uses are then forgotten."""
        uses = self._uses
        self._uses = {}

        def write() -> int:
            note = notes.Note(self._size, notes.table(uses))
            return notes.write_note(self._bucket, self._author, self._core.tasks.now(), note).size

        if uses:
            self.start_write(size := (yield from self.call(write, seconds)))
            self.end_write(size)

    def expire(self, before: float) -> None:
        """Nobody waits for it, so that the bucket cannot hold up the local tiers' sweeps."""
        self._expired_before = before
        if self._oldest < before:
            self._due.notify()

    def call(self, work: Callable[[], T], seconds: float = math.inf) -> Task[T]:
        """Do it on a thread. Raises `BucketError`."""
        yield Wait([outcome := self._threads.submit(work)], seconds)
        if not outcome.done():
            raise BucketError(f"the server has not finished in {seconds:.0f} s")
        return outcome.result()

    def _run(self) -> Task[None]:
        while self._link.state != "off":
            try:
                if self._link.state == "ready":
                    yield from self._take_turn()
                    continue
            except BucketError as error:
                self._link.writes.failed(f"old objects could not be removed: {error}")
            yield Wait(seconds=_RETRY_SECONDS)

    def _take_turn(self) -> Task[None]:
        share = self._share
        if self._uses or share.is_half_used:
            yield from self._learn_size()
        yield from self.save_notes()
        # An engine that only reads still writes notes, which have to be summed up.
        is_stale = share.ended and self._core.tasks.now() > share.since + _COLLECT_SECONDS
        if self._oldest < self._expired_before or not share.size:
            yield from self._collect()
        elif share.is_half_used or is_stale:
            if not (yield from self._follow_another()):
                yield from self._collect()
        else:
            yield self._due.wait(NOTE_SECONDS)

    def _learn_size(self) -> Task[None]:
        """The setting counts only when the engine starts, or `gc --size` would not last."""
        settings = self._settings
        setting = settings.remote_size or 0

        def read() -> int:
            record = sizes.read_size(self._bucket)
            if record is None:
                return sizes.grow(self._bucket, None, max(setting, inferred_size(self._bucket)))
            if self._must_grow or record.round == 0:  # No `gc --size` has spoken in round 0.
                return sizes.grow(self._bucket, record, setting)
            return record.size

        size = yield from self.call(read)
        self._must_grow = False
        if size not in (self._size, setting):
            log.warning("kvtier: %s", sizes.difference(settings.remote_url or "", setting, size))
        if size < self._size and self._share.size:
            self._share.size = max(self._share.size * size / self._size, _LEAST_SHARE)
        self._size = size

    def _follow_another(self) -> Task[bool]:
        """False if this engine has to collect, as no other has done so lately."""
        share = self._share
        while self._link.state == "ready":
            marks = yield from self.call(partial(read_marks, self._bucket))
            now = self._core.tasks.now()
            marks = [m for m in marks if share.since < m.began <= now and m.size <= self._size]
            if last := next((mark for mark in reversed(marks) if mark.writers), None):
                counted = Counter({at: n for at, n in share.by_second.items() if at < last.began})
                self._renew(last.began, last.writers, counted)
                return True
            # A second collection would not end sooner, unless the first one's author has died.
            least = _FOLLOW_SECONDS if self.has_room else _FOLLOW_WHILE_PAUSED_SECONDS
            if not marks or now > marks[-1].began + max(least, 2 * self._took):
                return False
            yield Wait(seconds=_RETRY_SECONDS)
        return True

    def _collect(self) -> Task[None]:
        core = self._core
        began = self._core.tasks.now()
        counted = self._share.by_second.copy()
        expiry = Expiry(f"{core.engine.identity.fingerprint}/", self._expired_before)

        at_start = not self._share.size

        def work() -> Collected:
            # Others take a mark to mean a tenth of free room, which a start may not leave.
            if not at_start:
                leave_mark(self._bucket, began, self._size)
            done = collect(self._bucket, self._size, began, expiry, at_start)
            if not at_start or done.left <= KEPT_SHARE * self._size:
                leave_mark(self._bucket, began, self._size, max(done.writers, 1))
            return done

        oldest = self._oldest
        self._oldest = math.inf
        try:
            oldest = (done := (yield from self.call(work))).oldest
        finally:
            self._oldest = min(self._oldest, oldest)
        self._took = core.tasks.now() - began
        core.stats.count("remote_collections")
        if done.objects:
            self._link.present.until.clear()
        self._renew(began, done.writers, counted, done.left if at_start else 0)

    def _renew(self, began: float, writers: int, counted: Counter[int], left: float = 0) -> None:
        """`left` is what the bucket holds, if that may be more than `KEPT_SHARE` of its size."""
        room = self._size - max(left, KEPT_SHARE * self._size)
        self._share.renew(max(room / max(writers, 1), _LEAST_SHARE), began, counted)
        self._wake_writers()

    def _wake_writers(self) -> None:
        changed = self.changed
        self.changed = Future()
        changed.set_result(None)
