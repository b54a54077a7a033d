"""vLLM's prefix cache, as a simulation needs it."""

from collections import Counter, OrderedDict
from collections.abc import Sequence


class Device:
    """A GPU's blocks, by their rows in the ledger.

    Running requests *use* blocks, and those cannot be evicted. The others go in the order in which
    their last use ended.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._users = Counter[int]()
        self._free: OrderedDict[int, None] = OrderedDict()
        self._unhashed = 0  # Blocks in use that have no row: a prompt's end, and its answer.

    def lacking(self, rows: Sequence[int]) -> list[int]:
        users = self._users
        free = self._free
        return [row for row in rows if row not in users and row not in free]

    def has_room(self, known: Sequence[int], blocks: int) -> bool:
        """Whether a request of so many blocks fits. Its first blocks have the `known` rows."""
        shared = sum(map(self._users.__contains__, known))
        return len(self._users) + self._unhashed + blocks - shared <= self._size

    def use(self, rows: Sequence[int], unhashed: int) -> None:
        for row in rows:
            self._free.pop(row, None)
        self._users.update(rows)
        self._unhashed += unhashed

    def free(self, rows: Sequence[int], unhashed: int) -> None:
        """End a request's use of its blocks. As in vLLM, the chain's end will be evicted first."""
        users = self._users
        for row in reversed(rows):
            others = users.pop(row) - 1
            if others:
                users[row] = others
            else:
                self._free[row] = None
        self._unhashed -= unhashed

    def evict(self) -> list[int]:
        """Evict unused blocks until all fit, and give their rows in the order of eviction."""
        excess = len(self._users) + self._unhashed + len(self._free) - self._size
        return [self._free.popitem(last=False)[0] for _ in range(min(excess, len(self._free)))]
