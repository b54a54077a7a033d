"""Removes objects: the longest unused, the expired, or a tenant's. It needs no key to the data.

Any number can run beside readers and writers. At worst, a load then finds a hole and is a miss.
"""

import contextlib
import math
import time
from array import array
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from . import names, notes
from .bucket import Bucket, BucketError, Listed
from .marks import read_marks
from .sizes import read_size

KEPT_SHARE = 0.9
# A fleet overshoots a little, so a bucket is over its size only beyond these multiples of it. The
# first is the smaller, so that a bucket whose size was just inferred loses nothing at start-up.
_MOST_FOR_ITS_NOTES = 1.05
_MOST_AT_START = 1.1
RECENT_SECONDS = 120  # Younger notes are not summed up, so that their authors can be counted.
_ABANDONED_SECONDS = 3600
_SKEW_SECONDS = 60
_DELETED_AT_ONCE = 1000
_ATTEMPTS = 3
_PART = np.dtype([(name, "<u8") for name in ("stem", "size", "written", "rank", "is_later")])


class Expiry(NamedTuple):
    """The objects under this folder whose chains were computed before this time."""

    folder: str = ""
    before: float = 0.0


class Collected(NamedTuple):
    objects: int  # The parts that were removed,
    freed: int  # their bytes,
    left: int  # and the bytes that remain.
    writers: int
    oldest: float  # The earliest `born` that remains under the expiry's folder.


class TenantErased(NamedTuple):
    objects: int
    locked: list[str]  # The folders of other keys, in which the tenant cannot be told apart.


class Notes(NamedTuple):
    listed: list[Listed]
    uses: notes.Uses
    remote_size: int  # The largest that an engine noted, or 0.


def read_notes(bucket: Bucket) -> Notes:
    for _ in range(_ATTEMPTS):
        listed = sorted(each for each in bucket.list("notes") if notes.PATH.fullmatch(each.path))
        read = notes.read_all(bucket, listed)
        if len(read) == len(listed):  # Or another collector has just summed some up.
            uses = notes.latest(np.concatenate([np.zeros(0, notes.USE), *(n.uses for n in read)]))
            return Notes(listed, uses, max((note.remote_size for note in read), default=0))
    raise BucketError("other collectors are at work")


def noted_size(bucket: Bucket) -> int:
    """The largest size that writers have left in notes and marks, or 0."""
    return max([read_notes(bucket).remote_size, *(mark.size for mark in read_marks(bucket))])


def inferred_size(bucket: Bucket) -> int:
    """The size of a bucket that has no record of it. It is 0 for one that is empty and unused."""
    noted = noted_size(bucket)
    held = sum(each.size for each in bucket.list() if names.PATH.fullmatch(each.path))
    if held > _MOST_FOR_ITS_NOTES * noted:  # The note of the writer that filled it has been lost.
        return math.ceil(held / KEPT_SHARE)
    return noted


def collect(
    bucket: Bucket,
    size: int,
    now: float,
    expiry: Expiry = Expiry(),  # noqa: B008
    at_start: bool = False,
) -> Collected:
    """Bring the bucket down to `KEPT_SHARE` of `size`, or of its recorded size if that is larger.

    With `at_start`, a bucket that is not over its size loses only what has expired.
    """
    paths, parts = _survey(bucket)
    # A writer records its size before it uploads. So a record that is read after the survey
    # allows for every object in the survey.
    if record := read_size(bucket):
        size = max(size, record.size)
    known = read_notes(bucket)
    times = _times(parts, known.uses)
    covered = np.fromiter((path.startswith(expiry.folder) for path in paths), bool, len(paths))
    is_fresh = ~covered | (times["born"] >= expiry.before)
    # A chain is used as a whole, so its end ties with its start and must go first.
    order = np.lexsort((parts["is_later"], parts["stem"], ~parts["rank"], times["used"], is_fresh))
    sizes = parts["size"][order].astype(np.int64)
    total = int(sizes.sum()) + sum(each.size for each in known.listed)
    count = int(np.searchsorted(np.cumsum(sizes) - sizes, total - KEPT_SHARE * size))
    if at_start and total <= _MOST_AT_START * size:
        count = 0
    count = max(count, int(np.count_nonzero(~is_fresh)))
    while 0 < count < len(order) and parts["stem"][order[count]] == parts["stem"][order[count - 1]]:
        count += 1
    delete(bucket, [paths[at] for at in order[:count].tolist()])
    kept = order[count:]
    freed = int(sizes[:count].sum())
    writers = _sum_up(bucket, known, parts["stem"][kept], now)
    remove_unfinished(bucket, "", time.time() - _ABANDONED_SECONDS)
    oldest = float(times["born"][kept[covered[kept]]].astype(float).min(initial=now))
    return Collected(count, freed, total - freed, writers, oldest)


