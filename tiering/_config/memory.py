"""How much memory this process can have."""

import contextlib
import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .settings import SetupError
from .sizes import format_size

ARENA_NAME = "kvtier-arena"

_STAT_BLOCK_BYTES = 512
_CGROUPS = Path("/sys/fs/cgroup")
# For cgroup versions 2 and 1: the limit, the use, and what the statistics' names start with.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


class _Bound(NamedTuple):
    """One limit on this process's memory."""

    free: int
    promised: int  # The part of `free` that other engines' arenas under this limit will take.
    where: str


class _Untouched(NamedTuple):
    """The bytes that arenas have been promised, and have yet to take."""

    anywhere: int
    in_this_cgroup: int


def free_memory(own: int = 0) -> tuple[int, str]:
    """The bytes of memory that this process can take, and a phrase that names the tightest limit.

    An arena takes memory only as its pages are touched, so the untouched part of other engines'
    arenas does not count as free. `own` is the size of the arenas of the caller's own engine, which
    are not subtracted.
    """
    untouched = _untouched_arenas()
    available = _table(Path("/proc/meminfo"))["MemAvailable:"] * 1024
    bounds = [_Bound(available, max(untouched.anywhere - own, 0), "on this machine")]
    nearby = max(untouched.in_this_cgroup - own, 0)
    for free in _free_in_cgroups():
        bounds.append(_Bound(free, nearby, "under the cgroup's memory limit"))
    free, promised, where = min(bounds, key=lambda bound: bound.free - bound.promised)
    if promised > free // 100:
        where += f", beside {format_size(promised)} that other engines have yet to take"
    return max(free - promised, 0), where


def require_memory(size: int, own: int = 0) -> None:
    free, where = free_memory(own)
    if size > free:
        raise SetupError(
            f"kvtier: host_size needs {format_size(size)}, but only {format_size(free)} is free"
            f" {where}: lower host_size, or give the engine more memory"
        )


def _free_in_cgroups() -> Iterator[int]:
    """The room under each limit of this process's cgroups. The page cache counts as free."""
    for group in _memory_cgroups():
        for limit, use, prefix in _CGROUP_FILES:
            try:
                free = int((group / limit).read_text()) - int((group / use).read_text())
                stats = _table(group / "memory.stat")
                free += stats[f"{prefix}active_file"] + stats[f"{prefix}inactive_file"]
            except (OSError, ValueError, KeyError):  # It is of the other version, or says "max".
                continue
            yield free


def _untouched_arenas() -> _Untouched:
    """Add up the untouched bytes of all arenas, including the caller's own.

    Arenas are found by their open descriptors in /proc, so only this user's are seen.
    """
    sizes: dict[int, int] = {}  # By inode, since several processes have each arena open.
    is_nearby: dict[int, bool] = {}
    own_group = Path("/proc/self/cgroup").read_text()
    for descriptor in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(descriptor).startswith(f"/memfd:{ARENA_NAME} "):
                file = os.stat(descriptor)
                group = (Path(descriptor).parents[1] / "cgroup").read_text()
                sizes[file.st_ino] = max(file.st_size - _STAT_BLOCK_BYTES * file.st_blocks, 0)
                is_nearby[file.st_ino] = group == own_group
    nearby = sum(size for inode, size in sizes.items() if is_nearby[inode])
    return _Untouched(sum(sizes.values()), nearby)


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
