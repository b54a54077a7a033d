"""Digests of files, each worked out once on a machine and remembered between starts."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from xxhash import xxh3_128

_COMMIT = re.compile(r"[0-9a-f]{40}")
# Large, since each piece has to win the interpreter's lock back from the loader.
_PIECE_BYTES = 16 << 20
LEAST_REMEMBERED = 16 << 20
_SETTLED_SECONDS = 2.0
_TURN_SECONDS = 600.0
THREADS = 8


class Version(NamedTuple):
    """It changes whenever the file does. Unlike mtime, ctime cannot be set or carried over."""

    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int

    @staticmethod
    def of(file: Path) -> "Version":
        stat = file.stat()
        return Version(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


class Digest(NamedTuple):
    value: bytes
    bytes_read: int


class Digests:
    """Remembered file digests, for any thread. Processes that share `folder` read a file once."""

    def __init__(self, folder: Path, started: float) -> None:
        """`started` is when the engine started, and is the same in all its processes."""
        self._folder = folder
        self._started = started

    def of(self, file: Path) -> Digest:
        version = Version.of(file)
        with self._entry(file, version) as entry:
            key = [*version, None if _is_telling(version) else self._started]
            with contextlib.suppress(OSError, ValueError, TypeError):
                known, value = json.load(entry) if entry else (None, "")
                if known == key:
                    return Digest(bytes.fromhex(value), 0)
            value = _read(file)
            if entry and Version.of(file) == version:
                with contextlib.suppress(OSError):
                    os.truncate(entry.fileno(), 0)
                    os.write(entry.fileno(), json.dumps([key, value.hex()]).encode())
        return Digest(value, version.size)

    @contextlib.contextmanager
    def _entry(self, file: Path, version: Version) -> Iterator[IO[bytes] | None]:
        """The file's entry, locked. None if the file is small, or no entry can be had."""
        with contextlib.ExitStack() as stack:
            entry = None
            if version.size >= LEAST_REMEMBERED:
                with contextlib.suppress(OSError):
                    self._folder.mkdir(0o700, parents=True, exist_ok=True)
                    path = self._folder / xxh3_128(os.fsencode(file.resolve())).hexdigest()
                    flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
                    opened = stack.enter_context(open(os.open(path, flags, 0o600), "rb"))
                    entry = opened if _lock(opened) else None
            yield entry


def hub_name(file: Path) -> str | None:
    """The commit and the path in it, for a file that is as the hub's cache downloaded it."""
    if not (name := hub_link(file)):
        return None
    # The hub links a blob once it is whole, so a later write came through the link. `cp -p` shows
    # only in ctime, and only mtime outlasts a copy of the cache.
    blob = file.stat()
    link = file.lstat()
    later = max(blob.st_mtime - link.st_mtime, blob.st_ctime - link.st_ctime)
    return name if later <= _SETTLED_SECONDS else None


def hub_link(file: Path) -> str | None:
    """The same for any link to a blob, whatever has become of the blob."""
    for folder in file.parents:
        if folder.parent.name == "snapshots" and _COMMIT.fullmatch(folder.name):
            downloaded = file.is_symlink() and "blobs" in file.readlink().parts
            return str(file.relative_to(folder.parent)) if downloaded else None
    return None


def _is_telling(version: Version) -> bool:
    """Whether other contents must have another version, also in a later run.

    Images and buckets give made-up times in whole seconds, and a file that was written a moment
    ago can be written again within the same tick of the clock.
    """
    settled = version.ctime_ns / 1e9 < time.time() - _SETTLED_SECONDS
    return settled and version.ctime_ns % 10**9 != 0


def _lock(entry: IO[bytes]) -> bool:
    deadline = time.monotonic() + _TURN_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(entry, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(0.05)
    return False


def is_intact_blob(file: Path, digest: str) -> bool:
    """Whether it has this digest, and the one that the hub named it by: SHA-256, or git's."""
    name = file.readlink().name
    header = b"blob %d\0" % file.stat().st_size
    theirs = hashlib.sha1(header, usedforsecurity=False) if len(name) == 40 else hashlib.sha256()
    return _read(file, theirs.update).hex() == digest and theirs.hexdigest() == name


def _read(file: Path, also: Callable[[bytes], object] = len) -> bytes:
    digest = xxh3_128()
    with open(file, "rb", buffering=0) as opened:
        while piece := opened.read(_PIECE_BYTES):
            digest.update(piece)
            also(piece)
    return digest.digest()
