"""The default policy: it learns which kinds of block come back, and when."""

import math
import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np

from .base import UNSORTED, Outcome
from .history import ENTRY, Entries, History, Samples
from .returns import WATCHED, Returns, Visit
from .survival import BINS, Table, age_position, hit_densities, pooled_hazard, refine

# One block in this many tokens is sampled, and speaks for those up to the next sample.
_SAMPLE_TOKENS = 256

# With blocks of 16 tokens, this makes the history cover four times what the tiers hold.
_BLOCKS_AN_ENTRY = 4
_MOST_COUNTED = 255  # An entry's counts are single bytes.

# A kind is three traits. The `_STEPS` only cut up ranges: what each part is worth is learned.
# The first is the block's role: where new text stands, or else how often the block has been used.
_OPENS = 0  # New text at the start of a prompt.
_BRANCHES = 1  # New text that leaves an earlier prompt before its end.
_CONTINUES = 2  # New text after the end of an earlier prompt.
_GENERATED = 3
_REUSED = 4  # This and the higher roles are for known blocks, by their uses.
_USE_STEPS = (2, 4, 8, 16, 32)
_ROLE_BY_USES = np.array(
    [_REUSED + bisect_right(_USE_STEPS, uses) for uses in range(_MOST_COUNTED + 1)], "u1"
)
_COMMON_USES = 8  # Text after a prefix as common as a system prompt is an opening, not a branch.
# The others are the request's: the tokens that it added to what was known, and those it generated.
_ADDED_STEPS = (1, 1024, 4096, 16384)
_OUTPUT_STEPS = (2, 16, 128, 1024)

_ROLES = _REUSED + len(_USE_STEPS) + 1
_ADDED_RANGES = len(_ADDED_STEPS) + 1
_OUTPUT_RANGES = len(_OUTPUT_STEPS) + 1
_TRAITS = (_ROLES, _ADDED_RANGES, _OUTPUT_RANGES)
_KINDS = 1 + math.prod(_TRAITS)  # Kind 0 is `UNSORTED`.
# Each trait alone, then together: a rare kind borrows from the kinds that share its traits.
_REFINEMENTS = ((0,), (1,), (2,), (0, 1), (0, 1, 2))

_LESSON_REQUESTS = (
    64  # A *lesson* updates the counts, and then the values, with this many requests.
)
_NEWS = 1 / 16  # Values are worked out again once this share of the evidence is new.
_LEAST_RETURNS = 32  # With fewer, all values are equal, which is LRU.
# Any stay in a tier is charged the time in which this many requests finish. See `hit_densities`.
_LEAST_STAY_REQUESTS = 16

# What is saved starts with a tag, the requests that the tables count, and the least stay. The tag
# must change whenever the meaning of the tables does.
_SAVED = struct.Struct("<16sdd")
_TAG = b"adaptive, take 1"


class Adaptive:
    """Values a block by the hits that it is expected to give for each second that it is kept."""

    def __init__(self, blocks: int) -> None:
        """`blocks` is how many the tiers hold together."""
        self._history = History(max(blocks // _BLOCKS_AN_ENTRY, WATCHED))
        self._returns = Returns(self._history, _TRAITS)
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
        after = _describe(outcome, stride, samples, before)
        self._history.write(samples, after)
        self._returns.visits.append(Visit(samples, before, outcome.time))
        if len(self._returns.visits) >= _LESSON_REQUESTS:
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
        """Three parts: the counts, the table of what the history remembers, and the history."""
        returns = self._returns
        head = _SAVED.pack(_TAG, returns.requests, self._least_stay)
        counts = head + returns.returned.tobytes() + returns.waiting.tobytes()
        remembered = returns.remembered.reshape(-1).view(np.uint8)
        history = self._history.entries.view(np.uint8)
        return [memoryview(counts), remembered.data, history.data]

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
        # The history's size follows the tiers' and decides where each entry lies. So a history of
        # another size is of no use.
        history_start = _SAVED.size + 3 * size
        if len(saved) == history_start + entries.nbytes:
            returns.remembered = table(2)
            entries.view(np.uint8)[:] = np.frombuffer(saved, np.uint8, offset=history_start)
        if returns.returned.sum() >= _LEAST_RETURNS:
            yield from self._revalue()

    def _learn(self, now: float) -> Iterator[None]:
        """A lesson. It yields between short steps, so that the scheduler never waits long.

        Each request takes one step, so there must be fewer steps than `_LESSON_REQUESTS`.
        """
        times = np.array([visit.time for visit in self._returns.visits])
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
        for traits in _REFINEMENTS:
            hazard = refine(hazard, returned, waiting, traits)
            yield
        # A block of unknown kind is taken for an average one.
        by_kind = np.insert(hazard.reshape(-1, BINS), UNSORTED, pooled, axis=0)
        values = np.zeros((_KINDS, BINS + 1))
        for index, density in hit_densities(by_kind, self._least_stay):
            values[:, index] = density
            if index % 2:  # Two bins to a step, so that a lesson has few enough steps.
                yield
        self._values = values.data


def _describe(outcome: Outcome, stride: int, samples: Samples, before: Entries) -> Entries:
    """The history's new entries for a request, given those that it found."""
    sample_tokens = stride * outcome.block_size
    prompt_blocks = min(outcome.prompt_tokens // outcome.block_size, len(outcome.keys))
    prompt_samples = -(-prompt_blocks // stride)
    own_uses = np.where(before["tag"] == samples.tags, before["uses"], 0)
    # A block has been used at least as often as any after it, even if its own entry is lost.
    uses = np.maximum.accumulate(own_uses[::-1])[::-1]
    known_samples = int(np.count_nonzero(uses))

    roles = _ROLE_BY_USES[uses]
    last_known = known_samples - 1
    if known_samples and before["last"][last_known]:
        roles[known_samples:] = _CONTINUES
    elif known_samples and uses[last_known] < _COMMON_USES:
        roles[known_samples:] = _BRANCHES
    else:
        roles[known_samples:] = _OPENS
    roles[max(known_samples, prompt_samples) :] = _GENERATED
    added = bisect_right(_ADDED_STEPS, (prompt_samples - known_samples) * sample_tokens)
    output = bisect_right(_OUTPUT_STEPS, outcome.output_tokens)
    kind_of_first_role = 1 + added * _OUTPUT_RANGES + output

    after = np.zeros(len(uses), ENTRY)
    after["time"] = outcome.time
    after["tag"] = samples.tags
    after["uses"] = np.minimum(uses, _MOST_COUNTED - 1) + 1
    after["kind"] = roles * (_ADDED_RANGES * _OUTPUT_RANGES) + kind_of_first_role
    after["alike"] = np.minimum(np.bincount(roles), _MOST_COUNTED)[roles]
    after["last"][max(prompt_samples - 1, 0) :] = True
    return after
