"""Garbage collection of the bucket: list it, and remove the longest unused objects.

One run of this is a *collection*. It needs no encryption key. Any number can run beside readers and
writers: at worst, a load finds an object gone and is a miss. A bucket's *size* is its limit in
bytes, and not what it now holds.
"""

import time
from array import array
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from . import names, use_records
from .bucket import Bucket
from .removal import delete_parts, remove_unfinished
from .sizes import KEPT_SHARE, MOST_AT_START, read_size

_ABANDONED_SECONDS = 3600  # An unfinished write of this age has lost its writer.
_PART = np.dtype(
    [
        ("stem", "<u8"),  # The digest of its object's stem.
        ("size", "<u8"),
        ("written", "<u8"),
        ("depth", "<u8"),  # It grows along a chain.
        ("is_later", "<u8"),  # 0 for the first part of an object.
    ]
)
_Parts = npt.NDArray[np.void]


class Collected(NamedTuple):
    objects: int  # How many parts were removed.
    freed: int  # Their bytes.
    left: int  # The bytes that remain.
    writers: int  # How many engines have been active lately.


def collect(bucket: Bucket, size: int, now: float, at_start: bool = False) -> Collected:
    """Bring the bucket down to `KEPT_SHARE` of `size`, or of its recorded size if that is larger.

    With `at_start`, a bucket that is not over its size loses nothing.
    """
    paths, parts = _survey(bucket)
    # A writer records its size before it uploads. So a size that is read after the survey allows
    # for every object in the survey.
    if recorded := read_size(bucket):
        size = max(size, recorded.size)
    records = use_records.read_all(bucket)
    order = _removal_order(parts, records.uses)
    sizes = parts["size"][order].astype(np.int64)
    total = int(sizes.sum()) + sum(file.size for file in records.files)
    count = 0
    if not at_start or total > MOST_AT_START * size:
        count = _count_to_free(sizes, total - KEPT_SHARE * size)
    count = _to_end_of_object(parts["stem"][order], count)
    delete_parts(bucket, [paths[at] for at in order[:count].tolist()])

    kept = order[count:]
    use_records.merge_old(bucket, records, parts["stem"][kept], now)
    remove_unfinished(bucket, "", before=time.time() - _ABANDONED_SECONDS)
    freed = int(sizes[:count].sum())
    return Collected(count, freed, total - freed, use_records.count_writers(records, now))


def _survey(bucket: Bucket) -> tuple[list[str], _Parts]:
    """The path of every part in the bucket, and a `_PART` for each."""
    paths = []
    facts = array("Q")  # There can be millions of parts, and tuples would take far more memory.
    for path, size, written in bucket.list():
        name = names.PATH.fullmatch(path)
        if not name:
            continue
        depth = 2 * int(name["end"])
        if name["kind"] == "checkpoint":  # It is of no use without the span that ends with it.
            depth += 1
        is_later = name["part"] != names.FIRST_PART
        paths.append(path)
        facts.extend((use_records.digest(name["stem"]), size, int(written), depth, is_later))
    return paths, np.frombuffer(facts, _PART)


def _removal_order(parts: _Parts, uses: use_records.Uses) -> npt.NDArray[np.intp]:
    """The parts' indices, with the first to be removed first."""
    used = use_records.lines_for(parts["stem"], uses)["used"]
    keys = (
        np.where(used, used, parts["written"]),
        ~parts["depth"],  # A chain is used as a whole, so its end ties with its start.
        parts["stem"],  # The parts of one object stay together.
        parts["is_later"],
    )
    return np.asarray(np.lexsort(keys[::-1]))  # `lexsort` sorts by its last key first.


def _count_to_free(sizes: npt.NDArray[np.int64], excess: float) -> int:
    """How many parts of these sizes, from the first on, hold at least `excess` bytes."""
    bytes_before = np.cumsum(sizes) - sizes
    return int(np.searchsorted(bytes_before, excess))


def _to_end_of_object(stems: np.ndarray, count: int) -> int:
    """Raise a count of parts until it leaves no object half removed."""
    while 0 < count < len(stems) and stems[count] == stems[count - 1]:
        count += 1
    return count
