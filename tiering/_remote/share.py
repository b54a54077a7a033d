"""How much an engine may add to the bucket before the next *collection* of its garbage."""

from collections import Counter
from collections.abc import Callable

from .._runtime.waiting import Condition

_LEAST_BYTES = 1.0  # This lets one object through, and that object brings on a collection.


class WriteShare:
    """An engine's share of the room that the last collection left. The manager's lock guards it.

    The engine needs another collection when it has used half of its share, and stops writing if it
    has used all. It has no share until its first collection.
    """

    def __init__(self, now: Callable[[], float], changed: Condition) -> None:
        self.size = 0.0  # In bytes.
        # When the last collection began. At first it is the engine's start, because an earlier
        # collection did not count this engine among the writers.
        self.since = now()
        self.written = 0  # The bytes of the writes that have ended, and that no collection saw.
        self._written_by_second = Counter[int]()
        self._under_way = 0  # In bytes.
        self._now = now
        self._changed = changed

    @property
    def has_room(self) -> bool:
        return self.written + self._under_way < self.size

    @property
    def is_half_used(self) -> bool:
        return self.written >= self.size / 2

    def start_write(self, size: int) -> None:
        self._under_way += size

    def end_write(self, size: int) -> None:
        """Count a write as done. One that failed counts too, since it may have left parts."""
        self._under_way -= size
        self.written += size
        self._written_by_second[int(self._now())] += size
        self._changed.notify()

    def written_before(self, time: float) -> Counter[int]:
        """The bytes written in each second before this time, for `renew`."""
        by_second = self._written_by_second
        return Counter({second: size for second, size in by_second.items() if second < time})

    def renew(self, size: float, began: float, seen: Counter[int]) -> None:
        """Take a new share from a collection. The writes that it has `seen` no longer count."""
        self.size = max(size, _LEAST_BYTES)
        self.since = began
        self.written -= seen.total()
        self._written_by_second -= seen
        self._changed.notify()

    def shrink(self, factor: float) -> None:
        """Shrink the share by the factor by which the bucket's size limit has shrunk."""
        if self.size:
            self.size = max(self.size * factor, _LEAST_BYTES)
