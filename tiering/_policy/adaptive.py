"""The default policy: it learns which kinds of block come back, and when."""

import struct
from collections.abc import Iterator, Sequence

import numpy as np

from . import kinds
from .base import UNSORTED, Outcome
from .history import History
from .returns import WATCHED, Returns, Visit
from .survival import BINS, Table, age_position, hit_densities, pooled_hazard, refine
from .traits import Sorter

# One block in this many tokens is a *sample*. The blocks up to the next sample get its kind.
_SAMPLE_TOKENS = 256

# The history has one entry for this many blocks in the tiers. With blocks of 16 tokens, it then
# covers four times what the tiers hold.
_BLOCKS_AN_ENTRY = 4
_KINDS = 255  # A saved block can have any kind that a policy may give.

# A *lesson* adds this many finished requests to the counts, and may then update the values.
_LESSON_REQUESTS = 64
_NEWS = 1 / 16  # Values are worked out again once this share of the evidence is new.
_LEAST_RETURNS = 32  # With fewer, all values are equal, which is LRU.
# Any stay in a tier is charged the time in which this many requests finish. See `hit_densities`.
_LEAST_STAY_REQUESTS = 8

# What is saved starts with a tag, the requests that the tables count, and the least stay. The tag
# must change whenever the meaning of the tables does.
_SAVED = struct.Struct("<16sdd")
_TAG = b"adaptive, take 2"


class Adaptive:
    """Values a block by the hits that it is expected to give for each second that it is kept."""

    def __init__(self, blocks: int) -> None:
        """`blocks` is how many the tiers hold together."""
        self._history = History(max(blocks // _BLOCKS_AN_ENTRY, WATCHED))
        self._returns = Returns(self._history)
        self._sorter = Sorter()
        self._lesson: Iterator[None] = iter(())  # Each request takes it one step further.
        self._news = 0  # Requests that have been counted since the values were worked out.
        self._least_stay = 0.0
        # By kind and age bin. A memoryview gives single values more quickly than an array does.
        self._values = np.zeros((_KINDS, BINS + 1)).data

    def classify(self, outcome: Outcome) -> Sequence[int] | None:
        blocks = len(outcome.keys)
        if not blocks:
            return None
        stride = max(_SAMPLE_TOKENS // outcome.block_size, 1)
        samples = self._history.sample(outcome.keys, stride)
        before = self._history.read(samples)
        after = self._sorter.describe(outcome, samples, before)
        self._history.write(samples, after)
        self._returns.visits.append(Visit(samples, before, outcome.arrived))
        if len(self._returns.visits) >= _LESSON_REQUESTS:
            self._lesson = self._learn(outcome.finished)
        next(self._lesson, None)
        return after["kind"].repeat(stride)[:blocks].data

    def value(self, kind: int, age: float) -> float:
        position = age_position(age)
        index = int(position)
        younger: float = self._values[kind, index]
        older: float = self._values[kind, index + 1]
        return younger + (older - younger) * (position - index)

    def save(self) -> Sequence[memoryview]:
        """Three parts: the counts, the table of what the history remembers, and the history."""
        returns = self._returns
        head = _SAVED.pack(_TAG, returns.requests, self._least_stay)
        counts = head + b"".join(table.tobytes() for table in self._counts())
        remembered = returns.remembered.reshape(-1).view(np.uint8)
        history = self._history.entries.view(np.uint8)
        return [memoryview(counts), remembered.data, history.data]

    def load(self, saved: bytes) -> Iterator[None]:
        returns = self._returns
        entries = self._history.entries
        counts_end = _SAVED.size + sum(table.nbytes for table in self._counts())
        if not saved.startswith(_TAG) or len(saved) < counts_end:
            return
        _, returns.requests, self._least_stay = _SAVED.unpack_from(saved)
        arrays: list[np.ndarray] = self._counts()
        # The history's size follows the tiers' and decides where each entry lies. So a history of
        # another size is of no use.
        if len(saved) == counts_end + returns.remembered.nbytes + entries.nbytes:
            arrays += [returns.remembered, entries.view(np.uint8)]
        start = _SAVED.size
        for array in arrays:
            array[...] = np.ndarray(array.shape, array.dtype, saved, start)
            start += array.nbytes
        self._sorter.endings.learn(0)
        if returns.returned.sum() >= _LEAST_RETURNS:
            yield from self._revalue()

    def _counts(self) -> list[Table]:
        """All that has been learned, apart from the history."""
        returns = self._returns
        sorter = self._sorter
        return [returns.returned, returns.waiting, sorter.endings.counts, sorter.usual_pace.moments]

    def _learn(self, now: float) -> Iterator[None]:
        """A lesson. It yields between short steps, so that the scheduler never waits long.

        Each request takes one step, so there must be fewer steps than `_LESSON_REQUESTS`.
        """
        times = np.sort([visit.time for visit in self._returns.visits])
        self._sorter.endings.learn(len(times))
        yield from self._returns.update(now)
        self._news += len(times)
        if self._returns.returned.sum() < _LEAST_RETURNS:
            self._values = np.zeros((_KINDS, BINS + 1)).data
        elif self._news >= self._returns.requests * _NEWS:
            self._news = 0
            yield
            # The median, so that one idle night does not count.
            spans = np.sort(times[_LEAST_STAY_REQUESTS:] - times[:-_LEAST_STAY_REQUESTS])
            self._least_stay = max(spans[len(spans) // 2], 0)
            yield from self._revalue()

    def _revalue(self) -> Iterator[None]:
        """Work out the value of each kind at each age from the counts, in short steps."""
        returned = self._returns.returned
        waiting = self._returns.waiting
        pooled = pooled_hazard(returned, waiting)
        hazard = pooled
        for groups in kinds.REFINEMENTS:
            hazard = refine(hazard, returned, waiting, groups)
            yield
        # A block of unknown kind is taken for an average one.
        by_kind = np.insert(hazard, UNSORTED, pooled, axis=0)
        values = np.zeros((_KINDS, BINS + 1))
        for index, density in hit_densities(by_kind, self._least_stay):
            values[: len(density), index] = density
            if index % 2:  # Two bins to a step, so that a lesson has few enough steps.
                yield
        self._values = values.data
