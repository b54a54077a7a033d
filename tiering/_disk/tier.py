"""The disk tier's half in the scheduler's process: a source, and a sink."""

import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np

from .._interfaces import Coverage, DrainTerms, NoHit, Positions, Query, Segment
from .._ledger.origins import Erasure
from .._ledger.table import DISK, SHARED
from .._runtime.messages import Failure
from .._runtime.receipts import Receipt
from .._runtime.rpc import RemoteError
from .._runtime.tasks import ask
from .._runtime.waiting import Task
from .._scheduler.engine import Engine
from .._scheduler.memory_sources import held_in
from .._scheduler.summary import room_in_words
from .._scheduler.tier import ErasureJob, Tier, TierParts
from .._scheduler.workers import START_SECONDS, Workers
from .budget import divide_disk
from .folders import stored_slots
from .folding import folds_for
from .lifecycle import DiskLifecycle
from .mirrors import SHARD_SHIFT
from .settings import DiskSettings
from .sink import DiskSink, Flushers
from .worker import DiskPlan

_SMALL_STORE = 20_000  # A store of this many slots is read back in a moment.
_NEIGHBOURS = 7  # The ledger has room for the shards of this many other engines of its size.


class DiskTier(Tier):
    """The disk as a `Tier`, in the scheduler's process. The manager's lock guards it."""

    name = "disk"

    def __init__(self, settings: DiskSettings, flushers: Flushers | None) -> None:
        self.served_bits = DISK | SHARED if settings.reads_disk else 0
        # If writers lent the others' shards too, each of them would list all of those to a pool.
        self.lent_bits = self.served_bits & ~SHARED if settings.writes_disk else self.served_bits
        self._settings = settings
        self._flushers = flushers

    def prepare(self, engine: Engine, workers: Workers) -> Task[None]:
        settings = self._settings
        shape = engine.shape
        self._budget = budget = divide_disk(settings, workers.slot_sizes, shape)
        notes = {
            **engine.identity._asdict(),
            "width": shape.width,
            "block_size": shape.groups[0].block_size,
            "drives": len(settings.disk_path),
            "folds": folds_for(shape),
        }
        store = notes.pop("store")
        roots = list(map(os.fsencode, settings.disk_path))
        self._unmaps = True
        writes = settings.writes_disk
        for connection, info, leader, _ in workers.all:
            marker = json.dumps(notes | {"slot_bytes": info.slot_bytes})
            plan = DiskPlan(roots, store, leader, marker, budget, writes, engine.local_engines)
            (unmaps,) = yield from ask([connection], "open_disk", plan, seconds=START_SECONDS)
            self._unmaps &= unmaps
        stored = stored_slots(settings.disk_path, store)
        self.capacity = budget.slots * len(roots) if writes else stored
        self.opens_quickly = stored <= _SMALL_STORE
        self.others_capacity = max(
            stored, _NEIGHBOURS * (self.capacity if writes else max(stored, 1 << 18))
        )

    def open(self, parts: TierParts) -> None:
        self._core = parts
        settings = self._settings
        helper = parts.runtime.thread_pool("vet", 1)
        self.files = DiskLifecycle(parts, settings, self._budget, self._unmaps, helper)
        source = DiskSource(parts, self.files)
        if settings.reads_disk:
            self.source = source
        if self._flushers:
            self._flushers.start(parts)
        if settings.writes_disk:
            sink = DiskSink(parts, settings, self.files, self._flushers, source.is_loading)
            self.writer = parts.write_behind(sink)

    @property
    def is_opening(self) -> bool:
        return self.files.state == "opening"

    def summary(self) -> str:
        settings = self._settings
        roots = ", ".join(ascii(str(path)) for path in settings.disk_path)
        if not settings.writes_disk:
            return f"{settings.disk_mode}, any size in {roots}, {self.files.summary}"
        size = room_in_words(self._core.engine.shape, settings.disk_size or 0, self.capacity)
        flush = (
            "Ray actors, and threads until they are up" if settings.flush == "ray" else "threads"
        )
        return f"{settings.disk_mode}, {size} in {roots}, {self.files.summary}; flush {flush}"

    def addresses(self) -> list[bytes]:
        return [os.fsencode(root) for root in self._settings.disk_path]

    def drop(self, erase: bool) -> list[Future[Any]]:
        if erase:
            return self.files.wipe()
        self.files.turn_off()
        return []

    def invalidate(self, rows: list[int]) -> None:
        self.files.neighbours.mirrors.forget(np.array(rows, np.int64))
        self._core.ledger.disk.drop(rows)
        if self.writer and self.files.space.is_open and self._core.ledger.disk.slots.dirty:
            self.files.space.scrub()  # Or a restart would find their records again.

    def drain(self, terms: DrainTerms) -> Task[Receipt]:
        if not self.writer:
            return Receipt(DiskSink.title, 0, "block", None)
        totals = self._core.stats.totals
        refused_before = totals["dropped_blocks:disk_refused"]
        receipt = yield from self.writer.drain(terms)
        refused = totals["dropped_blocks:disk_refused"] - refused_before
        # Within its budget the tier may refuse blocks that are worth less than those that it has.
        if receipt.problem is None and refused and self.files.space.is_short:
            return receipt._replace(
                problem=f"{refused} blocks are not written, as the drive is full"
            )
        return receipt

    def forget(self, erasure: Erasure) -> Iterator[None]:
        return self.files.neighbours.mirrors.forget_erased()

    def erase(self, job: ErasureJob) -> Task[Receipt]:
        if not self.writer:
            problem = "disk_mode is read-only, so run `kvtier purge` to erase the files"
            return Receipt(DiskSink.title, 0, "record", problem, left_at=self.addresses())
        from_idle_shards = yield from self.files.scrub(job.erasure, job.deadline)
        own_folders = yield from self.files.identities()
        count = job.dropped[DISK] + from_idle_shards
        return Receipt(DiskSink.title, count, "record", None, finished=own_folders)

    def expire(self, job: ErasureJob) -> Task[None]:
        if not self.writer:
            return
        try:
            yield from self.files.scrub(job.erasure, job.deadline)
        except (RemoteError, TimeoutError) as error:
            self._core.stats.fault("disk_error", f"expired blocks could not be erased: {error}")

    def totals(self) -> dict[str, int]:
        ledger = self._core.ledger
        return {
            "evicted_blocks:disk": ledger.disk.evictions + ledger.idle.evictions,
            "stored_blocks:disk": ledger.disk.commits,
        }

    def levels(self) -> dict[str, float]:
        size = self._core.workers.slot_bytes
        used = self._core.ledger.disk.slots.used
        shared = self.files.neighbours.mirrors.blocks
        used = used if self.writer else shared
        actors = self._flushers.actors if self._flushers else 0
        return {
            "held_bytes:disk": used * size,
            "budget_bytes:disk": (self.capacity if self.writer else used) * size,
            "shared_bytes:": shared * size,
            "flushers:ray": actors,
            "flushers:thread": len(self._core.workers.leaders) - actors if self.writer else 0,
            "disk_state:off": 0,
            f"disk_state:{self.files.state}": 1,
        }


