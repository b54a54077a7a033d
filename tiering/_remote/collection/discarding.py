"""Deletes objects outside the collector, and tells it so.

Otherwise it would count them until its next survey, and evict others for no reason.
"""

import math
from collections.abc import Iterable
from itertools import islice

from .. import names
from ..bucket import Bucket
from ..removal import delete_parts, remove_unfinished
from .changes import Changes, pack_removed
from .claims import report_if_possible

_REPORTED_AT_ONCE = 20_000


def discard(bucket: Bucket, paths: Iterable[str]) -> None:
    remaining = iter(paths)
    while batch := list(islice(remaining, _REPORTED_AT_ONCE)):
        delete_parts(bucket, batch)
        report_if_possible(bucket, Changes(removed=pack_removed(batch)))


def discard_folder(bucket: Bucket, folder: str) -> None:
    """Remove all of kvtier's objects under a folder."""
    discard(bucket, filter(names.PATH.fullmatch, (entry.path for entry in bucket.list(folder))))
    remove_unfinished(bucket, folder, before=math.inf)
