"""The remote tier's half in the scheduler's process: a source, and a sink of whole requests.

A hit goes from `RemoteSource` through a `Search` to a `Finder`. A request's blocks go from
`Uploads` through `ObjectWriter` to `Sender`, and `Allowance` claims room for them.
"""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from .._board import place
from .._board.board import Board
from .._board.notes import BoardKey
from .._config.settings import CommonSettings, SetupError
from .._config.sizes import format_size
from .._config.words import plural
from .._interfaces import DrainTerms
from .._ledger.ledger import Prompt
from .._ledger.origins import Erasure
from .._runtime.receipts import Receipt
from .._runtime.rpc import Connection
from .._runtime.stats import log
from .._runtime.tasks import ask
from .._runtime.waiting import Condition, Task
from .._scheduler.engine import Engine
from .._scheduler.tier import ErasureJob, Tier, TierParts
from .._scheduler.workers import START_SECONDS, Workers
from .blocking import BucketThreads
from .bucket import Bucket
from .collection.allowance import Allowance, Writer
from .collection.caller import CollectorCaller, WriterTerms
from .collection.election import Election, Role
from .collection.sizes import KEPT_SHARE
from .finder import Finder
from .format import record_start
from .headers import open_header_reader
from .health import Availability, BucketHealth
from .known import KnownObjects
from .late_writes import LateWrites
from .layout import ObjectLayout, Stems
from .object_writer import ObjectWriter
from .opening import try_bucket
from .place import BucketPlace
from .sender import HOST_SHARE, Sender, Uploaders
from .settings import RemoteSettings
from .source import RemoteSource
from .uploads import TITLE, Uploads
from .worker import WRITE_SECONDS, RemotePlan

_LOOKUPS_AT_ONCE = 128
_UPLOAD_LOOKUPS_AT_ONCE = 16
_CLAIM_THREADS = 3
_LOOKUP_REQUEST_SECONDS = 2.0
_REPORT_SECONDS = 10.0
_BOARD_REQUEST_SECONDS = 10.0
_ROUNDING_MARGIN = 1.01  # A size that a message advises must be enough after it has been rounded.


def require_room(
    settings: RemoteSettings, host_size: int, layout: ObjectLayout, slot_bytes: int, host_slots: int
) -> None:
    """Raise `SetupError` unless host memory and the bucket can each hold two objects."""
    lacking_bytes = (2 * layout.piece_blocks - host_slots) * slot_bytes
    # The advice is to add twice the missing bytes, because staging takes a share of what is added.
    _require("host_size", host_size, host_size + 2 * lacking_bytes)
    two_objects = 2 * record_start(layout.piece_blocks, slot_bytes)
    _require("remote_size", settings.remote_size or 0, two_objects / KEPT_SHARE)


def _require(key: str, given: int, least: float) -> None:
    if given < least:
        raise SetupError(
            f"kvtier: {key}={format_size(given)} cannot hold two of this model's remote"
            f" objects: give it at least {format_size(least * _ROUNDING_MARGIN)}"
        )


class _WritingParts(NamedTuple):
    """The parts that a read-only engine does without."""

    uploads: Uploads
    allowance: Allowance
    collector: CollectorCaller
    late_writes: LateWrites