class DiskSource:
    """The disk as a `Source`, in the scheduler's process. The manager's lock guards it.

    A segment's `places` are as `SHARD_SHIFT` says, and its `origin` is their generation. Only the
    engine's own slots can be pinned. Another engine may evict a block before it has been read.
    """

    name = "disk"
    route = "disk_to_device"
    in_arena = False
    remote = False
    asks_early = False

    def __init__(self, core: TierParts, files: DiskLifecycle) -> None:
        self._core = core
        self._files = files
        self._loads = 0

    def is_loading(self) -> bool:
        """A script can hold blocks for as long as it likes, so only an engine's loads count."""
        return self._loads > 0 and self._core.engine.device_blocks > 0

    def probe(self, query: Query) -> Coverage | NoHit:
        if self._files.vacating:
            return NoHit.MISS
        return held_in(query, self._core.ledger, DISK | SHARED)

    def prepare_load(self, query: Query, blocks: Positions) -> Segment | NoHit:
        ledger = self._core.ledger
        rows = query.rows_of(blocks)
        places = self._files.places(rows)
        ledger.disk.pin(_own(rows, places))
        self._loads += 1
        return Segment(
            blocks, self._core.ledger.keys_of(rows), places, self._files.generation, rows
        )

    def load_failed(self, segment: Segment, failure: Failure) -> None:
        if segment.origin != self._files.generation:
            return
        if failure.kind == "unreadable":
            self._files.set_aside("disk_error", failure.detail)
            return
        keys = set(failure.keys)
        failed = np.array([key in keys for key in segment.keys])
        places = np.array(segment.places)[failed]
        rows = np.array(segment.rows)[failed]
        self._files.neighbours.mirrors.lose(places, rows)
        if failure.kind != "missing" and (count := len(rows)):
            message = f"{count} records on disk are damaged, and will be computed again"
            self._core.stats.fault("checksum", message, count)
            self._core.ledger.disk.drop(_own(rows.tolist(), places.tolist()))

    def release(self, segment: Segment) -> None:
        self._core.ledger.disk.unpin(_own(segment.rows, segment.places))
        self._loads -= 1


def _own(rows: Sequence[int], places: list[int]) -> Sequence[int]:
    if not max(places, default=0) >> SHARD_SHIFT:
        return rows
    return [row for row, place in zip(rows, places, strict=True) if not place >> SHARD_SHIFT]
