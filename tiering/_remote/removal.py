"""Deletes objects: given ones, a folder's, or some tenants'."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial

from .._runtime.file_tree import DRAFT_MARK
from .._runtime.side_by_side import map_on_threads
from . import names
from .bucket import Bucket
from .format import HEADER_BYTES, Codec
from .names import Key

DELETED_AT_ONCE = 1000
_READ_THREADS = 32
_FINGERPRINT = re.compile(r"[0-9a-f]{24}")


def delete_parts(bucket: Bucket, paths: Sequence[str]) -> None:
    """Delete these parts of objects.

    Each object's first part goes first, since a lookup takes it to mean that the object is whole.
    """
    ending = f".{names.FIRST_PART}"
    for start in range(0, len(paths), DELETED_AT_ONCE):
        batch = paths[start : start + DELETED_AT_ONCE]
        bucket.delete([path for path in batch if path.endswith(ending)])
        bucket.delete([path for path in batch if not path.endswith(ending)])


def remove_unfinished(bucket: Bucket, folder: str, before: float) -> None:
    """Remove the files of kvtier's unfinished writes that were last changed before this time."""
    old = [entry.path for entry in bucket.unfinished(folder) if entry.written < before]
    bucket.delete([path for path in old if names.PATH.fullmatch(path.rpartition(DRAFT_MARK)[0])])


def fingerprint_folders(bucket: Bucket) -> list[str]:
    return list(filter(_FINGERPRINT.fullmatch, bucket.folders()))


def key_folders(bucket: Bucket) -> list[str]:
    """The folder FINGERPRINT/KEY of each fingerprint and each encryption key."""
    return [folder for each in fingerprint_folders(bucket) for folder in bucket.folders(each)]


def has_objects(bucket: Bucket, folder: str) -> bool:
    return any(names.PATH.fullmatch(entry.path) for entry in bucket.list(folder))


def tenants_parts(
    bucket: Bucket, key_folder: str, key: Key, tenants: Collection[int]
) -> Iterator[tuple[str, list[str]]]:
    """For each tenant: its folder under one fingerprint and key, and its objects' parts there."""
    fingerprint, _, _ = key_folder.partition("/")
    for tenant in sorted(tenants):
        folder = key.tenant_folder(fingerprint, tenant)
        yield folder, _owned(bucket, key, tenant, _parts_in(bucket, folder))


def _parts_in(bucket: Bucket, folder: str) -> list[str]:
    return [entry.path for entry in bucket.list(folder) if names.PATH.fullmatch(entry.path)]


def _owned(bucket: Bucket, key: Key, tenant: int, paths: list[str]) -> list[str]:
    """The parts in a tenant's folder that are not marked as another tenant's.

    Tenants whose numbers begin alike share a folder. That is rare, so the other parts' headers are
    read only if some chain's first span is another tenant's.
    """
    mark = key.owner_mark(tenant)

    def are_anothers(some: Sequence[str]) -> Iterable[bool]:
        return map_on_threads(
            "purge", _READ_THREADS, partial(_is_anothers, bucket, key, mark), some
        )

    least_end = min(map(names.end_of, paths), default=0)
    first_spans = [path for path in paths if names.end_of(path) == least_end]
    if not any(list(are_anothers(first_spans))):
        return paths
    return [path for path, is_it in zip(paths, are_anothers(paths), strict=True) if not is_it]


def _is_anothers(bucket: Bucket, key: Key, mark: bytes, path: str) -> bool:
    """Whether the part's header has an owner's mark other than `mark`.

    It is False for a part that is damaged or has no mark, since that could be any tenant's.
    """
    raw = bucket.read(path, 0, HEADER_BYTES)
    header = Codec(key, path).header(raw) if raw else None
    return header is not None and header.owner not in (b"", mark)
