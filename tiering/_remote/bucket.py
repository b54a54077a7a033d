"""kvtier's folder under `remote_url`, through obstore. Its methods block."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

FOLDER = "kvtier-1"  # A later format gets a folder of its own.
_LISTED_AT_ONCE = 200
_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
_PAST_THE_END = re.compile(r"status code: 416|range was invalid")
_NOT_DELETED = re.compile(r"DeleteObjects .*\(code: (AccessDenied)\)", re.DOTALL)
_OS_ERROR = re.compile(r"os error (\d+)")


class BucketError(OSError):
    """Its message is kvtier's own, since a server's reply can echo credentials."""

    def __init__(self, message: str, is_refusal: bool = False) -> None:
        super().__init__(message)
        self.is_refusal = is_refusal  # Waiting would not help, as it would in an outage.


class Listed(NamedTuple):
    path: str
    size: int
    written: float


class Bucket:
    """Any thread may call it. Each method raises `BucketError`."""

    def __init__(self, url: str, seconds: float, retries: int = 2) -> None:
        """One attempt at a request may take `seconds`."""
        try:
            from obstore import store
        except ImportError:
            raise BucketError(
                "obstore is not installed: add kvtier's extra `remote`", True
            ) from None
        self._root = local_folder(url)
        self._store: Any
        if self._root:
            self._store = store.LocalStore(_made_in(self._root), automatic_cleanup=True)
            return
        limit = timedelta(seconds=seconds)
        pause = timedelta(milliseconds=50)
        # The user's endpoint says whether it is plain HTTP. Signing payloads quadruples their cost.
        options: dict[str, Any] = {"unsigned_payload": True} if url.startswith("s3:") else {}
        options["client_options"] = {"timeout": limit, "allow_http": True}
        options["retry_config"] = {"max_retries": retries, "retry_timeout": limit}
        options["retry_config"]["backoff"] = {"init_backoff": pause, "max_backoff": 20 * pause}
        try:
            self._store = store.from_url(f"{url}/{FOLDER}", **options)
        except Exception:
            raise BucketError("the provider's variables are not valid for it", True) from None

    def read(self, path: str, start: int, length: int) -> memoryview | None:
        """None if there is no such object. What lies past its end is left out."""
        with _explained():
            try:
                return memoryview(self._store.get_range(path, start=start, length=length))
            except Exception as error:
                if isinstance(error, FileNotFoundError) and "NoSuchBucket" not in str(error):
                    return None
                if not _PAST_THE_END.search(str(error)):
                    raise
                return memoryview(b"")

    def write(self, path: str, content: bytes | memoryview) -> None:
        """The object appears whole, or not at all."""
        with _explained():
            self._store.put(path, content, use_multipart=False)

    def list(self, folder: str = "") -> Iterator[Listed]:
        with _explained():
            for page in self._store.list(folder, chunk_size=_LISTED_AT_ONCE):
                for each in page:
                    yield Listed(each["path"], each["size"], each["last_modified"].timestamp())

    def folders(self, parent: str = "") -> Sequence[str]:
        with _explained():
            return sorted(self._store.list_with_delimiter(parent)["common_prefixes"])

    def delete(self, paths: Sequence[str]) -> None:
        """Some may be gone already."""
        with _explained():
            with contextlib.suppress(FileNotFoundError):
                if paths:
                    self._store.delete(paths)
                return
            for path in paths:  # All stores but S3 give up at the first that is missing.
                with contextlib.suppress(FileNotFoundError):
                    self._store.delete(path)

    def unfinished(self, folder: str = "") -> Iterator[Path]:
        """On a filesystem, a write that is under way or was killed has an unlisted file."""
        return (self._root / FOLDER / folder).rglob("*#[0-9]*") if self._root else iter(())


def local_folder(url: str) -> Path | None:
    return Path(unquote(url.removeprefix("file://"))) if url.startswith("file://") else None


def _made_in(root: Path) -> Path:
    """The root must be there, or an unmounted share would be filled in on a local drive."""
    try:
        (root / FOLDER).mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise BucketError(f"that folder cannot be used: {error.strerror}", True) from None
    return root / FOLDER


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        problem = _explain(str(error))
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # obstore's, which cannot be imported.
            raise
        problem = BucketError("the endpoint in the provider's variables is not a URL", True)
    else:
        return
    raise problem  # Out here, so that no traceback has the first error.


def _explain(text: str) -> BucketError:
    if status := _STATUS.search(text):
        code = f" ({found[1]})" if (found := _CODE.search(text)) else ""
        is_refusal = status[1].startswith("4") and status[1] not in ("408", "429")
        return BucketError(f"the server answered {status[1]}{code}", is_refusal)
    if refused := _NOT_DELETED.search(text):
        return BucketError(f"the server refused to delete ({refused[1]})", True)
    if "redirect" in text.lower():
        return BucketError("the bucket is in another region: set AWS_REGION", True)
    if "LocalFileSystem" in text and (number := _OS_ERROR.search(text)):
        error = OSError(int(number[1]), os.strerror(int(number[1])))
        return BucketError(str(error.strerror), isinstance(error, PermissionError))
    return BucketError("the server did not answer" + " in time" * ("timed out" in text.lower()))
