"""Calls to a filesystem, whose errors name the call and the path.

Python's own errors never name the call, and have no path if the call was given a descriptor.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

Args = ParamSpec("Args")
Result = TypeVar("Result")


def failure(call: str, target: object, number: int | None) -> OSError:
    """The error for a call on a path or a descriptor. Python picks its class by the number."""
    if isinstance(target, int):
        with contextlib.suppress(OSError):
            target = os.readlink(f"/proc/self/fd/{target}")
    return OSError(number, f"{call} on {target} failed: {os.strerror(number or 0)}")


def _named(
    function: Callable[Args, Result], module: ModuleType | None = None
) -> Callable[Args, Result]:
    """Wrap a function of `module`, or of `os`, so that its errors name the call and the path.

    The function is looked up again at each call, so that tests can inject faults.
    """
    name = function.__name__

    def call(*args: Args.args, **keywords: Args.kwargs) -> Result:
        try:
            result: Result = getattr(module or os, name)(*args, **keywords)
        except OSError as error:
            raise failure(name, args[0], error.errno) from None
        return result

    return call


chmod = _named(os.chmod)
chown = _named(os.chown)
fdatasync = _named(os.fdatasync)
flock = _named(fcntl.flock, fcntl)
fstat = _named(os.fstat)
fsync = _named(os.fsync)
ftruncate = _named(os.ftruncate)
listdir: Callable[[Path], list[Any]] = _named(os.listdir)
lstat = _named(os.lstat)
mkdir = _named(os.mkdir)
open = _named(os.open)
pread = _named(os.pread)
preadv = _named(os.preadv)
pwrite = _named(os.pwrite)
pwritev = _named(os.pwritev)
rename = _named(os.rename)
rmdir = _named(os.rmdir)
stat = _named(os.stat)
statvfs = _named(os.statvfs)
truncate = _named(os.truncate)
unlink = _named(os.unlink)
utime = _named(os.utime)


@contextlib.contextmanager
def opened(path: Path, flags: int = os.O_RDONLY) -> Iterator[int]:
    """A descriptor for the length of a `with` block. A new file gets the mode 0600."""
    descriptor = open(path, flags, 0o600)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def names_in(folder: Path) -> Iterator[str]:
    """A folder's names, one at a time, since it can have millions."""
    try:
        with os.scandir(folder) as entries:
            yield from (entry.name for entry in entries)
    except OSError as error:
        raise failure("scandir", folder, error.errno) from None


def read(path: Path, start: int, length: int) -> bytes:
    """A range of a file, cut short at the file's end."""
    with opened(path) as file:
        return pread(file, max(min(length, fstat(file).st_size - start), 0), start)


def write_all(descriptor: int, content: bytes | memoryview) -> None:
    """Write all of the content, from the start of a file.

    A short write raises nothing. The write of the rest then raises the cause, such as a full drive.
    """
    view = memoryview(content)
    written = 0
    while written < len(view):
        written += pwrite(descriptor, view[written:], written)


def sync_folder(folder: Path) -> None:
    """Make the names that were added to a folder, or taken from it, outlast a loss of power."""
    with opened(folder) as descriptor:
        fsync(descriptor)


def free_bytes(folder: Path) -> int:
    status = statvfs(folder)
    return status.f_bavail * status.f_frsize
