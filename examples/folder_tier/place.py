"""The folder as a `Place`, through which purges and limits on age reach all who share it."""

from collections.abc import Collection, Iterator

from kvtier.tiering._board import place
from kvtier.tiering._board.board import Board
from kvtier.tiering._ledger.origins import Erasure
from kvtier.tiering._runtime.receipts import Receipt
from kvtier.tiering._runtime.runtime import Runtime

from .files import BlockFile, list_files, remove_files, root_of


class FilesPlace(place.PlaceInFolder):
    """Engines and commands use the same class. The base class keeps the board."""

    def __init__(self, url: str) -> None:
        super().__init__(root_of(url) / place.BOARD_FOLDER)
        self._url = url

    def board(self, runtime: Runtime) -> Board:
        return Board(self._url, place.connect(self, runtime))

    def erase(self, erasure: Erasure, confirmed: Collection[str]) -> Iterator[Receipt]:
        """No engine has files of its own, so it does not matter which have confirmed."""
        covered = self._covered(erasure)
        remove_files(covered)
        yield Receipt(self._url, len(covered), "file", None)

    def count(self, erasure: Erasure) -> Iterator[Receipt]:
        yield Receipt(self._url, len(self._covered(erasure)), "file", None)

    def _covered(self, erasure: Erasure) -> list[BlockFile]:
        return [file for file in list_files(root_of(self._url)) if file.is_covered_by(erasure)]
