"""What kvtier asks of a filesystem, and whether this one can do it."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from .._config.settings import SetupError
from .._runtime import syscalls

_KEEP_SIZE = 1
_PUNCH_HOLE = 2
_PAGE = 4096
_ZEROS_BYTES = 1 << 20
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)
_LACKS = (
    "has no direct I/O, so it will use the page cache",
    "has no fallocate, so a full disk will show only when a write fails",
    "cannot punch holes, so a shard that has to shrink will lose its end, whatever is there",
)
FULL = (errno.ENOSPC, errno.EDQUOT)

# Not `posix_fallocate`: where the filesystem lacks the call, glibc writes a byte to every page.
_libc_fallocate = ctypes.CDLL(None, use_errno=True).fallocate
_libc_fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64


class DiskFull(OSError):
    kind = "full"  # For `RemoteError`.


class Abilities(NamedTuple):
    """What a filesystem can do. kvtier works without these, though less well."""

    direct_io: bool = True
    allocates: bool = True
    unmaps: bool = True

    def lacks(self) -> list[str]:
        return [lack for able, lack in zip(self, _LACKS, strict=True) if not able]


def use_direct_io(descriptor: int, wanted: bool = True) -> bool:
    """Turn direct I/O on or off for a file, and give whether it is now on."""
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_DIRECT
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | (os.O_DIRECT if wanted else 0))
    except OSError:
        return False
    return wanted


def fallocate(descriptor: int, mode: int, start: int, length: int) -> None:
    while _libc_fallocate(descriptor, mode, start, length):
        number = ctypes.get_errno()
        if number != errno.EINTR:
            raise syscalls.failure("fallocate", descriptor, number)


def allocate(descriptor: int, start: int, length: int, keep_size: bool = False) -> bool:
    """Take the space now, so that writes find no full disk. False if that cannot be done here."""
    if _try_fallocate(descriptor, _KEEP_SIZE if keep_size else 0, start, length):
        return True
    if not keep_size and syscalls.fstat(descriptor).st_size < start + length:
        syscalls.ftruncate(descriptor, start + length)
    return False


def unmap(descriptor: int, start: int, length: int) -> bool:
    """Give the space back, and leave zeros in its place. False if that cannot be done here."""
    return _try_fallocate(descriptor, _PUNCH_HOLE | _KEEP_SIZE, start, length)


def blank(descriptor: int, start: int, length: int) -> None:
    """Unmap or overwrite these bytes, as far as the file has them."""
    end = min(start + length, syscalls.fstat(descriptor).st_size)
    if end <= start or (length >= _PAGE and unmap(descriptor, start, end - start)):
        return
    with mmap.mmap(-1, _ZEROS_BYTES) as zeros, memoryview(zeros) as view:  # Aligned for direct I/O.
        while start < end:
            start += syscalls.pwrite(descriptor, view[: end - start], start)


def try_calls(root: Path) -> Abilities:
    """Make each call that a writer needs, on a file that loses its name at once.

    Raises `SetupError`, with the call that failed.
    """
    folder = nearest(root)
    page = bytes(_PAGE)

    def need(what: str, call: Callable[..., Any], *args: Any) -> Any:
        try:
            return call(*args)
        except OSError as error:
            if error.errno in FULL:
                raise
            raise SetupError(
                f"kvtier: disk_path={str(root)!r} is on {kind_of(root) or 'a filesystem'}, where"
                f" {what} fails ({error.strerror}): choose a local filesystem, such as ext4 or XFS"
            ) from None

    with contextlib.suppress(OSError), ExitStack() as opened:  # If it is full, writes will tell.
        file, name = need("making a file", tempfile.mkstemp, "", ".kvtier-", folder)
        opened.callback(os.close, file)
        try:
            again = need("opening a file", os.open, name, os.O_RDWR)
            opened.callback(os.close, again)
        finally:
            need("deleting an open file", os.unlink, name)
        directory = os.open(folder, os.O_RDONLY)
        opened.callback(os.close, directory)
        need("flock on a file", fcntl.flock, file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        need("flock on a folder", _test_lock, directory)
        need("writing to a locked file", os.pwritev, again, [page], _PAGE)
        need("overwriting part of a file", os.pwritev, again, [page], 0)
        need("preadv", os.preadv, again, [bytearray(page)], 0)
        need("ftruncate", os.ftruncate, again, _PAGE)
        need("fdatasync", os.fdatasync, again)
        allocates = allocate(again, 0, 2 * _PAGE)
        unmaps = unmap(again, 0, _PAGE)
        return Abilities(use_direct_io(again), allocates, unmaps)
    return Abilities()


def kind_of(root: Path) -> str | None:
    """The type of the filesystem that a folder is on, or would be on."""
    kinds = {}
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/mounts").read_bytes().splitlines():
            _, point, kind = line.split(b" ")[:3]
            point = re.sub(rb"\\([0-7]{3})", lambda octal: bytes([int(octal[1], 8)]), point)
            kinds[Path(os.fsdecode(point))] = os.fsdecode(kind)
    return next((kinds[path] for path in (root, *root.parents) if path in kinds), None)


def nearest(root: Path) -> Path:
    """The path itself if it exists, or else its nearest parent that does."""
    return next(path for path in (root, *root.parents) if os.path.exists(path))


def _test_lock(descriptor: int) -> None:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(descriptor, fcntl.LOCK_UN)


def _try_fallocate(descriptor: int, mode: int, start: int, length: int) -> bool:
    """Call `fallocate`. False if the filesystem lacks this mode. Raises `DiskFull`."""
    try:
        fallocate(descriptor, mode, start, length)
    except OSError as error:
        if error.errno in FULL:
            raise DiskFull(*error.args) from None
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True
