"""The disk tier's half in the scheduler's process, which builds and joins the other modules."""

import json
import os
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np

from .._board.board import Board
from .._interfaces import DrainTerms
from .._ledger.origins import Erasure
from .._ledger.table import DISK, SHARED
from .._runtime.receipts import Receipt
from .._runtime.rpc import Connection
from .._runtime.typed_calls import Stub
from .._runtime.waiting import Condition, Task
from .._scheduler.engine import Engine
from .._scheduler.summary import room_in_words
from .._scheduler.tier import ErasureJob, Tier, TierParts
from .._scheduler.workers import Workers
from .allotment import Allotment, Shortage
from .budget import divide_disk
from .clearing import Clearer
from .folders import stored_slots
from .folding import folds_for
from .idle import IdleShards
from .lifecycle import DiskLifecycle
from .links import Links
from .mirrors import Mirrors
from .neighbours import Neighbours
from .own_shard import OwnShard
from .ranks import Ranks
from .readback import ReadBack
from .settings import DiskSettings
from .shard import Shard
from .shrinking import Shrinker
from .side_files import JournalWriter, SideFileWriter, room_for_policy
from .sink import DiskSink, Flushers, RankWriters
from .source import DiskSource
from .space import Space
from .views import Views
from .worker import DiskPlan, DiskWorker

_SMALL_STORE = 20_000  # A store of this many slots is read back in a moment.
_NEIGHBOURS = 7  # The ledger has room for the shards of this many other engines of its size.
_LEAST_NEIGHBOUR_SLOTS = 1 << 18  # An engine that only reads has no size to judge theirs by.


