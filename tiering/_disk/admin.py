"""Lists, verifies and removes the data in disk tiers' folders, by fingerprint."""

import contextlib
import mmap
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._runtime import syscalls
from .._worker.arena import PAGE
from .folders import MARKER, Difference, Folder, differences, folders, strangers
from .format import ENTRY_BYTES, Format, link_bytes
from .shard import open_store
from .turns import PATIENT_SECONDS, turn_at

_MAX_SLOT_BYTES = 1 << 33
_MAX_WIDTH = 1 << 20
_INDEX_READ_BYTES = ENTRY_BYTES << 16
_DATA_READ_BYTES = 16 << 20
_RETRIES = 2
_RETRY_SECONDS = 0.05

Stores = dict[str, list[Folder]]


class StoreSummary(NamedTuple):
    """One fingerprint's data. The fields are the keys of `kvtier store list --json`."""

    fingerprint: str
    model: str | None
    shards: int
    ranks: int
    blocks: int
    bytes: int
    last_written: float
    in_use: bool | None  # None if this user cannot tell.
    differences: list[Difference]  # How its facts differ from the newest store's (`ours`).
    facts: dict[str, Any] | None


class FolderCheck(NamedTuple):
    """One folder's state. The fields are the keys of `kvtier store verify --json`."""

    path: str
    fingerprint: str
    ok: bool
    records: int
    damaged_records: int
    damaged_links: int
    error: str | None  # Why it could not be verified.


def real_paths(paths: Iterable[Path]) -> list[Path]:
    return list(dict.fromkeys(Path(os.path.realpath(os.path.expanduser(p))) for p in paths))


def require_roots(paths: Iterable[Path]) -> None:
    """Raises `ValueError` unless each of these could be an engine's `disk_path`."""
    for root in real_paths(paths):
        if not root.is_dir():
            raise ValueError(f"{root} is not a folder: give an engine's disk_path")
        if (root / MARKER).exists():
            raise ValueError(f"{root} is one shard: give the disk_path, {root.parent}")


def unreadable(root: Path) -> list[Path]:
    """The shards under a root that this user cannot read, or the root itself if it is unreadable.

    `folders` skips such shards, so a caller that did not check would take them for no data.
    """
    return strangers(root) if os.access(root, os.R_OK | os.X_OK) else [root]


def find_stores(paths: Iterable[Path]) -> Stores:
    """Each fingerprint's folders, the last written first. Raises `ValueError`."""
    stores: Stores = {}
    for root in real_paths(paths):
        if private := unreadable(root):
            raise ValueError(f"{private[0]} is private: run this as the engine's user")
        for folder in folders(root):
            stores.setdefault(folder.fingerprint, []).append(folder)
    return dict(sorted(stores.items(), key=lambda item: -max(map(Folder.last_written, item[1]))))


def describe(stores: Stores) -> list[StoreSummary]:
    """A summary of each store, with its differences from the first."""
    summaries: list[StoreSummary] = []
    for fingerprint, parts in stores.items():
        undamaged = filter(None, map(Folder.marker, parts))
        marker: dict[str, Any] = next(undamaged, {})
        facts = marker.get("facts")
        newest = summaries[0].facts if summaries else None
        summaries.append(
            StoreSummary(
                fingerprint=fingerprint,
                model=str(marker["model"]) if "model" in marker else None,
                shards=len({folder.shard for folder in parts}),
                ranks=len({folder.rank for folder in parts}),
                blocks=_count_blocks(parts),
                bytes=sum(folder.size() for folder in parts),
                last_written=max(map(Folder.last_written, parts)),
                in_use=_in_use(parts),
                differences=differences(facts, newest) if facts and newest else [],
                facts=facts,
            )
        )
    return summaries


def format_of(folder: Folder) -> Format | None:
    """The format of a folder's records, or None if the marker that gives it is damaged."""
    marker = folder.marker()
    size = marker.get("slot_bytes")
    width = marker.get("width")
    if type(size) is not int or type(width) is not int:
        return None
    if size % PAGE or not (0 < size <= _MAX_SLOT_BYTES and 0 < width <= _MAX_WIDTH):
        return None
    return Format.of(folder.fingerprint, folder.rank, size, width)


def _in_use(parts: Sequence[Folder]) -> bool | None:
    """Whether an engine has any of these folders. None if this user may not test their locks."""
    if not all(os.access(folder.path / MARKER, os.W_OK) for folder in parts):
        return None
    for folder in parts:
        with turn_at(folder.root, PATIENT_SECONDS), ExitStack() as locks:
            if not folder.lock_if_idle(locks):
                return True
    return False


def require_removable(parts: Sequence[Folder]) -> None:
    """Raise `ValueError` unless `remove` could remove these folders now."""
    used = _in_use(parts)
    if used is None:
        raise ValueError(f"{parts[0].fingerprint} is on a read-only mount, or is another user's")
    if used:
        raise _held(parts[0])


def remove(parts: Sequence[Folder]) -> None:
    """Remove these folders, or none unless all can be locked. Raises `ValueError`."""
    with ExitStack() as locks:
        for folder in parts:
            with turn_at(folder.root, PATIENT_SECONDS):
                if not folder.lock_if_idle(locks):
                    raise _held(folder)
        for folder in parts:
            folder.remove()


def _held(folder: Folder) -> ValueError:
    return ValueError(f"a running engine holds {folder.fingerprint}: stop it first")


