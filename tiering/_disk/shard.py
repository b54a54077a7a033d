"""A worker's hold on the disk: claiming a shard, growing it in budget, and reading it back."""

import ctypes
import errno
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from .budget import DiskBudget
from .files import DiskStore, Volume, use_direct_io
from .folders import FILES, Folder, explain_cold_start, folders, make_room, make_root, turn_at
from .folding import Fold
from .format import ENTRY_BYTES, Format, link_bytes
from .scan import Found, Restored, Scan

_LARGE_SCAN = 100_000


class ShardPlan(NamedTuple):
    roots: list[str]
    fingerprint: str
    rank: int
    notes: dict[str, Any]  # The marker's contents: model, facts, slot_bytes and width.
    budget: DiskBudget
    folds: Sequence[Fold] = ()


def open_for_reading(found: list[Folder], format: Format, generation: int = 0) -> DiskStore:
    """A missing file reads as an empty one, so that slots keep their numbers on every rank."""

    def open_file(path: Path) -> int:
        if path.is_file():
            return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        return os.memfd_create("kvtier-missing")

    volumes = [Volume(*(open_file(folder.path / name) for name in FILES)) for folder in found]
    for volume in volumes:
        use_direct_io(volume.data)
    return DiskStore(volumes, format, generation)


class Shard:
    """One rank's files and their locks. Its methods block, so a worker's disk thread owns it."""

    def __init__(self, plan: ShardPlan) -> None:
        self.store: DiskStore | None = None
        self._plan = plan
        self._format = Format.of(
            plan.fingerprint, plan.rank, plan.notes["slot_bytes"], plan.notes["width"]
        )
        self._locks = ExitStack()
        self._claimed: list[Folder] = []
        self._scan: Scan | None = None

    @property
    def writable(self) -> bool:
        return bool(self._claimed)

    def claim(self, shard: int, generation: int, wipe: bool) -> int | None:
        """Become a shard's writer. Gives the slots that it has room for, or None if it is taken."""
        self.release()
        budget, wanted = self._plan.budget, self._folders(shard)
        for folder in wanted:
            make_root(folder.root)
            with turn_at(folder.root):
                make_room(folder.root, folder.fingerprint, budget.left_over(0))
                if not folder.claim(self._locks, self._plan.notes):
                    self.release()
                    return None
        self._claimed = wanted
        if wipe:
            self.wipe()
        limits = (
            budget.slots * self._format.slot_bytes,
            budget.slots * ENTRY_BYTES,
            budget.links * link_bytes(self._format.width),
        )
        volumes, flags = [], os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        for folder in wanted:
            volumes.append(Volume(*(os.open(folder.path / name, flags, 0o600) for name in FILES)))
            use_direct_io(volumes[-1].data)
            for descriptor, limit in zip(volumes[-1], limits, strict=True):
                if os.fstat(descriptor).st_size > limit:
                    os.ftruncate(descriptor, limit)
        self.store = DiskStore(volumes, self._format, generation)
        largest = max(os.fstat(volume.data).st_size for volume in volumes)
        return largest // self._format.slot_bytes * len(volumes)

    def shards(self) -> list[int]:
        plan = self._plan
        found = (folder for root in plan.roots for folder in folders(Path(root)))
        return sorted({f.shard for f in found if f.fingerprint == plan.fingerprint})

    def view(self, shards: list[int], generation: int) -> None:
        """Read shards that others write, or wrote."""
        self.release()
        found = [folder for shard in shards for folder in self._folders(shard)]
        ours = self._plan.notes.get("fingerprint", self._plan.fingerprint)
        for n, folder in enumerate(found):
            locked = folder.lock_for_reading(self._locks)  # Then nobody can adopt it.
            if folder.owner() not in (ours, folder.fingerprint if locked else ours):
                found[n] = folder._replace(shard=-1)  # There is none, so it reads as empty.
        self.store = open_for_reading(found, self._format, generation)

    def grow(self, slots: int) -> None:
        """Take the space for this many slots now: writes are faster, and find no full disk."""
        assert self.store is not None
        each = slots // len(self._claimed)
        for folder, volume in zip(self._claimed, self.store.volumes, strict=True):
            with turn_at(folder.root):
                make_room(folder.root, folder.fingerprint, self._plan.budget.left_over(each))
            size = os.fstat(volume.data).st_size // self._format.slot_bytes
            if size < each:
                # An entry left past a truncated file's end would otherwise claim the new zeros.
                if os.fstat(volume.index).st_size > size * ENTRY_BYTES:
                    os.ftruncate(volume.index, size * ENTRY_BYTES)
                start, length = (n * self._format.slot_bytes for n in (size, each - size))
                _allocate(volume.data, start, length)

    def wipe(self) -> None:
        self.store = None
        for folder in self._claimed:
            if folder.is_ours():
                folder.empty()
                descriptor = os.open(folder.path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)

    def sync(self) -> None:
        if self.store:
            self.store.sync()

    def scan(self) -> Found:
        assert self.store is not None
        self._scan = Scan(self.store, self._plan.folds)
        return self._scan.found

    def restore(self) -> Restored | None:
        """The next of the scanned records and their ancestors, or None at the end."""
        return self._scan.next_batch() if self._scan else None

    def confirm(self, records: bytes) -> bytes:
        """For each of another rank's `Restored.records`, whether this rank has it too."""
        assert self._scan is not None
        return self._scan.confirm(records)

    def forget_scan(self) -> None:
        large = self._scan and self._scan.found.records > _LARGE_SCAN
        self._scan = None
        if large and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
            trim(0)  # Or glibc keeps the scan's memory, which is nearly as much as the ledger's.

    def why_cold(self) -> str | None:
        plan = self._plan
        return explain_cold_start(Path(plan.roots[0]), plan.fingerprint, plan.notes["facts"])

    def release(self) -> None:
        self.store, self._claimed = None, []
        self.forget_scan()
        self._locks.close()

    def _folders(self, shard: int) -> list[Folder]:
        plan = self._plan
        return [Folder(Path(root), plan.fingerprint, shard, plan.rank) for root in plan.roots]


def _allocate(descriptor: int, start: int, length: int) -> None:
    try:
        os.posix_fallocate(descriptor, start, length)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
        os.ftruncate(descriptor, start + length)
