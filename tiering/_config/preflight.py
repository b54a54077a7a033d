"""Whether this machine can meet the settings. Nothing here changes it."""

import contextlib
import os
import re
import shutil
from pathlib import Path

from .._disk.files import use_direct_io
from .._disk.folders import folders
from .settings import SetupError
from .sizes import format_size

_CGROUPS = Path("/sys/fs/cgroup")
# For cgroup versions 2 and 1: the limit, the use, and the statistics' names for page cache.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def free_memory() -> tuple[int, str]:
    """The bytes that can be had, and what sets that bound."""
    bounds = [(_table(Path("/proc/meminfo"))["MemAvailable:"] * 1024, "on this machine")]
    for group in _memory_cgroups():
        for limit, use, cache in _CGROUP_FILES:
            with contextlib.suppress(OSError, ValueError, KeyError):  # "max" is no limit.
                free = int((group / limit).read_text()) - int((group / use).read_text())
                free += sum(_table(group / "memory.stat")[name] for name in cache)
                bounds.append((max(free, 0), "under the cgroup's memory limit"))
    return min(bounds)


def require_memory(size: int) -> None:
    free, where = free_memory()
    if size > free:
        raise SetupError(
            f"kvtier: host_size needs {format_size(size)}, but only {format_size(free)} is free"
            f" {where}: lower host_size, or give the engine more memory"
        )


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


def _memory_cgroups() -> list[Path]:
    groups = [_CGROUPS, _CGROUPS / "memory"]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers in ("", "memory"):
                own = _CGROUPS / controllers / name.lstrip("/")
                groups += [path for path in (own, *own.parents) if path.is_relative_to(_CGROUPS)]
    return groups


def _table(path: Path) -> dict[str, int]:
    return {line.split()[0]: int(line.split()[1]) for line in path.read_text().splitlines()}
