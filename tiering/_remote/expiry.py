"""Finds and removes the objects that are past a limit on age. It needs no encryption key.

An object's `born` is the time at which its chain was first computed. It is in the object's header.
Use records repeat it, which saves reading the headers.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import numpy as np

from . import names, use_records
from .blocking import map_on_threads
from .bucket import Bucket, BucketEntry, BucketError
from .format import HEADER_BYTES, born_in
from .removal import delete_parts, remove_unfinished
from .use_records import Times, Uses

_PARTS_AT_ONCE = 1000
_READ_THREADS = 32
# A use record tells of the very part that a listing shows only if their times are this close.
_SAME_WRITE_SECONDS = 5


def remove_expired(bucket: Bucket, fingerprint: str, before: float) -> int:
    """Remove a fingerprint's parts with an earlier `born`, and count them.

    It deletes while it lists, and needs no write to succeed, so it works in a full bucket too.
    """
    learnt: dict[str, Times] = {}
    count = 0
    for paths in expired_parts(bucket, fingerprint, before, learnt):
        delete_parts(bucket, paths)
        count += len(paths)
    _remove_expired_drafts(bucket, fingerprint, before)
    if learnt:
        with contextlib.suppress(BucketError):  # The next sweep then reads those headers again.
            use_records.write_learnt(bucket, learnt, time.time())
    return count


def expired_parts(
    bucket: Bucket, fingerprint: str, before: float, learnt: dict[str, Times]
) -> Iterator[list[str]]:
    """The expired parts, a batch at a time. `learnt` gets the times of kept objects' headers."""
    uses = use_records.table({})
    with contextlib.suppress(BucketError):  # The headers have all that is needed.
        uses = use_records.read_all(bucket).uses
    listed = (entry for entry in bucket.list(fingerprint) if names.PATH.fullmatch(entry.path))
    while entries := list(islice(listed, _PARTS_AT_ONCE)):
        borns = _recorded_borns(entries, uses)
        unknown = [entry for entry in entries if entry.path not in borns]
        from_headers = map_on_threads("expire", _READ_THREADS, partial(_born, bucket), unknown)
        for entry, born in zip(unknown, from_headers, strict=True):
            borns[entry.path] = born
            if born >= before:
                learnt[names.stem_of(entry.path)] = Times(0, int(entry.written), born)
        yield [path for path, born in borns.items() if born < before]


def _recorded_borns(entries: Sequence[BucketEntry], uses: Uses) -> dict[str, int]:
    """The `born` of each of these parts that a use record vouches for, by path."""
    stems = np.array([use_records.digest(names.stem_of(each.path)) for each in entries], np.uint64)
    lines = use_records.lines_for(stems, uses)
    written = np.array([each.written for each in entries])
    is_known = (lines["born"] > 0) & (np.abs(lines["written"] - written) <= _SAME_WRITE_SECONDS)
    return {entries[at].path: int(lines["born"][at]) for at in np.flatnonzero(is_known)}


def _born(bucket: Bucket, entry: BucketEntry) -> int:
    """A part that is damaged or gone has the `born` 0, since its age cannot be known."""
    return born_in(bucket.read(entry.path, 0, HEADER_BYTES) or memoryview(b""))


def _remove_expired_drafts(bucket: Bucket, fingerprint: str, before: float) -> None:
    """A draft that has no header yet may be of a write under way, so its file's time counts."""
    drafts = [each for each in bucket.unfinished(fingerprint) if 0 < _born(bucket, each) < before]
    bucket.delete([draft.path for draft in drafts])
    remove_unfinished(bucket, fingerprint, before)
