"""What an engine has lately learnt about single objects, which saves it from asking again.

An object is known by its *stem*, the start of its paths (`names.py`). An object is *suspect* if its
header was damaged, or if a load found it damaged or missing. To *mend* it is to upload it again.
"""

from collections import OrderedDict
from collections.abc import Callable

_RECENT_SECONDS = 60.0
# A writer mends an object only when the request that missed it ends, so it must remember longer.
_MEND_SECONDS = 900.0
_MOST_STEMS = 1 << 16


class RecentStems:
    """A bounded set of stems. Each drops out after a while, as other engines change the facts."""

    def __init__(self, now: Callable[[], float], seconds: float) -> None:
        self._until = OrderedDict[str, float]()  # The stem that was added last is at the end.
        self._now = now
        self._seconds = seconds

    def __contains__(self, stem: str) -> bool:
        return self._now() < self._until.get(stem, 0.0)

    def __bool__(self) -> bool:
        if not self._until:
            return False
        newest = next(reversed(self._until))
        return newest in self

    def add(self, stem: str) -> None:
        self._until[stem] = self._now() + self._seconds
        self._until.move_to_end(stem)
        if len(self._until) > _MOST_STEMS:
            self._until.popitem(last=False)

    def discard(self, stem: str) -> None:
        self._until.pop(stem, None)

    def clear(self) -> None:
        self._until.clear()


class KnownObjects:
    """The objects that were found in the bucket, and those that were found damaged or missing."""

    def __init__(self, now: Callable[[], float], can_mend: bool) -> None:
        self.present = RecentStems(now, _RECENT_SECONDS)
        self.suspect = RecentStems(now, _MEND_SECONDS if can_mend else _RECENT_SECONDS)

    def trust(self, stem: str) -> None:
        self.present.add(stem)
        self.suspect.discard(stem)

    def distrust(self, stem: str) -> None:
        """Count the object as absent for a while, so that an upload of its blocks replaces it."""
        self.suspect.add(stem)
        self.present.discard(stem)
