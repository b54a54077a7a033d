"""The remote tier's half in the scheduler's process: a source, and a sink of whole requests."""

import os
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any

from .._config.budget import Staging
from .._config.settings import Settings, SetupError
from .._config.sizes import format_size
from .._ledger.origins import Erasure
from .._ledger.shape import Shape
from .._runtime.rpc import Connection, RemoteError
from .._runtime.runtime import Runtime
from .._runtime.stats import log
from .._runtime.tasks import Task, Wait, ask
from .._scheduler.core import Core, Engine, Tier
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
from .source import RemoteSource
from .uploads import Uploads
from .worker import STAGING, WRITE_SECONDS, RemotePlan

_LOOKUP_THREADS = 32
_UPLOAD_LOOKUP_THREADS = 16
_LOOKUP_SECONDS = 2.0


def remote_staging(settings: Settings, shape: Shape) -> Staging | None:
    if not settings.reads_remote:
        return None
    # A lane's requests follow one another, so it gets no more than one object's blocks.
    return STAGING._replace(lane_blocks=Layout(shape).piece_blocks)


def require_room(settings: Settings, layout: Layout, slot_bytes: int, host_slots: int) -> None:
    """Raises `SetupError` unless host memory and the bucket can each hold two objects."""
    least = 2 * record_start(layout.piece_blocks, slot_bytes)
    lack = (2 * layout.piece_blocks - host_slots) * slot_bytes
    wanted = {"host_size": settings.host_size + 2 * lack, "remote_size": least / KEPT_SHARE}
    for key, size in wanted.items() if settings.writes_remote else ():
        if (given := getattr(settings, key)) < size:
            raise SetupError(
                f"kvtier: {key}={format_size(given)} cannot hold two of this model's remote"
                f" objects: give it at least {format_size(size * 1.01)}"
            )


class RemoteTier(Tier):
    """The manager owns it, and calls it with the lock held."""

    name = "remote"

    def __init__(self, settings: Settings, shape: Shape) -> None:
        self.staging = remote_staging(settings, shape)
        self._settings = settings
        self._uploads: Uploads | None = None

    def prepare(self, engine: Engine, workers: Workers) -> Task[None]:
        settings = self._settings
        self._layout = Layout(engine.shape)
        require_room(settings, self._layout, workers.slot_bytes, workers.host.slots)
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

    def open(self, core: Core, runtime: Runtime) -> None:
        self._core, url, key = core, self._settings.remote_url or "", self._opened.key
        threads = runtime.thread_pool("lookup", _LOOKUP_THREADS)
        self.link = link = Link(core, Bucket(url, _LOOKUP_SECONDS, retries=1), key, threads)
        if self._opened.outage:
            link.reads.failed(self._opened.outage, is_certain=True)
        fingerprint = core.engine.identity.fingerprint
        stems_of = partial(Stems.of, layout=self._layout, key=key, fingerprint=fingerprint)
        if self._settings.reads_remote:
            self.source = RemoteSource(core, link, stems_of)
        if self._settings.writes_remote:
            self._bucket = Bucket(url, WRITE_SECONDS)
            collectors = runtime.thread_pool("collect", 3)
            self._keeper = Keeper(core, link, self._bucket, collectors, self._opened)
            self._sender = Sender(core, link, self._keeper, self._layout, [*self._ranks.values()])
            link = link.on(runtime.thread_pool("lookup", _UPLOAD_LOOKUP_THREADS))
            self.request_sink = self._uploads = Uploads(
                core, link, self._keeper, self._sender, stems_of
            )

    def drop(self, erase: bool) -> list[Future[Any]]:
        """It is off for good. The weights may no longer be those of the fingerprint, and the bucket
        would hand back the very blocks that this engine was told to forget."""
        if self.link.state != "off":
            log.warning("kvtier: the cache was dropped, so the remote tier is off until a restart")
        self.link.turn_off()
        if self._uploads:
            self._uploads.cancel(None)
        return []

    def forget_erased(self) -> Iterator[None]:
        if self._uploads and (erasure := self._core.ledger.origins.erasing):
            self._uploads.cancel(erasure)
            if erasure.tenant is None:
                self._keeper.expire(erasure.before)
        yield from ()

    def scrub(self, erasure: Erasure, deadline: float) -> Task[list[str]]:
        if not self._uploads or erasure.tenant is None:
            return []
        while self._uploads.cancel(erasure):
            if self._core.now() > deadline:
                raise TimeoutError("a write to the remote tier has not ended")
            yield Wait(seconds=0.01)
        erase = partial(erase_tenant, self._bucket, {self.link.key, Key()}, erasure.tenant)
        try:
            erased = yield from self._keeper.call(erase, max(deadline - self._core.now(), 1.0))
        except BucketError as error:
            raise RemoteError(f"the remote tier could not be erased: {error}") from None
        self.link.present.until.clear()
        return [] if erased.locked else [self._settings.remote_url or ""]

    def levels(self) -> dict[str, float]:
        levels: dict[str, float] = {"remote_state:off": 0, f"remote_state:{self.link.state}": 1}
        if self._uploads:
            levels["queued_blocks:to_upload"] = self._uploads.queued
        return levels
