"""An allocator of numbered slots."""

from array import array

import numpy as np
import numpy.typing as npt


class Slots:
    """Hands out the numbers 1 to `limit`, low ones first so that files grow gradually."""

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

    def recount(self, taken: npt.ArrayLike) -> None:
        """Forget all allocations, and count these slots as taken. Zeros are ignored."""
        numbers = np.asarray(taken, np.int64)
        self.top = int(numbers.max(initial=0))
        free = np.ones(self.top + 1, bool)
        free[numbers] = free[0] = False
        self._free = array("i", np.flatnonzero(free)[::-1].astype(np.int32).tobytes())