def _count_blocks(parts: Sequence[Folder]) -> int:
    """Count the blocks of each shard's emptiest rank, as a block needs a record on every rank."""
    records: Counter[tuple[int, int]] = Counter()
    for folder in parts:
        records[folder.shard, folder.rank] += _count_records(folder)
    shards = {folder.shard for folder in parts}
    ranks = {folder.rank for folder in parts}
    return sum(min(records[shard, rank] for rank in ranks) for shard in shards)


def record_bytes(folder: Folder) -> int:
    """The bytes that verifying the folder will read."""
    format = format_of(folder)
    return _count_records(folder) * format.slot_bytes if format else 0


def _count_records(folder: Folder) -> int:
    """Count the index entries in use. It checks no checksums, so that it is fast."""
    count = 0
    format = format_of(folder)
    index = folder.path / "index"
    if not format or not index.is_file():
        return 0
    with contextlib.suppress(FileNotFoundError), syscalls.opened(index) as file:
        end = syscalls.stat(folder.path / "data").st_size // format.slot_bytes * ENTRY_BYTES
        for start in range(0, end, _INDEX_READ_BYTES):
            piece = syscalls.pread(file, min(end - start, _INDEX_READ_BYTES), start)
            entries = np.frombuffer(piece, np.uint8, len(piece) // ENTRY_BYTES * ENTRY_BYTES)
            count += int(entries.reshape(-1, ENTRY_BYTES).any(axis=1).sum())
    return count


def verify_folder(folder: Folder, advance: Callable[[int], None]) -> FolderCheck:
    """Check all of a folder's checksums. `advance` is told of the bytes that have been read."""
    records = 0
    damaged_records = 0
    damaged_links = 0
    error = None
    try:
        format = format_of(folder)
        if format:
            verifier = Verifier(folder, format)
            damaged_records = verifier.damaged_records(advance)
            damaged_links = verifier.damaged_links()
            records = verifier.records
        elif folder.is_ours():  # Otherwise an engine has just removed it, to make room.
            error = "its marker is damaged; the next engine to write here repairs it"
    except OSError as failure:
        error = failure.strerror
    return FolderCheck(
        path=str(folder.path),
        fingerprint=folder.fingerprint,
        ok=not (damaged_records or damaged_links or error),
        records=records,
        damaged_records=damaged_records,
        damaged_links=damaged_links,
        error=error,
    )


class Verifier:
    """Checks one folder's checksums. It takes no lock, so an engine may be writing meanwhile."""

    def __init__(self, folder: Folder, format: Format) -> None:
        self.records = 0
        self._format = format
        self._store = open_store([folder], format)
        (self._files,) = self._store.volumes
        # A mapping, because direct I/O needs its buffers on page boundaries.
        memory = mmap.mmap(-1, max(_DATA_READ_BYTES // format.slot_bytes, 1) * format.slot_bytes)
        self._buffers = np.frombuffer(memory, np.uint8).reshape(-1, format.slot_bytes)

    def damaged_records(self, advance: Callable[[int], None]) -> int:
        suspects = []
        entries = self._store.entries()
        while batch := list(islice(entries, len(self._buffers))):
            keys = {slot: entry.key for slot, entry in batch if entry}
            suspects += [slot for slot, entry in batch if not entry] + self._failing(keys)
            self.records += len(batch)
            advance(len(batch) * self._format.slot_bytes)
        return _confirmed(suspects, self._record_is_bad)

    def damaged_links(self) -> int:
        """Count the bad links. A restart drops the blocks that descend from one."""
        count = syscalls.fstat(self._files.chain).st_size // link_bytes(self._format.width)
        return _confirmed(list(filter(self._link_is_bad, range(count))), self._link_is_bad)

    def _failing(self, keys: dict[int, bytes]) -> list[int]:
        """The slots among these whose bytes are not those of their keys."""
        slots = list(keys)
        try:
            return [slots[i] for i in self._store.read(self._buffers, slots, list(keys.values()))]
        except OSError:
            return slots  # The retry reads them one at a time.

    def _record_is_bad(self, slot: int) -> bool:
        """Read a slot again. One that a writer has emptied, cut off or rewritten is not bad."""

        def raw_entry() -> bytes:
            return syscalls.pread(self._files.index, ENTRY_BYTES, (slot - 1) * ENTRY_BYTES)

        raw = raw_entry()
        if not any(raw):
            return False
        entry = self._format.unpack_entry(raw)
        if entry and not self._failing({slot: entry.key}):
            return False
        # A writer blanks the entry before it touches the bytes, and makes room by truncating.
        there = syscalls.fstat(self._files.data).st_size >= slot * self._format.slot_bytes
        return there and raw == raw_entry()

    def _link_is_bad(self, position: int) -> bool:
        size = link_bytes(self._format.width)
        raw = syscalls.pread(self._files.chain, size, position * size)
        return raw != bytes(len(raw)) and not self._format.unpack_link(position + 1, raw)


def _confirmed(suspects: list[int], is_bad: Callable[[int], bool]) -> int:
    """Count the slots or links that are still bad when they are read again.

    One that was first read in the middle of a write is sound the next time.
    """
    for _ in range(_RETRIES):
        if suspects:
            time.sleep(_RETRY_SECONDS)  # Nothing tells when another process's write has ended.
            suspects = list(filter(is_bad, suspects))
    return len(suspects)
