"""The file that says which engine writes a shard's folder, for where a lock does not reach.

On NFS with `nolock`, or Lustre with `localflock`, each machine has locks of its own. So a writer
also gives one empty file in the folder its own name, and keeps that file's time fresh. Only one of
the engines that rename the file at once can succeed.
"""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from .._runtime import machine, syscalls

RENEW_SECONDS = 5.0
STALE_SECONDS = 30.0
"""A writer on another machine counts as gone once it has not renewed its file for this long."""
_NOBODY = "writer-none"
_NAME = re.compile(rf"{_NOBODY}|writer-(?P<locks>[0-9a-f]{{16}})-(?P<member>[0-9a-f]*)")


class Writer(NamedTuple):
    """An engine, as the writer of one folder. Its methods block, and raise `OSError`."""

    folder: Path
    member: str  # The engine's `Runtime.name`.

    def take(self) -> bool:
        """Become the folder's writer. False if an engine on another machine is that.

        The caller must hold the folder's lock.
        """
        names = writer_files(self.folder)
        if any(_is_live_elsewhere(self.folder, name) for name in names):
            return False
        if not names:
            return self._be_the_first()
        first, *others = (self.folder / name for name in names)
        try:
            # It is touched first, or another engine could take it just after the rename.
            syscalls.utime(first)
            syscalls.rename(first, self._file)
        except FileNotFoundError:
            return False
        for file in others:
            with contextlib.suppress(FileNotFoundError):
                syscalls.unlink(file)
        return True

    def renew(self) -> None:
        """Raises `OSError` if another engine has taken the folder, as it may after a long stop."""
        try:
            syscalls.utime(self._file)
        except FileNotFoundError:
            if writer_files(self.folder):  # Otherwise the folder is deleted, as a write will show.
                raise OSError(
                    f"an engine on another machine has taken over {self.folder}"
                ) from None

    def release(self) -> None:
        with contextlib.suppress(OSError):  # The file then goes stale by itself.
            syscalls.rename(self._file, self.folder / _NOBODY)

    @property
    def _file(self) -> Path:
        return self.folder / f"writer-{_lock_table_of(self.folder)}-{self.member}"

    def _be_the_first(self) -> bool:
        """Make the file. Of two engines that do so at once, at least one sees the other's."""
        with syscalls.opened(self._file, os.O_WRONLY | os.O_CREAT):
            pass
        if writer_files(self.folder) == [self._file.name]:
            return True
        with contextlib.suppress(FileNotFoundError):
            syscalls.unlink(self._file)
        return False


def writer_files(folder: Path) -> list[str]:
    """The names of a folder's `writer-*` files.

    There is normally one. A folder from an earlier release has none, and there are more while two
    engines are each trying to make the first.
    """
    try:
        return sorted(filter(_NAME.fullmatch, syscalls.listdir(folder)))
    except (FileNotFoundError, PermissionError):
        return []


def members_in(folder: Path) -> set[str]:
    """The `Runtime.name` of the engine that writes the folder, or that last did."""
    return {name.rpartition("-")[-1] for name in writer_files(folder) if name != _NOBODY}


def is_written_elsewhere(folder: Path) -> bool:
    """Whether an engine whose locks this process may not see is writing the folder."""
    return any(_is_live_elsewhere(folder, name) for name in writer_files(folder))


def _is_live_elsewhere(folder: Path, name: str) -> bool:
    """Whether this `writer-*` file is fresh, and its writer's locks may be invisible here.

    If the writer's locks can be seen, the answer is False. The locks then decide alone, since they
    end with the writer's process and the file does not.
    """
    if name == _NOBODY or name.startswith(f"writer-{_lock_table_of(folder)}-"):
        return False
    try:
        # Opening the file makes NFS ask its server for the time.
        with syscalls.opened(folder / name) as file:
            renewed = syscalls.fstat(file).st_mtime
    except FileNotFoundError:  # It has just been renamed.
        return True
    return time.time() < renewed + STALE_SECONDS


def _lock_table_of(folder: Path) -> str:
    """A name that is equal for processes which are sure to see each other's locks in the folder."""
    return xxh3_64_hexdigest(f"{machine.boot_id()} {syscalls.stat(folder).st_dev}".encode())
