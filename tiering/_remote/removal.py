"""Deletes objects: given ones, a folder's, or a tenant's."""

import contextlib
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from . import names
from .bucket import Bucket

_DELETED_AT_ONCE = 1000


class TenantErased(NamedTuple):
    objects: int
    locked: list[str]  # The folders of other keys, in which the tenant cannot be told apart.


def delete_parts(bucket: Bucket, paths: Sequence[str]) -> None:
    """Delete these parts of objects.

    Each object's first part goes first, since a lookup takes it to mean that the object is whole.
    """
    ending = f".{names.FIRST_PART}"
    for start in range(0, len(paths), _DELETED_AT_ONCE):
        batch = paths[start : start + _DELETED_AT_ONCE]
        bucket.delete([path for path in batch if path.endswith(ending)])
        bucket.delete([path for path in batch if not path.endswith(ending)])


def remove_unfinished(bucket: Bucket, folder: str, before: float) -> None:
    """Remove the files of kvtier's unfinished writes that were last changed before this time."""
    for file in bucket.unfinished(folder):
        path, _, _ = "/".join(file.parts[-names.PATH_DEPTH :]).rpartition("#")
        with contextlib.suppress(FileNotFoundError):
            if names.PATH.fullmatch(path) and file.stat().st_mtime < before:
                file.unlink()


def erase_folder(bucket: Bucket, folder: str) -> int:
    """Remove all of kvtier's objects under a folder, and give the number of their parts."""
    paths = [entry.path for entry in bucket.list(folder) if names.PATH.fullmatch(entry.path)]
    delete_parts(bucket, paths)
    remove_unfinished(bucket, folder, before=math.inf)
    return len(paths)


def erase_tenant(bucket: Bucket, keys: Collection[names.Key], tenant: int) -> TenantErased:
    """Remove a tenant's objects under every fingerprint, as far as these keys can find them."""
    fingerprints = bucket.folders()
    count = 0
    for key in keys:
        for fingerprint in fingerprints:
            count += erase_folder(bucket, key.tenant_folder(fingerprint, tenant))
    key_names = {key.name for key in keys}
    locked = []
    for fingerprint in fingerprints:
        for folder in bucket.folders(fingerprint):
            if names.last_name(folder) not in key_names and _has_objects(bucket, folder):
                locked.append(folder)
    return TenantErased(count, locked)


def _has_objects(bucket: Bucket, folder: str) -> bool:
    return any(names.PATH.fullmatch(entry.path) for entry in bucket.list(folder))
