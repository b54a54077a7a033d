"""What start-up, and `kvtier check`, find out about a bucket before it is used."""

import importlib.util
import secrets
import time
from typing import NamedTuple

import numpy as np

from .._config.settings import SetupError
from . import notes, sizes
from .bucket import Bucket, BucketError
from .marks import read_marks
from .names import NO_KEY, Key
from .settings import RemoteSettings

_SECONDS = 3.0


class Opened(NamedTuple):
    key: Key
    author: str  # Of this engine's notes. With a second name it would count as two writers.
    warnings: list[str]
    outage: str | None = None
    larger_size: int | None = None  # The bucket's, if a warning says that it exceeds the setting.


def try_bucket(settings: RemoteSettings, fingerprint: str | None = None) -> Opened:
    """Raises `SetupError` for what waiting would not mend. It blocks for a few seconds at most."""
    url = settings.remote_url or ""
    key = Key.read(settings.remote_key_file)
    warnings = []
    if key.secret and not importlib.util.find_spec("cryptography"):
        raise SetupError("kvtier: remote_key_file needs cryptography: add kvtier's extra `remote`")
    if not key.secret:
        warnings.append(
            f"remote_url={url!r} has no remote_key_file, so whoever can read it can read users' KV,"
            " and whoever can write it can change answers"
        )
    author = secrets.token_hex(4)
    larger_size = None
    try:
        bucket = Bucket(url, _SECONDS, retries=1)
        keys = {path.rpartition("/")[2] for path in bucket.folders(fingerprint or "")}
        if settings.writes_remote:
            bucket.delete([_leave_note(bucket, author, 0)])
            larger_size = _compare_size(bucket, settings.remote_size or 0, grows=bool(fingerprint))
        if settings.writes_remote and fingerprint:  # So that the other writers count this one.
            _leave_note(bucket, author, settings.remote_size or 0)
    except BucketError as error:
        if not error.is_refusal:
            return Opened(key, author, warnings, str(error))
        raise SetupError(
            f"kvtier: remote_url={url!r} cannot be used: {error}. Check the address, and the"
            " provider's credentials in the environment"
        ) from None
    if fingerprint and keys and key.name not in keys:
        theirs = "no key" if keys == {NO_KEY} else "another key" if key.secret else "a key"
        warnings.append(
            f"this model's objects in {url!r} were written with {theirs}, so none of them can hit:"
            " give all engines the same remote_key_file"
        )
    if larger_size:
        warnings.append(sizes.difference(url, settings.remote_size or 0, larger_size))
    return Opened(key, author, warnings, larger_size=larger_size)


def _compare_size(bucket: Bucket, setting: int, grows: bool) -> int | None:
    """The bucket's size, if that is known to be larger than the setting."""
    if record := sizes.read_size(bucket):
        size = sizes.grow(bucket, record, setting) if grows else record.size
    else:  # The first record is left to the keeper, since it takes a listing of the whole bucket.
        size = max((mark.size for mark in read_marks(bucket)), default=0)
    return size if size > setting else None


def _leave_note(bucket: Bucket, author: str, remote_size: int) -> str:
    note = notes.Note(remote_size, np.zeros(0, notes.USE))
    return notes.write_note(bucket, author, time.time(), note).path
