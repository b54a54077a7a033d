"""Reads and writes the package's small files: msgpack behind a checksum."""

from typing import Any, TypeVar

import msgspec
from xxhash import xxh3_64_digest

from ..bucket import Bucket

T = TypeVar("T")

CHECKSUM_BYTES = 8
_LONGEST = 1 << 30


def write_file(bucket: Bucket, path: str, value: Any) -> int:
    """Gives the file's size."""
    content = msgspec.msgpack.encode(value)
    bucket.write(path, xxh3_64_digest(content) + content)
    return CHECKSUM_BYTES + len(content)


def read_file(bucket: Bucket, path: str, kind: type[T]) -> T | None:
    """None if the file is missing or damaged."""
    content = read_checked(bucket, path)
    if content is None:
        return None
    try:
        return msgspec.msgpack.decode(content, type=kind)
    except msgspec.DecodeError:
        return None


def read_checked(bucket: Bucket, path: str) -> memoryview | None:
    """The bytes after a file's checksum. None if the file is missing or damaged."""
    raw = bucket.read(path, 0, _LONGEST)
    if raw is None or raw[:CHECKSUM_BYTES] != xxh3_64_digest(raw[CHECKSUM_BYTES:]):
        return None
    return raw[CHECKSUM_BYTES:]
