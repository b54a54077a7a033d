"""kvtier's folder under `remote_url`, through obstore or in a filesystem."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from .folder_store import FolderStore

FOLDER = "kvtier-1"  # A later format gets a folder of its own.
_LISTED_AT_ONCE = 200
_FIRST_PAUSE = timedelta(milliseconds=50)
_LONGEST_PAUSE = timedelta(seconds=1)
_PASSING_STATUSES = ("408", "429")  # A timeout and throttling. Any other 4xx is a refusal.
_GATEWAY_STATUSES = ("502", "504")  # The server behind a gateway may still act on the request.

# obstore gives the cause of most errors only in their text.
_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
_PAST_THE_END = re.compile(r"status code: 416|range was invalid")
_NOT_SENT = re.compile(r"ConnectionRefused|Connection refused|dns error")
_NOT_DELETED = re.compile(r"DeleteObjects .*\(code: (AccessDenied)\)", re.DOTALL)


class BucketError(OSError):
    """A failed request. The message is kvtier's own, as a server's reply can echo credentials."""

    def __init__(self, message: str, is_refusal: bool = False, is_answered: bool = True) -> None:
        super().__init__(message)
        self.is_refusal = is_refusal  # Waiting would not help, as it would in an outage.
        self.kind = "failed" if is_answered else "unanswered"  # For `RemoteError`.


class BucketEntry(NamedTuple):
    """One line of a bucket's listing."""

    path: str
    size: int
    written: float  # By the server's clock, in seconds since 1970.


class Bucket:
    """A client that any thread may call. Its methods block, and raise `BucketError`."""

    def __init__(self, url: str, seconds: float, retries: int = 2, may_make: bool = False) -> None:
        """One attempt at a request may take `seconds`.

        In a filesystem, kvtier's folder is made only with `may_make`, which is for start-up.
        """
        root = local_folder(url)
        self._folder = _open_folder(root, may_make) if root else None
        self._store: Any = None if root else _open_server(url, seconds, retries)

    def read(self, path: str, start: int, length: int) -> memoryview | None:
        """A range of an object, cut short at the object's end. None if there is no such object."""
        with self._errors_explained():
            if self._folder:
                content = self._folder.read(path, start, length)
                return None if content is None else memoryview(content)
            try:
                return memoryview(self._store.get_range(path, start=start, length=length))
            except Exception as error:
                if isinstance(error, FileNotFoundError) and "NoSuchBucket" not in str(error):
                    return None
                if _PAST_THE_END.search(str(error)):
                    return memoryview(b"")
                raise

    def write(self, path: str, content: bytes | memoryview) -> str | None:
        """Write an object, which appears whole or not at all. Gives its version, if it has one."""
        with self._errors_explained():
            if self._folder:
                self._folder.write(path, content)
                return None
            version: str | None = self._store.put(path, content, use_multipart=False)["version"]
            return version

    def list(self, folder: str = "", after: str = "") -> Iterator[BucketEntry]:
        """Every object under the folder, at any depth. Names before `after` may be left out."""
        with self._errors_explained():
            if self._folder:
                yield from map(BucketEntry._make, self._folder.entries(folder))
                return
            offset = f"{folder}/{after}" if after else None
            for page in self._store.list(folder, offset=offset, chunk_size=_LISTED_AT_ONCE):
                for each in page:
                    yield BucketEntry(each["path"], each["size"], each["last_modified"].timestamp())

    def folders(self, parent: str = "") -> Sequence[str]:
        """The paths of the folders directly under the parent."""
        with self._errors_explained():
            if self._folder:
                return self._folder.folders(parent)
            return sorted(self._store.list_with_delimiter(parent)["common_prefixes"])

    def delete(self, paths: Sequence[str]) -> None:
        """Delete these objects. It is no error if some are gone already."""
        if not paths:
            return
        with self._errors_explained():
            if self._folder:
                self._folder.delete(paths)
                return
            try:
                self._store.delete(paths)
            except FileNotFoundError:  # All stores but S3 give up at the first that is missing.
                for path in paths:
                    with contextlib.suppress(FileNotFoundError):
                        self._store.delete(path)

    def unfinished(self, folder: str = "") -> Iterator[BucketEntry]:
        """The files of writes that are under way or were killed. Only a filesystem has them.

        Each is named as its object is, with `#` and a number after that. No listing shows them.
        """
        if self._folder:
            with self._errors_explained():
                yield from map(BucketEntry._make, self._folder.entries(folder, drafts=True))

    def _errors_explained(self) -> AbstractContextManager[None]:
        return _folder_errors() if self._folder else _server_errors()


def local_folder(url: str) -> Path | None:
    """The folder that a `file://` URL names, or None for any other URL."""
    if not url.startswith("file://"):
        return None
    return Path(unquote(url.removeprefix("file://")))


def _open_folder(root: Path, may_make: bool) -> FolderStore:
    try:
        return FolderStore(root / FOLDER, may_make)
    except OSError as error:
        raise _refusal(f"that folder cannot be used: {error.strerror}") from None


def _open_server(url: str, seconds: float, retries: int) -> Any:
    try:
        from obstore import store
    except ImportError:
        raise _refusal("obstore is not installed: add kvtier's extra `remote`") from None
    try:
        return store.from_url(f"{url}/{FOLDER}", **_server_options(url, seconds, retries))
    except Exception:
        raise _refusal("the provider's variables are not valid for it") from None


def _server_options(url: str, seconds: float, retries: int) -> dict[str, Any]:
    timeout = timedelta(seconds=seconds)
    options: dict[str, Any] = {
        # Plain HTTP is allowed, because the user's endpoint says whether it is used.
        "client_options": {"timeout": timeout, "allow_http": True},
        "retry_config": {
            "max_retries": retries,
            "retry_timeout": timeout,
            "backoff": {"init_backoff": _FIRST_PAUSE, "max_backoff": _LONGEST_PAUSE},
        },
    }
    if url.startswith("s3:"):
        options["unsigned_payload"] = True  # Signing a payload makes a write four times as costly.
    return options


def _refusal(message: str) -> BucketError:
    return BucketError(message, is_refusal=True)


@contextlib.contextmanager
def _folder_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BucketError(str(error.strerror), isinstance(error, PermissionError)) from None


@contextlib.contextmanager
def _server_errors() -> Iterator[None]:
    """Replace any error of obstore's with a `BucketError`."""
    try:
        yield
    except Exception as error:
        problem = _explain(str(error))
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # obstore's class cannot be imported.
            raise
        problem = _refusal("the endpoint in the provider's variables is not a URL")
    else:
        return
    # It is raised outside the handlers, so that no traceback shows the server's own message.
    raise problem


def _explain(text: str) -> BucketError:
    """The error to raise in place of one of obstore's that has this text."""
    if status := _STATUS.search(text):
        message = f"the server answered {status[1]}"
        if code := _CODE.search(text):
            message += f" ({code[1]})"
        is_refusal = status[1].startswith("4") and status[1] not in _PASSING_STATUSES
        return BucketError(message, is_refusal, is_answered=status[1] not in _GATEWAY_STATUSES)
    if refused := _NOT_DELETED.search(text):
        return _refusal(f"the server refused to delete ({refused[1]})")
    if "redirect" in text.lower():
        return _refusal("the bucket is in another region: set AWS_REGION")
    if "timed out" in text.lower():
        return BucketError("the server did not answer in time", is_answered=False)
    # A request cannot land later if no connection was ever made for it.
    return BucketError("the server did not answer", is_answered=bool(_NOT_SENT.search(text)))
