"""An allocator of numbered slots."""

from array import array
from collections.abc import Sequence

import numpy as np


class Slots:
    """Hands out the numbers 1 to `limit`, low ones first so that memory and files fill gradually."""

    def __init__(self, limit: int = 0) -> None:
        self.limit = limit
        self.top = 0
        self._free = array("i")

    @property
    def used(self) -> int:
        return self.top - len(self._free)

    def take(self) -> int:
        """A free slot, or 0."""
        if self._free:
            return self._free.pop()
        if self.top >= self.limit:
            return 0
        self.top += 1
        return self.top

    def give(self, slot: int) -> None:
        self._free.append(slot)

    def restart(self, taken: Sequence[int]) -> None:
        """Forget all allocations, and count these slots as taken."""
        self.top = int(np.max(taken, initial=0))
        free = np.ones(self.top + 1, bool)
        free[taken] = free[0] = False
        self._free = array("i", np.flatnonzero(free)[::-1].astype(np.int32).tobytes())
