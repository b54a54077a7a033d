"""The size that a bucket remembers, so that no writer's smaller setting empties it.

A record is an empty object, whose name has a round and a size. The bucket's size is the largest of
the latest round. Writers only add to a round, and `kvtier store gc --size` begins the next one. No
record is ever changed or deleted, so no race can lose one.
"""

import re
from typing import NamedTuple

from .._config.sizes import format_size, parse_size
from .bucket import Bucket

_FOLDER = "sizes"
_PATH = re.compile(_FOLDER + r"/(\d{1,10})-(\d+)")


class Record(NamedTuple):
    round: int
    size: int


def read_size(bucket: Bucket) -> Record | None:
    """None only if the bucket has answered that it has no record."""
    found = filter(None, (_PATH.fullmatch(each.path) for each in bucket.list(_FOLDER)))
    return max((Record(int(each[1]), int(each[2])) for each in found), default=None)


def grow(bucket: Bucket, known: Record | None, size: int) -> int:
    """Make the size at least this, and give it. `known` is what `read_size` has just said."""
    if known and known.size >= size:
        return known.size
    _write(bucket, Record(known.round if known else 0, size))
    return size


def set_size(bucket: Bucket, size: int) -> None:
    """The only way to make it smaller."""
    known = read_size(bucket)
    if not known or known.size != size:
        _write(bucket, Record(known.round + 1 if known else 1, size))


def difference(url: str, setting: int, size: int) -> str:
    """What to tell a writer whose `remote_size` is not the bucket's size."""
    ours = f"remote_size={format_size(setting)}"
    if size > setting:
        return (
            f"{url!r} keeps its size of {format_size(size)}, which is larger than {ours}:"
            f" `kvtier store gc {url} --size {_exactly(setting)}` shrinks it"
        )
    return (
        f"`kvtier store gc` has shrunk {url!r} to {format_size(size)}, and this engine keeps to"
        f" that. An engine that starts with {ours} grows it again"
    )


def _exactly(size: int) -> str:
    """With a rounded size, the command could leave the bucket larger than the setting."""
    shown = format_size(size)
    return shown if parse_size(shown) == size else f"{size}B"


def _write(bucket: Bucket, record: Record) -> None:
    bucket.write(f"{_FOLDER}/{record.round}-{record.size}", b"")
