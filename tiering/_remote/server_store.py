"""The bucket behind an `s3://`, `gs://` or `az://` URL, through obstore."""

import re
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import cached_property, partial
from typing import Any

from .._runtime.file_tree import TreeEntry
from .._runtime.retries import Backoff
from .._runtime.side_by_side import map_on_threads
from .client_options import client_options
from .errors import BucketError, refusal, server_errors

_LISTED_AT_ONCE = 200
_FIRST_PAUSE = timedelta(milliseconds=50)
_LONGEST_PAUSE = timedelta(seconds=1)
# A listing that an outage has broken off is taken up again this often, with pauses that double.
_LISTING_RETRIES = 6
_FIRST_LISTING_PAUSE = 0.5
_LONGEST_LISTING_PAUSE = 16.0
_DELETE_THREADS = 32
# Azurite answers for an empty object with a range that obstore cannot parse.
_PAST_THE_END = re.compile(r"status code: 416|range was invalid|bytes 0--1/0")
_NO_BUCKET = re.compile(r"NoSuchBucket|ContainerNotFound")


class ServerStore:
    """A bucket on a server. Its methods raise `BucketError`, and all but `read_async` block."""

    def __init__(self, url: str, seconds: float, retries: int) -> None:
        self._open = partial(_open, url, seconds, retries)
        self._store = self._open()
        self._deletes_in_bulk = not url.startswith("gs:")

    def read(self, path: str, start: int, length: int) -> memoryview | None:
        with server_errors():
            try:
                return memoryview(self._store.get_range(path, start=start, length=length))
            except Exception as error:
                return _instead_of_bytes(error)

    async def read_async(self, path: str, length: int) -> memoryview | None:
        with server_errors():
            try:
                return memoryview(await self._store.get_range_async(path, start=0, length=length))
            except Exception as error:
                return _instead_of_bytes(error)

    def write(self, path: str, content: bytes | memoryview) -> str | None:
        with server_errors():
            version: str | None = self._store.put(path, content, use_multipart=False)["version"]
            return version

    def entries(self, folder: str, after: str) -> Iterator[TreeEntry]:
        """The objects under a folder whose paths sort after `after`.

        A listing in order goes on after a short outage from where it was, as it may have taken
        minutes to get there.
        """
        last = after
        is_in_order = True
        backoff = Backoff(_FIRST_LISTING_PAUSE, _LONGEST_LISTING_PAUSE)
        retries_left = 0  # A listing that has not begun has nothing to lose.
        while True:
            try:
                for entry in self._list(folder, last):
                    is_in_order = is_in_order and entry.path > last
                    last = entry.path
                    backoff.reset()
                    retries_left = _LISTING_RETRIES
                    yield entry
                return
            except BucketError as error:
                if error.is_refusal or not is_in_order or not retries_left:
                    raise
            retries_left -= 1
            time.sleep(backoff.take())

    def folders(self, parent: str) -> list[str]:
        with server_errors():
            return sorted(self._store.list_with_delimiter(parent)["common_prefixes"])

    def delete(self, paths: Sequence[str]) -> None:
        if not (self._deletes_in_bulk and self._delete_in_bulk(paths)):
            delete_one = partial(_delete_one, self._store_without_bulk)
            list(map_on_threads("delete", _DELETE_THREADS, delete_one, paths))

    def _list(self, folder: str, after: str) -> Iterator[TreeEntry]:
        with server_errors():
            for page in self._store.list(folder, offset=after or None, chunk_size=_LISTED_AT_ONCE):
                for each in page:
                    # A server that cannot start in the middle lists from the beginning.
                    if each["path"] > after:
                        written = each["last_modified"].timestamp()
                        yield TreeEntry(each["path"], each["size"], written)

    def _delete_in_bulk(self, paths: Sequence[str]) -> bool:
        """False if the objects have to be deleted one by one."""
        try:
            with server_errors():
                try:
                    self._store.delete(paths)
                except FileNotFoundError:  # Azure's client gives up at the first that is missing.
                    return False
        except BucketError as error:
            if not error.is_lacking:
                raise
            self._deletes_in_bulk = False
            return False
        return True

    @cached_property
    def _store_without_bulk(self) -> Any:
        return self._open(in_bulk=False)


def _delete_one(store: Any, path: str) -> None:
    with server_errors():
        try:
            store.delete(path)
        except FileNotFoundError as error:
            if _NO_BUCKET.search(str(error)):
                raise


def _instead_of_bytes(error: Exception) -> memoryview | None:
    """What a read gives if its object is missing or too short. Any other error is raised."""
    if isinstance(error, FileNotFoundError) and not _NO_BUCKET.search(str(error)):
        return None
    if _PAST_THE_END.search(str(error)):
        return memoryview(b"")
    raise error


def _open(url: str, seconds: float, retries: int, in_bulk: bool = True) -> Any:
    try:
        from obstore import store
    except ImportError:
        raise refusal("obstore is not installed: add kvtier's extra `remote`") from None
    scheme, _, _ = url.partition(":")
    timeout = timedelta(seconds=seconds)
    options: dict[str, Any] = {
        "client_options": client_options(scheme, timeout),
        "retry_config": {
            "max_retries": retries,
            "retry_timeout": timeout,
            "backoff": {"init_backoff": _FIRST_PAUSE, "max_backoff": _LONGEST_PAUSE},
        },
    }
    if scheme == "s3":
        options["unsigned_payload"] = True  # Signing a payload makes a write four times as costly.
        if not in_bulk:
            options["disable_bulk_delete"] = True
    try:
        return store.from_url(url, **options)
    except Exception:
        raise refusal("the provider's variables are not valid for it") from None
