"""How much memory this process can have."""

import contextlib
from pathlib import Path

from .settings import SetupError
from .sizes import format_size

_CGROUPS = Path("/sys/fs/cgroup")
# For cgroup versions 2 and 1: the limit, the use, and what the statistics' names start with.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def free_memory() -> tuple[int, str]:
    """The bytes that can be had, and what sets that bound."""
    bounds = [(_table(Path("/proc/meminfo"))["MemAvailable:"] * 1024, "on this machine")]
    for group in _memory_cgroups():
        for limit, use, prefix in _CGROUP_FILES:
            with contextlib.suppress(OSError, ValueError, KeyError):  # "max" is no limit.
                free = int((group / limit).read_text()) - int((group / use).read_text())
                stats = _table(group / "memory.stat")
                free += stats[f"{prefix}active_file"] + stats[f"{prefix}inactive_file"]
                bounds.append((max(free, 0), "under the cgroup's memory limit"))
    return min(bounds)


def require_memory(size: int) -> None:
    free, where = free_memory()
    if size > free:
        raise SetupError(
            f"kvtier: host_size needs {format_size(size)}, but only {format_size(free)} is free"
            f" {where}: lower host_size, or give the engine more memory"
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
