"""An engine's part in keeping the bucket within its size limit.

A *collection* is a garbage collection of the bucket (`collector.py`). The engine's *share* is how
many bytes it may write before the next one. The bucket's *size* is always its limit, and not what
it now holds.
"""

import math
from functools import partial
from typing import NamedTuple

from .._runtime.stats import Stats, log
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import NEVER, Condition, Deadline, Task, Wait
from . import sizes, use_records
from .blocking import BucketThreads
from .bucket import Bucket, BucketError
from .collector import Collected, collect
from .health import BucketHealth
from .known import RecentStems
from .marks import leave_mark, read_marks
from .opening import Opened
from .share import WriteShare
from .sizes import KEPT_SHARE
from .use_log import UseLog

_SAVE_SECONDS = 30.0  # How often the use log is saved.
_STALE_SECONDS = 3600.0  # An engine that has written anything wants a collection this often.
_RETRY_SECONDS = 1.0
# How long another engine's collection may take before its collector is taken for dead.
_PATIENCE_SECONDS = 300.0
_PATIENCE_WHILE_PAUSED_SECONDS = 10.0


class WriterTerms(NamedTuple):
    """What is fixed about a writing engine when it starts."""

    url: str
    remote_size: int  # The engine's own setting. The bucket's size may differ.
    opened: Opened


class BucketTrimmer:
    """Saves the engine's use log, and runs a collection when one is due and no other engine has.

    Each collection renews the engine's `share`. The manager's lock guards it.
    """

    def __init__(
        self,
        terms: WriterTerms,
        threads: BucketThreads,
        health: BucketHealth,
        present: RecentStems,
        changed: Condition,
        tasks: TaskLoop,
        stats: Stats,
    ) -> None:
        self.share = WriteShare(tasks.now, changed)
        self.use_log = UseLog(tasks.now, changed)
        self._terms = terms
        self._threads = threads
        self._health = health
        self._present = present
        self._changed = changed
        self._tasks = tasks
        self._stats = stats
        self._size = terms.opened.larger_size or terms.remote_size  # The bucket's size.
        self._must_grow = terms.opened.outage is not None  # Start-up could not record the setting.
        self._collection_seconds = 0.0  # How long this engine's last collection took.
        tasks.keep_running(self._run)

    def save_uses(self, deadline: Deadline = NEVER) -> Task[None]:
        """Write the use log as a use record. Raises `BucketError`, and the log is then lost."""
        times = self.use_log.take()
        if not times:
            return

        def write(bucket: Bucket) -> int:
            record = use_records.UseRecord(self._size, use_records.table(times))
            author = self._terms.opened.author
            return use_records.write(bucket, author, self._tasks.now(), record).size

        size = yield from self._threads.run(write, deadline)
        # A use record takes room as an object does, but never waits for it.
        self.share.start_write(size)
        self.share.end_write(size)

    def _run(self) -> Task[None]:
        while True:
            yield from self._changed.until(lambda: self._health.state != "aside")
            if self._health.state == "off":
                return
            try:
                yield from self._take_turn()
            except BucketError as error:
                self._health.writes.failed(f"old objects could not be removed: {error}")
                # The retry is timed, because nothing tells this process that the server is back.
                yield Wait(seconds=_RETRY_SECONDS)

    def _take_turn(self) -> Task[None]:
        """Save the use log, and then see to a collection or wait until there is more to do."""
        share = self.share
        if self.use_log or share.is_half_used:
            yield from self._learn_size()
        yield from self.save_uses()
        # An engine that only has hits still writes use records, which a collection has to merge.
        is_stale = share.written and self._tasks.now() > share.since + _STALE_SECONDS
        if not share.size:
            yield from self._collect()
        elif share.is_half_used or is_stale:
            must_collect = yield from self._await_another_collector()
            if must_collect:
                yield from self._collect()
        else:
            yield from self._changed.until(self._has_work, self._tasks.deadline(_SAVE_SECONDS))

    def _has_work(self) -> bool:
        return self.share.is_half_used or self.use_log.is_full

    def _learn_size(self) -> Task[None]:
        """Take up the bucket's size, which a command or another writer may have changed."""
        setting = self._terms.remote_size
        read = partial(sizes.size_for_writer, setting=setting, must_grow=self._must_grow)
        size = yield from self._threads.run(read)
        self._must_grow = False
        if size not in (self._size, setting):
            log.warning("kvtier: %s", sizes.explain_difference(self._terms.url, setting, size))
        if size < self._size:
            self.share.shrink(size / self._size)
        self._size = size

    def _await_another_collector(self) -> Task[bool]:
        """Wait for another engine's collection, and renew the share from it.

        Returns True if there is none to wait for, so that this engine must collect.
        """
        share = self.share
        while self._health.state == "ready":
            marks = yield from self._threads.run(read_marks)
            now = self._tasks.now()
            # A collection to a larger size has not left the room that this engine counts on.
            marks = [m for m in marks if share.since < m.began <= now and m.size <= self._size]
            finished = [mark for mark in marks if mark.is_finished]
            if finished:
                last = finished[-1]
                seen = share.written_before(last.began)
                share.renew(self._room_for_each(last.writers), last.began, seen)
                return False
            # A second collection would not end sooner, unless the first one's collector has died.
            if not marks or now > marks[-1].began + self._patience():
                return True
            # The marks are polled, because the other collector cannot tell this process.
            yield Wait(seconds=_RETRY_SECONDS)
        return False

    def _patience(self) -> float:
        least = _PATIENCE_SECONDS if self.share.has_room else _PATIENCE_WHILE_PAUSED_SECONDS
        return max(least, 2 * self._collection_seconds)

    def _collect(self) -> Task[None]:
        """Run a collection, and renew the share from it."""
        began = self._tasks.now()
        seen = self.share.written_before(math.inf)
        at_start = not self.share.size
        work = partial(_collect_and_mark, size=self._size, began=began, at_start=at_start)
        collected = yield from self._threads.run(work)
        self._collection_seconds = self._tasks.now() - began
        self._stats.count("remote_collections")
        if collected.objects:
            self._present.clear()
        held = collected.left if at_start else 0
        self.share.renew(self._room_for_each(collected.writers, held), began, seen)

    def _room_for_each(self, writers: int, held: float = 0) -> float:
        """Each writer's share. `held` is what the bucket holds, if it can be over `KEPT_SHARE`."""
        room = self._size - max(held, KEPT_SHARE * self._size)
        return room / max(writers, 1)


def _collect_and_mark(bucket: Bucket, size: int, began: float, at_start: bool) -> Collected:
    """Run a collection, and leave marks in the bucket that tell the other engines of it.

    Other engines take a mark to mean that the bucket is down to `KEPT_SHARE` of its size. The
    collection at an engine's start may leave more than that, and then leaves no mark.
    """
    if not at_start:
        leave_mark(bucket, began, size)
    collected = collect(bucket, size, began, at_start)
    if not at_start or collected.left <= KEPT_SHARE * size:
        leave_mark(bucket, began, size, writers=max(collected.writers, 1))
    return collected
