"""An allocator of numbered slots."""

from array import array
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

_FREED_AT_ONCE = 1 << 17


class Slots:
    """Hands out the numbers 1 to `limit`, low ones first so that files grow gradually.

    A retired slot has no space on the drive, and is not handed out until it has been revived.
    """

    def __init__(self, limit: int = 0) -> None:
        self.limit = limit
        self.top = 0  # The highest slot that has been handed out or retired.
        self.retired = array("i")  # The last is revived first.
        self._free = array("i")
        self._clean = 0  # The first so many free slots hold nothing of any block.

    @property
    def used(self) -> int:
        return self.top - len(self._free) - len(self.retired)

    @property
    def size(self) -> int:
        """How many slots are used, or can be."""
        return self.limit - len(self.retired)

    def take(self) -> int:
        """A free slot, or 0."""
        if self._free:
            return self._free.pop()
        if self.top >= self.limit:
            return 0
        self.top += 1
        return self.top

    def give(self, slot: int) -> None:
        self._clean = min(self._clean, len(self._free))
        self._free.append(slot)

    @property
    def dirty(self) -> int:
        """How many free slots may still hold a block's bytes."""
        return max(len(self._free) - self._clean, 0)

    def take_dirty(self, most: int) -> "array[int]":
        """Take free slots that may hold a block's bytes, the first that were freed first.

        The caller clears them, and then calls `give_clean` or `retire_taken`.
        """
        oldest = slice(self._clean, self._clean + most)
        slots = self._free[oldest]
        del self._free[oldest]
        return slots

    def retire_taken(self, slots: "array[int]") -> None:
        self.retired += slots

    def give_clean(self, slots: "array[int]") -> None:
        """Free slots that hold nothing of any block."""
        self._clean = min(self._clean, len(self._free)) + len(slots)
        self._free[:0] = slots

    def retire(self, count: int) -> "array[int]":
        """Retire up to this many free slots, and give them."""
        slots = self._take_last(count)
        self.retired += slots
        return slots

    def to_revive(self, count: int) -> "array[int]":
        """The slots that `revive` would bring back, so that the caller can first get them space.

        If fewer than `count` are retired, this raises the limit, and adds new slots as retired
        ones.
        """
        more = count - len(self.retired)
        if more > 0:
            self.retired[:0] = array("i", range(self.top + more, self.top, -1))
            self.top += more
            self.limit = self.top
        return self.retired[len(self.retired) - count :]

    def revive(self, count: int) -> None:
        self.give_clean(self.to_revive(count))
        del self.retired[len(self.retired) - count :]

    def cut(self) -> None:
        """Forget the slots past the limit. Any of them that is in use no longer counts."""
        free = np.frombuffer(self._free, np.int32)
        self._free = array("i", free[free <= self.limit].tobytes())
        self._clean = 0
        self.top = min(self.top, self.limit)

    def start_over(self, taken: int = 0) -> None:
        """Forget all allocations, and count the slots from 1 to `taken` as taken."""
        self.top = taken
        self._free = array("i")
        self.retired = array("i")
        self._clean = 0

    def give_unless(self, kept: npt.NDArray[np.bool_], retire: bool = False) -> Iterator[None]:
        """Free or retire each slot that is false in `kept`, which is indexed by slot number.

        Those slots must count as taken, as after `start_over`. It yields between short steps.
        """
        self._clean = 0
        for end in range(len(kept), 1, -_FREED_AT_ONCE):
            if end < len(kept):
                yield
            start = max(end - _FREED_AT_ONCE, 1)
            unkept = np.flatnonzero(~kept[start:end]) + start
            pile = self.retired if retire else self._free
            pile.frombytes(unkept[::-1].astype("i").tobytes())  # The lowest is taken first.

    def _take_last(self, count: int) -> "array[int]":
        slots = self._free[max(len(self._free) - count, 0) :]
        del self._free[len(self._free) - len(slots) :]
        return slots
