"""Finds and removes the objects that are past a limit on age.

An object's `born` is the time at which its chain was first computed. It is in the object's header.
The catalog repeats it, which saves reading the headers. But the objects come from a listing, since
the catalog lacks those of a writer that was killed.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from ..._runtime.side_by_side import map_on_threads
from .. import names
from ..bucket import Bucket, BucketEntry
from ..format import HEADER_BYTES, born_in
from ..removal import DELETED_AT_ONCE, delete_parts, remove_unfinished
from .changes import Changes, Digests, Lines, Times, digests_of, pack_removed, pack_times
from .claims import report_if_possible

_READ_THREADS = 32
_REPORTED_AT_ONCE = 20_000
# Removals are reported about this often. A late report could take an object out of the catalog
# after it had been written again.
_LAG_SECONDS = 2.0
# The catalog's `born` is trusted only if its time of writing is this close to the listing's.
# Otherwise the object may have been written again, with another `born`.
_SAME_WRITE_SECONDS = 5

LinesFor = Callable[[Digests], Lines]
"""Stands for `Catalog.lines_for`."""


class Batch(NamedTuple):
    expired: list[str]
    learnt: dict[str, Times]  # From the headers of the objects that stay.


def remove_expired(bucket: Bucket, lines_for: LinesFor, fingerprint: str, before: float) -> int:
    """Remove a fingerprint's parts with an earlier `born`, and count them.

    It deletes while it lists, and needs no write to succeed, so it works in a full bucket too.
    """
    count = 0
    unreported = Batch([], {})
    reported_at = time.time()
    for batch in expired_parts(bucket, lines_for, fingerprint, before):
        delete_parts(bucket, batch.expired)
        count += len(batch.expired)
        unreported.expired.extend(batch.expired)
        unreported.learnt.update(batch.learnt)
        if (
            sum(map(len, unreported)) >= _REPORTED_AT_ONCE
            or time.time() > reported_at + _LAG_SECONDS
        ):
            reported_at = time.time()
            _report(bucket, unreported)
            unreported = Batch([], {})
    _report(bucket, unreported)
    _remove_expired_drafts(bucket, fingerprint, before)
    return count


def expired_parts(
    bucket: Bucket, lines_for: LinesFor, fingerprint: str, before: float
) -> Iterator[Batch]:
    listed = (entry for entry in bucket.list(fingerprint) if names.PATH.fullmatch(entry.path))
    while entries := list(islice(listed, DELETED_AT_ONCE)):
        borns = _known_borns(entries, lines_for)
        unknown = [entry for entry in entries if entry.path not in borns]
        from_headers = map_on_threads("expire", _READ_THREADS, partial(_born, bucket), unknown)
        learnt = {}
        for entry, born in zip(unknown, from_headers, strict=True):
            borns[entry.path] = born
            if born >= before:
                learnt[names.stem_of(entry.path)] = Times(0, int(entry.written), born)
        yield Batch([path for path, born in borns.items() if born < before], learnt)


def _report(bucket: Bucket, batch: Batch) -> None:
    if batch.expired or batch.learnt:
        changes = Changes(times=pack_times(batch.learnt), removed=pack_removed(batch.expired))
        report_if_possible(bucket, changes)


def _known_borns(entries: Sequence[BucketEntry], lines_for: LinesFor) -> dict[str, int]:
    """The `born` of each of these parts that the catalog vouches for, by path."""
    lines = lines_for(digests_of(names.stem_of(each.path) for each in entries))
    written = np.array([each.written for each in entries])
    is_known = (lines["born"] > 0) & (np.abs(lines["written"] - written) <= _SAME_WRITE_SECONDS)
    return {entries[at].path: int(lines["born"][at]) for at in np.flatnonzero(is_known)}


def _born(bucket: Bucket, entry: BucketEntry) -> int:
    """A part that is damaged or gone has the `born` 0, since its age cannot be known."""
    return born_in(bucket.read(entry.path, 0, HEADER_BYTES) or memoryview(b""))


def _remove_expired_drafts(bucket: Bucket, fingerprint: str, before: float) -> None:
    """Remove the expired *drafts*, which are the files of unfinished writes.

    A draft goes if its header's `born`, or its file's time, is earlier than `before`. A missing
    header does not count as expired, since the write may still be under way.
    """
    drafts = [each for each in bucket.unfinished(fingerprint) if 0 < _born(bucket, each) < before]
    bucket.delete([draft.path for draft in drafts])
    remove_unfinished(bucket, fingerprint, before)
