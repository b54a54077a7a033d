"""The folders under a `disk_path`: whose they are, and who holds them.

A process has its *turn* while it holds the lock on the `disk_path` itself (`turns.py`). A folder is
*adopted* when an engine takes over one that kvtier's first release wrote: it keeps the old
fingerprint in its name, and its marker gets the new.
"""

import contextlib
import fcntl
import json
import os
import re
import stat
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from .._board.place import BOARD_FOLDER
from .._runtime import syscalls
from .format import ENTRY_BYTES, VERSION
from .journal import Journal
from .turns import lock
from .writers import Writer, is_written_elsewhere, writer_files

MARKER = f"kvtier-format-{VERSION}.json"
FILES = ("data", "index", "chain")
_SIDE_FILES = ("journal", "worth", "policy")  # The first rank has them, on the first drive.

_NAME = re.compile(r"kvtier-([0-9a-f]{24})-shard(0|[1-9]\d{0,5})-rank(0|[1-9]\d{0,5})")
_LONGEST_MARKER = 1 << 20
_PAGE = 4096
STAT_BLOCK_BYTES = 512
_SHOWN_DIFFERENCES = 8


class Difference(NamedTuple):
    """A fact that two fingerprints do not have in common."""

    name: str  # With dots between the levels of nested facts.
    theirs: Any
    ours: Any


