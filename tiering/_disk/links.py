"""Places in the disk's chain file, for each block on disk and all its ancestors."""

from collections.abc import Iterable, Iterator

import numpy as np
import numpy.typing as npt

from .._ledger.changes import unknown_chain
from .._ledger.ledger import Ledger
from .._ledger.slots import Slots
from .._ledger.table import column
from .format import TOKEN_BYTES, ChainEntry

_MOVED_AT_ONCE = 256


class Links:
    """Which link of the chain file each row has. The manager's lock guards it."""

    def __init__(self, ledger: Ledger, limit: int) -> None:
        self.slots = Slots(limit)
        self._ledger = ledger
        self._parent = ledger.blocks.parent
        self._link = column(ledger.blocks.size, "i")
        # By row: its own `attach`es, plus its children that have links.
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
            self._link[each] = self.slots.take()
            self._written[each] = False
            self._users[self._parent[each]] += 1
        self._users[row] += 1
        return True

    def adopt(self, rows: npt.NDArray[np.int64], links: npt.NDArray[np.int64]) -> None:
        """Attach rows whose links were found on disk. Their parents are attached, or among them."""
        users = np.asarray(self._users)
        np.asarray(self._link)[rows] = links
        np.asarray(self._written)[rows] = True
        users[rows] += 1
        np.add.at(users, np.asarray(self._parent)[rows], np.int32(1))

    def detach(self, row: int) -> None:
        """Undo one `attach`, and free the links that no block needs any more."""
        while row:
            self._users[row] -= 1
            if self._users[row]:
                break
            self.slots.give(self._link[row])
            self._link[row] = 0
            row = self._parent[row]

    def move_down(self) -> Iterator[list[ChainEntry]]:
        """Move each link that is past the limit to a free number within it.

        It yields the moved links in batches, and the caller must write each batch to disk.
        """
        blocks = self._ledger.blocks
        slots = self.slots
        slots.cut()  # Otherwise the free links past the limit would be tried one by one.
        for rows in blocks.where_in_pieces(self._link, -1, _MOVED_AT_ONCE):
            moved = rows[np.asarray(self._link)[rows] > slots.limit].tolist()
            for row in moved:
                while self._link[row] > slots.limit:
                    self._link[row] = slots.take()
            yield list(map(self._entry, moved))
        slots.cut()

    def has(self, row: int) -> bool:
        return bool(self._link[row])

    def unwritten(self, rows: Iterable[int]) -> dict[int, ChainEntry]:
        """The entries that these rows need on disk, by row and with parents first.

        One that is still on its way is given again, so that a record never depends on a write that
        has not returned.
        """
        entries: dict[int, ChainEntry] = {}
        for last in rows:
            chain = []
            while last and not self._written[last] and last not in entries:
                chain.append(last)
                last = self._parent[last]
            entries |= {row: self._entry(row) for row in reversed(chain)}
        return entries

    def wrote(self, rows: Iterable[int]) -> None:
        for row in rows:
            self._written[row] = True

    def _entry(self, row: int) -> ChainEntry:
        blocks = self._ledger.blocks
        shape = self._ledger.shape
        parent = self._parent[row]
        contents = blocks.contents
        whole = shape.chains[contents.group(row)].group.block_size
        tokens = blocks.tails.lengths.get(row, whole) + shape.lookahead
        return ChainEntry(
            self._link[row],
            contents.key(row),
            contents.key(parent) if parent else b"",
            b"" if blocks.is_leaf(row) else contents.token_bytes(row)[: TOKEN_BYTES * tokens],
            contents.extras.get(row, b""),
        )
