"""The bucket behind a `file://` URL.

obstore's own store for folders will not do. It makes a missing root anew, leaves out the files that
it cannot `stat`, syncs nothing, and lets others read its files.
"""

import contextlib
import errno
from collections.abc import Iterator, Sequence
from pathlib import Path

from .._runtime import syscalls
from .._runtime.file_tree import DRAFT_MARK, FileTree, TreeEntry
from .errors import folder_errors, refusal

_OPEN_TO_OTHERS = 0o077


class FolderStore:
    """A bucket in a filesystem. Its methods block, and raise `BucketError`.

    They also raise it if the folder is no longer the one that was opened. A share that is unmounted
    leaves an empty or different folder in its place. A write there would fill a local drive, and a
    listing there would pass for that of an empty bucket.
    """

    def __init__(self, folder: Path, may_make: bool) -> None:
        """With `may_make`, the folder is made if it is missing, but never its parent."""
        self._tree = FileTree(folder)
        try:
            if may_make:
                with contextlib.suppress(FileExistsError):
                    syscalls.mkdir(folder, 0o700)
            # Unlike the device's number, the inode's outlasts a remount.
            self._inode = syscalls.stat(folder).st_ino
        except OSError as error:
            raise refusal(f"that folder cannot be used: {error.strerror}") from None

    def read(self, path: str, start: int, length: int) -> memoryview | None:
        with folder_errors():
            content = self._tree.read(path, start, length)
            if content is None:
                self._require_root()
                return None
            return memoryview(content)

    def write(self, path: str, content: bytes | memoryview) -> None:
        with self._same_root():
            # Release 0.1.0 could leave the folder open to other users.
            if syscalls.stat(self._tree.root).st_mode & _OPEN_TO_OTHERS:
                syscalls.chmod(self._tree.root, 0o700)
            self._tree.write(path, content)

    def entries(self, folder: str, after: str) -> Iterator[TreeEntry]:
        with self._same_root():
            for entry in self._tree.entries(folder):
                if entry.path > after and DRAFT_MARK not in entry.path:
                    yield entry

    def drafts(self, folder: str) -> Iterator[TreeEntry]:
        with self._same_root():
            yield from (entry for entry in self._tree.entries(folder) if DRAFT_MARK in entry.path)

    def folders(self, parent: str) -> list[str]:
        with self._same_root():
            names = self._tree.names(parent)
        return [f"{parent}/{name}" if parent else name for name in names]

    def delete(self, paths: Sequence[str]) -> None:
        with self._same_root():
            self._tree.delete(paths)

    @contextlib.contextmanager
    def _same_root(self) -> Iterator[None]:
        with folder_errors():
            self._require_root()
            yield
            self._require_root()

    def _require_root(self) -> None:
        root = self._tree.root
        with contextlib.suppress(FileNotFoundError):
            if syscalls.stat(root).st_ino == self._inode:
                return
        raise OSError(errno.ESTALE, f"{root} has been removed, replaced or unmounted")
