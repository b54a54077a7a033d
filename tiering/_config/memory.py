"""How much memory this process can have."""

import contextlib
import glob
import os
from pathlib import Path

from .settings import SetupError
from .sizes import format_size

ARENA_NAME = "kvtier-arena"

_CGROUPS = Path("/sys/fs/cgroup")
# For cgroup versions 2 and 1: the limit, the use, and what the statistics' names start with.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def free_memory(own: int = 0) -> tuple[int, str]:
    """The bytes that can be had, and what sets that bound.

    What other engines' arenas have yet to take is not free. `own` is the size of the caller's.
    """
    anywhere, nearby = (max(size - own, 0) for size in _promised())
    bounds = [(_table(Path("/proc/meminfo"))["MemAvailable:"] * 1024, anywhere, "on this machine")]
    for group in _memory_cgroups():
        for limit, use, prefix in _CGROUP_FILES:
            with contextlib.suppress(OSError, ValueError, KeyError):  # "max" is no limit.
                free = int((group / limit).read_text()) - int((group / use).read_text())
                stats = _table(group / "memory.stat")
                free += stats[f"{prefix}active_file"] + stats[f"{prefix}inactive_file"]
                bounds.append((free, nearby, "under the cgroup's memory limit"))
    free, promised, where = min(bounds, key=lambda bound: bound[0] - bound[1])
    others = f", beside {format_size(promised)} that other engines have yet to take"
    return max(free - promised, 0), where + others * (promised > free // 100)


def require_memory(size: int, own: int = 0) -> None:
    free, where = free_memory(own)
    if size > free:
        raise SetupError(
            f"kvtier: host_size needs {format_size(size)}, but only {format_size(free)} is free"
            f" {where}: lower host_size, or give the engine more memory"
        )


def _promised() -> tuple[int, int]:
    """The untouched bytes of all arenas that this user can see, and of those in this cgroup."""
    arenas: dict[int, tuple[int, bool]] = {}
    own_group = Path("/proc/self/cgroup").read_text()
    for descriptor in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if os.readlink(descriptor).startswith(f"/memfd:{ARENA_NAME} "):
                file = os.stat(descriptor)
                group = Path(descriptor).parents[1] / "cgroup"
                untouched = max(file.st_size - 512 * file.st_blocks, 0)
                arenas[file.st_ino] = untouched, group.read_text() == own_group
    return sum(size for size, _ in arenas.values()), sum(
        size * near for size, near in arenas.values()
    )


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
