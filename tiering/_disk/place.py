"""A `disk_path` as a `Place`, for an engine's first worker on a machine or for a command."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from .._board.place import BOARD_FOLDER, PlaceInFolder
from .._ledger.origins import Erasure
from .._runtime import syscalls
from .._runtime.receipts import Receipt
from .folders import folders, make_root
from .idle_erasure import Shards, count_in_shards, erase_idle_shards


class FolderPlace(PlaceInFolder):
    """One board, and some of the shards in some folders."""

    def __init__(self, board: Path, shards: Shards) -> None:
        super().__init__(board)
        self._root = board.parent
        self._shards = shards

    def erase(self, erasure: Erasure, confirmed: Collection[str]) -> Iterable[Receipt]:
        return erase_idle_shards(self._shards, erasure, confirmed)

    def count(self, erasure: Erasure) -> Iterable[Receipt]:
        return count_in_shards(self._shards, erasure)

    def owner(self) -> os.stat_result:
        """The status of a shard, whose user is to own a new board, or of the root if it has none.

        A shard is preferred because a volume's top folder often belongs to the superuser, while the
        engines that write there run as another user.
        """
        shards = folders(self._root)
        return syscalls.stat(shards[0].path) if shards else super().owner()


class OwnFolderPlace(FolderPlace):
    """The place of an engine's own `disk_path`. A new board belongs to the engine's user."""

    def __init__(self, shards: Shards, writes: bool) -> None:
        roots = shards.roots
        board = roots[0] / BOARD_FOLDER
        rights = os.R_OK | os.X_OK | (os.W_OK if writes else 0)
        if os.path.lexists(board) and not os.access(board, rights):  # It is another user's.
            board = roots[0] / f"{BOARD_FOLDER}-{os.geteuid()}"
        super().__init__(board, shards)

    def owner(self) -> os.stat_result:
        make_root(self._root)
        return syscalls.stat(Path("/proc/self"))
