"""The uses of objects that an engine has yet to report.

A bucket knows only when an object was written, so eviction depends on these.
"""

from collections.abc import Iterable

from ..._runtime.waiting import Condition
from .changes import Times

_MOST_STEMS = 1 << 13  # A report of these takes a few milliseconds to pack.


class UseLog:
    """Each object's latest use, by its stem. The manager's lock guards it."""

    def __init__(self, changed: Condition) -> None:
        self._times: dict[str, Times] = {}
        self._changed = changed

    @property
    def is_full(self) -> bool:
        return len(self._times) > _MOST_STEMS

    def add(self, stems: Iterable[str], now: int) -> None:
        self._times |= dict.fromkeys(stems, Times(used=now))
        if self.is_full:
            self._changed.notify()

    def take(self) -> dict[str, Times]:
        """Give all that is logged, and start afresh."""
        times = self._times
        self._times = {}
        return times
