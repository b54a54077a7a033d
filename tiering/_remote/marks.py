"""Marks tell other engines of a collection, so that one listing of a bucket serves a whole fleet.

A mark is an empty object, with all its facts in its name.
"""

import re
import secrets
from typing import NamedTuple

from .bucket import Bucket

_UNDER_WAY = 0  # As a mark's number of writers.
_FOLDER = "collections"
_PATH = re.compile(
    _FOLDER + r"/(?P<began>\d{1,10})-(?P<size>\d{1,20})-(?P<writers>\d{1,9})-[0-9a-f]{8}"
)


class Mark(NamedTuple):
    began: int  # The collection covers all that was written before this second.
    size: int  # The bucket's size, as its collector knew it.
    writers: int  # How many engines share the room that it left.
    path: str

    @property
    def is_finished(self) -> bool:
        return self.writers != _UNDER_WAY


def read_marks(bucket: Bucket) -> list[Mark]:
    """All marks, with the collection that began last at the end."""
    marks = []
    for entry in bucket.list(_FOLDER):
        if name := _PATH.fullmatch(entry.path):
            mark = Mark(int(name["began"]), int(name["size"]), int(name["writers"]), entry.path)
            marks.append(mark)
    return sorted(marks)


def largest_marked_size(bucket: Bucket) -> int:
    return max((mark.size for mark in read_marks(bucket)), default=0)


def leave_mark(bucket: Bucket, began: float, size: int, writers: int = _UNDER_WAY) -> None:
    """Mark a collection as begun, or with `writers` as finished.

    A finished collection's mark replaces the marks of all that began no later.
    """
    replaced = []
    if writers != _UNDER_WAY:
        replaced = [mark.path for mark in read_marks(bucket) if mark.began <= began]
    bucket.write(f"{_FOLDER}/{int(began)}-{size}-{writers}-{secrets.token_hex(4)}", b"")
    bucket.delete(replaced)
