"""The collector, in a process of its own. The engine that holds the lease calls it.

In each *turn*, it takes in the writers' reports and a slice of any survey, evicts, and publishes
the *tally*, which is the bytes that the bucket holds. So eviction never waits for a listing, once
the first survey has ended and the catalog is *whole*. The *archive* is the catalog's copy in the
bucket.

A bucket's *size* is its limit, as in `remote_size`. Its *headroom* is the tenth of that which
eviction keeps free. A *sweep* removes the objects that are past a limit on age.
"""

import contextlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from ..._runtime.rpc import Handlers
from ..._runtime.runtime import Runtime
from ..._runtime.side_by_side import map_on_threads
from ..._runtime.typed_calls import handlers_of, served
from ..bucket import Bucket
from ..errors import BucketError
from . import first_release, sizes, survey
from .archive import Archive
from .catalog import Catalog
from .changes import Changes, Digests, Lines, merged
from .claims import Claim, Tally, list_claims, write_tally
from .encoding import read_file
from .eviction import evict
from .expiry import remove_expired

REQUEST_SECONDS = 30.0
RETRIES = 5
# The engine waits this long for a turn, and for a sweep.
_TURN_SECONDS = 300.0
_SWEEP_SECONDS = 3600.0
_EVICTING_SECONDS = 3.0  # In one turn, so that the writers hear of the room soon.
_SLICE_SECONDS = 1.0  # How long a turn waits for a survey's next slice.
_SAVE_SECONDS = 120.0  # How often a survey's position is saved.
_READ_THREADS = 16
# The pause between surveys is this many times as long as the last one took, within these limits.
_PAUSE_FACTOR = 100
_SHORTEST_PAUSE = 600.0
_LONGEST_PAUSE = 6 * 3600.0
_LINGERING_SECONDS = 5  # Room is made for a claim that is still open after this long.
_ABANDONED_SECONDS = 300  # A claim that is still open after this long has lost its writer.
# Open claims may take this share of the headroom before objects are evicted for them.
_CLAIMED_SHARE = 0.4


class Turn(NamedTuple):
    """The outcome of one turn."""

    size: int  # The bucket's limit, or 0 if it has none yet.
    held: int
    evicted: int  # In bytes.
    has_more_work: bool
    has_seen_claims: bool
    problems: list[str]  # Failures of the survey or the eviction. They do not end the turn.


class _Surveying(NamedTuple):
    catalog: Catalog  # The one that the slices are for.
    slices: Iterator[survey.Slice]
    next_slice: Future[survey.Slice]


