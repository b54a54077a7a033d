"""Tails: blocks at which a hit can end although no link of their chain ends there.

With a match unit smaller than its blocks, vLLM caches a prompt up to its last whole unit. The block
that holds those last tokens is then named by the hash at that token. In the ledger it is a child of
its chain's last link before it, or of no row if the prompt is shorter than a link.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple


class Tail(NamedTuple):
    """One of a prompt's tails. It is good for a hit of `end` tokens."""

    group: int
    end: int
    row: int


class TailIndex:
    """Which rows are tails, and how long those after each link are. `Blocks` owns it."""

    def __init__(self) -> None:
        self.lengths: dict[int, int] = {}  # By row: its tokens past its parent's.
        self._after: dict[tuple[int, int], Counter[int]] = {}  # By group and parent.

    def add(self, row: int, group: int, parent: int, length: int) -> None:
        self.lengths[row] = length
        self._after.setdefault((group, parent), Counter())[length] += 1

    def remove(self, row: int, group: int, parent: int) -> None:
        length = self.lengths.pop(row)
        counts = self._after[group, parent]
        counts[length] -= 1
        if not counts[length]:
            del counts[length]
        if not counts:
            del self._after[group, parent]

    def lengths_after(self, group: int, parent: int) -> Iterable[int]:
        """The lengths of a link's tails. A lookup tries these, and not every unit of a prompt."""
        return self._after.get((group, parent), ())
