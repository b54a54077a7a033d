"""Places in the disk's chain file, for each block on disk and all its ancestors."""

from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

from .._ledger.changes import unknown_chain
from .._ledger.ledger import Ledger
from .._ledger.slots import Slots
from .._ledger.table import column
from .format import ChainEntry


class Links:
    """Which place each row has. It is in the scheduler's process, under the manager's lock."""

    def __init__(self, ledger: Ledger, limit: int) -> None:
        self.slots = Slots(limit)
        self._ledger = ledger
        self._parent = ledger.blocks.parent
        self._link = column(ledger.blocks.size, "i")
        self._users = column(ledger.blocks.size, "i")
        self._written = column(ledger.blocks.size, "B")

    def missing(self, row: int) -> list[int]:
        """The row and its ancestors, as far as they have no link yet."""
        return unknown_chain(self._parent, self._link, row)

    def attach(self, row: int) -> bool:
        """Keep the row's chain until `detach`. False if there is no room for it."""
        missing = self.missing(row)
        if len(missing) > self.slots.limit - self.slots.used:
            return False
        for each in missing:
            self._link[each], self._written[each] = self.slots.take(), False
            self._users[self._parent[each]] += 1
        self._users[row] += 1
        return True

    def adopt(self, rows: npt.NDArray[np.int64], links: npt.NDArray[np.int64]) -> None:
        """The same for links found on disk, whose parents are attached or among them."""
        users = np.asarray(self._users)
        np.asarray(self._link)[rows], np.asarray(self._written)[rows] = links, True
        users[rows] += 1
        np.add.at(users, np.asarray(self._parent)[rows], np.int32(1))

    def detach(self, row: int) -> None:
        while row:
            self._users[row] -= 1
            if self._users[row]:
                break
            self.slots.give(self._link[row])
            self._link[row] = 0
            row = self._parent[row]

    def has(self, row: int) -> bool:
        return bool(self._link[row])

    def unwritten(self, rows: Iterable[int]) -> dict[int, ChainEntry]:
        """Entries that these rows need on disk. One still on its way is given again, so that a
        record never depends on a write that has not returned."""
        blocks, shape = self._ledger.blocks, self._ledger.shape
        contents = blocks.contents
        entries: dict[int, ChainEntry] = {}
        for row in rows:
            while row and not self._written[row] and row not in entries:
                parent = self._parent[row]
                tokens = shape.chains[contents.group(row)].group.block_size + shape.lookahead
                entries[row] = ChainEntry(
                    self._link[row],
                    contents.key(row),
                    contents.key(parent) if parent else b"",
                    b"" if blocks.is_leaf(row) else contents.token_bytes(row)[: 4 * tokens],
                    contents.extras.get(row, b""),
                )
                row = parent
        return entries

    def wrote(self, rows: Iterable[int]) -> None:
        for row in rows:
            self._written[row] = True
