"""The disk tier's half in a worker: it reads for loads, writes, and answers for its shard."""

import json
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .._interfaces import Missing, Reader
from .._runtime.messages import Read
from .._runtime.stats import log
from .._worker.sharing import Shared, SharedFiles
from .._worker.worker import WorkerParts
from .budget import DiskBudget, require_disk
from .files import Buffers, DiskStore, Write
from .filesystem import Abilities, try_calls
from .folding import Fold
from .mirrors import runs_by_shard
from .shard import Shard, ShardPlan
from .views import Views

WRITERS_PER_DRIVE = 4
_OWN_CALLS = (
    *("claim", "view", "release", "wipe", "sync", "identities"),
    *("scan", "restore", "confirm", "forget_scan", "why_cold", "saved_policy"),
    *("grow", "make_room", "discard", "write_links", "cut_links"),
    *("save_worth", "save_policy", "publish"),
)
_OTHER_CALLS = (
    *("survey", "watch", "scan_other", "restore_other", "confirm_other", "news"),
    *("trim", "cut", "remove", "remove_idle", "survivors", "keep_only"),
)


class DiskPlan(NamedTuple):
    roots: list[bytes]  # As bytes, since a path need not be UTF-8.
    fingerprint: str
    rank: int
    marker: str
    budget: DiskBudget
    writes: bool
    engines: int  # How many data-parallel ranks there are on the machine.


class DiskWorker(Reader):
    """The disk in a worker. Lanes read, a pool writes, and one thread each sees to the engine's own
    shard and to the others."""

    stall_seconds = 5.0

    def __init__(self, worker: WorkerParts) -> None:
        self._worker = worker
        self._thread = worker.runtime.thread_pool("disk", 1)
        worker.handlers.add(self._thread.submit, open_disk=self._open)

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
        store = self.shard.store
        if store is None or store.generation != generation:
            return keys
        damaged = store.read(buffers, slots, keys)
        if damaged and self.shard.claimed:  # Or the next start would announce them again.
            store.erase([slots[i] for i in damaged])
        return [keys[i] for i in damaged]

    def _read_other(
        self, shard: int, buffers: Buffers, slots: list[int], keys: list[bytes]
    ) -> list[bytes]:
        if not (store := self.views.store(shard)):
            raise Missing(keys)
        try:
            failed = store.read(buffers, slots, keys)
        except OSError:  # It must not set this engine's own shard aside.
            raise Missing(keys) from None
        # A writer blanks a slot's entry before it touches the bytes.
        if evicted := [keys[i] for i in failed if not store.holds(slots[i], keys[i])]:
            raise Missing(evicted)
        return [keys[i] for i in failed]

    def _open(self, plan: DiskPlan) -> bool:
        """Returns whether the filesystems can give back the space of single slots."""
        worker = self._worker
        roots = list(map(os.fsdecode, plan.roots))
        notes = json.loads(plan.marker)
        unmaps = True
        for root in () if worker.plan.leader else map(Path, roots):
            warnings = require_disk(root, plan.budget.size if plan.writes else None, plan.engines)
            abilities = try_calls(root) if plan.writes else Abilities()
            warnings += (f"disk_path={str(root)!r} {lack}" for lack in abilities.lacks())
            for warning in () if plan.rank else warnings:
                log.warning("kvtier: %s", warning)
            unmaps &= abilities.unmaps
        folds = [Fold(*fold) for fold in notes["folds"]]
        now = worker.runtime.now()
        terms = ShardPlan(
            roots, plan.fingerprint, plan.rank, notes, plan.budget, folds, unmaps, now
        )
        self.shard = Shard(terms)
        self.views = Views(terms, self.shard)
        worker.handlers.add(
            lambda call: self._thread.submit(partial(self._then_share, call)),
            **_calls(self.shard, _OWN_CALLS),
        )
        worker.handlers.add(
            worker.runtime.thread_pool("follow", 1).submit, **_calls(self.views, _OTHER_CALLS)
        )
        if plan.writes and not worker.plan.leader:
            writers = worker.runtime.thread_pool("write", WRITERS_PER_DRIVE * len(roots))
            worker.handlers.add(writers.submit, write=self._write)
        worker.sharing.other_files = lambda shard: _files_of(self.views.store(shard))
        worker.add_reader("disk", self)
        worker.runtime.on_close(self._close)
        return unmaps

    def _then_share(self, call: Callable[[], Any]) -> Any:
        """Actors get the files each time that they are opened anew."""
        before = self.shard.store
        try:
            return call()
        finally:
            if (store := self.shard.store) is not before:
                self._worker.sharing.offer(Shared(self._worker.arena, _files_of(store)))

    def _write(self, job: Write) -> None:
        if (store := self.shard.store) is None:
            raise OSError("the disk store is closed")
        store.write(self._worker.arena.buffers, job)

    def _close(self) -> None:
        self._worker.sharing.end_flushers()  # Before the shard's lock goes.
        self.shard.release()
        self.views.watch([])


def _files_of(store: DiskStore | None) -> SharedFiles:
    """None of them, if one message cannot carry them all."""
    return files if store and (files := store.share()).fit else SharedFiles()


def _calls(owner: object, names: Iterable[str]) -> dict[str, Callable[..., Any]]:
    return {name: getattr(owner, name) for name in names}
