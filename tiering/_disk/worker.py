"""The disk tier's half in a worker: it reads for loads, writes, and answers for its shard."""

import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .._runtime.messages import Read
from .._worker.sharing import Shared, SharedFiles
from .._worker.worker import WorkerParts
from .budget import DiskBudget, require_disk
from .files import Write
from .folding import Fold
from .shard import Shard, ShardPlan

WRITERS_PER_DRIVE = 4


class DiskPlan(NamedTuple):
    roots: list[bytes]  # As bytes, since a path need not be UTF-8.
    fingerprint: str
    rank: int
    marker: str
    budget: DiskBudget
    folds: list[Fold]
    writes: bool


class DiskWorker:
    """The disk in a worker. Lanes read, a thread pool writes, and one thread does the rest."""

    stall_seconds = 5.0

    def __init__(self, worker: WorkerParts) -> None:
        self._worker = worker
        self._thread = worker.runtime.thread_pool("disk", 1)
        worker.handlers.add(self._thread.submit, open_disk=self._open)

    def read(self, piece: Read, first: int) -> list[bytes]:
        store = self.shard.store
        if store is None or store.generation != piece.origin:
            return piece.keys
        buffers = self._worker.arena.buffers[first : first + len(piece.keys)]
        damaged = store.read(buffers, piece.places, piece.keys)
        if damaged and self.shard.writable:  # Or the next start would announce them again.
            store.erase([piece.places[i] for i in damaged])
        return [piece.keys[i] for i in damaged]

    def _open(self, plan: DiskPlan) -> None:
        worker, roots = self._worker, list(map(os.fsdecode, plan.roots))
        for root in () if worker.plan.leader else roots:
            require_disk(Path(root), plan.budget.size if plan.writes else None)
        notes = json.loads(plan.marker)
        self.shard = shard = Shard(
            ShardPlan(roots, plan.fingerprint, plan.rank, notes, plan.budget, plan.folds)
        )
        methods = shard.claim, shard.shards, shard.view, shard.grow, shard.wipe, shard.sync
        reading = shard.scan, shard.restore, shard.confirm, shard.forget_scan, shard.why_cold
        calls = {method.__name__: method for method in (*methods, *reading)}
        worker.handlers.add(
            lambda call: self._thread.submit(partial(self._then_share, call)), **calls
        )
        if plan.writes and not worker.plan.leader:
            writers = worker.runtime.thread_pool("write", WRITERS_PER_DRIVE * len(roots))
            worker.handlers.add(writers.submit, write=self._write)
        worker.add_reader("disk", self)
        worker.runtime.on_close(self._close)

    def _then_share(self, call: Callable[[], Any]) -> Any:
        """Actors get the files each time that they are opened anew."""
        before = self.shard.store
        try:
            return call()
        finally:
            if (store := self.shard.store) is not before:
                files = store.share() if store else SharedFiles()
                self._worker.sharing.offer(
                    Shared(self._worker.arena, files if files.fit else SharedFiles())
                )

    def _write(self, job: Write) -> None:
        if (store := self.shard.store) is None:
            raise OSError("the disk store is closed")
        store.write(self._worker.arena.buffers, job)

    def _close(self) -> None:
        self._worker.sharing.end_flushers()  # Before the shard's lock goes.
        self.shard.release()