class DiskTier(Tier):
    """The disk as a `Tier`, in the scheduler's process. The manager's lock guards it."""

    name = "disk"

    def __init__(self, settings: DiskSettings, flushers: Flushers | None) -> None:
        self.served_bits = DISK | SHARED if settings.reads_disk else 0
        # The ledger's tier bits that peers may load from this engine. An engine that writes offers
        # only its own shard, or every engine on the disk would list the same blocks to the pool.
        self.lent_bits = self.served_bits & ~SHARED if settings.writes_disk else self.served_bits
        self._settings = settings
        self._flushers = flushers

    def prepare(self, engine: Engine, workers: Workers) -> Task[None]:
        settings = self._settings
        shape = engine.shape
        self._shape = shape
        self._slot_bytes = workers.slot_bytes
        self._leaders = len(workers.leaders)
        self._budget = divide_disk(settings, workers.slot_sizes, shape)
        self._unmaps = True
        # Each machine has folders of its own, unless they all mount the same ones.
        self._first_on_machines: dict[str, Connection] = {}
        marker = {
            **engine.identity._asdict(),
            "width": shape.width,
            "block_size": shape.groups[0].block_size,
            "drives": len(settings.disk_path),
            "folds": folds_for(shape),
        }
        del marker["store"]  # The folders' names have it.
        for worker in workers.all:
            own_facts: dict[str, int] = {"slot_bytes": worker.info.slot_bytes}
            if worker.leader and worker.info.machine == workers.all[0].info.machine:
                own_facts["beside_first_rank"] = True
            plan = DiskPlan(
                roots=self._roots(),
                fingerprint=engine.identity.store,
                rank=worker.leader,
                marker=json.dumps(marker | own_facts),
                budget=self._budget,
                writes=settings.writes_disk,
                engines=engine.local_engines,
                member=engine.member,
            )
            stub = Stub(DiskWorker, [worker.connection])
            self._unmaps &= yield from stub.ask_one(DiskWorker.open_disk, plan)
            self._first_on_machines.setdefault(worker.info.machine, worker.connection)
        stored = stored_slots(settings.disk_path, engine.identity.store)
        if settings.writes_disk:
            self.capacity = self._budget.slots * len(settings.disk_path)
            neighbour_slots = self.capacity
        else:
            self.capacity = stored
            neighbour_slots = max(stored, _LEAST_NEIGHBOUR_SLOTS)
        self.opens_quickly = stored <= _SMALL_STORE
        self.others_capacity = max(stored, _NEIGHBOURS * neighbour_slots)

    def open(self, parts: TierParts) -> None:
        ledger = parts.ledger
        tasks = parts.tasks
        stats = parts.stats
        self._ledger = ledger
        self._stats = stats
        settings = self._settings
        drives = len(settings.disk_path)
        slots = ledger.disk.slots
        shards = Ranks(Shard, parts.workers)
        views = Ranks(Views, parts.workers)
        helper = parts.runtime.thread_pool("vet", 1)
        changed = Condition()

        links = Links(ledger, self._budget.links * drives)
        ledger.disk.listen_for_vacated(links.detach)
        read_back = ReadBack(parts.engine.vet, helper)
        shard = OwnShard(ledger, stats, shards, links, read_back, self._unmaps)
        neighbours = Neighbours(Mirrors(ledger), tasks, stats, views, read_back, settings)
        journal = JournalWriter(shards.first)
        side_files = None
        if settings.writes_disk:
            policy_bytes = room_for_policy(self._budget, drives)
            side_files = SideFileWriter(ledger, tasks, helper, shards.first, journal, policy_bytes)

        allotment = Allotment(self._budget, drives, self._slot_bytes, slots, neighbours)
        shortage = Shortage(slots, tasks, stats)
        clearer = Clearer(slots, links.slots, shards.leaders, journal)
        shrinker = Shrinker(ledger, tasks, shards, links, allotment, clearer, self._slot_bytes)
        idle = IdleShards(ledger, views, neighbours, self._unmaps)
        space = Space(
            slots,
            tasks,
            shards.leaders,
            allotment,
            shortage,
            clearer,
            shrinker,
            idle,
            journal,
            changed,
        )
        self.files = DiskLifecycle(
            ledger, tasks, stats, views, shard, space, neighbours, side_files, changed
        )

        source = DiskSource(ledger, stats, self.files, has_device=parts.engine.device_blocks > 0)
        if settings.reads_disk:
            self.source = source
        if self._flushers:
            self._flushers.start(parts)
        if settings.writes_disk:
            connections = parts.workers.connections
            leaders = {rank: Stub(DiskWorker, [connections[rank]]) for rank in shards.leader_ranks}
            writers = RankWriters(tasks, stats, leaders, self._flushers)
            sink = DiskSink(
                ledger, stats, settings, self.files, links, journal, writers, source.is_loading
            )
            self.writer = parts.write_behind(sink)

    @property
    def is_opening(self) -> bool:
        return self.files.state == "opening"

    def summary(self) -> str:
        settings = self._settings
        roots = ", ".join(ascii(str(path)) for path in settings.disk_path)
        if not settings.writes_disk:
            return f"{settings.disk_mode}, any size in {roots}, {self.files.summary}"
        size = room_in_words(self._shape, settings.disk_size or 0, self.capacity)
        flush = "threads"
        if settings.flush == "ray":
            flush = "Ray actors, and threads until they are up"
        return f"{settings.disk_mode}, {size} in {roots}, {self.files.summary}; flush {flush}"

    def boards(self) -> list[Board]:
        name = os.fsencode(self._settings.disk_path[0]).decode(errors="backslashreplace")
        first, *others = self._first_on_machines.values()
        return [Board(name, first, may_write=self._settings.writes_disk, annexes=others)]

    def read_only_addresses(self) -> list[bytes]:
        return [] if self._settings.writes_disk else self._roots()

    def drop(self, erase: bool) -> list[Future[Any]]:
        if erase:
            return self.files.wipe()
        self.files.turn_off()
        return []

    def invalidate(self, rows: list[int]) -> None:
        self.files.neighbours.mirrors.forget(np.array(rows, np.int64))
        self._ledger.disk.drop(rows)
        if self.writer and self.files.space.is_open and self._ledger.disk.slots.dirty:
            self.files.space.scrub()  # Otherwise a restart would find their records again.

    def drain(self, terms: DrainTerms) -> Task[Receipt]:
        if not self.writer:
            return Receipt(DiskSink.title, 0, "block", None)
        totals = self._stats.totals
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

    def erase(self, job: ErasureJob) -> Task[list[Receipt]]:
        """Erase from the engine's own shard, and from the idle ones of its fingerprint."""
        if not self.writer:
            return []
        in_idle_shards = yield from self.files.scrub(job.erasure, job.deadline)
        # A shard that was still being read back had blocks that the ledger never took in.
        refused = self._ledger.origins.take_refused(job.erasure.tenants)
        count = (job.dropped[DISK] or refused) + in_idle_shards
        return [Receipt(DiskSink.title, count, "block", None)]

    def totals(self) -> dict[str, int]:
        ledger = self._ledger
        return {
            "evicted_blocks:disk": ledger.disk.evictions + ledger.idle.evictions,
            "stored_blocks:disk": ledger.disk.commits,
        }

    def levels(self) -> dict[str, float]:
        shared = self.files.neighbours.mirrors.blocks
        # An engine that only reads has no budget, so both gauges show what it can read.
        held = self._ledger.disk.slots.used if self.writer else shared
        budget = self.capacity if self.writer else shared
        actors = self._flushers.actors if self._flushers else 0
        return {
            "held_bytes:disk": held * self._slot_bytes,
            "budget_bytes:disk": budget * self._slot_bytes,
            "shared_bytes:": shared * self._slot_bytes,
            "flushers:ray": actors,
            "flushers:thread": self._leaders - actors if self.writer else 0,
            "disk_state:off": 0,
            f"disk_state:{self.files.state}": 1,
        }

    def _roots(self) -> list[bytes]:
        return [os.fsencode(root) for root in self._settings.disk_path]
