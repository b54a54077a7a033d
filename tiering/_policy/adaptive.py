"""The default policy: it learns which kinds of block come back, and when."""

import math
import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

from .base import UNSORTED, Outcome
from .history import ENTRY, Entries, History, Samples
from .returns import WATCHED, Returns
from .survival import BINS, Table, age_position, hit_densities, pooled_hazard, refine

# One block in this many tokens is sampled, and speaks for those up to the next sample.
_SAMPLE_TOKENS = 256

# A kind is three traits. The steps only cut up ranges: what each part is worth is learned.
# The first is the block's role: where new text stands, or else how often the block has been used.
_OPENS, _BRANCHES, _CONTINUES, _GENERATED, _REUSED = range(5)
_USE_STEPS = (2, 4, 8, 16, 32)
_ROLE_BY_USES = np.array([_REUSED + bisect_right(_USE_STEPS, uses) for uses in range(256)], "u1")
_COMMON_USES = 8  # Text after a prefix as common as a system prompt is an opening, not a branch.
# The others are the request's: the tokens that it added to what was known, and those it generated.
_ADDED_STEPS = (1, 1024, 4096, 16384)
_OUTPUT_STEPS = (2, 16, 128, 1024)

_TRAITS = (_REUSED + len(_USE_STEPS) + 1, len(_ADDED_STEPS) + 1, len(_OUTPUT_STEPS) + 1)
_KINDS = 1 + math.prod(_TRAITS)
# Each trait alone, then together: a rare kind borrows from the kinds that share its traits.
_REFINEMENTS = ((0,), (1,), (2,), (0, 1), (0, 1, 2))

_LESSON_REQUESTS = 64
_NEWS = 1 / 16  # Values are worked out again once this share of the evidence is new.
_LEAST_RETURNS = 32  # With fewer, all values are equal, which is LRU.
_LEAST_STAY_REQUESTS = 16

# A tag that changes with the meaning of the tables, the requests that they count, and the stay.
_SAVED = struct.Struct("<16sdd")
_TAG = b"adaptive, take 1"


class Adaptive:
    """Values a block by the hits that it is expected to give for each second that it is kept."""

    def __init__(self, blocks: int) -> None:
        # With blocks of 16 tokens, the history covers four times what the tiers hold.
        self._history = History(max(blocks // 4, WATCHED))
        self._returns = Returns(self._history, _TRAITS)
        self._lesson: Iterator[None] = iter(())
        self._news = 0
        self._least_stay = 0.0
        self._values = np.zeros((_KINDS, BINS + 1)).data

    def classify(self, outcome: Outcome) -> Sequence[int] | None:
        if not (blocks := len(outcome.keys)):
            return None
        stride = max(_SAMPLE_TOKENS // outcome.block_size, 1)
        samples = self._history.sample(outcome.keys, stride)
        before = self._history.read(samples)
        after = _describe(outcome, stride, samples, before)
        self._history.write(samples, after)
        self._returns.note(samples, before, outcome.time)
        if len(self._returns.notes) >= _LESSON_REQUESTS:
            self._lesson = self._learn(outcome.time)
        next(self._lesson, None)
        return after["kind"].repeat(stride)[:blocks].data

    def value(self, kind: int, age: float) -> float:
        position = age_position(age)
        index = int(position)
        younger: float = self._values[kind, index]
        older: float = self._values[kind, index + 1]
        return younger + (older - younger) * (position - index)

    def save(self) -> Sequence[memoryview]:
        returns = self._returns
        head = _SAVED.pack(_TAG, returns.requests, self._least_stay)
        tables = head + returns.returned.tobytes() + returns.waiting.tobytes()
        history = returns.remembered.reshape(-1), self._history.entries
        return [memoryview(tables), *(part.view(np.uint8).data for part in history)]

    def load(self, saved: bytes) -> Iterator[None]:
        returns = self._returns
        entries = self._history.entries
        size = returns.returned.nbytes
        shape = returns.returned.shape
        if not saved.startswith(_TAG) or len(saved) < _SAVED.size + 2 * size:
            return

        def table(number: int) -> Table:
            return np.ndarray(shape, np.float64, saved, _SAVED.size + number * size).copy()

        _, returns.requests, self._least_stay = _SAVED.unpack_from(saved)
        returns.returned = table(0)
        returns.waiting = table(1)
        # The history's size follows the tiers', and decides where each entry lies.
        if len(saved) == (start := _SAVED.size + 3 * size) + entries.nbytes:
            returns.remembered = table(2)
            entries.view(np.uint8)[:] = np.frombuffer(saved, np.uint8, offset=start)
        if returns.returned.sum() >= _LEAST_RETURNS:
            yield from self._revalue()

    def _learn(self, now: float) -> Iterator[None]:
        """Takes one step for each request, so that the scheduler never waits long.

        There must be fewer steps than `_LESSON_REQUESTS`.
        """
        times = np.array([time for _, _, time in self._returns.notes])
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
        returned = self._returns.returned
        waiting = self._returns.waiting
        hazard = pooled = pooled_hazard(returned, waiting)
        for traits in _REFINEMENTS:
            hazard = refine(hazard, returned, waiting, traits)
            yield
        # A block of unknown kind is taken for an average one.
        by_kind = np.insert(hazard.reshape(-1, BINS), UNSORTED, pooled, axis=0)
        values = np.zeros((_KINDS, BINS + 1))
        for index, density in hit_densities(by_kind, self._least_stay):
            values[:, index] = density
            if index % 2:
                yield
        self._values = values.data


def _describe(outcome: Outcome, stride: int, samples: Samples, before: Entries) -> Entries:
    """The history's new entries for a request, given those that it found."""
    span = stride * outcome.block_size
    prompt_blocks = min(outcome.prompt_tokens // outcome.block_size, len(outcome.keys))
    prompt = -(-prompt_blocks // stride)
    # A block has been used at least as often as any after it, even if its own entry is lost.
    uses = np.maximum.accumulate((before["uses"] * (before["tag"] == samples.tags))[::-1])[::-1]
    known = int(np.count_nonzero(uses))

    roles = _ROLE_BY_USES[uses]
    if known and before["last"][known - 1]:
        roles[known:] = _CONTINUES
    else:
        roles[known:] = _BRANCHES if known and uses[known - 1] < _COMMON_USES else _OPENS
    roles[max(known, prompt) :] = _GENERATED
    added = bisect_right(_ADDED_STEPS, (prompt - known) * span)
    output = bisect_right(_OUTPUT_STEPS, outcome.output_tokens)

    after = np.zeros(len(uses), ENTRY)
    after["time"] = outcome.time
    after["tag"] = samples.tags
    after["uses"] = uses + (uses < 255)
    after["kind"] = roles * (_TRAITS[1] * _TRAITS[2]) + (1 + added * _TRAITS[2] + output)
    after["peers"] = np.minimum(np.bincount(roles), 255)[roles]
    after["last"][max(prompt - 1, 0) :] = True
    return after
