"""Whether a bucket's server keeps the objects that kvtier deletes."""

import secrets
from typing import NamedTuple

from .._board.place import BOARD_FOLDER
from .bucket import Bucket

_SUSPENDED = "null"  # S3's version for an object that is written while versioning is suspended.


class Retention(NamedTuple):
    warning: str | None = None
    is_certain: bool = False  # Otherwise the server may keep objects, and does not say.


def try_retention(url: str, bucket: Bucket) -> Retention:
    """Write and delete an empty object, and judge by the answer. Raises `BucketError`."""
    path = f"{BOARD_FOLDER}/trial-{secrets.token_hex(8)}"
    version = bucket.write(path, b"")
    bucket.delete([path])
    return retention_of(url, version)


def retention_of(url: str, version: str | None) -> Retention:
    """`version` is what the server gave for an object that was written to it."""
    if url.startswith("gs:"):  # Google gives every object a version, whether it keeps any or not.
        return Retention(
            "Google keeps deleted objects for seven days by default, which kvtier cannot see:"
            " turn soft delete and versioning off"
        )
    if version == _SUSPENDED:
        return Retention("its versioning is suspended, so it may still have older versions")
    if version:
        warning = "it keeps deleted objects as old versions: turn versioning off, and delete those"
        return Retention(warning, is_certain=True)
    if url.startswith("az:"):
        return Retention(
            "Azure may keep deleted blobs, which kvtier cannot see: turn soft delete off"
        )
    return Retention()
