"""What disk folders hold, by fingerprint, and removing it."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from ...tiering._disk.folders import MARKER, Folder, differences, folders, turn_at
from ...tiering._disk.format import ENTRY_BYTES, Format
from ...tiering._worker.arena import PAGE

_MOST_SLOT_BYTES, _MOST_WIDTH = 1 << 33, 1 << 20
_PIECE_BYTES = ENTRY_BYTES << 16

Stores = dict[str, list[Folder]]


def find_stores(paths: Iterable[Path]) -> Stores:
    """Each fingerprint's folders, the last written first. Raises `ValueError`."""
    stores: Stores = {}
    for root in dict.fromkeys(Path(os.path.realpath(os.path.expanduser(p))) for p in paths):
        if not root.is_dir():
            raise ValueError(f"{root} is not a folder: give an engine's disk_path")
        if (root / MARKER).exists():
            raise ValueError(f"{root} is one shard: give the disk_path, {root.parent}")
        # The engine passes over what it cannot read. Here that would look like an empty store.
        for path in (root, *root.glob("kvtier-*-shard*")):
            if path.is_dir() and not os.access(path, os.R_OK | os.X_OK):
                raise ValueError(f"{path} is private: run this as the engine's user")
        for folder in folders(root):
            stores.setdefault(folder.fingerprint, []).append(folder)
    return dict(sorted(stores.items(), key=lambda item: -max(map(Folder.last_written, item[1]))))


def choose(stores: Stores, start: str) -> str:
    """The one fingerprint that starts so."""
    matches = [name for name in stores if start and name.startswith(start.lower())]
    if len(matches) != 1:
        known = ", ".join(matches or stores) or "none"
        raise ValueError(f"{start!r} must be the start of one fingerprint; there are: {known}")
    return matches[0]


def describe(stores: Stores) -> list[dict[str, Any]]:
    described: list[dict[str, Any]] = []
    for fingerprint, parts in stores.items():
        notes = next(filter(None, map(Folder.notes, parts)), {})
        facts, newest = notes.get("facts"), described[0]["facts"] if described else None
        described.append(
            {
                "fingerprint": fingerprint,
                "model": str(notes["model"]) if "model" in notes else None,
                "shards": len({folder.shard for folder in parts}),
                "ranks": len({folder.rank for folder in parts}),
                "blocks": _blocks(parts),
                "bytes": sum(folder.size() for folder in parts),
                "last_written": max(map(Folder.last_written, parts)),
                "in_use": in_use(parts),
                "differences": differences(facts, newest) if facts and newest else [],
                "facts": facts,
            }
        )
    return described


def format_of(folder: Folder) -> Format | None:
    """None if the marker, which gives the records' sizes, is damaged."""
    notes = folder.notes()
    size, width = notes.get("slot_bytes"), notes.get("width")
    if type(size) is not int or type(width) is not int:
        return None
    if size % PAGE or not (0 < size <= _MOST_SLOT_BYTES and 0 < width <= _MOST_WIDTH):
        return None
    return Format.of(folder.fingerprint, folder.rank, size, width)


def in_use(parts: Sequence[Folder]) -> bool | None:
    """None if it cannot be told: testing a writer's lock takes write access."""
    if not all(os.access(folder.path / MARKER, os.W_OK) for folder in parts):
        return None
    for folder in parts:
        with turn_at(folder.root), ExitStack() as locks:
            if not folder.lock_if_idle(locks):
                return True
    return False


def require_removable(parts: Sequence[Folder]) -> None:
    if (used := in_use(parts)) is None:
        raise ValueError(f"{parts[0].fingerprint} is on a read-only mount, or is another user's")
    if used:
        raise _held(parts[0])


def remove(parts: Sequence[Folder]) -> None:
    """Removes nothing unless it can lock every part."""
    with ExitStack() as locks:
        for folder in parts:
            with turn_at(folder.root):
                if not folder.lock_if_idle(locks):
                    raise _held(folder)
        for folder in parts:
            folder.remove()


def _held(folder: Folder) -> ValueError:
    return ValueError(f"a running engine holds {folder.fingerprint}: stop it first")


def _blocks(parts: Sequence[Folder]) -> int:
    """A block needs its record on every rank, so a shard counts for its emptiest one."""
    records: Counter[tuple[int, int]] = Counter()
    for folder in parts:
        records[folder.shard, folder.rank] += count_records(folder)
    shards, ranks = ({key[part] for key in records} for part in (0, 1))
    return sum(min(records[shard, rank] for rank in ranks) for shard in shards)


def count_records(folder: Folder) -> int:
    """Index entries in use. Nothing is verified, so millions take a moment."""
    count, format, index = 0, format_of(folder), folder.path / "index"
    if not format or not index.is_file():
        return 0
    with contextlib.suppress(FileNotFoundError), index.open("rb") as file:
        left = (folder.path / "data").stat().st_size // format.slot_bytes * ENTRY_BYTES
        while piece := file.read(min(left, _PIECE_BYTES)):
            left -= len(piece)
            entries = np.frombuffer(piece, np.uint8, len(piece) // ENTRY_BYTES * ENTRY_BYTES)
            count += int(entries.reshape(-1, ENTRY_BYTES).any(axis=1).sum())
    return count
