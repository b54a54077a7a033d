"""kvtier's folder under `remote_url`, on a server or in a filesystem."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from .._runtime.file_tree import TreeEntry
from .folder_store import FolderStore
from .server_store import ServerStore

FOLDER = "kvtier-1"  # A later format gets a folder of its own.

BucketEntry = TreeEntry
"""One line of a bucket's listing. Its time is by the server's clock, in seconds since 1970."""


class Bucket:
    """A client that any thread may call. Its methods block, and raise `BucketError`."""

    def __init__(self, url: str, seconds: float, retries: int = 2, may_make: bool = False) -> None:
        """One attempt at a request may take `seconds`.

        In a filesystem, kvtier's folder is made only with `may_make`, which is for start-up.
        """
        self.store: FolderStore | ServerStore
        if root := local_folder(url):
            self.store = FolderStore(root / FOLDER, may_make)
        else:
            self.store = ServerStore(f"{url}/{FOLDER}", seconds, retries)
        self._watchers: list[Callable[[int], None]] = []

    @contextlib.contextmanager
    def watched(self, watcher: Callable[[int], None]) -> Iterator[None]:
        """Within this context, the watcher is told how many objects are listed or deleted."""
        self._watchers.append(watcher)
        try:
            yield
        finally:
            self._watchers.remove(watcher)

    def read(self, path: str, start: int, length: int) -> memoryview | None:
        """A range of an object, cut short at the object's end. None if there is no such object."""
        return self.store.read(path, start, length)

    def write(self, path: str, content: bytes | memoryview) -> str | None:
        """Write an object, which appears whole or not at all. Gives its version, if it has one."""
        return self.store.write(path, content)

    def list(self, folder: str = "", after: str = "") -> Iterator[BucketEntry]:
        """Every object under the folder, at any depth, whose path sorts after `after`."""
        for entry in self.store.entries(folder, after):
            self._count(1)
            yield entry

    def folders(self, parent: str = "") -> Sequence[str]:
        """The paths of the folders directly under the parent."""
        return self.store.folders(parent)

    def delete(self, paths: Sequence[str]) -> None:
        """Delete these objects. It is no error if some are gone already."""
        if paths:
            self.store.delete(paths)
            self._count(len(paths))

    def unfinished(self, folder: str = "") -> Iterator[BucketEntry]:
        """The files of writes that are under way or were killed. Only a filesystem has them.

        Each is named as its object is, with `#` and a number after that. No listing shows them.
        """
        if isinstance(self.store, FolderStore):
            yield from self.store.drafts(folder)

    def _count(self, objects: int) -> None:
        for watcher in self._watchers:
            watcher(objects)


def local_folder(url: str) -> Path | None:
    """The folder that a `file://` URL names, or None for any other URL."""
    if not url.startswith("file://"):
        return None
    return Path(unquote(url.removeprefix("file://")))
