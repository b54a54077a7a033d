"""Runs a command as a locked-down container would. It needs root, and a mount namespace of its own.

The command gets a user with no name or privileges, read-only filesystems and home, an empty /tmp,
a 64 MiB /dev/shm and 64 KiB of locked memory. Only its volumes can be written.
"""

import contextlib
import ctypes
import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

USER = 54321
_HOME = Path("/tmp/home")
_READ_ONLY, _REMOUNT, _BIND = 1, 32, 4096
_UNSHARE = ("unshare", "--mount", "--propagation", "private")


def unavailable():
    """The reason why there can be no container here, or None."""
    if os.geteuid():
        return "changing mounts and the user needs root"
    if not (shutil.which("unshare") and shutil.which("setpriv")):
        return "unshare and setpriv, from util-linux, are not installed"
    probe = subprocess.run([*_UNSHARE, "mount", "-t", "tmpfs", "none", "/tmp"], capture_output=True)
    return "this sandbox allows no mount namespaces" if probe.returncode else None


def contained(command, read_only=(), writable=()):
    volumes = {str(path): path in writable for path in (*read_only, *writable)}
    return [*_UNSHARE, sys.executable, "-P", __file__, json.dumps(volumes), *map(str, command)]


def _mount(source, target, kind="", flags=0, options=""):
    words = map(os.fsencode, (source, target, kind))
    if ctypes.CDLL(None, use_errno=True).mount(*words, ctypes.c_ulong(flags), options.encode()):
        raise OSError(ctypes.get_errno(), f"cannot mount {target}")


def _enter(volumes, command):
    assert os.readlink("/proc/self/ns/mnt") != os.readlink(f"/proc/{os.getppid()}/ns/mnt")
    packages = [marker.parent for marker in Path(__file__).parents[2].glob("*/py.typed")]
    image = [sys.base_prefix, sys.prefix, os.path.realpath(sys.prefix), *packages]
    kept = dict.fromkeys(map(Path, image), False) | {Path(p): w for p, w in volumes.items()}
    handles = {path: os.open(path, os.O_PATH) for path in sorted(kept)}
    for line in Path("/proc/self/mounts").read_text().splitlines():
        if not (point := line.split()[1]).startswith(("/proc", "/sys", "/dev")):
            with contextlib.suppress(OSError):  # One mount can hide another.
                _mount("none", point, flags=_REMOUNT | _BIND | _READ_ONLY)
    # Python may live in root's home, which no other user can enter. It is put back in an empty one.
    closed = {up for path in kept for up in path.parents if not up.stat().st_mode & 1}
    covered = [path for path in closed if not {*closed, Path("/tmp")} & set(path.parents)]
    os.umask(0o022)
    for path in covered:
        _mount("tmpfs", path, "tmpfs", options="mode=755")
    _mount("tmpfs", "/tmp", "tmpfs", options="mode=1777")
    _mount("tmpfs", "/dev/shm", "tmpfs", options="mode=1777,size=64m")
    _HOME.mkdir()
    _mount("tmpfs", _HOME, "tmpfs", _READ_ONLY, f"uid={USER}")
    for path, handle in handles.items():
        if kept[path] or not path.exists():
            path.mkdir(parents=True, exist_ok=True)
            _mount(f"/proc/self/fd/{handle}", path, flags=_BIND)
            _mount("none", path, flags=_REMOUNT | _BIND | (0 if kept[path] else _READ_ONLY))
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (64 << 10, 64 << 10))
    os.chdir("/")
    for name in ("USER", "LOGNAME"):
        os.environ.pop(name, None)
    os.environ.update(HOME=str(_HOME), TMPDIR="/tmp")
    user = f"--reuid={USER} --regid={USER} --clear-groups --no-new-privs --bounding-set=-all"
    os.execvp("setpriv", ["setpriv", *user.split(), *command])


if __name__ == "__main__":
    _enter(json.loads(sys.argv[1]), sys.argv[2:])
