"""The collection that `kvtier store gc` runs. It takes no lease, and reports what it removes."""

import time
from typing import NamedTuple

from ..bucket import Bucket
from . import first_release, sizes, survey
from .archive import Archive
from .changes import Changes, merged
from .claims import list_claims, report_if_possible
from .collector import read_reports
from .eviction import evict

_REPORTED_AT_ONCE = 100  # Batches of deletions.


class Collected(NamedTuple):
    objects: int  # How many parts were removed.
    freed: int  # Their bytes.
    left: int  # The bytes that remain.


def collect(bucket: Bucket, new_size: int | None) -> Collected:
    """Survey the bucket, and evict down to `KEPT_SHARE` of its size. Raises `ValueError`."""
    if new_size is not None:
        sizes.set_size(bucket, new_size)
    elif not (sizes.read_size(bucket) or first_release.mentioned_size(bucket)):
        raise ValueError("no engine has noted its remote_size there: give --size")
    archive = Archive(bucket)
    archive.catch_up()
    catalog = archive.catalog
    for changes in merged(read_reports(bucket, list_claims(bucket)).values()):
        catalog.apply(changes)
    catalog.surveys.position = ""
    for listed in survey.begin_or_resume(bucket, catalog, time.time()):
        survey.take_in(catalog, listed, time.time())
    # The size is read after the objects have been found. A writer records its size before it
    # uploads, so the size that is read allows for all of those objects.
    recorded = sizes.read_size(bucket)
    size = recorded.size if recorded else sizes.inferred_size(bucket, catalog.held)
    held = catalog.held + archive.size
    parts = 0
    freed = 0
    unreported: list[bytes] = []
    try:
        for batch in evict(bucket, catalog, held + sizes.headroom_of(size) - size, time.time()):
            if batch.refusal:
                raise batch.refusal
            parts += batch.parts
            freed += batch.size
            unreported.append(batch.changes.removed)
            if len(unreported) >= _REPORTED_AT_ONCE:
                _report(bucket, unreported)
    finally:
        _report(bucket, unreported)
    return Collected(parts, freed, held - freed)


def _report(bucket: Bucket, removed: list[bytes]) -> None:
    if removed:
        report_if_possible(bucket, Changes(removed=b"".join(removed)))
        removed.clear()