def erase(bucket: Bucket, folder: str) -> int:
    """Remove all of kvtier's under a folder. Gives the number of parts."""
    paths = [each.path for each in bucket.list(folder) if names.PATH.fullmatch(each.path)]
    delete(bucket, paths)
    remove_unfinished(bucket, folder, float("inf"))
    return len(paths)


def erase_tenant(bucket: Bucket, keys: Collection[names.Key], tenant: int) -> TenantErased:
    """Under every fingerprint, as far as these keys can find it."""
    tops = bucket.folders()
    known = {key.name for key in keys}
    count = sum(erase(bucket, key.tenant_folder(top, tenant)) for key in keys for top in tops)
    others = (f for top in tops for f in bucket.folders(top) if f.rpartition("/")[2] not in known)
    locked = [f for f in others if any(names.PATH.fullmatch(each.path) for each in bucket.list(f))]
    return TenantErased(count, locked)


def delete(bucket: Bucket, paths: Sequence[str]) -> None:
    for at in range(0, len(paths), _DELETED_AT_ONCE):
        some = paths[at : at + _DELETED_AT_ONCE]
        for is_first in (True, False):
            bucket.delete([p for p in some if p.endswith(f".{names.FIRST_PART}") == is_first])


def remove_unfinished(bucket: Bucket, folder: str, before: float) -> None:
    for file in bucket.unfinished(folder):
        path = "/".join(file.parts[-4:]).rpartition("#")[0]
        with contextlib.suppress(FileNotFoundError):
            if names.PATH.fullmatch(path) and file.stat().st_mtime < before:
                file.unlink()


def _survey(bucket: Bucket) -> tuple[list[str], notes.Uses]:
    paths = []
    facts = array("Q")
    for path, size, written in bucket.list():
        if found := names.PATH.fullmatch(path):
            paths.append(path)
            rank = 2 * int(found["end"]) + (found["kind"] == "checkpoint")  # How far into a chain.
            is_later = found["part"] != names.FIRST_PART
            facts.extend((notes.digest(found["stem"]), size, int(written), rank, is_later))
    return paths, np.frombuffer(facts, _PART)


def _times(parts: notes.Uses, uses: notes.Uses) -> notes.Uses:
    """For each part, what the notes say of its object, or else when that was written."""
    times = np.zeros(len(parts), notes.USE)
    written = parts["written"].astype(np.int64)
    if len(uses):
        at = np.searchsorted(uses["stem"], parts["stem"]) % len(uses)
        is_noted = uses["stem"][at] == parts["stem"]
        times[is_noted] = uses[at[is_noted]]
    times["used"] = np.where(times["used"], times["used"], written)
    # A note can be about an earlier object of the same name.
    times["born"] = np.where(times["written"] > written - _SKEW_SECONDS, times["born"], written)
    return times


def _sum_up(bucket: Bucket, known: Notes, stems: np.ndarray, now: float) -> int:
    """Merge the old notes into one. Gives the number of engines that wrote the others."""
    found = [each for note in known.listed if (each := notes.PATH.fullmatch(note.path))]
    recent = [f for f in found if int(f["time"]) > now - RECENT_SECONDS]
    recent = [f for f in recent if f["author"] != notes.COLLECTOR]
    if len(old := sorted({f.string for f in found} - {f.string for f in recent})) > 1:
        # An object that is not listed may still be on its way.
        wanted = np.isin(known.uses["stem"], stems) | (known.uses["used"] > now - RECENT_SECONDS)
        summary = notes.Note(known.remote_size, known.uses[wanted])
        notes.write_note(bucket, notes.COLLECTOR, now - RECENT_SECONDS, summary)
        bucket.delete(old)
    return len({f["author"] for f in recent})
