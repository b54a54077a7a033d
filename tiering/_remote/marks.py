"""Marks of collections, so that one listing of a large bucket serves a whole fleet.

A mark is an empty object, whose name says it all.
"""

import re
import secrets
from typing import NamedTuple

from .bucket import Bucket

_FOLDER = "collections"
_PATH = re.compile(_FOLDER + r"/(\d{1,10})-(\d{1,20})-(\d{1,9})-[0-9a-f]{8}")


class Mark(NamedTuple):
    began: int  # It covers all that was written before this second.
    size: int
    writers: int  # 0 while it is under way.
    path: str


def read_marks(bucket: Bucket) -> list[Mark]:
    found = filter(None, (_PATH.fullmatch(each.path) for each in bucket.list(_FOLDER)))
    return sorted(Mark(int(each[1]), int(each[2]), int(each[3]), each.string) for each in found)


def leave_mark(bucket: Bucket, began: float, size: int, writers: int = 0) -> None:
    """One of a finished collection replaces those that began no later."""
    older = [each.path for each in read_marks(bucket) if each.began <= began] if writers else []
    bucket.write(f"{_FOLDER}/{int(began)}-{size}-{writers}-{secrets.token_hex(4)}", b"")
    bucket.delete(older)
