"""Which of the ledger's rows each device block holds."""

from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt

from .._ledger.table import Rows, column

RowTest = Callable[[Rows], npt.NDArray[np.bool_]]


class DeviceBlocks:
    """Rows by device block, and back. `Offloader` owns it.

    vLLM can hold the same prefix in several blocks. A block that holds a tail can hold other rows
    too, since it keeps the tail's tokens when it fills.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.block_of: dict[int, int] = {}
        self._row_at = column(size + 1, "i")  # vLLM's block 0 is a blank.
        self._tails_at: dict[int, list[int]] = {}
        self._duplicates: dict[int, list[int]] = {}  # By row: its blocks other than `block_of`'s.

    def add(self, blocks: Sequence[int], rows: Sequence[int], as_tails: bool) -> list[int]:
        """Note that each block holds its row. Returns the rows that are new to the device."""
        new = []
        for block, row in zip(blocks, rows, strict=True):
            if as_tails and row not in self._tails_at.get(block, ()):
                self._tails_at.setdefault(block, []).append(row)
            elif not as_tails and not self._row_at[block]:
                self._row_at[block] = row
            else:
                continue
            if row in self.block_of:
                self._duplicates.setdefault(row, []).append(block)
            else:
                self.block_of[row] = block
                new.append(row)
        return new

    def contents(self, blocks: Sequence[int]) -> list[tuple[int, int]]:
        """A pair of a block and a row for each row that these blocks hold, in their order."""
        row_at = self._row_at
        tails_at = self._tails_at
        if not tails_at:
            return [(block, row_at[block]) for block in blocks if row_at[block]]
        pairs = []
        for block in blocks:
            pairs += [(block, row) for row in tails_at.get(block, ())]
            if row_at[block]:
                pairs.append((block, row_at[block]))
        return pairs

    def remove(self, blocks: Sequence[int]) -> dict[int, int]:
        """Empty these blocks. Returns the rows that have left the device, with their blocks."""
        gone = {}
        for block, row in self.contents(list(dict.fromkeys(blocks))):
            self._row_at[block] = 0
            if block in self._tails_at:
                del self._tails_at[block]
            if row in self._duplicates:
                duplicates = self._duplicates[row]
                duplicates.append(self.block_of[row])
                duplicates.remove(block)
                self.block_of[row] = duplicates.pop()
                if not duplicates:
                    del self._duplicates[row]
            else:
                gone[row] = self.block_of.pop(row)
        return gone

    def blocks_where(self, is_chosen: RowTest) -> list[int]:
        """The blocks that hold any of the chosen rows."""
        chosen = is_chosen(np.asarray(self._row_at).astype(np.int64))
        tails = np.array(self.contents(list(self._tails_at)), np.int64).reshape(-1, 2)
        chosen[tails[is_chosen(tails[:, 1]), 0]] = True
        blocks: list[int] = np.flatnonzero(chosen).tolist()
        return blocks
