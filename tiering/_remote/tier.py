"""The remote tier's half in the scheduler's process: a source, and a sink of whole requests."""

import os
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

from .._config.settings import CommonSettings, SetupError
from .._config.sizes import format_size
from .._interfaces import DrainTerms
from .._ledger.origins import Erasure
from .._runtime.receipts import Receipt
from .._runtime.rpc import Connection, RemoteError
from .._runtime.stats import log
from .._runtime.tasks import ask
from .._runtime.waiting import Task
from .._scheduler.engine import Engine
from .._scheduler.tier import ErasureJob, Tier, TierParts
from .._scheduler.workers import START_SECONDS, Workers
from .bucket import Bucket, BucketError
from .collector import KEPT_SHARE, erase_tenant
from .format import record_start
from .keeper import Keeper
from .layout import Layout, Stems
from .link import Link
from .names import Key
from .opening import try_bucket
from .sender import Sender
from .settings import RemoteSettings
from .source import RemoteSource
from .uploads import Uploads
from .worker import WRITE_SECONDS, RemotePlan

_LOOKUP_THREADS = 32
_UPLOAD_LOOKUP_THREADS = 16
_LOOKUP_SECONDS = 2.0


def require_room(
    settings: RemoteSettings, host_size: int, layout: Layout, slot_bytes: int, host_slots: int
) -> None:
    """Raises `SetupError` unless host memory and the bucket can each hold two objects."""
    lack = (2 * layout.piece_blocks - host_slots) * slot_bytes
    _require("host_size", host_size, host_size + 2 * lack)
    two_objects = 2 * record_start(layout.piece_blocks, slot_bytes)
    _require("remote_size", settings.remote_size or 0, two_objects / KEPT_SHARE)


def _require(key: str, given: int, least: float) -> None:
    if given < least:
        raise SetupError(
            f"kvtier: {key}={format_size(given)} cannot hold two of this model's remote"
            f" objects: give it at least {format_size(least * 1.01)}"
        )


class RemoteTier(Tier):
    """The manager owns it, and calls it with the lock held."""

    name = "remote"

    def __init__(self, settings: RemoteSettings, common: CommonSettings) -> None:
        self._common = common
        self._settings = settings
        self._uploads: Uploads | None = None

    def prepare(self, engine: Engine, workers: Workers) -> Task[None]:
        settings = self._settings
        self._layout = Layout(engine.shape)
        if settings.writes_remote:
            host_size = self._common.host_size
            require_room(settings, host_size, self._layout, workers.slot_bytes, workers.host.slots)
        self._opened = opened = try_bucket(settings, engine.identity.fingerprint)
        for warning in opened.warnings:
            log.warning("kvtier: %s", warning)
        key_file = settings.remote_key_file and os.fsencode(settings.remote_key_file)
        self._ranks: dict[str, Connection] = {}
        for connection, info, _, _ in workers.all:
            writes = self._ranks.setdefault(info.copy_of, connection) is connection
            plan = RemotePlan(
                settings.remote_url or "",
                key_file or None,
                opened.key.name,
                list(self._ranks).index(info.copy_of),
                engine.identity.model,
                writes and settings.writes_remote,
            )
            yield from ask([connection], "open_remote", plan, seconds=START_SECONDS)

    def open(self, parts: TierParts) -> None:
        self._core = core = parts
        runtime = parts.runtime
        url = self._settings.remote_url or ""
        key = self._opened.key
        threads = runtime.thread_pool("lookup", _LOOKUP_THREADS)
        self.link = link = Link(
            core,
            Bucket(url, _LOOKUP_SECONDS, retries=1),
            key,
            threads,
            self._settings.writes_remote,
        )
        if self._opened.outage:
            link.reads.failed(self._opened.outage, is_certain=True)
        fingerprint = core.engine.identity.fingerprint
        stems_of = partial(Stems.of, layout=self._layout, key=key, fingerprint=fingerprint)
        if self._settings.reads_remote:
            self.source = RemoteSource(core, link, stems_of, self._common.max_age_s is not None)
        if self._settings.writes_remote:
            self._bucket = Bucket(url, WRITE_SECONDS)
            collectors = runtime.thread_pool("collect", 3)
            self._keeper = Keeper(
                core, self._settings, link, self._bucket, collectors, self._opened
            )
            self._sender = Sender(core, link, self._keeper, self._layout, [*self._ranks.values()])
            link = link.on(runtime.thread_pool("lookup", _UPLOAD_LOOKUP_THREADS))
            self.request_sink = self._uploads = Uploads(
                core, link, self._keeper, self._sender, stems_of
            )

    def summary(self) -> str:
        return f"{self._settings.remote_mode}, {self._settings.remote_url!a}"

    def addresses(self) -> list[bytes]:
        """A command may lack the bucket's key, so it erases there only if it is given the URL."""
        return []

    def drop(self, erase: bool) -> list[Future[Any]]:
        """It is off for good. The weights may no longer be those of the fingerprint, and the bucket
        would hand back the very blocks that this engine was told to forget."""
        if self.link.state != "off":
            log.warning("kvtier: the cache was dropped, so the remote tier is off until a restart")
        self.link.turn_off()
        if self._uploads:
            self._uploads.cancel(None)
        return []

    def invalidate(self, rows: list[int]) -> None:
        """Other engines may still want these blocks, so the bucket keeps them."""

    def drain(self, terms: DrainTerms) -> Task[Receipt]:
        if not self._uploads:
            return Receipt("the remote tier", 0, "block", None)
        return (yield from self._uploads.drain(terms))

    def forget(self, erasure: Erasure) -> Iterator[None]:
        if self._uploads:
            self._uploads.cancel(erasure)
        yield from ()

    def erase(self, job: ErasureJob) -> Task[Receipt]:
        url = self._settings.remote_url or ""
        uploads = self._uploads
        if not uploads:
            return _left_to_a_command(url, 0, "it is read-only")
        assert job.erasure.tenant is not None
        cancelled = uploads.cancel(job.erasure)
        changed = self._core.tasks.changed
        if not (yield from changed.until(lambda: uploads.have_ended(cancelled), job.deadline)):
            raise TimeoutError("a write to the remote tier has not ended")
        erase = partial(erase_tenant, self._bucket, {self.link.key, Key()}, job.erasure.tenant)
        try:
            erased = yield from self._keeper.call(erase, max(job.deadline.seconds_left, 1.0))
        except BucketError as error:
            raise RemoteError(f"the remote tier could not be erased: {error}") from None
        self.link.present.until.clear()
        if erased.locked:
            return _left_to_a_command(url, erased.objects, "it has objects of another key")
        return Receipt(url, erased.objects, "object", None)

    def expire(self, job: ErasureJob) -> Task[None]:
        """The next collection removes the expired objects, and counts its own faults."""
        if self._uploads:
            self._keeper.expire(job.erasure.before)
        yield from ()

    def levels(self) -> dict[str, float]:
        levels: dict[str, float] = {"remote_state:off": 0, f"remote_state:{self.link.state}": 1}
        if self._uploads:
            levels["queued_blocks:to_upload"] = self._uploads.queued
        return levels


def _left_to_a_command(url: str, erased: int, reason: str) -> Receipt:
    problem = (
        f"{url} is not erased, as {reason}: give that URL too, and each --key-file,"
        " to `kvtier purge`"
    )
    return Receipt(url, erased, "object", problem, left_at=[os.fsencode(url)])
