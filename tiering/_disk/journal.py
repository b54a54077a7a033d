"""A shard's journal: which slots and links its writer has changed lately, for other engines.

It only says where to look. What is there is checked like anything else on disk.
"""

import contextlib
import os
import struct
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .._runtime import syscalls
from .filesystem import FULL, allocate

Changes = npt.NDArray[np.int32]
"""A slot's number, or a link's number negated."""

_HEAD = struct.Struct("<QQq")
_CHANGE_BYTES = 4
_COUNTER_LIMIT = 1 << 63  # A damaged head may have any number, which must not overflow.
_LEAST_BYTES = 4096
_MOST_BYTES = 1 << 20


class Head(NamedTuple):
    epoch: int = 0  # It rises when the shard has changed in ways that the journal does not list.
    total: int = 0  # The changes of this epoch. The file has the latest, in a ring.
    spare: int = 0  # The bytes of its budget that the writer does not use.


def journal_bytes(slots: int) -> int:
    return min(max(2 * _CHANGE_BYTES * slots, _LEAST_BYTES), _MOST_BYTES)


class Journal(NamedTuple):
    """One shard's journal file. Only the holder of the shard's lock may write it."""

    path: Path

    def head(self) -> Head:
        with contextlib.suppress(FileNotFoundError), self._open(os.O_RDONLY) as file:
            return _head(file)
        return Head()

    def new_epoch(self, size: int | None = None) -> None:
        """Have the readers scan the whole shard. With a `size`, the file is made if need be."""
        with (
            contextlib.suppress(FileNotFoundError),
            self._open(os.O_RDWR | (os.O_CREAT if size else 0)) as file,
        ):
            syscalls.pwrite(file, _HEAD.pack((_head(file).epoch + 1) % _COUNTER_LIMIT, 0, 0), 0)
            if size:
                syscalls.ftruncate(file, size)
                allocate(file, 0, size)

    def append(self, changes: Changes, spare: int = 0) -> None:
        """Add changes to the ring, and record the bytes of its budget that the writer leaves."""
        with contextlib.suppress(FileNotFoundError), self._open(os.O_RDWR) as file:
            epoch, total, _ = _head(file)
            ring = _ring(file)
            # A reader that is more than half a ring behind scans the whole shard. So a larger batch
            # of changes is counted, but need not be written.
            if 0 < len(changes) <= ring // 2:
                at = total % ring
                for start, part in ((at, changes[: ring - at]), (0, changes[ring - at :])):
                    syscalls.pwrite(file, part.tobytes(), _HEAD.size + start * _CHANGE_BYTES)
            syscalls.pwrite(
                file, _HEAD.pack(epoch, (total + len(changes)) % _COUNTER_LIMIT, spare), 0
            )

    @contextlib.contextmanager
    def changing(self, changes: Changes | None) -> Iterator[None]:
        """Tell readers of the slots and links that the `with` block changes.

        With None, readers are told to scan the whole shard. They are told before the block, in case
        this process is killed in it. They are told again afterwards, because a reader on another
        machine may not see this one's locks, and so may have looked before the change was made.
        """
        self._tell_if_room(changes)
        yield
        self._tell_if_room(changes)

    def since(self, seen: Head, most: int) -> Changes | None:
        """Up to `most` changes after `seen`, or None if they are lost and a scan is needed."""
        with contextlib.suppress(FileNotFoundError), self._open(os.O_RDONLY) as file:
            ring = _ring(file)
            total = _head(file).total
            at = seen.total % max(ring, 1)
            count = max(min(total - seen.total, ring - at, most), 0)
            raw = syscalls.pread(file, count * _CHANGE_BYTES, _HEAD.size + at * _CHANGE_BYTES)
            epoch, total, _ = _head(file)
            if epoch == seen.epoch and 0 <= total - seen.total <= ring // 2:
                return np.frombuffer(raw, "<i4", len(raw) // _CHANGE_BYTES)
        return None

    def _tell_if_room(self, changes: Changes | None) -> None:
        """A full drive must not stop the very change that frees its space, or an erasure."""
        try:
            if changes is None:
                self.new_epoch()
            else:
                self.append(changes)
        except OSError as error:
            if error.errno not in FULL:
                raise

    def _open(self, flags: int) -> AbstractContextManager[int]:
        return syscalls.opened(self.path, flags | os.O_NOFOLLOW)


def _head(file: int) -> Head:
    return Head(*_HEAD.unpack(syscalls.pread(file, _HEAD.size, 0).ljust(_HEAD.size, b"\0")))


def _ring(file: int) -> int:
    """How many changes the file has room for."""
    return max(syscalls.fstat(file).st_size - _HEAD.size, 0) // _CHANGE_BYTES
