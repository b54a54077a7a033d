"""A *survey* lists the whole bucket, a slice at a time, and can go on from a saved position.

Each path in the bucket is one rank's *part* of one *piece* of a stored object. The parts of an
object have the same *stem*, which is the start of their paths (`names.py`).
"""

import time
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from .. import names
from ..bucket import Bucket
from ..removal import remove_unfinished
from . import first_release
from .catalog import Catalog
from .changes import MOST_PIECES_OR_RANKS, StoredObject

SLICE_PARTS = 20_000
_ABANDONED_SECONDS = 3600  # An unfinished write of this age has lost its writer.


class Slice(NamedTuple):
    objects: list[StoredObject]
    written: list[int]  # When each was written.
    position: str  # Empty if the listing is not in order, and so cannot be taken up again.
    is_last: bool


def begin_or_resume(bucket: Bucket, catalog: Catalog, now: float) -> Iterator[Slice]:
    """Begin a survey unless one is under way, and give the slices that it has yet to list.

    The caller may iterate on another thread, since that does not touch the catalog. It must hand
    each slice to `take_in`.
    """
    if not catalog.surveys.position:
        catalog.begin_survey(now)
        # Before the first survey has ended, the only record of objects' last uses may be the one
        # that release 0.1.0 kept.
        if not catalog.is_whole:
            for lines in first_release.recorded_times(bucket):
                catalog.note_times(lines)
    return _slices(bucket, catalog.surveys.position)


def take_in(catalog: Catalog, listed: Slice, now: float) -> None:
    catalog.add_listed(listed.objects, listed.written)
    catalog.surveys.position = listed.position
    if listed.is_last:
        catalog.end_survey(now)


def _slices(bucket: Bucket, position: str) -> Iterator[Slice]:
    """List the paths after `position`. At the end, also remove the writes that were abandoned."""
    entries = bucket.list("", position)
    is_in_order = True
    while True:
        objects: dict[str, StoredObject] = {}
        written: dict[str, int] = {}
        count = 0
        for path, size, written_at in islice(entries, SLICE_PARTS):
            count += 1
            is_in_order = is_in_order and path > position
            position = path
            if part := _as_object(path, size):
                earlier = objects.get(part.stem)
                objects[part.stem] = _joined(earlier, part) if earlier else part
                written[part.stem] = int(written_at)
        is_last = count < SLICE_PARTS
        if is_last:
            remove_unfinished(bucket, "", before=time.time() - _ABANDONED_SECONDS)
        saved = position if is_in_order else ""
        yield Slice(list(objects.values()), list(written.values()), saved, is_last)
        if is_last:
            return


def _as_object(path: str, size: int) -> StoredObject | None:
    """What one path proves of its object. None if kvtier cannot have written that path.

    Pieces and ranks count from 0, so an object with a piece 2 has at least 3 pieces.
    """
    name = names.PATH.fullmatch(path)
    if not name:
        return None
    part = StoredObject(name["stem"], int(name["piece"]) + 1, int(name["rank"]) + 1, size)
    return part if max(part.pieces, part.ranks) <= MOST_PIECES_OR_RANKS else None


def _joined(one: StoredObject, other: StoredObject) -> StoredObject:
    pieces = max(one.pieces, other.pieces)
    return StoredObject(one.stem, pieces, max(one.ranks, other.ranks), one.size + other.size)
