"""How much `WriteBehind` writes at once, and how much in a day."""

from collections.abc import Callable

BATCH_BYTES = 128 << 20
_SMALLEST_BATCH_DIVISOR = 8
_BATCH_BLOCKS = 256
_QUICK_SECONDS = 0.25
_SLOW_SECONDS = 1.0
_DAY_SECONDS = 86_400
_DAY_HOURS = 24


class Allowance:
    """A token bucket for a daily write limit. It holds an hour's worth of blocks."""

    def __init__(self, blocks_a_day: float, now: Callable[[], float]) -> None:
        self._now = now
        self._most = max(blocks_a_day / _DAY_HOURS, 1.0)
        # The bucket starts full, and that counts towards the first day.
        self._rate = max(blocks_a_day - self._most, 0.0) / _DAY_SECONDS
        self._left = self._most
        self._filled_at = now()

    def left(self) -> int:
        now = self._now()
        self._left = min(self._left + (now - self._filled_at) * self._rate, self._most)
        self._filled_at = now
        return int(self._left)

    def spend(self, blocks: int) -> None:
        self._left -= blocks


class BatchSize:
    """The number of blocks in one write.

    A batch costs the engine's process several messages, so it grows while the sink is quick. On a
    slow sink it shrinks, or a healthy write would miss its deadline. Each `quota` is the number of
    host slots that the writes may pin.
    """

    def __init__(self, slot_bytes: int, writers: int) -> None:
        def blocks_in(size: int) -> int:
            return min(max(size // slot_bytes, 1), _BATCH_BLOCKS)

        self._least = blocks_in(BATCH_BYTES // _SMALLEST_BATCH_DIVISOR)
        self._most = blocks_in(BATCH_BYTES)
        self._wanted = self._least
        self._writers = writers

    def window(self, quota: int) -> int:
        """The most blocks that may be in all the writes under way."""
        return max(min(quota, self._wanted * self._writers), 1)

    def blocks(self, quota: int) -> int:
        """The size of the next batch. At least two fit the window, so that they overlap."""
        return min(self._wanted, -(-self.window(quota) // 2))

    def note(self, blocks: int, seconds: float) -> None:
        if seconds > _SLOW_SECONDS:
            self._wanted = max(self._wanted // 2, self._least)
        elif seconds < _QUICK_SECONDS and blocks >= self._wanted:
            self._wanted = min(self._wanted * 2, self._most)
