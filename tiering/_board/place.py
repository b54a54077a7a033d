"""`Place`: what a tier provides so that purges and limits on age reach all who share it."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from .._ledger.origins import Erasure
from .._runtime import syscalls
from .._runtime.file_tree import DRAFT_MARK, FileTree, make_folder
from .._runtime.receipts import Receipt
from .._runtime.rpc import Call, Connection, Handlers, Reply
from .._runtime.runtime import Runtime
from .._runtime.typed_calls import handlers_of, served

BOARD_FOLDER = "kvtier-board"
LONGEST_NOTE = 16 << 20
_NOTE_SECONDS = 30.0
_ERASE_SECONDS = 3600.0
_THREADS = 4
_SLOW_CALLS = ("erase_stored", "count_stored")


class Place(ABC):
    """A folder, bucket or pool that engines share: its board's notes, and its stored blocks.

    Several threads call it at once. Its methods block, and raise `OSError`. A note's path is one
    name, or a folder and a name with a slash between them.
    """

    @abstractmethod
    def read(self, path: str) -> bytes | None:
        """A note's content, or None if the place has answered that there is no such note."""

    @abstractmethod
    def write(self, path: str, content: bytes) -> None:
        """Write or replace a note. It appears whole, and outlasts a loss of power."""

    @abstractmethod
    def names(self, folder: str, after: str) -> Iterable[str]:
        """The names of a folder's notes. Those that sort before `after` may be left out."""

    @abstractmethod
    def remove(self, paths: Sequence[str]) -> None:
        """Delete these notes. It is no error if some are gone already."""

    @abstractmethod
    def erase(self, erasure: Erasure, confirmed: Collection[str]) -> Iterable[Receipt]:
        """Destroy the stored blocks that the erasure covers.

        `confirmed` has the `Runtime.name` of each engine that has answered for what it holds
        itself. A part that cannot be reached gets a receipt with a problem, and the other parts are
        still erased.
        """

    @abstractmethod
    def count(self, erasure: Erasure) -> Iterable[Receipt]:
        """Count the stored blocks that the erasure covers, and change nothing."""


class PlaceInFolder(Place, ABC):
    """A place that keeps its board in a folder of a filesystem, which it makes when it must."""

    def __init__(self, board: Path) -> None:
        self._tree = FileTree(board)

    def read(self, path: str) -> bytes | None:
        return self._tree.read(path, 0, LONGEST_NOTE)

    def write(self, path: str, content: bytes) -> None:
        if not os.path.isdir(self._tree.root):
            make_folder(self._tree.root, self.owner())
        self._tree.write(path, content)

    def names(self, folder: str, after: str) -> Iterable[str]:
        return (name for name in self._tree.names(folder) if DRAFT_MARK not in name)

    def remove(self, paths: Sequence[str]) -> None:
        self._tree.delete(paths)

    def owner(self) -> os.stat_result:
        """The `stat` of a file whose owner is given the board's folder, if root makes it.

        Otherwise that user's engines could not use a board that was made under `sudo`.
        """
        return syscalls.stat(self._tree.root.parent)


class PlaceCalls:
    """Answers the calls that a `Board` makes, in whichever process can reach the place."""

    def __init__(self, place: Place) -> None:
        self._place = place

    @served(_NOTE_SECONDS)
    def read_note(self, path: str) -> bytes | None:
        return self._place.read(path)

    @served(_NOTE_SECONDS)
    def write_note(self, path: str, content: bytes) -> None:
        self._place.write(path, content)

    @served(_ERASE_SECONDS)
    def write_empty_notes(self, paths: list[str]) -> None:
        for path in paths:
            self._place.write(path, b"")

    @served(_NOTE_SECONDS)
    def list_notes(self, folder: str, after: str) -> list[str]:
        return sorted(self._place.names(folder, after))

    @served(_NOTE_SECONDS)
    def remove_notes(self, paths: list[str]) -> None:
        self._place.remove(paths)

    @served(_ERASE_SECONDS)
    def erase_stored(self, erasure: Erasure, confirmed: list[str]) -> list[Receipt]:
        return list(self._place.erase(erasure, confirmed))

    @served(_ERASE_SECONDS)
    def count_stored(self, erasure: Erasure) -> list[Receipt]:
        return list(self._place.count(erasure))


def serve(place: Place, runtime: Runtime, handlers: Handlers) -> None:
    """Answer a `Board` that is in another process."""
    calls = dict(handlers_of(PlaceCalls(place)))
    # Long erasures must not keep the engine from reading the board, or from writing its note.
    slow = {name: calls.pop(name) for name in _SLOW_CALLS}
    handlers.add(runtime.thread_pool("board", _THREADS).submit, **calls)
    handlers.add(runtime.thread_pool("board", _THREADS).submit, **slow)


def connect(place: Place, runtime: Runtime) -> Connection:
    """A connection for a `Board` that is in the same process as its place."""
    handlers = Handlers()
    serve(place, runtime, handlers)
    return _Direct(handlers.answer)


class _Direct:
    """A `Connection` that needs no socket. Its errors are those that a `Channel` would give."""

    def __init__(self, answer: Callable[[Call], Future[Any]]) -> None:
        self._answer = answer

    def call(self, method: str, *args: Any) -> Future[Any]:
        reply = Future[Any]()
        outcome = self._answer(Call(0, method, args))
        outcome.add_done_callback(lambda done: Reply.of(0, done).settle(reply))
        return reply

    def close(self) -> None:
        """The runtime ends the threads."""
