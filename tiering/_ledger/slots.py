"""An allocator of numbered slots."""

from array import array
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

_FREED_AT_ONCE = 1 << 17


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

    def start_over(self, taken: int = 0) -> None:
        """Forget all allocations, and count the slots from 1 to `taken` as taken."""
        self.top, self._free = taken, array("i")

    def give_unless(self, kept: npt.NDArray[np.bool_]) -> Iterator[None]:
        """Free each slot that is false in `kept`. It yields between short steps."""
        for end in range(len(kept), 1, -_FREED_AT_ONCE):
            if end < len(kept):
                yield
            free = np.flatnonzero(~kept[(start := max(end - _FREED_AT_ONCE, 1)) : end]) + start
            self._free.frombytes(free[::-1].astype(np.int32).tobytes())