class Collector:
    """An engine's collector. Its calls raise `BucketError`.

    `expire` has a thread of its own, and all other calls share one.
    """

    def __init__(self, runtime: Runtime, url: str, author: str, setting: int) -> None:
        """`setting` is the engine's `remote_size`, and `author` its runtime's name."""
        self._runtime = runtime
        self._bucket = Bucket(url, REQUEST_SECONDS, RETRIES)
        self._author = author
        self._setting = setting
        self._archive = Archive(self._bucket)
        self._lister = runtime.thread_pool("collect", 1)
        self._surveying: _Surveying | None = None
        self._saved_at = runtime.now()
        self._is_evicting = False
        self._problems: list[str] = []  # Of the present turn.

    @served(_TURN_SECONDS)
    def take_turn(self) -> Turn:
        archive = self._archive
        archive.catch_up()
        catalog = archive.catalog
        claims = list_claims(self._bucket)
        reports = read_reports(self._bucket, claims)
        applied = list(merged(reports.values()))
        for changes in applied:
            catalog.apply(changes)
        open_claims = [claim for claim in claims if claim not in reports]
        self._problems = []
        has_surveyed = False
        with self._noting_failure("a survey"):
            has_surveyed = self._survey(open_claims)
        # The size is read after the objects have been found. A writer records its size before it
        # uploads, so the size that is read allows for all of those objects.
        size = self._read_size()
        # A writer that has found no room, and so has no claim, leaves an empty report.
        has_writers = any(claim.size for claim in claims) or Changes() in reports.values()
        # A size of 0 is unknown, and must not make the bucket look too full.
        is_too_full = size > 0 and catalog.held > sizes.MOST_WHILE_IDLE * size
        self._is_evicting |= has_writers or is_too_full
        evicted = self._evict(size, open_claims, applied)
        archive.append(self._author, applied)
        self._save_if_due(has_surveyed)
        held = catalog.held + archive.size
        # Before the catalog is whole, `held` is too low, so writers go by what they have reported.
        write_tally(self._bucket, Tally(held, None if catalog.is_whole else catalog.reported_bytes))
        # A survey that began after a claim was abandoned has found all that was written under it.
        surveyed = [c for c in open_claims if _abandoned_at(c) < catalog.surveys.last_began]
        self._bucket.delete([claim.path for claim in (*reports, *surveyed)])
        has_more_work = self._surveying is not None or (self._is_evicting and evicted > 0)
        return Turn(size, held, evicted, has_more_work, bool(claims), self._problems)

    @served(_TURN_SECONDS)
    def catch_up(self) -> None:
        """Read the catalog for a sweep, which can come before the first turn or without any."""
        self._archive.catch_up()

    @served(_SWEEP_SECONDS)
    def expire(self, fingerprint: str, before: float) -> int:
        """Remove a fingerprint's objects that were computed before this time, and count the parts.

        The catalog's times for an object, or its *line*, can spare a read of the object's header.
        """

        def lines_for(digests: Digests) -> Lines:
            return self._archive.catalog.lines_for(digests)  # A turn may replace the catalog.

        return remove_expired(self._bucket, lines_for, fingerprint, before)

    @contextlib.contextmanager
    def _noting_failure(self, work: str) -> Iterator[None]:
        try:
            yield
        except BucketError as error:
            self._problems.append(f"{work} has failed: {error}")

    def _survey(self, open_claims: Sequence[Claim]) -> bool:
        """Take in a slice of the survey, if one is running or due. True if it has just ended."""
        catalog = self._archive.catalog
        now = self._runtime.now
        surveying = self._surveying
        self._surveying = None  # After an error, the next turn starts from the saved position.
        if surveying is None or surveying.catalog is not catalog:
            if not self._is_survey_due(open_claims):
                return False
            surveying = self._list_next(survey.begin_or_resume(self._bucket, catalog, now()))
        with contextlib.suppress(TimeoutError):
            self._runtime.result(surveying.next_slice, _SLICE_SECONDS)
        if not surveying.next_slice.done():
            self._surveying = surveying
            return False
        listed = surveying.next_slice.result()
        if not listed.is_last:
            self._surveying = self._list_next(surveying.slices)
        survey.take_in(catalog, listed, now())
        return listed.is_last

    def _list_next(self, slices: Iterator[survey.Slice]) -> _Surveying:
        return _Surveying(self._archive.catalog, slices, self._lister.submit(slices.__next__))

    def _is_survey_due(self, open_claims: Sequence[Claim]) -> bool:
        surveys = self._archive.catalog.surveys
        if surveys.running_since or surveys.is_wanted or not surveys.last_ended:
            return True
        now = self._runtime.now()
        pause = _PAUSE_FACTOR * (surveys.last_ended - surveys.last_began)
        abandoned = sum(claim.size for claim in open_claims if _abandoned_at(claim) < now)
        if abandoned > _CLAIMED_SHARE * sizes.headroom_of(self._setting):
            pause = 0.0
        return now > surveys.last_ended + min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def _read_size(self) -> int:
        """The bucket's size, which is recorded first if need be. 0 if that is not possible yet."""
        catalog = self._archive.catalog
        if recorded := sizes.read_size(self._bucket):
            return recorded.size
        if not catalog.is_whole:
            return 0
        inferred = sizes.inferred_size(self._bucket, catalog.held)
        return sizes.grow(self._bucket, None, max(self._setting, inferred))

    def _evict(self, size: int, open_claims: Sequence[Claim], applied: list[Changes]) -> int:
        """Evict for a short while, add that to `applied`, and give the bytes that were freed."""
        catalog = self._archive.catalog
        if not (self._is_evicting and catalog.is_whole):
            return 0
        now = self._runtime.now()
        headroom = sizes.headroom_of(size)
        lingering = sum(c.size for c in open_claims if c.made_at < now - _LINGERING_SECONDS)
        free = headroom + max(lingering - int(_CLAIMED_SHARE * headroom), 0)
        freed = 0
        excess = catalog.held + self._archive.size + free - size
        with self._noting_failure("eviction"):
            for batch in evict(self._bucket, catalog, excess, now):
                applied.append(batch.changes)
                freed += batch.size
                if batch.refusal:
                    raise batch.refusal
                if self._runtime.now() > now + _EVICTING_SECONDS:
                    break
        self._is_evicting = freed < excess and catalog.held > 0
        return freed

    def _save_if_due(self, has_surveyed: bool) -> None:
        now = self._runtime.now()
        has_new_position = self._archive.catalog.surveys.position and self._surveying
        is_due = has_new_position and now > self._saved_at + _SAVE_SECONDS
        if has_surveyed or is_due or self._archive.has_long_journal:
            self._archive.save(self._author)
            self._saved_at = now
        if has_surveyed:
            first_release.remove_old_files(self._bucket, now)


def read_reports(bucket: Bucket, claims: Sequence[Claim]) -> dict[Claim, Changes]:
    """The reports among these claims. One that is damaged is left out, as an open claim is."""
    settled = [claim for claim in claims if claim.report_bytes]
    read = partial(read_file, bucket, kind=Changes)
    reports = map_on_threads("reports", _READ_THREADS, read, (claim.path for claim in settled))
    return {claim: each for claim, each in zip(settled, reports, strict=True) if each is not None}


def _abandoned_at(claim: Claim) -> float:
    return claim.made_at + _ABANDONED_SECONDS


def serve(runtime: Runtime, handlers: Handlers, url: str, author: str, setting: str) -> None:
    """What the collector's process runs. See `Runtime.start_process`."""
    calls = handlers_of(Collector(runtime, url, author, int(setting)))
    handlers.add(runtime.thread_pool("collect", 1).submit, expire=calls.pop("expire"))
    handlers.add(runtime.thread_pool("collect", 1).submit, **calls)
