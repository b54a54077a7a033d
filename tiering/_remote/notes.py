"""Notes of when objects were used, since a bucket knows only when they were written.

Each has a name of its own, so none is contended. It holds only what a listing shows, and times.
"""

import re
import secrets
import struct
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from .._runtime.threads import ThreadPool
from .bucket import Bucket, Listed

USE = np.dtype([("stem", "<u8"), ("used", "<u4"), ("written", "<u4"), ("born", "<u4")])
Uses = npt.NDArray[np.void]
Times = tuple[int, int, int]
"""A `USE` without its stem. Only an object's writer gives `written` and `born`: others put 0."""
PATH = re.compile(r"notes/(?P<time>\d{1,10})-(?P<author>[0-9a-f]{8})-[0-9a-f]{8}")
COLLECTOR = "0" * 8
"""The author of a note that sums up older ones."""
_SIZE = struct.Struct("<Q")
_CHECK_BYTES = 8
_READ_AT_ONCE = 32


class Note(NamedTuple):
    remote_size: int  # The bucket's size, as far as its author knew.
    uses: Uses


def digest(stem: str) -> int:
    return xxh3_64_intdigest(stem.encode())


def table(uses: Mapping[str, Times]) -> Uses:
    return np.array([(digest(stem), *times) for stem, times in uses.items()], USE)


def write_note(bucket: Bucket, author: str, now: float, note: Note) -> Listed:
    content = _SIZE.pack(note.remote_size) + note.uses.tobytes()
    path = f"notes/{int(now)}-{author}-{secrets.token_hex(4)}"
    bucket.write(path, xxh3_64_digest(content) + content)
    return Listed(path, _CHECK_BYTES + len(content), now)


def read_all(bucket: Bucket, listed: Sequence[Listed]) -> list[Note]:
    """Without those that have been deleted. A fleet leaves thousands between two collections."""
    found: list[Note] = []
    with closing(ThreadPool("notes", min(len(listed), _READ_AT_ONCE))) as threads:
        for at in range(0, len(listed), _READ_AT_ONCE):  # So that an error leaves few requests.
            some = listed[at : at + _READ_AT_ONCE]
            reads = [threads.submit(partial(_read, bucket, each)) for each in some]
            found += filter(None, (read.result() for read in reads))
    return found


def _read(bucket: Bucket, listed: Listed) -> Note | None:
    """A damaged one says nothing."""
    if (raw := bucket.read(listed.path, 0, max(listed.size, 1))) is None:
        return None
    content = bytes(raw[_CHECK_BYTES:])
    if raw[:_CHECK_BYTES] != xxh3_64_digest(content) or len(content) % USE.itemsize != _SIZE.size:
        return Note(0, np.zeros(0, USE))
    return Note(_SIZE.unpack_from(content)[0], np.frombuffer(content, USE, offset=_SIZE.size))


def latest(uses: Uses) -> Uses:
    """One for each stem, in their order, with its last use and its last write."""
    uses = uses[np.lexsort((uses["born"], ~uses["written"], uses["stem"]))]
    _, starts = np.unique(uses["stem"], return_index=True)
    merged: Uses = uses[starts]
    merged["used"] = np.maximum.reduceat(uses["used"], starts)
    return merged
