"""The uses and writes of objects that an engine has yet to put in a use record.

A *use record* is a file in the bucket, from which garbage collection learns when objects were last
used (`use_records.py`).
"""

from collections.abc import Callable, Iterable

from .._runtime.waiting import Condition
from .use_records import Times

_MOST_STEMS = 1 << 17
_UNKNOWN = Times()


class UseLog:
    """Each object's latest times, by its stem. The manager's lock guards it.

    Uploads add to the log, and `BucketTrimmer` saves it.
    """

    def __init__(self, now: Callable[[], float], changed: Condition) -> None:
        self._times: dict[str, Times] = {}
        self._now = now
        self._changed = changed

    def __bool__(self) -> bool:
        return bool(self._times)

    @property
    def is_full(self) -> bool:
        return len(self._times) > _MOST_STEMS

    def add_uses(self, stems: Iterable[str]) -> None:
        now = int(self._now())
        for stem in stems:
            known = self._times.get(stem, _UNKNOWN)
            self._times[stem] = Times(now, known.written, known.born)
        if self.is_full:
            self._changed.notify()

    def add_write(self, stem: str, born: int) -> None:
        """Log a write, which does not count as a use.

        If it did, the end of a chain would look more recent than its start.
        """
        known = self._times.get(stem, _UNKNOWN)
        self._times[stem] = Times(known.used, int(self._now()), born)

    def take(self) -> dict[str, Times]:
        """Give all that is logged, and start afresh."""
        times = self._times
        self._times = {}
        return times
