"""Use records say when objects were used, since a bucket knows only when they were written.

Each record is a file with a name of its own, so writers never contend. It holds only times, and
digests of names that a listing shows anyway, so it needs no key.
"""

import re
import secrets
import struct
import time
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from .blocking import map_on_threads
from .bucket import Bucket, BucketEntry, BucketError

USE = np.dtype([("stem", "<u8"), ("used", "<u4"), ("written", "<u4"), ("born", "<u4")])
"""One object's line in a use record: the digest of its stem, and its `Times`."""
Uses = npt.NDArray[np.void]
"""An array of `USE`."""
RECENT_SECONDS = 120
"""Younger records are not merged, so that their authors can be counted as the active writers."""

_FOLDER = "notes"
_PATH = re.compile(_FOLDER + r"/(?P<time>\d{1,10})-(?P<author>[0-9a-f]{8})-[0-9a-f]{8}")
# A record's random part begins with this. Those of release 0.1.0, which follows no board, do not.
_FOLLOWS_BOARDS = "0000"
_MERGER = "0" * 8  # The author of a record that replaces older ones.
_SIZE = struct.Struct("<Q")
_CHECKSUM_BYTES = 8
_READ_THREADS = 32  # A fleet leaves thousands of records between two collections.
_READ_ATTEMPTS = 3


class Times(NamedTuple):
    """What an engine knows of one object, in seconds since 1970. 0 stands for unknown."""

    used: int = 0
    written: int = 0  # Only the object's writer knows this and `born`.
    born: int = 0


class UseRecord(NamedTuple):
    remote_size: int  # The bucket's size limit, as far as the record's author knew.
    uses: Uses


class AllUseRecords(NamedTuple):
    """What all of a bucket's use records say together."""

    files: list[BucketEntry]
    uses: Uses  # One line for each stem, sorted by its digest.
    remote_size: int  # The largest size limit in any record, or 0.


def digest(stem: str) -> int:
    return xxh3_64_intdigest(stem.encode())


def table(times_by_stem: Mapping[str, Times]) -> Uses:
    return np.array([(digest(stem), *times) for stem, times in times_by_stem.items()], USE)


def write(bucket: Bucket, author: str, now: float, record: UseRecord) -> BucketEntry:
    content = _SIZE.pack(record.remote_size) + record.uses.tobytes()
    path = f"{_FOLDER}/{int(now)}-{author}-{_FOLLOWS_BOARDS}{secrets.token_hex(2)}"
    bucket.write(path, xxh3_64_digest(content) + content)
    return BucketEntry(path, _CHECKSUM_BYTES + len(content), now)


def write_learnt(bucket: Bucket, times_by_stem: Mapping[str, Times], now: float) -> None:
    """Record what has been read from objects' headers. Its author does not count as a writer."""
    write(bucket, _MERGER, now, UseRecord(0, table(times_by_stem)))


def lines_for(stems: npt.NDArray[np.uint64], uses: Uses) -> Uses:
    """The line for each of these digests, or zeros. `uses` is as `read_all` gives it."""
    lines = np.zeros(len(stems), USE)
    if len(uses):
        # A digest past the last one wraps round to the first line, which then does not match.
        at = np.searchsorted(uses["stem"], stems) % len(uses)
        is_recorded = uses["stem"][at] == stems
        lines[is_recorded] = uses[at[is_recorded]]
    return lines


def has_writers_without_boards(bucket: Bucket) -> bool:
    """Whether an engine of release 0.1.0 has left a record lately."""
    now = time.time()
    files = (entry for entry in bucket.list(_FOLDER) if _PATH.fullmatch(entry.path))
    recent = (file for file in files if _recent_author(file, now))
    return not all(file.path.rpartition("-")[-1].startswith(_FOLLOWS_BOARDS) for file in recent)


def read_all(bucket: Bucket) -> AllUseRecords:
    """Read every use record. It starts again if another collector merges some meanwhile."""
    for _ in range(_READ_ATTEMPTS):
        files = sorted(entry for entry in bucket.list(_FOLDER) if _PATH.fullmatch(entry.path))
        results = map_on_threads("use-records", _READ_THREADS, partial(_read, bucket), files)
        records = [record for record in results if record is not None]
        if len(records) == len(files):
            uses = np.concatenate([table({}), *(record.uses for record in records)])
            remote_size = max((record.remote_size for record in records), default=0)
            return AllUseRecords(files, _latest(uses), remote_size)
    raise BucketError("other collectors are at work")


def count_writers(records: AllUseRecords, now: float) -> int:
    """How many engines have left a record lately."""
    authors = {_recent_author(file, now) for file in records.files}
    return len(authors - {None})


def merge_old(bucket: Bucket, records: AllUseRecords, stems: np.ndarray, now: float) -> None:
    """Replace the old records with one. `stems` has the digests of the objects that remain."""
    old = [file.path for file in records.files if _recent_author(file, now) is None]
    if len(old) <= 1:
        return
    uses = records.uses
    # A recent use is kept even without its object, since that may still be on its way.
    is_wanted = np.isin(uses["stem"], stems) | (uses["used"] > now - RECENT_SECONDS)
    write(bucket, _MERGER, now - RECENT_SECONDS, UseRecord(records.remote_size, uses[is_wanted]))
    bucket.delete(old)


def _recent_author(file: BucketEntry, now: float) -> str | None:
    """The engine that wrote this record. None if the record is old, or came from a merge."""
    name = _PATH.fullmatch(file.path)
    assert name is not None
    if name["author"] == _MERGER or int(name["time"]) <= now - RECENT_SECONDS:
        return None
    return name["author"]


def _read(bucket: Bucket, file: BucketEntry) -> UseRecord | None:
    """One record, or None if it has been deleted. A damaged record reads as an empty one."""
    raw = bucket.read(file.path, 0, max(file.size, 1))
    if raw is None:
        return None
    content = bytes(raw[_CHECKSUM_BYTES:])
    has_whole_lines = len(content) % USE.itemsize == _SIZE.size
    if raw[:_CHECKSUM_BYTES] != xxh3_64_digest(content) or not has_whole_lines:
        return UseRecord(0, table({}))
    (remote_size,) = _SIZE.unpack_from(content)
    return UseRecord(remote_size, np.frombuffer(content, USE, offset=_SIZE.size))


def _latest(uses: Uses) -> Uses:
    """One line for each stem, sorted by digest, with the object's last use and its last write."""
    # Each stem's lines are sorted with the latest write first, and then the earliest `born`.
    uses = uses[np.lexsort((uses["born"], ~uses["written"], uses["stem"]))]
    _, starts = np.unique(uses["stem"], return_index=True)
    merged: Uses = uses[starts]
    merged["used"] = np.maximum.reduceat(uses["used"], starts)
    return merged
