"""Counts of how long each kind of block waited, and of when it came back."""

import math
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

from .history import Entries, History, Samples
from .survival import BINS, Table, age_bins, surprise

Mask = npt.NDArray[np.bool_]

# Only this many of the history's entries are counted, so learning costs the same at any capacity.
WATCHED = 1 << 16
_SLICE = 1 << 13
_HALF_LIFE = 8192  # In requests, when every entry is watched.
# A surprise of up to 3.5 standard deviations is chance. At 5.5, 99% of the past is forgotten.
_CHANCE = 12.0
_SURPRISE_SCALE = 4.0


class Returns:
    """A life table, by kind and age.

    A block counts as waiting for as long as the history remembers it, cached or not. So the counts
    do not depend on what the policy evicted, and a mistake cannot hide its own evidence.
    """

    def __init__(self, history: History, traits: tuple[int, ...]) -> None:
        """Kinds count from 1 through every combination of traits, and each trait is an axis."""
        self.returned = np.zeros((*traits, BINS))
        self.waiting = np.zeros_like(self.returned)
        self.requests = 0.0  # That the counts stand for, less what has been forgotten.
        self.notes: list[tuple[Samples, Entries, float]] = []
        self._watched = history.entries[:WATCHED]
        self._share = len(self._watched) / len(history.entries)
        self.remembered = np.zeros_like(self.returned)  # As of the last update.

    def note(self, samples: Samples, replaced: Entries, now: float) -> None:
        """A request took over these entries. Each was either its own block, or is now forgotten."""
        self.notes.append((samples, replaced, now))

    def update(self, now: float) -> Iterator[None]:
        """Count the notes, and the time waited since the last update, in short steps."""
        notes = self.notes
        self.notes = []
        snapshot = np.frombuffer(self._watched.tobytes(), self._watched.dtype)
        yield
        replaced = np.frombuffer(b"".join(old.tobytes() for _, old, _ in notes), snapshot.dtype)
        slots = np.concatenate([samples.slots for samples, _, _ in notes])
        tags = np.concatenate([samples.tags for samples, _, _ in notes])
        times = np.repeat([time for _, _, time in notes], [len(old) for _, old, _ in notes])
        watched = slots < WATCHED
        yield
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
        waited = np.maximum(moved[..., ::-1].cumsum(-1)[..., ::-1] - moved / 2, 0)
        self.remembered = remembered
        yield
        kept = 0.5 ** (len(notes) * self._share / _HALF_LIFE) * self._trust(returned, waited)
        self.returned = self.returned * kept + returned
        self.waiting = self.waiting * kept + waited
        self.requests = self.requests * kept + len(notes)

    def _trust(self, returned: Table, waited: Table) -> float:
        """The share of the old counts to keep: next to none, if the traffic has plainly changed."""
        tables = (returned, waited, self.returned, self.waiting)
        # By the first trait alone, as single kinds have too few returns to tell.
        excess = surprise(*(t.reshape(len(t), -1, BINS).sum(1) for t in tables)) - _CHANCE
        return math.exp(-max(excess, 0) / _SURPRISE_SCALE)

    def _count(self, entries: Entries, times: Table | float, chosen: Mask | bool = True) -> Table:
        # A request's blocks return together, so a thousand of them are one observation.
        weights = (chosen & (entries["uses"] > 0)) / np.maximum(entries["peers"] * self._share, 1)
        cells = entries["kind"].astype(np.int64) * BINS + age_bins(times - entries["time"])
        counts = np.bincount(cells, weights, BINS + self.waiting.size)[BINS:]
        return counts.astype(np.float64, copy=False).reshape(self.waiting.shape)
