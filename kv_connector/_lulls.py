"""Notices the lulls between steps, in which somebody could change the weights."""

import math
from collections.abc import Callable
from enum import Enum

# Without a step for this long, an engine with requests was paused or was doing something else.
_LULL_SECONDS = 0.02


class WeightsUse(Enum):
    """What a step tells its workers about their weights."""

    NONE = "nothing: an engine also takes empty steps while it sleeps"
    AWAKE = "they are in place, since the engine computes or is about to"
    AFTER_LULL = "it is the first to compute since a lull, so they are to be sampled"


class Lulls:
    """The scheduler's thread owns it."""

    def __init__(self, now: Callable[[], float]) -> None:
        self.has_finished_any = False
        self._now = now
        self._requests: set[str] = set()
        self._resting_since = math.inf  # While no step is under way.
        self._has_rested = True
        self._has_looked_up = False

    def request_arrived(self, name: str) -> None:
        self._has_rested |= not self._requests
        self._requests.add(name)

    def request_finished(self, name: str) -> None:
        self._requests.discard(name)
        self.has_finished_any = True

    def request_looked_up(self) -> None:
        self._has_looked_up = True

    def step_returned(self, is_last: bool) -> None:
        if is_last:
            self._resting_since = self._now()

    def plan_step(self, computes: bool) -> WeightsUse:
        self._has_rested |= self._now() - self._resting_since > _LULL_SECONDS
        self._resting_since = math.inf
        is_awake = computes or self._has_looked_up
        self._has_looked_up = False
        if computes and self._has_rested:
            self._has_rested = False
            return WeightsUse.AFTER_LULL
        return WeightsUse.AWAKE if is_awake else WeightsUse.NONE
