"""The tier's files. These functions block, and raise `OSError`.

A block's part on one rank is the file `<root>/<fingerprint>/<tenant>-<born>-<key>.<rank>`, which
holds a checksum and then the KV. The name says all that a purge or an age limit needs to know, so
damage to a file cannot hide it from them.
"""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_128

from kvtier.tiering._ledger.origins import Erasure

SCHEME = "folder://"
CHECKSUM_BYTES = 16

_FINGERPRINT = re.compile(r"[0-9a-f]{24}")
_NAME = re.compile(
    r"(?P<tenant>\d+)-(?P<born>\d+)-(?P<key>([0-9a-f]{2})+)\.(?P<rank>\d+)(?P<draft>\.\w+)?"
)


class Block(NamedTuple):
    tenant: int
    born: int  # When its chain was computed, in seconds since 1970.
    key: bytes

    def file_name(self, rank: int) -> str:
        return f"{self.tenant}-{self.born}-{self.key.hex()}.{rank}"


class BlockFile(NamedTuple):
    path: Path
    fingerprint: str
    block: Block
    size: int
    written: float
    is_draft: bool  # It is being written, or its writer was killed. It still holds a tenant's KV.

    def is_covered_by(self, erasure: Erasure) -> bool:
        is_covered = erasure.covers(self.block.tenant, self.block.born)
        return is_covered and erasure.applies_to(self.fingerprint)


def root_of(url: str) -> Path:
    """The folder that a URL names. Raises `ValueError`."""
    if not url.startswith(f"{SCHEME}/") or "\0" in url:
        raise ValueError(f"write {SCHEME}/full/path")
    return Path(url.removeprefix(SCHEME))


def make_folder(folder: Path) -> None:
    """Make a fingerprint's folder and the root above it, for this user alone."""
    folder.parent.mkdir(mode=0o700, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)


def list_files(root: Path) -> list[BlockFile]:
    """The files of every fingerprint. Anything else in the folder is left alone."""
    found = []
    for fingerprint in filter(_FINGERPRINT.fullmatch, _names_in(root)):
        for name in _names_in(root / fingerprint):
            file = _describe(root / fingerprint / name)
            if file is not None:
                found.append(file)
    return found


def write_file(path: Path, kv: memoryview) -> None:
    """Write a block's part. The file gets its name only when it is whole and on the drive."""
    descriptor, draft = tempfile.mkstemp(prefix=f"{path.name}.", dir=path.parent)  # Mode 0600.
    try:
        with open(descriptor, "wb") as file:
            file.write(_checksum(path, kv))
            file.write(kv)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def read_file(path: Path) -> memoryview | None:
    """A block's part, or None if its file is damaged."""
    content = memoryview(path.read_bytes())
    kv = content[CHECKSUM_BYTES:]
    if content[:CHECKSUM_BYTES] != _checksum(path, kv):
        return None
    return kv


def remove_files(files: Iterable[BlockFile]) -> None:
    """Delete the files, in a way that outlasts a loss of power."""
    folders = set()
    for file in files:
        file.path.unlink(missing_ok=True)
        folders.add(file.path.parent)
    for folder in folders:
        sync_folder(folder)


def sync_folder(folder: Path) -> None:
    """Make the names that were added to a folder, or taken from it, outlast a loss of power."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def total_size(files: Iterable[BlockFile]) -> int:
    return sum(file.size for file in files)


def surplus(files: list[BlockFile], size: int) -> list[BlockFile]:
    """The files that have to go for the others to fit into `size` bytes.

    The oldest chains go first. Each goes from its end, because a block is of no use without those
    before it.
    """
    excess = total_size(files) - size
    chosen = []
    for file in sorted(files, key=lambda file: (file.block.born, -file.written)):
        if excess <= 0:
            break
        chosen.append(file)
        excess -= file.size
    return chosen


def _checksum(path: Path, kv: memoryview) -> bytes:
    """The checksum covers the fingerprint and the name too, so a misplaced file is damaged."""
    checksum = xxh3_128(f"{path.parent.name}/{path.name}".encode())
    checksum.update(kv)
    return checksum.digest()


def _names_in(folder: Path) -> list[str]:
    """A folder that has gone is empty. One that cannot be read is an error."""
    with contextlib.suppress(FileNotFoundError):
        return sorted(os.listdir(folder))
    return []


def _describe(path: Path) -> BlockFile | None:
    """None if the file is not the tier's, or if another process has just removed it."""
    name = _NAME.fullmatch(path.name)
    if name is None:
        return None
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    block = Block(int(name["tenant"]), int(name["born"]), bytes.fromhex(name["key"]))
    is_draft = name["draft"] is not None
    return BlockFile(path, path.parent.name, block, status.st_size, status.st_mtime, is_draft)
