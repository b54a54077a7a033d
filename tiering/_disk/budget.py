"""How `disk_size` divides into slots, and whether a folder can hold it."""

import contextlib
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from .._config.budget import LEAST_SLOTS, too_small
from .._config.settings import Settings, SetupError
from .._config.sizes import format_size
from .._ledger.shape import Shape
from .files import use_direct_io
from .folders import folders
from .format import ENTRY_BYTES, link_bytes

# A folder, its marker, the last part-used page of two files and the filesystem's own maps.
_FOLDER_BYTES = 28 << 10
_FILESYSTEM_SHARE = 0.002


class DiskBudget(NamedTuple):
    """All of it is for one drive."""

    size: int
    slots: int
    links: int
    slot_cost: int
    fixed_cost: int

    def left_over(self, slots: int) -> int:
        return self.size - self.fixed_cost - slots * self.slot_cost


def divide_disk(settings: Settings, slot_bytes: Sequence[int], shape: Shape) -> DiskBudget:
    drives, link = len(settings.disk_path), link_bytes(shape.width)
    size = (settings.disk_size or 0) // drives
    slot_cost = int(sum(slot + ENTRY_BYTES for slot in slot_bytes) * (1 + _FILESYSTEM_SHARE))
    # Window and recurrent groups hold few blocks of a chain, but all its links must be kept.
    links_a_slot = min(max(slot_cost // 50 // link, 8), 256) if shape.sparse else 1.25
    overhead, cost = _FOLDER_BYTES * (len(slot_bytes) + 1), slot_cost + links_a_slot * link
    slots = int((size - overhead) // cost)
    if settings.writes_disk and slots < LEAST_SLOTS:
        raise too_small("disk_size", size * drives, (overhead + LEAST_SLOTS * cost) * drives)
    links = int(slots * links_a_slot)
    return DiskBudget(size, slots, links, slot_cost, overhead + links * link)


def require_disk(root: Path, size: int | None) -> None:
    """`size` is what will be written there, or None for a folder that is only read."""
    name = f"kvtier: disk_path={str(root)!r}"
    nearest = _nearest(root)
    if not nearest.is_dir():
        raise SetupError(f"{name}: {str(nearest)!r} is a file, so choose another folder")
    if size is None:
        if nearest != root or not os.access(root, os.R_OK | os.X_OK):
            raise SetupError(
                f"{name} must be a folder that this user can read, since disk_mode is read-only"
            )
        return
    if not os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
        raise SetupError(
            f"{name} is not writable by this user: change its owner or its mount,"
            " or set disk_mode to read-only"
        )
    free = shutil.disk_usage(nearest).free + sum(folder.size() for folder in folders(root))
    if size > free:
        raise SetupError(
            f"{name} has room for {format_size(free)}, but disk_size needs {format_size(size)}"
            " there: lower disk_size, or free some space"
        )


def has_direct_io(root: Path) -> bool | None:
    """It tries a file that never has a name. None if the filesystem cannot make one."""
    try:
        descriptor = os.open(_nearest(root), os.O_TMPFILE | os.O_RDWR, 0o600)
    except OSError:
        return None
    try:
        return use_direct_io(descriptor)
    finally:
        os.close(descriptor)


def filesystem(root: Path) -> str | None:
    """The type of the filesystem that a folder is on, or would be on."""
    kinds = {}
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/mounts").read_bytes().splitlines():
            _, point, kind = line.split(b" ")[:3]
            point = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), point)
            kinds[Path(os.fsdecode(point))] = os.fsdecode(kind)
    return next((kinds[path] for path in (root, *root.parents) if path in kinds), None)


def _nearest(root: Path) -> Path:
    return next(path for path in (root, *root.parents) if os.path.exists(path))
