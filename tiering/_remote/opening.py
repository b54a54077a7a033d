"""What start-up, and `kvtier check`, find out about a bucket before it is used."""

import secrets
import time
from collections.abc import Set
from typing import NamedTuple

from .._config.settings import SetupError
from . import sizes, use_records
from .bucket import Bucket, BucketError
from .format import import_cipher
from .marks import largest_marked_size
from .names import NO_KEY, Key, last_name
from .retention import try_retention
from .settings import RemoteSettings

_REQUEST_SECONDS = 3.0


class Opened(NamedTuple):
    key: Key
    author: str  # The name on all of this engine's use records, by which writers are counted.
    warnings: list[str]
    outage: str | None = None  # Why the bucket could not be reached, if waiting may mend that.
    larger_size: int | None = None  # The bucket's size limit, if it exceeds `remote_size`.


def try_bucket(settings: RemoteSettings, fingerprint: str | None = None) -> Opened:
    """Test the encryption key, and the permissions on the bucket.

    An engine gives its `fingerprint`, and if it writes, is then counted among the bucket's writers.
    The call blocks for a few seconds at most, and raises `SetupError` for a problem that waiting
    would not mend.
    """
    url = settings.remote_url or ""
    setting = settings.remote_size or 0
    key = _read_key(settings)
    author = secrets.token_hex(4)
    warnings = []
    if not key.secret:
        warnings.append(
            f"remote_url={url!r} has no remote_key_file, so whoever can read it can read users' KV,"
            " and whoever can write it can change answers"
        )
    size = 0
    try:
        bucket = Bucket(url, _REQUEST_SECONDS, retries=1, may_make=True)
        key_names = {last_name(folder) for folder in bucket.folders(fingerprint or "")}
        if settings.writes_remote:
            retention = try_retention(url, bucket)  # It also tests the rights to write and delete.
            size = _size_limit(bucket, author, setting, joins=bool(fingerprint))
            # An engine logs only what is certain, since nothing could silence the other warnings.
            if retention.warning and (retention.is_certain or not fingerprint):
                warnings.append(f"purges and max_age_s may fail in {url!r}: {retention.warning}")
    except BucketError as error:
        if not error.is_refusal:
            return Opened(key, author, warnings, outage=str(error))
        raise SetupError(
            f"kvtier: remote_url={url!r} cannot be used: {error}. Check the address, and the"
            " provider's credentials in the environment"
        ) from None
    if fingerprint and key_names and key.name not in key_names:
        warnings.append(
            f"this model's objects in {url!r} were written with {_their_key(key, key_names)}, so"
            " none of them can hit: give all engines the same remote_key_file"
        )
    if size <= setting:
        return Opened(key, author, warnings)
    warnings.append(sizes.explain_difference(url, setting, size))
    return Opened(key, author, warnings, larger_size=size)


def _read_key(settings: RemoteSettings) -> Key:
    key = Key.read(settings.remote_key_file)
    try:
        import_cipher(key)
    except ImportError:
        message = "kvtier: remote_key_file needs cryptography: add kvtier's extra `remote`"
        raise SetupError(message) from None
    return key


def _size_limit(bucket: Bucket, author: str, setting: int, joins: bool) -> int:
    """The bucket's size limit, or 0 if that is not known.

    An engine that `joins` also raises that limit to its own `setting`, and leaves a use record, by
    which the other writers count it.
    """
    known = sizes.read_size(bucket)
    if known is None:
        # The trimmer records the first size, since that takes a listing of the whole bucket.
        size = largest_marked_size(bucket)
    elif joins:
        size = sizes.grow(bucket, known, setting)
    else:
        size = known.size
    if joins:
        record = use_records.UseRecord(setting, use_records.table({}))
        use_records.write(bucket, author, time.time(), record)
    return size


def _their_key(ours: Key, their_names: Set[str]) -> str:
    """How the keys of a model's stored objects differ from this engine's, in words."""
    if their_names == {NO_KEY}:
        return "no key"
    return "another key" if ours.secret else "a key"
