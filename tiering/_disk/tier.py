"""The disk tier's half in the scheduler's process: a source, and a sink."""

import json
import os
from concurrent.futures import Future
from typing import Any

from .._config.budget import Staging
from .._config.settings import Settings
from .._interfaces import Coverage, NoHit, Positions, Query, Segment
from .._ledger.table import DISK
from .._runtime.messages import Failure
from .._runtime.runtime import Runtime
from .._runtime.tasks import Task, ask
from .._scheduler.core import Core, Engine, Tier
from .._scheduler.memory_sources import held_in
from .._scheduler.workers import START_SECONDS, Workers
from .budget import divide_disk
from .folders import stored_slots
from .folding import folds_for
from .lifecycle import DiskLifecycle
from .sink import DiskSink, Flushers
from .worker import DiskPlan

LANES_PER_DRIVE, _MOST_LANES, LANE_BYTES = 8, 32, 4 << 20


def disk_staging(settings: Settings) -> Staging | None:
    lanes = min(LANES_PER_DRIVE * len(settings.disk_path), _MOST_LANES)
    return Staging(lanes, LANE_BYTES, 4) if settings.reads_disk else None


class DiskTier(Tier):
    """The disk as a `Tier`, in the scheduler's process. The manager's lock guards it."""

    name = "disk"

    def __init__(self, settings: Settings, flushers: Flushers | None) -> None:
        self.staging = disk_staging(settings)
        self._settings, self._flushers = settings, flushers

    def prepare(self, engine: Engine, workers: Workers) -> Task[None]:
        settings, shape = self._settings, engine.shape
        self._budget = budget = divide_disk(settings, workers.slot_sizes, shape)
        notes = {
            **engine.identity._asdict(),
            "width": shape.width,
            "block_size": shape.groups[0].block_size,
        }
        store, roots = notes.pop("store"), list(map(os.fsencode, settings.disk_path))
        for connection, info, leader, _ in workers.all:
            marker = json.dumps(notes | {"slot_bytes": info.slot_bytes})
            plan = DiskPlan(
                roots, store, leader, marker, budget, folds_for(shape), settings.writes_disk
            )
            yield from ask([connection], "open_disk", plan, seconds=START_SECONDS)
        self.capacity = budget.slots * len(roots)
        if not settings.writes_disk:
            self.capacity = stored_slots(settings.disk_path, store)

    def open(self, core: Core, runtime: Runtime) -> None:
        self._core = core
        self.files = files = DiskLifecycle(core, self._budget, runtime.thread_pool("vet", 1))
        source = DiskSource(core, files)
        self.source = source if self._settings.reads_disk else None
        if self._flushers:
            self._flushers.start(core, runtime)
        if self._settings.writes_disk:
            self.sink = DiskSink(core, files, self._flushers, source.is_loading)

    @property
    def opening(self) -> bool:  # type: ignore[override]
        return self.files.state == "opening"

    def drop(self, erase: bool) -> list[Future[Any]]:
        if erase:
            return self.files.wipe()
        self.files.turn_off()
        return []

    def levels(self) -> dict[str, float]:
        size, used = self._core.workers.slot_bytes, self._core.ledger.disk.slots.used
        actors = self._flushers.actors if self._flushers else 0
        return {
            "held_bytes:disk": used * size,
            "budget_bytes:disk": (self.capacity if self.sink else used) * size,
            "flushers:ray": actors,
            "flushers:thread": len(self._core.workers.leaders) - actors if self.sink else 0,
            "disk_state:off": 0,
            f"disk_state:{self.files.state}": 1,
        }


class DiskSource:
    """The disk as a `Source`, in the scheduler's process. The manager's lock guards it.

    A segment's `places` are slots, and its `origin` is the generation that they belong to.
    """

    name, route, in_arena, remote = "disk", "disk_to_device", False, False

    def __init__(self, core: Core, files: DiskLifecycle) -> None:
        self._core, self._files, self._loads = core, files, 0

    def is_loading(self) -> bool:
        """A script can hold blocks for as long as it likes, so only an engine's loads count."""
        return self._loads > 0 and self._core.engine.device_blocks > 0

    def probe(self, query: Query) -> Coverage | NoHit:
        return NoHit.MISS if self._files.vacating else held_in(query, self._core.ledger, DISK)

    def prepare_load(self, query: Query, blocks: Positions) -> Segment | NoHit:
        ledger, rows = self._core.ledger, query.rows_of(blocks)
        ledger.disk.pin(rows)
        self._loads += 1
        slots = list(map(ledger.disk.slot.__getitem__, rows))
        return Segment(blocks, self._core.keys_of(rows), slots, self._files.generation, rows)

    def load_failed(self, segment: Segment, failure: Failure) -> None:
        ledger = self._core.ledger
        if segment.origin != self._files.generation:
            return
        if failure.kind == "unreadable":
            self._files.set_aside("disk_error", failure.detail)
        elif damaged := [row for key in failure.keys if (row := ledger.blocks.find(key))]:
            message = f"{len(damaged)} records on disk are damaged, and will be computed again"
            self._core.stats.fault("checksum", message, len(damaged))
            ledger.disk.drop(damaged)

    def release(self, segment: Segment) -> None:
        self._core.ledger.disk.unpin(segment.rows)
        self._loads -= 1
