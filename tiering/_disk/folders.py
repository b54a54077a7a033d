"""The folders under a `disk_path`: whose they are, and who holds them.

A process *has its turn* at a `disk_path` while it holds the lock that `turn_at` takes. A folder is
*adopted* when an engine takes over one that kvtier's first release wrote: the folder keeps the old
fingerprint in its name, and its marker gets the new one.
"""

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
_SIDE_FILES = ("journal", "worth", "policy")  # The first rank has them, on the first drive.

_NAME = re.compile(r"kvtier-([0-9a-f]{24})-shard(0|[1-9]\d{0,5})-rank(0|[1-9]\d{0,5})")
_LONGEST_MARKER = 1 << 20
_PAGE = 4096
_STAT_BLOCK_BYTES = 512
_TURN_RETRY_SECONDS = 0.005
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
        """What the marker says, or nothing if it is damaged. No record depends on it."""
        try:
            with open(self.path / MARKER, "rb") as file:
                marker = json.loads(file.read(_LONGEST_MARKER))
        except (OSError, ValueError, RecursionError):
            return {}
        return marker if isinstance(marker, dict) and isinstance(marker.get("facts"), dict) else {}

    def owner(self) -> str:
        """The fingerprint of its records. Only an adopted store's differs from its name."""
        return str(self.marker().get("fingerprint", self.fingerprint))

    def size(self, *names: str) -> int:
        """The bytes of these files, or by default of the whole folder, as `du` counts them."""
        total = 0
        for name in names or (".", MARKER, *FILES, *_SIDE_FILES):
            with contextlib.suppress(FileNotFoundError):
                total += (self.path / name).lstat().st_blocks * _STAT_BLOCK_BYTES
        return total

    def last_written(self) -> float:
        try:
            return (self.path / "index").lstat().st_mtime
        except FileNotFoundError:
            return 0.0

    def identity(self) -> str:
        """A name that two processes agree on, even if they mount the folder in different places."""
        return f"{self.path.name} {self.path.lstat().st_ino}"

    def has_writer(self) -> bool:
        """Whether an engine writes the folder. The caller must have its turn at the root.

        The test needs no right to write.
        """
        with ExitStack() as locks:
            free = _lock(locks, self.path / MARKER, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return not free and os.access(self.path / MARKER, os.R_OK)

    def lock_for_writing(self, locks: ExitStack) -> bool:
        return _lock(locks, self.path / MARKER, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def lock_for_reading(self, locks: ExitStack) -> bool:
        return _lock(locks, self.path, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def lock_if_idle(self, locks: ExitStack) -> bool:
        """Keep writers and readers out. False, with no lock taken, if one is there."""
        with ExitStack() as attempt:
            if not self.lock_for_writing(attempt) or not self._lock_out_readers(attempt):
                return False
            locks.push(attempt.pop_all())
        return True

    def claim(self, locks: ExitStack, marker: Mapping[str, Any]) -> bool:
        """Become the only writer, making the folder if need be. False if it is another's."""
        with contextlib.suppress(FileExistsError):
            self.path.mkdir(0o700)
        if not self.is_ours():
            if self.path.is_symlink() or not self.path.is_dir() or any(self.path.iterdir()):
                return False
            self.path.chmod(0o700)
            (self.path / MARKER).touch(0o600)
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
                # The readers of a first-release store may differ in facts that its name lacks.
                if not self._lock_out_readers(adopting):
                    return False
            if self.marker() != marker:
                (self.path / MARKER).write_text(json.dumps(marker, sort_keys=True))
        return True

    def empty(self) -> None:
        """Delete the records. A write that is still under way lands in a file with no name."""
        for name in reversed((*FILES, *_SIDE_FILES)):
            path = self.path / name
            if _is_plain(path):
                os.truncate(path, 0)
                path.unlink()
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def cut(self, size: int) -> None:
        """Take about this many bytes off the end of its data."""
        data = self.path / "data"
        if _is_plain(data):
            os.truncate(data, max(data.stat().st_size - size, 0) // _PAGE * _PAGE)

    def remove(self) -> None:
        self.empty()
        (self.path / MARKER).unlink()
        with contextlib.suppress(OSError):  # Someone keeps a file of their own in it.
            self.path.rmdir()

    def _lock_out_readers(self, locks: ExitStack) -> bool:
        return _lock(locks, self.path, fcntl.LOCK_EX | fcntl.LOCK_NB)


def folders(root: Path) -> list[Folder]:
    """The folders of kvtier's under a `disk_path` that this user can read, in order of name."""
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
    """An upper bound on the number of this fingerprint's records."""
    ours = (f for root in roots for f in folders(root) if f.fingerprint == fingerprint)
    return sum(folder.size("index") for folder in ours) // ENTRY_BYTES


def markers(roots: Iterable[Path]) -> dict[str, list[dict[str, Any]]]:
    """Each folder's marker, by the fingerprint in the folder's name."""
    found: dict[str, list[dict[str, Any]]] = {}
    for folder in (folder for root in roots for folder in folders(root)):
        found.setdefault(folder.fingerprint, []).append(folder.marker())
    return found


def make_root(root: Path) -> None:
    for path in (*reversed(root.parents), root):
        if not path.is_dir():
            path.mkdir(0o700, exist_ok=True)


@contextlib.contextmanager
def turn_at(root: Path, seconds: float | None = None) -> Iterator[None]:
    """Lock the root, so that only this process takes or tests the locks of its shards.

    A test takes a shard's lock for a moment, which another process could mistake for an engine.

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
        # `flock` has no timeout, and nothing else tells when another process lets go.
        time.sleep(_TURN_RETRY_SECONDS)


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
    """Whether this is a regular file, and not a symbolic link to one."""
    try:
        return stat.S_ISREG(path.lstat().st_mode)
    except OSError:
        return False


def _lock(locks: ExitStack, path: Path, mode: int) -> bool:
    """Lock a file or folder until `locks` closes. False if it is held, missing or forbidden."""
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
