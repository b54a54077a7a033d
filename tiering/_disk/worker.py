"""The disk tier's half in a worker: it reads for loads, writes, and answers for its shard."""

import json
import math
import os
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .._board import place
from .._interfaces import Missing, Reader
from .._runtime.messages import Read
from .._runtime.stats import log
from .._runtime.typed_calls import handlers_of, served
from .._scheduler.workers import START_SECONDS
from .._worker.sharing import Shared, SharedFiles
from .._worker.worker import WorkerParts
from .budget import DiskBudget, require_disk
from .files import Buffers, DiskStore, Write
from .filesystem import Abilities, try_calls
from .folding import Fold
from .idle_erasure import Shards
from .mirrors import runs_by_shard
from .place import OwnFolderPlace
from .shard import Claims, Shard, ShardPlan
from .views import Views

WRITERS_PER_DRIVE = 4


class DiskPlan(NamedTuple):
    """What the scheduler tells a worker's half of the disk tier at start-up."""

    roots: list[bytes]  # As bytes, since a path need not be UTF-8.
    fingerprint: str
    rank: int  # The rank in the folders' names. A replica has its leader's (`ranks.py`).
    marker: str  # As JSON.
    budget: DiskBudget
    writes: bool
    engines: int  # How many data-parallel ranks there are on the machine.
    member: str  # The engine's `Runtime.name`.


class DiskWorker(Reader):
    """The disk tier in a worker.

    The loader's lanes read, and a pool writes. The `disk` thread runs the calls on the engine's own
    `Shard`, and the `follow` thread those on the `Views` of the others.
    """

    stall_seconds = 5.0

    def __init__(self, worker: WorkerParts) -> None:
        self._worker = worker
        self._thread = worker.runtime.thread_pool("disk", 1)
        worker.handlers.add(self._thread.submit, open_disk=self.open_disk)

    @served(START_SECONDS)
    def open_disk(self, plan: DiskPlan) -> bool:
        """Check the folders, and begin to answer the other calls. Raises `SetupError`.

        Gives whether the filesystems can give back the space of single slots.
        """
        worker = self._worker
        is_leader = not worker.plan.leader
        roots = [os.fsdecode(root) for root in plan.roots]
        unmaps = True
        if is_leader:
            for root in roots:
                unmaps &= _check_folder(Path(root), plan).unmaps
        marker = json.loads(plan.marker)
        shard_plan = ShardPlan(
            roots=roots,
            fingerprint=plan.fingerprint,
            rank=plan.rank,
            marker=marker,
            budget=plan.budget,
            folds=[Fold(*fold) for fold in marker["folds"]],
            unmaps=unmaps,
            started=worker.runtime.now(),
            member=plan.member,
        )
        self.shard = Shard(shard_plan)
        self.views = Views(shard_plan, self.shard)
        follower = worker.runtime.thread_pool("follow", 1)
        worker.handlers.add(self._run_on_shard, **handlers_of(self.shard))
        worker.handlers.add(follower.submit, **handlers_of(self.views))
        if plan.writes and is_leader:
            writers = worker.runtime.thread_pool("write", WRITERS_PER_DRIVE * len(roots))
            worker.handlers.add(writers.submit, write=self.write)
            renewer = worker.runtime.thread_pool("claim", 1)
            worker.handlers.add(renewer.submit, **handlers_of(Claims(self.shard)))
        if is_leader:
            paths = list(map(Path, roots))
            shards = Shards(paths, paths, strays_beside=plan.fingerprint if plan.rank else None)
            place.serve(OwnFolderPlace(shards, plan.writes), worker.runtime, worker.handlers)
        worker.sharing.add_lender(self._files_of_other_shard)
        worker.add_reader("disk", self)
        worker.runtime.on_close(self._close)
        return unmaps

    @served(math.inf)
    def write(self, job: Write) -> None:
        store = self.shard.store
        if store is None:
            raise OSError("the disk store is closed")
        store.write(self._worker.arena.buffers, job)

    def read(self, piece: Read, first: int) -> list[bytes]:
        damaged = list[bytes]()
        buffers = self._worker.arena.buffers[first:]
        for shard, slots, run in runs_by_shard(piece.places):
            if shard is None:
                damaged += self._read_own(piece.origin, buffers[run], slots, piece.keys[run])
            else:
                damaged += self._read_other(shard, buffers[run], slots, piece.keys[run])
        return damaged

    def _read_own(
        self, generation: int, buffers: Buffers, slots: list[int], keys: list[bytes]
    ) -> list[bytes]:
        """Read from the engine's own shard, and give the keys of the blocks that were not whole."""
        store = self.shard.store
        if store is None or store.generation != generation:
            return keys
        damaged = store.read(buffers, slots, keys)
        if damaged and self.shard.claimed:  # Otherwise the next start would announce them again.
            store.erase([slots[i] for i in damaged])
        return [keys[i] for i in damaged]

    def _read_other(
        self, shard: int, buffers: Buffers, slots: list[int], keys: list[bytes]
    ) -> list[bytes]:
        """Read from another engine's shard, and give the damaged keys. Raises `Missing`."""
        store = self.views.store(shard)
        if not store:
            raise Missing(keys)
        try:
            failed = store.read(buffers, slots, keys)
        except OSError:  # A fault there must not set this engine's own shard aside.
            raise Missing(keys) from None
        # A writer blanks a slot's entry before it touches the bytes, so an eviction is no damage.
        evicted = [keys[i] for i in failed if not store.holds(slots[i], keys[i])]
        if evicted:
            raise Missing(evicted)
        return [keys[i] for i in failed]

    def _run_on_shard(self, call: Callable[[], Any]) -> Future[Any]:
        return self._thread.submit(partial(self._then_share, call))

    def _then_share(self, call: Callable[[], Any]) -> Any:
        """Make a call on the shard. If that opens or closes its files, the actors are told."""
        before = self.shard.store
        try:
            return call()
        finally:
            store = self.shard.store
            if store is not before:
                self._worker.sharing.offer(Shared(self._worker.arena, _files_of(store)))

    def _files_of_other_shard(self, shard: int) -> SharedFiles:
        return _files_of(self.views.store(shard))

    def _close(self) -> None:
        self._worker.sharing.end_flushers()  # They must not write once the lock has gone.
        self.shard.release()
        self.views.watch([])


def _check_folder(root: Path, plan: DiskPlan) -> Abilities:
    """What the folder's filesystem can do. The first rank logs what it lacks."""
    size = plan.budget.size if plan.writes else None
    warnings = require_disk(root, size, plan.engines)
    abilities = try_calls(root) if plan.writes else Abilities()
    warnings += [f"disk_path={str(root)!r} {lack}" for lack in abilities.lacks()]
    if plan.rank == 0:
        for warning in warnings:
            log.warning("kvtier: %s", warning)
    return abilities


def _files_of(store: DiskStore | None) -> SharedFiles:
    """A store's files for another process, or none if one message cannot carry them all."""
    if not store:
        return SharedFiles()
    files = store.share()
    return files if files.fit else SharedFiles()
