"""Files under one folder, which are written and listed as the objects of a bucket are."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from . import syscalls

DRAFT_MARK = "#"
"""While a file is being written, its name ends with this and a number."""
_WRITE_ATTEMPTS = 3


class TreeEntry(NamedTuple):
    path: str  # From the tree's root, with slashes.
    size: int
    written: float


class FileTree(NamedTuple):
    """The files under `root`, which it never creates. Its methods block, and raise `OSError`.

    Each change is on the drive when its method returns. Folders come and go with their files.
    """

    root: Path

    def read(self, path: str, start: int, length: int) -> bytes | None:
        """A range of a file, cut short at the file's end. None if there is no such file."""
        try:
            return syscalls.read(self.root / path, start, length)
        except FileNotFoundError:
            return None

    def write(self, path: str, content: bytes | memoryview) -> None:
        """Write a file, which appears whole or not at all."""
        for _ in range(_WRITE_ATTEMPTS - 1):
            # Another process may remove an empty folder just after this one has made it.
            with contextlib.suppress(FileNotFoundError):
                return self._write(path, content)
        return self._write(path, content)

    def names(self, folder: str = "") -> list[str]:
        """The names of all that is directly in a folder. A folder that is not there is empty."""
        return sorted(self._each_name(folder))

    def entries(self, folder: str = "") -> Iterator[TreeEntry]:
        """Every file under a folder, at any depth and in no order, even one still being written.

        What is deleted meanwhile is left out. A folder that cannot be read raises `OSError`.
        """
        for name in self._each_name(folder):
            path = f"{folder}/{name}" if folder else name
            try:
                status = syscalls.lstat(self.root / path)
            except FileNotFoundError:
                continue
            if stat.S_ISDIR(status.st_mode):
                yield from self.entries(path)
            else:
                yield TreeEntry(path, status.st_size, status.st_mtime)

    def delete(self, paths: Iterable[str]) -> None:
        """Delete these files. It is no error if some are gone already."""
        folders = set()
        for path in paths:
            with contextlib.suppress(FileNotFoundError):
                syscalls.unlink(self.root / path)
            folders.add((self.root / path).parent)
        for folder in sorted(folders):
            with contextlib.suppress(FileNotFoundError):
                syscalls.sync_folder(folder)
            self._remove_if_empty(folder)

    def _each_name(self, folder: str) -> Iterator[str]:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            yield from syscalls.names_in(self.root / folder)

    def _write(self, path: str, content: bytes | memoryview) -> None:
        target = self.root / path
        owner = syscalls.stat(self.root)
        for folder in reversed(Path(path).parents[:-1]):
            make_folder(self.root / folder, owner)
        draft = target.with_name(f"{target.name}{DRAFT_MARK}{secrets.randbits(32)}")
        try:
            with syscalls.opened(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
                _hand_over(file, owner)
                syscalls.write_all(file, content)
                syscalls.fsync(file)
            syscalls.rename(draft, target)
        except OSError:
            with contextlib.suppress(OSError):
                syscalls.unlink(draft)
            raise
        syscalls.sync_folder(target.parent)

    def _remove_if_empty(self, folder: Path) -> None:
        with contextlib.suppress(OSError):
            while folder != self.root:
                syscalls.rmdir(folder)
                folder = folder.parent


def make_folder(folder: Path, owner: os.stat_result) -> None:
    """Make a private folder for the user who has the file `owner`, unless it is there."""
    with contextlib.suppress(FileExistsError):
        syscalls.mkdir(folder, 0o700)
        with syscalls.opened(folder, os.O_RDONLY | os.O_NOFOLLOW) as descriptor:
            _hand_over(descriptor, owner)
        syscalls.sync_folder(folder.parent)


def _hand_over(descriptor: int, owner: os.stat_result) -> None:
    """If this process is root, give the open file to the user who has the file `owner`.

    An engine must be able to read what a command writes under `sudo`.
    """
    if os.geteuid() == 0 and syscalls.fstat(descriptor).st_uid != owner.st_uid:
        syscalls.chown(descriptor, owner.st_uid, owner.st_gid)
