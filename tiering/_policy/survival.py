"""From counts of returns by age to what a block is worth.

A block *returns* when another request uses it. The *hazard* is the rate at which blocks of some age
return, for each bin of age that they wait. In a table, the last axis is always the bin of age.
"""

import math
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

Table = npt.NDArray[np.float64]

# Two bins to each doubling of age, from milliseconds to a month, so that no time scale is special.
BINS = 56
_PER_SECOND = 100.0  # Ages are binned in these units.
_WIDTHS = np.diff(2 ** (np.arange(BINS + 1) / 2)) / _PER_SECOND  # Of each bin, in seconds.

# Where there is no evidence, one block in 20 returns in each bin, so worth falls with age.
_PRIOR_RETURNS = 1.0
_PRIOR_WAITING = 20.0
# A trait changes an estimate by half of what it suggests once it has this many returns behind it.
_DOUBT = 2.0


def _blur(bins: float) -> Table:
    """A matrix that spreads each bin's count over its neighbours, as a bell `bins` wide."""
    ages = np.arange(BINS)
    return np.exp(-0.5 * ((ages[:, None] - ages) / bins) ** 2)


_NARROW = _blur(0.7)
_WIDE = _blur(2.0)


def age_position(age: float) -> float:
    """The bin of an age, with the fraction of it that has passed."""
    return min(2 * math.log2(1 + age * _PER_SECOND), BINS - 1)


def age_bins(ages: Table) -> npt.NDArray[np.int64]:
    # An age can be negative, since the wall clock can step back.
    positions = 2 * np.log2(1 + np.maximum(ages, 0) * _PER_SECOND)
    bins: npt.NDArray[np.int64] = np.minimum(positions, BINS - 1).astype(np.int64)
    return bins


def pooled_hazard(returns: Table, waiting: Table) -> Table:
    """The rate of return in each bin, among all blocks that waited that long."""
    seen = returns.sum(0) @ _NARROW
    waited = waiting.sum(0) @ _NARROW
    hazard: Table = (seen + _PRIOR_RETURNS) / (waited + _PRIOR_WAITING)
    return hazard


def refine(hazard: Table, returns: Table, waiting: Table, groups: Table) -> Table:
    """Scale the hazard of each group of kinds by the group's returns over those predicted.

    `groups` has a row for each group, with a 1 for each of its kinds. Returns at nearby ages count
    too.
    """
    seen = groups @ returns @ _WIDE
    predicted = groups @ (waiting * hazard) @ _WIDE
    factors = (seen + _DOUBT) / (predicted + _DOUBT)
    refined: Table = hazard * factors[groups.argmax(0)]
    return refined


def surprise(returns: Table, waiting: Table, past_returns: Table, past_waiting: Table) -> float:
    """How badly the past predicted recent returns, in the row and at the ages where it did worst.

    This is a Poisson deviance: about the square of the error in standard deviations.
    """
    hazard = (past_returns @ _NARROW + _PRIOR_RETURNS) / (past_waiting @ _NARROW + _PRIOR_WAITING)
    seen = returns @ _WIDE + 1
    predicted = (waiting * hazard) @ _WIDE + 1
    deviance = 2 * (seen * np.log(seen / predicted) - seen + predicted)
    # At ages that few blocks had reached, the past made no prediction.
    was_predicted = past_waiting @ _WIDE > waiting @ _WIDE
    return float(deviance.max(where=was_predicted, initial=0))


def hit_densities(hazard: Table, least_stay: float) -> Iterator[tuple[int, Table]]:
    """Yield each bin of age, oldest first, with the value of each row of `hazard` at that age.

    The value is the expected hits for each second in the tier, if the block is kept for whatever
    further time makes that highest.

    Every stay is charged `least_stay` seconds on top. Otherwise a tiny chance of returning at once
    would justify evicting anything, and what was evicted does not come back a moment later.
    """
    hazard = np.ascontiguousarray(hazard.T)
    # For a block that enters a bin: the chance that it waits through the bin, the chance that it
    # returns in it, and the seconds that it can expect to spend there.
    waits_on = np.exp(-hazard)
    hit = -np.expm1(-hazard)
    seconds = hit / hazard * _WIDTHS[:, None]
    # Row j of these describes a stay from the current bin to the end of bin j.
    hits = np.zeros_like(hit)
    stay = np.zeros_like(hit)
    for age in reversed(range(BINS)):
        hits[age:] = hit[age] + waits_on[age] * hits[age:]
        stay[age:] = seconds[age] + waits_on[age] * stay[age:]
        yield age, (hits[age:] / (stay[age:] + least_stay)).max(0)
