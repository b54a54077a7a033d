"""Makes each kind of request once, and checks its effect. A refusal names the kind."""

import contextlib
import secrets
from collections.abc import Iterator
from itertools import islice

from .._board.place import BOARD_FOLDER
from .bucket import Bucket
from .collection.sizes import SIZES_FOLDER
from .errors import BucketError, refusal
from .retention import Retention, retention_of

_CONTENT = b"kvtier tries this bucket"
_RANGE = slice(7, 12)


def try_reads(bucket: Bucket) -> None:
    """Read an object that is not there, and one that a writer has left. Raises `BucketError`."""
    with _trying("read a missing object, which must give 404"):
        if bucket.read(f"{_new_folder()}/missing", 0, 1) is not None:
            raise refusal("the server gave content for it")
    with _trying("list"):
        existing = list(islice(bucket.list(SIZES_FOLDER), 1))
    with _trying("read"):
        for entry in existing:
            bucket.read(entry.path, 0, 1)


def try_writes(url: str, bucket: Bucket) -> Retention:
    """Write, overwrite, read, list and delete an object. Raises `BucketError`."""
    folder = _new_folder()
    path = f"{folder}/object"
    with _trying("write"):
        version = bucket.write(path, b"")
    try:
        with _trying("overwrite"):
            bucket.write(path, _CONTENT)
        with _trying("read what it had written"):
            content = bucket.read(path, _RANGE.start, _RANGE.stop - _RANGE.start)
            if content is None or bytes(content) != _CONTENT[_RANGE]:
                raise refusal("the server gave nothing, or other bytes")
        with _trying("list what it had written"):
            # Claims to room, and purges, rely on listings that are up to date.
            if [entry.path for entry in bucket.list(folder)] != [path]:
                raise refusal("the listing lacks it")
    except BucketError:
        with contextlib.suppress(BucketError):
            bucket.delete([path])
        raise
    with _trying("delete"):
        bucket.delete([path])
        if bucket.read(path, 0, 1) is not None:
            raise refusal("the object is still there")
    return retention_of(url, version)


def _new_folder() -> str:
    return f"{BOARD_FOLDER}/trial-{secrets.token_hex(8)}"


@contextlib.contextmanager
def _trying(what: str) -> Iterator[None]:
    try:
        yield
    except BucketError as error:
        if not error.is_refusal:
            raise
        raise refusal(f"{error}, when kvtier tried to {what}") from None