class Folder(NamedTuple):
    """One rank's part of one shard, on one drive. It is kvtier's only if it has the marker."""

    root: Path
    fingerprint: str
    shard: int
    rank: int

    @property
    def path(self) -> Path:
        return self.root / f"kvtier-{self.fingerprint}-shard{self.shard}-rank{self.rank}"

    @property
    def journal(self) -> Journal:
        return Journal(self.path / "journal")

    def is_ours(self) -> bool:
        """Whether the folder is kvtier's, and not a symbolic link or someone else's."""
        return not os.path.islink(self.path) and _is_plain(self.path / MARKER)

    def marker(self) -> dict[str, Any]:
        """What the marker says, or nothing if it is damaged. Its records can still be read."""
        try:
            marker = json.loads(syscalls.read(self.path / MARKER, 0, _LONGEST_MARKER))
        except (OSError, ValueError, RecursionError):
            return {}
        return marker if isinstance(marker, dict) and isinstance(marker.get("facts"), dict) else {}

    def owner(self) -> str:
        """The fingerprint of its records. That is the one in its name, unless it is adopted."""
        return str(self.marker().get("fingerprint", self.fingerprint))

    def size(self, *names: str) -> int:
        """The bytes of these files, or by default of all that take space, as `du` counts them."""
        total = 0
        for name in names or (".", MARKER, *FILES, *_SIDE_FILES):
            with contextlib.suppress(FileNotFoundError):
                total += syscalls.lstat(self.path / name).st_blocks * STAT_BLOCK_BYTES
        return total

    def has_bytes(self) -> bool:
        """Whether any file of its records has a byte. A kill can leave a folder with none."""
        for name in FILES:
            with contextlib.suppress(FileNotFoundError):
                if syscalls.lstat(self.path / name).st_size:
                    return True
        return False

    def last_written(self) -> float:
        try:
            return syscalls.lstat(self.path / "index").st_mtime
        except FileNotFoundError:
            return 0.0

    def has_writer(self) -> bool:
        """Whether an engine writes the folder. The caller must have its turn at the root.

        The test needs no right to write.
        """
        with ExitStack() as locks:
            is_free = lock(locks, self.path / MARKER, fcntl.LOCK_SH)
        if is_free:
            return is_written_elsewhere(self.path)
        # The lock also fails on a marker that is missing or unreadable, which shows no writer.
        return os.access(self.path / MARKER, os.R_OK)

    def lock_for_writing(self, locks: ExitStack) -> bool:
        """Take the writer's lock until `locks` closes.

        False if the folder has a writer here or on another machine, or this user cannot write it.
        """
        # NFS wants a file to be open for writing.
        is_locked = lock(locks, self.path / MARKER, fcntl.LOCK_EX, os.O_RDWR)
        return is_locked and not is_written_elsewhere(self.path)

    def lock_for_reading(self, locks: ExitStack) -> bool:
        """Make `lock_if_idle` and adoption fail until `locks` closes. A writer can still claim."""
        return lock(locks, self.path, fcntl.LOCK_SH)

    def lock_if_idle(self, locks: ExitStack) -> bool:
        """Keep writers and readers out. False, with no lock taken, if one is there."""
        with ExitStack() as attempt:
            if not self.lock_for_writing(attempt) or not self._lock_out_readers(attempt):
                return False
            locks.push(attempt.pop_all())
        return True

    def claim(self, locks: ExitStack, marker: Mapping[str, Any], member: str) -> bool:
        """Become the only writer, making the folder if need be. False if it is another's."""
        with contextlib.suppress(FileExistsError):
            syscalls.mkdir(self.path, 0o700)
        if not self.is_ours():
            if self.path.is_symlink() or not self.path.is_dir() or syscalls.listdir(self.path):
                return False
            syscalls.chmod(self.path, 0o700)
            with syscalls.opened(self.path / MARKER, os.O_WRONLY | os.O_CREAT):
                pass
        paths = (self.path / name for name in (*FILES, *_SIDE_FILES))
        if not all(map(_is_plain, filter(os.path.lexists, paths))):
            return False
        if not self.lock_for_writing(locks):
            return False
        with ExitStack() as adopting:
            owner = self.owner()
            if owner != marker.get("fingerprint", owner):
                if owner != self.fingerprint:  # An engine with other facts has adopted it.
                    return False
                # The old fingerprint covers fewer facts. An engine that is reading the folder by it
                # may have other KV than this one, and must not get the blocks that this one writes.
                if not self._lock_out_readers(adopting):
                    return False
            writer = Writer(self.path, member)
            if not writer.take():
                return False
            locks.callback(writer.release)
            if self.marker() != marker:
                self._write_marker(marker)
        return True

    def empty(self) -> None:
        """Delete the records. A write that is still under way lands in a file with no name."""
        for name in reversed((*FILES, *_SIDE_FILES)):
            path = self.path / name
            if _is_plain(path):
                syscalls.truncate(path, 0)
                syscalls.unlink(path)
        syscalls.sync_folder(self.path)

    def cut(self, size: int) -> None:
        """Take about this many bytes off the end of its data.

        The index stays as it is, since a reader ignores an entry whose slot is past the data's end.
        """
        data = self.path / "data"
        if _is_plain(data):
            syscalls.truncate(data, max(syscalls.stat(data).st_size - size, 0) // _PAGE * _PAGE)

    def remove(self) -> None:
        self.empty()
        for name in (*writer_files(self.path), MARKER):
            syscalls.unlink(self.path / name)
        with contextlib.suppress(OSError):  # Someone keeps a file of their own in it.
            self.path.rmdir()

    def _write_marker(self, marker: Mapping[str, Any]) -> None:
        """Replace the marker's text, so that a kill leaves either the old text or the new.

        The file has the writer's lock, so it cannot be replaced by renaming another.
        """
        text = json.dumps(marker, sort_keys=True).encode()
        with syscalls.opened(self.path / MARKER, os.O_WRONLY | os.O_NOFOLLOW) as file:
            syscalls.write_all(file, text.ljust(min(syscalls.fstat(file).st_size, _LONGEST_MARKER)))
            syscalls.ftruncate(file, len(text))

    def _lock_out_readers(self, locks: ExitStack) -> bool:
        return lock(locks, self.path, fcntl.LOCK_EX)


def folders(root: Path) -> list[Folder]:
    """The folders of kvtier's under a `disk_path` that this user can read, in order of name."""
    try:
        names = sorted(syscalls.listdir(root))
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    matches = filter(None, map(_NAME.fullmatch, names))
    found = (Folder(root, match[1], int(match[2]), int(match[3])) for match in matches)
    return [folder for folder in found if folder.is_ours()]


def is_shard_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def strangers(root: Path) -> list[Path]:
    """Shards that this user cannot read, and that `folders` therefore leaves out."""
    named = (path for path in root.glob("kvtier-*") if is_shard_name(path.name))
    return [path for path in named if path.is_dir() and not os.access(path, os.R_OK | os.X_OK)]


def stored_slots(roots: Iterable[Path], fingerprint: str) -> int:
    """An upper bound on the records in the folders that have this fingerprint in their names."""
    ours = (f for root in roots for f in folders(root) if f.fingerprint == fingerprint)
    return sum(folder.size("index") for folder in ours) // ENTRY_BYTES


def markers(roots: Iterable[Path]) -> dict[str, list[dict[str, Any]]]:
    """Each folder's marker, by the fingerprint in the folder's name."""
    found: dict[str, list[dict[str, Any]]] = {}
    for folder in (folder for root in roots for folder in folders(root)):
        found.setdefault(folder.fingerprint, []).append(folder.marker())
    return found


def boards_in(root: Path) -> list[Path]:
    """The board folders under a root. Engines of different users may each have made one."""
    return sorted(root.glob(f"{BOARD_FOLDER}*"))


def make_root(root: Path) -> None:
    for path in (*reversed(root.parents), root):
        if not path.is_dir():
            with contextlib.suppress(FileExistsError):
                syscalls.mkdir(path, 0o700)


def explain_cold_start(root: Path, fingerprint: str, facts: Mapping[str, Any]) -> str | None:
    """Which facts differ from those of the most alike data in the folder."""
    others = [f.marker().get("facts") for f in folders(root) if f.fingerprint != fingerprint]
    found = [differences(other, facts) for other in others if other]
    if not found:
        return None
    closest = min(found, key=len)[:_SHOWN_DIFFERENCES]
    return ", ".join(
        f"{name!a:.60} ({old!a:.60} there, {new!a:.60} here)" for name, old, new in closest
    )


def differences(
    theirs: Mapping[str, Any], ours: Mapping[str, Any], path: str = ""
) -> list[Difference]:
    """Each fact that differs, in order of name. `path` is put before the names."""
    found = []
    for name in sorted({*theirs, *ours}):
        old = theirs.get(name)
        new = ours.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            found += differences(old, new, f"{path}{name}.")
        elif old != new:
            found.append(Difference(path + name, old, new))
    return found


def _is_plain(path: Path) -> bool:
    """Whether this is a regular file, and not a symbolic link to one.

    An I/O error is let through. Otherwise a shard on a failing drive would seem not to exist.
    """
    try:
        return stat.S_ISREG(syscalls.lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return False
