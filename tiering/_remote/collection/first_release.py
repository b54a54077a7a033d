"""Reads what release 0.1.0 left in a bucket beside the objects. Nothing here is written any more.

A *use record* has that release's limit on size, and objects' times. A *mark* is an empty object
that tells of one of its collections, and has the limit in its name.
"""

import re
import struct
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

from ..._runtime.side_by_side import map_on_threads
from ..bucket import Bucket, BucketEntry
from .changes import LINE, Lines
from .encoding import read_checked

_RECORDS = "notes"
_RECORD = re.compile(_RECORDS + r"/(?P<time>\d{1,10})-[0-9a-f]{8}-[0-9a-f]{8}")
_MARKS = "collections"
_MARK = re.compile(_MARKS + r"/(?P<time>\d{1,10})-(?P<size>\d{1,20})-\d{1,9}-[0-9a-f]{8}")
_SIZE = struct.Struct("<Q")
_ACTIVE_SECONDS = 120  # A busy writer leaves a record every 30 s.
_KEPT_SECONDS = 86_400  # A writer that has not been upgraded yet still needs the recent files.
_READ_THREADS = 32
_LINES_AT_ONCE = 100_000


def has_active_writers(bucket: Bucket) -> bool:
    return any(made_at > time.time() - _ACTIVE_SECONDS for _, made_at in _records(bucket))


def mentioned_size(bucket: Bucket) -> int:
    """The largest size in any use record or mark, or 0."""
    in_records = (_SIZE.unpack_from(content)[0] for content in _contents(bucket))
    return max((*in_records, largest_marked_size(bucket)))


def largest_marked_size(bucket: Bucket) -> int:
    return max((int(mark["size"]) for mark in _marks(bucket)), default=0)


def recorded_times(bucket: Bucket) -> Iterator[Lines]:
    """The lines of all use records, a bounded number at a time."""
    for content in _contents(bucket):
        lines = np.frombuffer(content, LINE, offset=_SIZE.size)
        for start in range(0, len(lines), _LINES_AT_ONCE):
            yield lines[start : start + _LINES_AT_ONCE]


def remove_old_files(bucket: Bucket, now: float) -> None:
    """Call it only once the catalog has their times, and the bucket has a size record."""
    files = [(entry.path, made_at) for entry, made_at in _records(bucket)]
    files += [(mark.string, int(mark["time"])) for mark in _marks(bucket)]
    bucket.delete([path for path, made_at in files if made_at < now - _KEPT_SECONDS])


def _records(bucket: Bucket) -> Iterator[tuple[BucketEntry, int]]:
    for entry in bucket.list(_RECORDS):
        if name := _RECORD.fullmatch(entry.path):
            yield entry, int(name["time"])


def _marks(bucket: Bucket) -> Iterator[re.Match[str]]:
    return filter(None, (_MARK.fullmatch(entry.path) for entry in bucket.list(_MARKS)))


def _contents(bucket: Bucket) -> Iterator[memoryview]:
    """The bytes of each use record that is sound, with the oldest first."""
    paths = sorted(entry.path for entry, _ in _records(bucket))
    for content in map_on_threads("catalog", _READ_THREADS, partial(read_checked, bucket), paths):
        if content is not None and len(content) % LINE.itemsize == _SIZE.size:
            yield content
