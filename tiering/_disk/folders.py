"""The folders under a `disk_path`: whose they are, and who holds them."""

import contextlib
import errno
import fcntl
import json
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from .format import ENTRY_BYTES, VERSION
from .journal import Journal

MARKER = f"kvtier-format-{VERSION}.json"
FILES = ("data", "index", "chain")
_NOTES = ("journal", "worth", "policy")  # The first rank has them, on the first drive.

_NAME = re.compile(r"kvtier-([0-9a-f]{24})-shard(0|[1-9]\d{0,5})-rank(0|[1-9]\d{0,5})")
_LONGEST_MARKER = 1 << 20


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
        return not os.path.islink(self.path) and _is_plain(self.path / MARKER)

    def notes(self) -> dict[str, Any]:
        """What the marker says, or nothing if it is damaged. No record depends on it."""
        try:
            with open(self.path / MARKER, "rb") as file:
                notes = json.loads(file.read(_LONGEST_MARKER))
        except (OSError, ValueError, RecursionError):
            return {}
        return notes if isinstance(notes, dict) and isinstance(notes.get("facts"), dict) else {}

    def owner(self) -> str:
        """The fingerprint of its records. Only an adopted store's differs from its name."""
        return str(self.notes().get("fingerprint", self.fingerprint))

    def size(self, *names: str) -> int:
        """Bytes on the drive, as `du` counts them."""
        total = 0
        for name in names or (".", MARKER, *FILES, *_NOTES):
            with contextlib.suppress(FileNotFoundError):
                total += (self.path / name).lstat().st_blocks * 512
        return total

    def last_written(self) -> float:
        try:
            return (self.path / "index").lstat().st_mtime
        except FileNotFoundError:
            return 0.0

    def identity(self) -> str:
        """The same for two processes, even if they have mounted it in different places."""
        return f"{self.path.name} {self.path.lstat().st_ino}"

    def has_writer(self) -> bool:
        """The caller has its turn at the root. It needs no right to write."""
        with ExitStack() as locks:
            free = _lock(locks, self.path / MARKER, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return not free and os.access(self.path / MARKER, os.R_OK)

    def lock_for_writing(self, locks: ExitStack) -> bool:
        return _lock(locks, self.path / MARKER, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def lock_for_reading(self, locks: ExitStack) -> bool:
        return _lock(locks, self.path, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def lock_if_idle(self, locks: ExitStack) -> bool:
        """Keep writers and readers out, unless one is there."""
        with ExitStack() as attempt:
            idle = self.lock_for_writing(attempt)
            if idle := idle and _lock(attempt, self.path, fcntl.LOCK_EX | fcntl.LOCK_NB):
                locks.push(attempt.pop_all())
        return idle

    def claim(self, locks: ExitStack, notes: Mapping[str, Any]) -> bool:
        """Become the only writer, making the folder if need be. False if it is another's."""
        with contextlib.suppress(FileExistsError):
            self.path.mkdir(0o700)
        if not self.is_ours():
            if self.path.is_symlink() or not self.path.is_dir() or any(self.path.iterdir()):
                return False
            self.path.chmod(0o700)
            (self.path / MARKER).touch(0o600)
        paths = (self.path / name for name in (*FILES, *_NOTES))
        if not all(map(_is_plain, filter(os.path.lexists, paths))):
            return False
        if not self.lock_for_writing(locks):
            return False
        with ExitStack() as adopting:
            # Those who read a released store may differ from us in facts that its name lacks.
            if (owner := self.owner()) != notes.get("fingerprint", owner) and not (
                owner == self.fingerprint
                and _lock(adopting, self.path, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ):
                return False
            if self.notes() != notes:
                (self.path / MARKER).write_text(json.dumps(notes, sort_keys=True))
        return True

    def empty(self) -> None:
        """Delete the records. A write that is still under way lands in a file with no name."""
        for name in reversed((*FILES, *_NOTES)):
            if _is_plain(path := self.path / name):
                os.truncate(path, 0)
                path.unlink()
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def cut(self, size: int) -> None:
        """Take about this many bytes off the end of its data."""
        if _is_plain(data := self.path / "data"):
            os.truncate(data, max(data.stat().st_size - size, 0) // 4096 * 4096)

    def remove(self) -> None:
        self.empty()
        (self.path / MARKER).unlink()
        with contextlib.suppress(OSError):  # Someone keeps a file of their own in it.
            self.path.rmdir()


def folders(root: Path) -> list[Folder]:
    try:
        names = sorted(os.listdir(root))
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
    """At least as many as the records of this fingerprint."""
    ours = (f for root in roots for f in folders(root) if f.fingerprint == fingerprint)
    return sum(folder.size("index") for folder in ours) // ENTRY_BYTES


def markers(roots: Iterable[Path]) -> dict[str, list[dict[str, Any]]]:
    """By the fingerprint in their names, the notes of each folder."""
    found: dict[str, list[dict[str, Any]]] = {}
    for folder in (folder for root in roots for folder in folders(root)):
        found.setdefault(folder.fingerprint, []).append(folder.notes())
    return found


def make_root(root: Path) -> None:
    for path in (*reversed(root.parents), root):
        if not path.is_dir():
            path.mkdir(0o700, exist_ok=True)


@contextlib.contextmanager
def turn_at(root: Path, seconds: float | None = None) -> Iterator[None]:
    """One process at a time takes or tests locks here, so a test is not mistaken for an engine.

    Raises `TimeoutError` after `seconds`. A purge can take a long turn.
    """
    mode = fcntl.LOCK_EX | (fcntl.LOCK_NB if seconds else 0)
    deadline = time.monotonic() + (seconds or 0)
    while True:
        with ExitStack() as locks:
            if _lock(locks, root, mode) or not seconds:
                yield
                return
        if time.monotonic() > deadline:
            raise TimeoutError(f"another process has its turn at {root}")
        time.sleep(0.005)


def explain_cold_start(root: Path, fingerprint: str, facts: Mapping[str, Any]) -> str | None:
    """Which facts differ from those of the most alike data in the folder."""
    others = [f.notes().get("facts") for f in folders(root) if f.fingerprint != fingerprint]
    if not (found := [differences(other, facts) for other in others if other]):
        return None
    closest = min(found, key=len)[:8]
    return ", ".join(
        f"{name!a:.60} ({old!a:.60} there, {new!a:.60} here)" for name, old, new in closest
    )


def differences(
    theirs: Mapping[str, Any], ours: Mapping[str, Any], path: str = ""
) -> list[tuple[str, Any, Any]]:
    """Each fact that differs: its dotted name, their value and ours."""
    found = []
    for name in sorted({*theirs, *ours}):
        old = theirs.get(name)
        new = ours.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            found += differences(old, new, f"{path}{name}.")
        elif old != new:
            found.append((path + name, old, new))
    return found


def _is_plain(path: Path) -> bool:
    try:
        return stat.S_ISREG(path.lstat().st_mode)
    except OSError:
        return False


def _lock(locks: ExitStack, path: Path, mode: int) -> bool:
    # The kernel drops a lock with its process, so none goes stale. NFS wants a file open to write.
    flags = os.O_RDWR if mode & fcntl.LOCK_EX and path.name == MARKER else os.O_RDONLY
    try:
        descriptor = os.open(path, flags)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EROFS):
            return False
        raise
    locks.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, mode)
    except BlockingIOError:
        return False
    return True
