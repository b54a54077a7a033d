"""Digests of files, each worked out once on a machine and remembered between starts.

A file's *entry* is the small file in which its digest is remembered. The *hub* is Hugging Face's.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from xxhash import xxh3_128

_COMMIT = re.compile(r"[0-9a-f]{40}")
# Files are read in large pieces, because after each read the thread must wait for the interpreter's
# lock while vLLM loads the model.
_PIECE_BYTES = 16 << 20
LEAST_REMEMBERED = 16 << 20  # A file with fewer bytes is hashed anew each time.
_SETTLED_SECONDS = 2.0  # File times that are closer than this do not show which came first.
_TURN_SECONDS = 600.0  # The longest wait for another process that is hashing the same file.
_LOCK_RETRY_SECONDS = 0.05
_SHA1_CHARACTERS = 40
THREADS = 8


class Version(NamedTuple):
    """A file's state, which changes whenever the file does.

    It has ctime because that, unlike mtime, cannot be set or carried over to a copy.
    """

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
    bytes_read: int  # 0 if the digest was remembered.


class Digests:
    """Remembered file digests, for any thread. Processes that share `folder` read a file once."""

    def __init__(self, folder: Path, started: float) -> None:
        """`started` is when the engine started, and is the same in all its processes."""
        self._folder = folder
        self._started = started

    def of(self, file: Path) -> Digest:
        """A file's digest, which is read from its entry if that is for the same version."""
        version = Version.of(file)
        with self._entry(file, version) as entry:
            # If the file could change without its version changing, its digest is trusted only
            # until the engine restarts.
            run = None if _is_telling(version) else self._started
            key = [*version, run]
            remembered = _recall(entry, key) if entry else None
            if remembered is not None:
                return Digest(remembered, 0)
            value = _read(file)
            if entry and Version.of(file) == version:
                _remember(entry, key, value)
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
                    descriptor = os.open(path, flags, 0o600)
                    opened = stack.enter_context(open(descriptor, "rb"))
                    if _lock(opened):
                        entry = opened
            yield entry


def _recall(entry: IO[bytes], key: Sequence[object]) -> bytes | None:
    """The digest in an entry, or None if the entry is empty, damaged or has another key."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        known_key, value = json.load(entry)
        if known_key == key:
            return bytes.fromhex(value)
    return None


def _remember(entry: IO[bytes], key: Sequence[object], value: bytes) -> None:
    with contextlib.suppress(OSError):
        os.truncate(entry.fileno(), 0)
        os.write(entry.fileno(), json.dumps([key, value.hex()]).encode())


def hub_name(file: Path) -> str | None:
    """`COMMIT/PATH` for a file in the hub's cache. None for any other, or a changed one."""
    name = hub_name_unchecked(file)
    if not name:
        return None
    # The hub makes the symlink once the blob is whole, so a blob that is newer has been rewritten.
    # Both timestamps are compared. Overwriting the blob with `cp -p` shows only in ctime. Once the
    # whole cache has been copied, an earlier change shows only in mtime.
    blob = file.stat()
    symlink = file.lstat()
    newer_by = max(blob.st_mtime - symlink.st_mtime, blob.st_ctime - symlink.st_ctime)
    return name if newer_by <= _SETTLED_SECONDS else None


def hub_name_unchecked(file: Path) -> str | None:
    """`COMMIT/PATH` for a file in the hub's cache. None for any other. It may have changed."""
    for folder in file.parents:
        if folder.parent.name == "snapshots" and _COMMIT.fullmatch(folder.name):
            downloaded = file.is_symlink() and "blobs" in file.readlink().parts
            return str(file.relative_to(folder.parent)) if downloaded else None
    return None


def _is_telling(version: Version) -> bool:
    """Whether any change to the file is sure to change this version, also after a restart.

    That is not so in container images and mounted buckets, which make up times in whole seconds.
    Nor is it for a file that was written a moment ago, which can be written again within the same
    tick of the clock.
    """
    settled = version.ctime_ns / 1e9 < time.time() - _SETTLED_SECONDS
    return settled and version.ctime_ns % 10**9 != 0


def _lock(entry: IO[bytes]) -> bool:
    """Wait for an entry's lock. Returns False if another process holds it for too long."""
    deadline = time.monotonic() + _TURN_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(entry, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(_LOCK_RETRY_SECONDS)
    return False


def is_intact_blob(file: Path, digest: str) -> bool:
    """Whether a file of the hub's has this digest, and also the hash that its blob is named by."""
    blob_name = file.readlink().name
    git_header = b"blob %d\0" % file.stat().st_size
    if len(blob_name) == _SHA1_CHARACTERS:
        hub_hash = hashlib.sha1(git_header, usedforsecurity=False)
    else:
        hub_hash = hashlib.sha256()
    found = _read(file, hub_hash.update)
    return found.hex() == digest and hub_hash.hexdigest() == blob_name


def _read(file: Path, on_piece: Callable[[bytes], object] | None = None) -> bytes:
    """Hash a file. `on_piece` is given its bytes too, in order."""
    digest = xxh3_128()
    with open(file, "rb", buffering=0) as opened:
        while piece := opened.read(_PIECE_BYTES):
            digest.update(piece)
            if on_piece:
                on_piece(piece)
    return digest.digest()
