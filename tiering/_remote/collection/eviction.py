"""Deletes the objects that have been unused the longest, whatever their fingerprint or key."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..bucket import Bucket
from ..errors import BucketError
from ..removal import DELETED_AT_ONCE, delete_parts
from .catalog import Catalog, Rows
from .changes import LINE, Changes

_CHOSEN_AT_ONCE = 50_000


class Evicted(NamedTuple):
    changes: Changes  # The catalog has them already.
    parts: int
    size: int
    # Set if the server refused to delete the batch. Its objects then count as just used.
    refusal: BucketError | None = None


def evict(bucket: Bucket, catalog: Catalog, excess: int, now: float) -> Iterator[Evicted]:
    """Delete objects until `excess` bytes have been freed, or none is left.

    The caller may stop after any batch. Eviction also ends at a batch that the server refuses.
    """
    while excess > 0:
        rows = catalog.longest_unused(_CHOSEN_AT_ONCE)
        if not len(rows):
            return
        bytes_before = np.cumsum(rows["size"]) - rows["size"]
        rows = rows[bytes_before < excess]
        for start in range(0, len(rows), DELETED_AT_ONCE):
            batch = rows[start : start + DELETED_AT_ONCE]
            paths = catalog.paths_of(batch)
            try:
                delete_parts(bucket, paths)
            except BucketError as error:
                if not error.is_refusal:
                    raise
                yield Evicted(_put_back(catalog, batch, now), 0, 0, error)
                return
            changes = Changes(removed=batch["digest"].tobytes())
            catalog.apply(changes)
            size = int(batch["size"].sum())
            excess -= size
            yield Evicted(changes, len(paths), size)


def _put_back(catalog: Catalog, rows: Rows, now: float) -> Changes:
    """Count these objects as just used, which moves them to the back of the order of eviction.

    Otherwise one object that cannot be deleted would stop all eviction.
    """
    lines = np.zeros(len(rows), LINE)  # A line has one object's digest and its times.
    lines["digest"] = rows["digest"]
    lines["used"] = now
    catalog.note_times(lines)
    return Changes(times=lines.tobytes())