class RemoteTier(Tier):
    """Puts the tier's parts together. The manager owns it, and calls it with the lock held."""

    name = "remote"

    def __init__(self, settings: RemoteSettings, common: CommonSettings) -> None:
        self._settings = settings
        self._common = common
        self._url = settings.remote_url or ""
        self._ranks: list[Connection] = []  # One worker for each different part of a block.
        # Notified whenever an upload or a claim may be able to go on, or has to give up.
        self._changed = Condition()
        self._writing: _WritingParts | None = None

    def prepare(self, engine: Engine, workers: Workers) -> Task[None]:
        """Try the bucket, and have each worker open it."""
        settings = self._settings
        self._layout = ObjectLayout(engine.shape)
        if settings.writes_remote:
            host_size = self._common.host_size
            require_room(settings, host_size, self._layout, workers.slot_bytes, workers.host.slots)
        self._opened = try_bucket(settings, engine.identity.fingerprint)
        for warning in self._opened.warnings:
            log.warning("kvtier: %s", warning)
        key_file = os.fsencode(settings.remote_key_file) if settings.remote_key_file else None
        rank_of: dict[str, int] = {}
        for worker in workers.all:
            # Workers that hold the same bytes read the same parts, and only the first writes them.
            is_first = worker.info.copy_of not in rank_of
            if is_first:
                rank_of[worker.info.copy_of] = len(self._ranks)
                self._ranks.append(worker.connection)
            plan = RemotePlan(
                url=self._url,
                key_file=key_file,
                key_name=self._opened.key.name,
                rank=rank_of[worker.info.copy_of],
                model=engine.identity.model,
                writes=is_first and settings.writes_remote,
            )
            yield from ask([worker.connection], "open_remote", plan, seconds=START_SECONDS)

    def open(self, parts: TierParts) -> None:
        tasks = parts.tasks
        stats = parts.stats
        bucket = Bucket(self._url, _LOOKUP_REQUEST_SECONDS, retries=1)
        probe = partial(parts.runtime.thread_pool("lookup", 2).submit, bucket.folders)
        self._runtime = parts.runtime
        self._slot_bytes = parts.workers.slot_bytes
        for_lease = Bucket(self._url, _BOARD_REQUEST_SECONDS)
        threads = BucketThreads(for_lease, parts.runtime.thread_pool("lease", 1))
        self._election = Election(
            threads, self._settings.writes_remote, parts.runtime, tasks, stats
        )
        self._known = KnownObjects(tasks.now, can_mend=self._settings.writes_remote)
        self.health = BucketHealth(
            reads=Availability("reads", probe, self._changed, tasks, stats),
            writes=Availability("writes", probe, self._changed, tasks, stats),
        )
        if self._opened.outage:
            self.health.reads.set_aside(self._opened.outage)
        fingerprint = parts.engine.identity.fingerprint
        key = self._opened.key
        stems_of = partial(Stems.of, layout=self._layout, key=key, fingerprint=fingerprint)
        if self._settings.reads_remote:
            finder = self._make_finder(parts, bucket, _LOOKUPS_AT_ONCE)
            self.source = RemoteSource(finder, stems_of, tasks, stats)
        if self._settings.writes_remote:
            # Uploads have a finder of their own, so that they do not hold up requests' lookups.
            finder = self._make_finder(parts, bucket, _UPLOAD_LOOKUPS_AT_ONCE)
            self._writing = self._open_writing(parts, finder, stems_of)
            self.request_sink = self._writing.uploads

    def summary(self) -> str:
        return f"{self._settings.remote_mode}, {self._url!a}"

    def boards(self) -> list[Board]:
        key = self._opened.key
        bucket = BucketPlace(self._url, Bucket(self._url, _BOARD_REQUEST_SECONDS), [key])
        connection = place.connect(bucket, self._runtime)
        keys = [BoardKey(key.name, key.secret)]
        sweeper = self._writing.collector if self._writing else None
        return [Board(self._url, connection, keys, self._settings.writes_remote, sweeper=sweeper)]

    def drop(self, erase: bool) -> list[Future[Any]]:
        """Turn the tier off until a restart.

        The weights may no longer be those of the fingerprint, and the bucket would hand back the
        very blocks that this engine was told to forget.
        """
        if self.health.state != "off":
            log.warning("kvtier: the cache was dropped, so the remote tier is off until a restart")
        self.health.turn_off()
        if self._writing:
            self._writing.uploads.cancel(None)
        return []

    def invalidate(self, rows: list[int]) -> None:
        """Other engines may still want these blocks, so the bucket keeps them."""

    def drain(self, terms: DrainTerms) -> Task[Receipt]:
        """Wait for the uploads, and then report them to the collector."""
        if not self._writing:
            return Receipt(TITLE, 0, "block", None)
        uploads = self._writing.uploads
        receipt = yield from uploads.drain(terms)
        if self.health.state == "ready":
            yield from self._writing.allowance.report(terms.deadline.within(_REPORT_SECONDS))
        return receipt

    def forget(self, erasure: Erasure) -> Iterator[None]:
        if self._writing:
            self._writing.uploads.cancel(erasure)
        yield from ()

    def erase(self, job: ErasureJob) -> Task[list[Receipt]]:
        """End the covered uploads. The objects are erased once every writer has done so."""
        if not self._writing:
            return []
        if not (yield from self._writing.uploads.stop(job.erasure, job.deadline)):
            raise TimeoutError("a write to the remote tier has not ended")
        if job.erasure.is_purge:
            self._known.present.clear()
        seconds = self._writing.late_writes.seconds_left(job.erasure.tenants)
        if not seconds:
            return []
        problem = (
            "the server never answered a write of the tenant's, which may still land:"
            f" purge again in {plural(math.ceil(seconds / 60), 'minute')}"
        )
        return [Receipt(self._url, 0, "object", problem)]

    def levels(self) -> dict[str, float]:
        levels: dict[str, float] = {"remote_state:off": 0}
        levels[f"remote_state:{self.health.state}"] = 1
        news = self._election.news
        levels["held_bytes:remote"] = news.held
        levels["budget_bytes:remote"] = news.size
        if self._writing:
            allowance = self._writing.allowance
            levels["budget_bytes:remote"] = news.size or allowance.size
            levels["queued_blocks:to_upload"] = self._writing.uploads.queued
            levels["remote_paused:"] = allowance.is_paused
            levels["remote_collector:"] = self._election.role is Role.HOLDER
        return levels

    def totals(self) -> dict[str, int]:
        """The bucket's evictions are counted in this engine's blocks, whatever their model."""
        return {"evicted_blocks:remote": self._election.evicted // self._slot_bytes}

    def _make_finder(self, parts: TierParts, bucket: Bucket, most: int) -> Finder:
        return Finder(
            open_header_reader(parts.runtime, bucket, most),
            self._opened.key,
            self.health.reads,
            self._known,
            parts.ledger.origins,
            parts.tasks,
            parts.stats,
        )

    def _open_writing(
        self, parts: TierParts, finder: Finder, stems_of: Callable[[Prompt], Stems]
    ) -> _WritingParts:
        tasks = parts.tasks
        stats = parts.stats
        health = self.health
        changed = self._changed
        parts.weights_checked.listen(changed.notify)
        runtime = parts.runtime
        terms = WriterTerms(self._url, self._settings.remote_size or 0)
        collector = CollectorCaller(terms, self._election, runtime, tasks, stats)
        size = self._opened.larger_size or terms.remote_size
        writer = Writer(terms, runtime.name, size, must_grow=self._opened.outage is not None)
        pool = runtime.thread_pool("claim", _CLAIM_THREADS)
        threads = BucketThreads(Bucket(self._url, WRITE_SECONDS), pool)
        allowance = Allowance(writer, threads, health, collector.hurry, changed, tasks, stats)
        self._sender = Sender(
            Uploaders(self._ranks, parts.workers.slot_bytes),
            parts.ledger,
            parts.loans.open_account(HOST_SHARE),
            parts.read_back,
            health.writes,
            changed,
            tasks.now,
            stats,
        )
        # A script limits its own pins, by waiting on `Uploads.pinned`, so its account needs no
        # share. In the sender's account, its pins would leave room for only one piece at a time.
        script_account = parts.loans.open_account(0.0)
        uploads = Uploads(
            ObjectWriter(finder, self._sender, health, allowance, tasks),
            self._layout,
            stems_of,
            health,
            parts.ledger,
            script_account,
            parts.read_back.has,
            changed,
            tasks,
            stats,
        )
        return _WritingParts(uploads, allowance, collector, self._sender.late_writes)
