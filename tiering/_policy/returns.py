"""Counts of how long each kind of block waited, and of when it came back."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from . import kinds
from .history import ENTRY, Entries, History, Samples
from .survival import BINS, Table, age_bins, surprise

Mask = npt.NDArray[np.bool_]

# Only this many of the history's entries are counted, so learning costs the same at any capacity.
WATCHED = 1 << 16
_SLICE = 1 << 13  # The entries that one step of an update counts.
_HALF_LIFE = 8192  # In requests, when every entry is watched.
# These are in the unit of `surprise`, which is about the square of a number of standard deviations.
# Up to 3.5 deviations count as chance. At 5.5, 99% of the old counts are forgotten.
_CHANCE = 12.0
_SURPRISE_SCALE = 4.0


class Visit(NamedTuple):
    """A request that has written its samples into the history."""

    samples: Samples
    # The entries that were there. One with the sample's tag is a block that has returned. Any other
    # is a block that is now forgotten.
    replaced: Entries
    time: float  # Of its arrival, which is when its blocks have returned.


class Returns:
    """A life table: how many blocks of each kind waited to each age, and how many returned then.

    A block counts as waiting for as long as the history remembers it, cached or not. So the counts
    do not depend on what the policy evicted, and a mistake cannot hide its own evidence.
    """

    def __init__(self, history: History) -> None:
        self.returned = np.zeros((kinds.COUNT, BINS))
        self.waiting = np.zeros_like(self.returned)
        self.remembered = np.zeros_like(self.returned)  # The history's blocks at the last update.
        self.requests = 0.0  # How many the counts stand for. It decays as they do.
        self.visits: list[Visit] = []  # The next update will count these.
        self._watched = history.entries[:WATCHED]
        self._watched_share = len(self._watched) / len(history.entries)

    def update(self, now: float) -> Iterator[None]:
        """Count the visits, and the time waited since the last update, in short steps."""
        visits = self.visits
        self.visits = []
        # Entries are copied as bytes, which is much quicker than field by field.
        snapshot = np.frombuffer(self._watched.tobytes(), ENTRY)
        yield
        replaced = np.frombuffer(b"".join(visit.replaced.tobytes() for visit in visits), ENTRY)
        indexes = np.concatenate([visit.samples.indexes for visit in visits])
        tags = np.concatenate([visit.samples.tags for visit in visits])
        sample_counts = [len(visit.replaced) for visit in visits]
        times = np.repeat([visit.time for visit in visits], sample_counts)
        watched = indexes < WATCHED
        yield
        # `ended` counts the entries that the visits overwrote, whether or not their blocks
        # returned.
        ended = self._count(replaced, times, watched)
        yield
        returned = self._count(replaced, times, watched & (replaced["tag"] == tags))
        remembered = np.zeros_like(ended)
        for start in range(0, len(snapshot), _SLICE):
            yield
            remembered += self._count(snapshot[start : start + _SLICE], now)
        yield
        # An entry has waited through every bin below its age, and about half of its own.
        moved = remembered + ended - self.remembered
        at_least_this_old = moved[..., ::-1].cumsum(-1)[..., ::-1]
        # A request is seen only when it finishes, but its blocks returned when it arrived. An
        # earlier update may have counted them as waiting in between. `waited` is negative at those
        # ages, which corrects that.
        waited = at_least_this_old - moved / 2
        self.remembered = remembered
        yield
        decay = 0.5 ** (len(visits) * self._watched_share / _HALF_LIFE)
        kept = decay * self._trust(returned, np.maximum(waited, 0))
        self.returned = self.returned * kept + returned
        self.waiting = np.maximum(self.waiting * kept + waited, 0)
        self.requests = self.requests * kept + len(visits)

    def _trust(self, returned: Table, waited: Table) -> float:
        """The share of the old counts to keep: next to none, if the traffic has plainly changed."""
        # Groups are compared, as single kinds have too few returns to tell.
        tables = returned, waited, self.returned, self.waiting
        deviance = surprise(*(kinds.BY_ROLE_AND_USES @ table for table in tables))
        excess = max(deviance - _CHANCE, 0)
        return math.exp(-excess / _SURPRISE_SCALE)

    def _count(self, entries: Entries, times: Table | float, chosen: Mask | bool = True) -> Table:
        """Count the chosen entries that are not empty, by kind and by their age at `times`."""
        is_counted = chosen & (entries["uses"] > 0)
        # A request's blocks return together, so a thousand of them are one observation.
        watched_alike = np.maximum(entries["alike"] * self._watched_share, 1)
        weights = is_counted.astype(np.float64) / watched_alike
        cells = entries["kind"].astype(np.int64) * BINS + age_bins(times - entries["time"])
        # The first `BINS` cells are those of kind 0, which the tables do not have.
        counts = np.bincount(cells, weights, BINS + self.waiting.size)[BINS:]
        return counts.astype(np.float64, copy=False).reshape(self.waiting.shape)
