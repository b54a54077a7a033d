"""The size limit that a bucket remembers, so that no writer's smaller setting empties it.

A size record is an empty object, whose name has a round and a size. The bucket's size is the
largest of the latest round. Writers only add to a round, and `kvtier store gc --size` begins the
next one. No size record is ever changed or deleted, so no race can lose one.
"""

import math
import re
from typing import NamedTuple

from ..._config.sizes import format_size, parse_size
from ..bucket import Bucket
from . import first_release

KEPT_SHARE = 0.9
"""The share of its size that eviction brings a bucket down to."""
MOST_WHILE_IDLE = 1.1
"""A bucket that nobody writes to loses nothing, unless it holds over this multiple of its size."""
# A size from release 0.1.0's files is believed unless the bucket holds over this multiple of it.
# This is less than `MOST_WHILE_IDLE`, so that such a size is no reason to evict from an idle
# bucket.
_MOST_FOR_A_MENTIONED_SIZE = 1.05

SIZES_FOLDER = "sizes"
_PATH = re.compile(SIZES_FOLDER + r"/(?P<round>\d{1,10})-(?P<size>\d+)")
_FIRST_ROUND = 0  # It lasts until the first `kvtier store gc --size`.


class SizeRecord(NamedTuple):
    round: int
    size: int


def headroom_of(size: int) -> int:
    """The room that eviction leaves for new objects."""
    return size - int(KEPT_SHARE * size)


def read_size(bucket: Bucket) -> SizeRecord | None:
    """The size record that counts. None only if the bucket has answered that it has none."""
    records = []
    for entry in bucket.list(SIZES_FOLDER):
        if name := _PATH.fullmatch(entry.path):
            records.append(SizeRecord(int(name["round"]), int(name["size"])))
    return max(records, default=None)


def grow(bucket: Bucket, known: SizeRecord | None, size: int) -> int:
    """Make the bucket's size at least this, and give it. `known` is what `read_size` just said."""
    if known and known.size >= size:
        return known.size
    _write(bucket, SizeRecord(known.round if known else _FIRST_ROUND, size))
    return size


def set_size(bucket: Bucket, size: int) -> None:
    """Give the bucket exactly this size. Nothing else can make it smaller."""
    known = read_size(bucket)
    if known and known.size == size:
        return
    last_round = known.round if known else _FIRST_ROUND
    _write(bucket, SizeRecord(last_round + 1, size))


def size_for_writer(bucket: Bucket, setting: int, must_grow: bool) -> int:
    """The size that a running writer keeps to.

    After `gc --size`, a writer's setting counts only with `must_grow`, which is for an engine's
    start. Otherwise running writers would undo the command at once.
    """
    known = read_size(bucket)
    if known is None:
        return setting  # The collector records the first size, once it knows what is there.
    if must_grow or known.round == _FIRST_ROUND:
        return grow(bucket, known, setting)
    return known.size


def inferred_size(bucket: Bucket, held: int) -> int:
    """The size of a bucket that has no size record. It is 0 for one that is empty and unused."""
    mentioned = first_release.mentioned_size(bucket)
    if held > _MOST_FOR_A_MENTIONED_SIZE * mentioned:
        # The use record of the writer that filled the bucket has been lost.
        return math.ceil(held / KEPT_SHARE)
    return mentioned


def explain_difference(url: str, setting: int, size: int) -> str:
    """What to tell a writer whose `remote_size` is not the bucket's size."""
    ours = f"remote_size={format_size(setting)}"
    if size > setting:
        return (
            f"{url!r} keeps its size of {format_size(size)}, which is larger than {ours}:"
            f" `kvtier store gc {url} --size {_format_exactly(setting)}` shrinks it"
        )
    return (
        f"`kvtier store gc` has shrunk {url!r} to {format_size(size)}, and this engine keeps to"
        f" that. An engine that starts with {ours} grows it again"
    )


def _format_exactly(size: int) -> str:
    """A size for a command line. A rounded one could leave the bucket larger than the setting."""
    shown = format_size(size)
    return shown if parse_size(shown) == size else f"{size}B"


def _write(bucket: Bucket, record: SizeRecord) -> None:
    bucket.write(f"{SIZES_FOLDER}/{record.round}-{record.size}", b"")
