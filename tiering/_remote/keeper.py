"""An engine's part in keeping the bucket within `remote_size`: its notes, and its collections."""

import math
import secrets
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

import numpy as np

from .._runtime.runtime import ThreadPool
from .._runtime.tasks import Signal, Task, Wait
from .._scheduler.core import Core
from . import notes
from .bucket import Bucket, BucketError
from .collector import KEPT_SHARE, Expiry, collect
from .link import FIRST_PAUSE, Link

T = TypeVar("T")
NOTE_SECONDS, _COLLECT_SECONDS = 30.0, 3600.0
_MOST_USES = 1 << 17


class Keeper:
    """Engines share the room that a collection leaves. Each collects again when it has used half of
    its share, and stops writing if it has used all. The manager's lock guards it."""

    def __init__(self, core: Core, link: Link, bucket: Bucket, threads: ThreadPool) -> None:
        self.changed = Future[None]()  # It is replaced each time that there may be more room.
        self._core, self._link, self._bucket, self._threads = core, link, bucket, threads
        self._author, self._uses = secrets.token_hex(4), dict[str, tuple[int, int]]()
        self._share = self._started = self._ended = 0.0  # Bytes, since the last collection.
        self._oldest = 0.0  # No object of this engine's fingerprint has an earlier `born`.
        self._expired_before, self._due = 0.0, Signal()
        core.tasks.keep_running(self._run)

    @property
    def has_room(self) -> bool:
        return self._started < self._share

    def note_use(self, stems: Iterable[str], born: int) -> None:
        self._uses.update(dict.fromkeys(stems, (int(self._core.now()), born)))
        self._oldest = min(self._oldest, born)
        if len(self._uses) > _MOST_USES:
            self._due.ring()

    def start_write(self, size: int) -> None:
        self._started += size

    def end_write(self, size: int, born: float = math.inf) -> None:
        self._ended, self._oldest = self._ended + size, min(self._oldest, born)
        if self._ended >= self._share / 2:
            self._due.ring()
        self.wake_writers()

    def wake_writers(self) -> None:
        changed, self.changed = self.changed, Future()
        changed.set_result(None)

    def save_notes(self, seconds: float = math.inf) -> Task[None]:
        """Raises `BucketError`, and the uses are then forgotten."""
        uses, self._uses = self._uses, {}

        def write() -> int:
            table = np.array([(notes.digest(s), *times) for s, times in uses.items()], notes.USE)
            note = notes.Note(self._core.settings.remote_size or 0, table)
            return notes.write_note(self._bucket, self._author, self._core.now(), note).size

        if uses:
            self.start_write(size := (yield from self.call(write, seconds)))
            self.end_write(size)

    def expire(self, before: float) -> None:
        """Nobody waits for it, so that the bucket cannot hold up the local tiers' sweeps."""
        self._expired_before = before
        if self._oldest < before:
            self._due.ring()

    def call(self, work: Callable[[], T], seconds: float) -> Task[T]:
        """Do it on a thread. Raises `BucketError`."""
        yield Wait([outcome := self._threads.submit(work)], seconds)
        if not outcome.done():
            raise BucketError(f"the server has not finished in {seconds:.0f} s")
        return outcome.result()

    def _run(self) -> Task[None]:
        collected_at = -math.inf
        while self._link.state != "off":
            try:
                if self._link.state == "ready":
                    yield from self.save_notes()
                    # An engine that only reads still writes notes, which have to be summed up.
                    is_stale = self._ended and self._core.now() > collected_at + _COLLECT_SECONDS
                    has_expired = self._oldest < self._expired_before
                    if self._ended >= self._share / 2 or is_stale or has_expired:
                        yield from self._collect()
                        collected_at = self._core.now()
                        continue
                    yield self._due.wait(NOTE_SECONDS)
                    continue
            except BucketError as error:
                self._link.failed(f"old objects could not be removed: {error}")
            yield Wait(seconds=FIRST_PAUSE / 4)

    def _collect(self) -> Task[None]:
        core, size = self._core, self._core.settings.remote_size or 0
        expiry = Expiry(f"{core.engine.identity.fingerprint}/", self._expired_before)
        counted, oldest, self._oldest = self._ended, self._oldest, math.inf
        try:
            work = partial(collect, self._bucket, size, core.now(), expiry)
            done = yield from self.call(work, math.inf)
            oldest = done.oldest
        finally:
            self._oldest = min(self._oldest, oldest)
        self._started, self._ended = self._started - counted, self._ended - counted
        self._share = (1 - KEPT_SHARE) * size / max(done.writers, 1)
        core.stats.count("remote_collections")
        if done.objects:
            self._link.present.until.clear()
        self.wake_writers()
