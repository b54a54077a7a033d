"""Marks tell other engines of a garbage collection, so that they need not list the bucket too.

A *collection* lists the whole bucket and deletes objects until it is below its size limit
(`collector.py`). A *mark* is an empty object, whose name says when a collection began and whether
it has finished.
"""

import re
import secrets
from typing import NamedTuple

from .bucket import Bucket

_UNDER_WAY = 0  # A mark with this number of writers is of an unfinished collection.
_FOLDER = "collections"
_PATH = re.compile(
    _FOLDER + r"/(?P<began>\d{1,10})-(?P<size>\d{1,20})-(?P<writers>\d{1,9})-[0-9a-f]{8}"
)


class Mark(NamedTuple):
    began: int  # The collection takes in every object that was written before this second.
    size: int  # The bucket's size limit in bytes, as the collecting engine knew it.
    writers: int  # How many writing engines divide the free room that the collection left.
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
    """Write a mark for the collection that began at `began`, with `size` as the bucket's limit.

    Without `writers`, the mark says that the collection is under way. With `writers`, it says that
    the collection has finished, and it replaces the marks of all collections that began no later.
    """
    replaced = []
    if writers != _UNDER_WAY:
        replaced = [mark.path for mark in read_marks(bucket) if mark.began <= began]
    bucket.write(f"{_FOLDER}/{int(began)}-{size}-{writers}-{secrets.token_hex(4)}", b"")
    bucket.delete(replaced)
