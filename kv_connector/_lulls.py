"""Notices the lulls between steps, in which somebody could change the weights."""

import math
from collections.abc import Callable
from enum import Enum

# A *lull* is a time without requests, or this long without a step. An engine that has requests and
# takes no step was paused, or was doing something else.
_LULL_SECONDS = 0.02


class WeightsUse(Enum):
    """What a step tells its workers about their weights."""

    NONE = "nothing: an engine also takes empty steps while it sleeps"
    AWAKE = "they are in place, since the engine computes or is about to"
    AFTER_LULL = "it is the first to compute since a lull, so they are to be sampled"


class Lulls:
    """Follows requests and steps to tell each step's `WeightsUse`, on the scheduler's thread."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.has_finished_any = False
        self._now = now
        self._requests: set[str] = set()
        self._resting_since = math.inf  # Infinite while a step is under way.
        self._has_rested = True  # There has been a lull since the last step that computed.
        self._has_looked_up = False  # A request has been looked up since the last step.

    def request_arrived(self, name: str) -> None:
        if not self._requests:
            self._has_rested = True
        self._requests.add(name)

    def request_finished(self, name: str) -> None:
        self._requests.discard(name)
        self.has_finished_any = True

    def request_looked_up(self) -> None:
        self._has_looked_up = True

    def step_returned(self, is_last: bool) -> None:
        """`is_last` says that no other step is under way."""
        if is_last:
            self._resting_since = self._now()

    def plan_step(self, computes: bool) -> WeightsUse:
        if self._now() - self._resting_since > _LULL_SECONDS:
            self._has_rested = True
        self._resting_since = math.inf
        is_awake = computes or self._has_looked_up
        self._has_looked_up = False
        if computes and self._has_rested:
            self._has_rested = False
            return WeightsUse.AFTER_LULL
        return WeightsUse.AWAKE if is_awake else WeightsUse.NONE
