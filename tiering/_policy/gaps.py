"""A conversation's *gaps*: the times from each of its answers to the arrival of its next turn.

Neither the time in the engine's queue nor the time to answer is part of a gap. A conversation's
*pace* is a running mean of the logarithms of its gaps. It is one byte, and 0 until there is a gap.
"""

import math

import numpy as np

from .survival import age_position

NO_PACE = 0
_STEPS_A_BIN = 4  # With the bins of `age_position`, a pace then stays below 256.
_NEWEST_WEIGHT = 0.4
_LATE_DEVIATIONS = 2.0
_USUAL_TURNS = 1024  # The usual pace is a mean over about this many turns.


def next_pace(pace: int, gap: float) -> int:
    """A conversation's pace after one more gap."""
    newest = _as_pace(gap)
    if pace == NO_PACE:
        return round(newest)
    return round(pace + _NEWEST_WEIGHT * (newest - pace))


def _as_pace(gap: float) -> float:
    return 1 + _STEPS_A_BIN * age_position(max(gap, 0.0))


class UsualPace:
    """The mean and the spread of recent turns' paces, so that no time scale is special."""

    def __init__(self) -> None:
        self.moments = np.zeros(3)  # Sums of 1, of the pace, and of its square.

    def add(self, pace: int) -> None:
        self.moments *= 1 - 1 / _USUAL_TURNS
        self.moments += (1, pace, pace * pace)

    def deviation(self, pace: float) -> float:
        """By how many standard deviations a pace is slower than is usual."""
        count, total, squares = self.moments.tolist()
        if not count:
            return 0.0
        mean = total / count
        spread = math.sqrt(max(squares / count - mean * mean, 1.0))
        return float((pace - mean) / spread)

    def promptness(self, gap: float) -> float:
        """Near 1 for a gap that is usual or shorter, and near 0 for one that is far longer."""
        return (1 - math.tanh(self.deviation(_as_pace(gap)) - _LATE_DEVIATIONS)) / 2
