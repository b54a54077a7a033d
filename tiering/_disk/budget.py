"""How `disk_size` divides into slots, and whether a folder can hold it."""

import contextlib
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .._config.budget import LEAST_SLOTS, too_small
from .._config.settings import SetupError
from .._config.sizes import format_size
from .._ledger.shape import Shape
from .._runtime import syscalls
from .filesystem import nearest
from .folders import STAT_BLOCK_BYTES, boards_in, folders, strangers
from .format import ENTRY_BYTES, link_bytes
from .settings import DiskSettings
from .turns import BRIEF_SECONDS, turn_at

# A folder, its marker, the last part-used page of its files and the filesystem's own maps.
_FOLDER_BYTES = 28 << 10
_FILESYSTEM_SHARE = 0.002
# The *side files* are `worth`, `journal` and `policy`. For each slot, they get half of
# `_FILESYSTEM_SHARE`, plus this fraction of the bytes of one link.
SIDE_FILE_LINKS = 0.1
_LINKS_A_SLOT = 1.25
# Window and recurrent groups hold few blocks of a chain, but all its links must be kept. They get
# a fiftieth of a slot's cost for links, within these bounds.
_SPARSE_COST_DIVISOR = 50
_LEAST_SPARSE_LINKS = 8
_MOST_SPARSE_LINKS = 256


class DiskBudget(NamedTuple):
    """One drive's part of `disk_size`. The count of slots is the same in every release."""

    size: int
    slots: int
    links: int
    slot_cost: int  # The bytes that one slot takes on all ranks.
    fixed_cost: int  # The bytes of the folders and the links, however few slots there are.
    side_file_bytes: int = 0

    def left_over(self, slots: float) -> int:
        """The bytes of the budget that a shard with this many slots on the drive leaves."""
        return int(self.size - self.fixed_cost - slots * self.slot_cost)


def divide_disk(settings: DiskSettings, slot_bytes: Sequence[int], shape: Shape) -> DiskBudget:
    """Work out one drive's budget. Raises `SetupError` if a writer would get too few slots.

    `slot_bytes` has the size of a slot on each rank that has files of its own (`ranks.py`).
    """
    drives = len(settings.disk_path)
    link = link_bytes(shape.width)
    size = (settings.disk_size or 0) // drives
    slot_cost = int(sum(slot + ENTRY_BYTES for slot in slot_bytes) * (1 + _FILESYSTEM_SHARE))
    links_a_slot = _LINKS_A_SLOT
    if shape.sparse:
        affordable = slot_cost // _SPARSE_COST_DIVISOR // link
        links_a_slot = min(max(affordable, _LEAST_SPARSE_LINKS), _MOST_SPARSE_LINKS)
    overhead = _FOLDER_BYTES * (len(slot_bytes) + 1)
    cost = slot_cost + links_a_slot * link
    slots = int((size - overhead) // cost)
    if settings.writes_disk and slots < LEAST_SLOTS:
        raise too_small("disk_size", size * drives, (overhead + LEAST_SLOTS * cost) * drives)
    links = int(slots * (links_a_slot - SIDE_FILE_LINKS))
    fixed = int(slots * links_a_slot) * link
    side_files = int(slots * (SIDE_FILE_LINKS * link + slot_cost * _FILESYSTEM_SHARE / 2))
    return DiskBudget(size, slots, links, slot_cost, overhead + fixed, side_files)


def require_disk(root: Path, size: int | None, engines: int = 1) -> list[str]:
    """Check a `disk_path`. Raises `SetupError` if it can never work, and otherwise gives warnings.

    `size` is what each engine will write there, or None for a folder that is only read.
    """
    name = f"disk_path={str(root)!r}"
    folder = nearest(root)
    if not folder.is_dir():
        raise SetupError(f"kvtier: {name}: {str(folder)!r} is a file, so choose another folder")
    if size is None and (folder != root or not os.access(root, os.R_OK | os.X_OK)):
        raise SetupError(
            f"kvtier: {name} must be a folder that this user can read, since disk_mode is read-only"
        )
    if size is not None and not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        raise SetupError(
            f"kvtier: {name} is not writable by this user: change its owner or its mount,"
            " or set disk_mode to read-only"
        )
    warnings = [
        f"{name} has shards of user {user}, which this user can neither serve nor delete:"
        " change their owner, or remove them"
        for user in sorted({syscalls.lstat(path).st_uid for path in strangers(root)})
    ]
    if not size:
        return warnings
    try:
        return warnings + _require_room(root, name, size, engines)
    except SetupError as error:
        raise SetupError(". Also, ".join([str(error), *warnings])) from None


def _bytes_under(folder: Path) -> int:
    """The disk space that a folder and all in it take, as `du` counts it."""
    total = 0
    for path in (folder, *folder.rglob("*")):
        with contextlib.suppress(OSError):  # It has just been replaced, or is another user's.
            total += syscalls.lstat(path).st_blocks * STAT_BLOCK_BYTES
    return total


def _require_room(root: Path, name: str, size: int, engines: int) -> list[str]:
    """Refuse a size that the drive can never hold, and warn if running engines have the room."""
    found = folders(root)
    needed = size * engines
    room = shutil.disk_usage(nearest(root)).free + sum(folder.size() for folder in found)
    # A drive that had room at the first start must still have it once a board is there.
    room += sum(map(_bytes_under, boards_in(root)))
    ranks = f" for {engines} data-parallel ranks" if engines > 1 else ""
    wish = f"but disk_size needs {format_size(needed)} there{ranks}"
    if needed > room:
        raise SetupError(
            f"kvtier: {name} has room for {format_size(room)}, {wish}:"
            " lower disk_size, or free some space"
        )
    try:
        with turn_at(root, BRIEF_SECONDS):
            live = [folder for folder in found if folder.has_writer()]
    except TimeoutError as error:
        return [f"{name} can be written only when it is free, and {error}"]
    taken = sum(folder.size() + max(folder.journal.head().spare, 0) for folder in live)
    if size <= room - taken:
        return []
    return [
        f"{name} has room for {format_size(max(room - taken, 0))} beside the engines that are"
        f" running, {wish}: this one will write only as they make way"
    ]
