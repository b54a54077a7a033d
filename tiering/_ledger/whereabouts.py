"""Answers which tiers hold a row, for code outside the ledger."""

from collections.abc import Iterable, Iterator

import numpy as np
import numpy.typing as npt

from ...events._chains import only
from .table import GPU, Blocks, Rows


class Whereabouts:
    """A view of the ledger that can only be read.

    Each `tiers` is a mask of `GPU`, `HOST` and so on. A row is in a mask if any of its tiers can
    serve the row now.
    """

    def __init__(self, blocks: Blocks, tiers: memoryview, host_slot: memoryview) -> None:
        self._blocks = blocks
        self._tiers = tiers
        self._host_slot = host_slot

    def is_in(self, row: int, tiers: int) -> bool:
        return bool(self._tiers[row] & tiers)

    def are_in(self, rows: Rows, tiers: int) -> npt.NDArray[np.bool_]:
        return np.asarray(np.asarray(self._tiers)[rows] & tiers != 0)

    def tiers_of(self, rows: Iterable[int]) -> list[int]:
        """For each row, the mask of all the tiers that hold it."""
        held = self._tiers
        return [held[row] for row in rows]

    def those_in(self, rows: Iterable[int], tiers: int) -> list[int]:
        held = self._tiers
        return [row for row in rows if held[row] & tiers]

    def coverage(self, rows: Iterable[int], tiers: int) -> bytes:
        """A byte for each row, which is 0 unless the row is in these tiers."""
        return bytes(map(self._tiers.__getitem__, rows)).translate(only(tiers))

    def is_at_hand(self, row: int) -> bool:
        """Whether the row is on the device, or in host memory or on its way there."""
        return bool(self._tiers[row] & GPU or self._host_slot[row])

    def those_at_hand(self, rows: Iterable[int]) -> list[int]:
        held = self._tiers
        host_slot = self._host_slot
        return [row for row in rows if held[row] & GPU or host_slot[row]]

    def all_in(self, tiers: int) -> list[int]:
        return self._blocks.where(self._tiers, tiers)

    def all_in_pieces(self, tiers: int, most: int) -> Iterator[Rows]:
        """The rows in these tiers, for a caller that pauses. A row may change during a pause."""
        return self._blocks.where_in_pieces(self._tiers, tiers, most)
