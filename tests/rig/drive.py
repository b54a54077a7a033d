"""Faults of the disk: in the calls that the store makes, and in its real files."""

import contextlib
import errno
import fcntl
import mmap
import os
import shutil
from unittest import mock

import numpy as np

from kvtier.tiering._disk import filesystem
from kvtier.tiering._disk.format import ENTRY_BYTES
from kvtier.tiering._runtime import syscalls

_fallocate, _PUNCH_HOLE = filesystem.fallocate, 2


class _Module:
    def __init__(self, real, **replaced):
        vars(self).update(vars(real), **replaced)


class Drive:
    """`fault` is one of FAULTS or None. It strikes one `rank`, or all if that is None."""

    FAULTS = ("full", "broken", "hung", "no direct I/O")

    def __init__(self, world):
        self.fault = self.rank = None
        self.has_fallocate = True
        self.bytes_read = self.refusals = 0
        # For a block, one at a time. They count only where threads take time to wait.
        self.read_seconds = self.write_seconds = 0.0
        self._free_at = 0.0
        self._world = world
        self._paused = []
        self._spared = 0
        self._dead = False
        self._page = mmap.mmap(-1, 1 << 16)  # Aligned, for direct I/O.

    @contextlib.contextmanager
    def installed(self):
        calls = _Module(
            os,
            preadv=self._read,
            pwritev=self._write,
            # No power is lost here, and these would take most of a run's time.
            fsync=lambda _: None,
            fdatasync=lambda _: None,
        )
        with (
            mock.patch.object(syscalls, "os", calls),
            mock.patch.object(filesystem, "fallocate", self._allocate),
        ):
            yield

    def fail(self, fault, rank=None, after=0):
        """The first `after` calls are spared, so that a write can be cut short anywhere."""
        self.heal()
        self.fault, self.rank, self._spared = fault, rank, after
        self._world.pausable = fault == "hung"

    def heal(self, stuck_calls=True):
        self.fault, self._world.pausable = None, False
        while self._paused and stuck_calls:
            self._world.at(self._world.now + self._world.delay("thaw"), self._paused.pop().run)

    @property
    def stuck(self):
        return len(self._paused)

    def kill_stuck_calls(self):
        self._dead = True
        while self._paused:
            self._paused.pop().run()
        self._dead = False

    def record(self, store, slot):
        """What a slot holds, read past any fault and any check."""
        place, volume = divmod(slot - 1, len(store.volumes))
        size = store.format.slot_bytes
        self._page[:size] = bytes(size)
        os.preadv(store.volumes[volume].data, [memoryview(self._page)[:size]], place * size)
        return np.frombuffer(self._page[:size], np.uint8)

    def _strikes(self):
        piece = self._world.running
        if not self.fault or not piece or self.rank not in (None, piece.pool.runtime.rank):
            return None
        self._spared -= 1
        return self.fault if self._spared < 0 else None

    def _enter(self, descriptor):
        fault, piece = self._strikes(), self._world.running
        if fault == "hung" and piece.can_pause and not self._dead:
            self._paused.append(piece)
            piece.pause()
        if fault == "broken" or self._dead:
            raise _error(errno.EIO)
        if fault == "no direct I/O" and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            self.refusals += 1
            raise _error(errno.EINVAL)
        return fault

    def _take(self, seconds):
        if seconds and self._world.blocking:
            self._free_at = max(self._free_at, self._world.now) + seconds
            self._world.sleep_until(self._free_at)

    def _read(self, descriptor, buffers, offset):
        self._enter(descriptor)
        self._take(len(buffers) * self.read_seconds)
        self.bytes_read += (size := os.preadv(descriptor, buffers, offset))
        return size

    def _write(self, descriptor, buffers, offset):
        if self._enter(descriptor) == "full":
            raise _error(errno.ENOSPC)
        if not isinstance(buffers[0], bytes):
            self._take(len(buffers) * self.write_seconds)
        return os.pwritev(descriptor, buffers, offset)

    def _allocate(self, descriptor, mode, start, length):
        if not self.has_fallocate:
            raise _error(errno.EOPNOTSUPP)
        if not mode & _PUNCH_HOLE and self._strikes() == "full":
            raise _error(errno.ENOSPC)
        _fallocate(descriptor, mode, start, length)


def _error(number):
    return OSError(number, os.strerror(number))


def flip(folder, slot_bytes, random, name="data", every=False):
    """Change one byte of a file, or the first byte of every record."""
    content = bytearray((folder / name).read_bytes())
    if content:
        for at in range(0, len(content), slot_bytes) if every else [random.randrange(len(content))]:
            content[at] ^= 0x10
        _overwrite(folder / name, content)


def flip_all(folder, slot_bytes, random):
    flip(folder, slot_bytes, random, every=True)


def flip_index(folder, slot_bytes, random):
    flip(folder, slot_bytes, random, "index")


def flip_chain(folder, slot_bytes, random):
    flip(folder, slot_bytes, random, "chain")


def swap(folder, slot_bytes, random):
    """Neighbours trade places with their index entries, so that only the key gives them away."""
    sizes = {"data": slot_bytes, "index": ENTRY_BYTES}
    count = min((folder / name).stat().st_size // size for name, size in sizes.items()) // 2 * 2
    for name, size in sizes.items():
        content = (folder / name).read_bytes()
        records = (content[(n ^ 1) * size : ((n ^ 1) + 1) * size] for n in range(count))
        _overwrite(folder / name, b"".join(records))


def truncate(folder, slot_bytes, random):
    os.truncate(folder / "data", random.randrange(slot_bytes * 3))


def delete(folder, slot_bytes, random):
    shutil.rmtree(folder)


DAMAGE = (flip, flip_all, flip_index, flip_chain, swap, truncate, delete)


def _overwrite(path, content):
    """Damage takes no new space, so the holes that the tier has punched stay holes."""
    with open(path, "r+b", buffering=0) as file:
        end = 0
        while end < len(content):
            try:
                start = file.seek(end, os.SEEK_DATA)
            except OSError:  # Only a hole is left.
                return
            end = file.seek(start, os.SEEK_HOLE)
            file.seek(start)
            file.write(content[start:end])
