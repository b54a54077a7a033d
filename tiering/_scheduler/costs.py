"""The choice between loading and computing, from what each has lately taken on this engine."""

import math
import statistics
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

from .._interfaces import Segment, Source
from .._runtime.messages import NOWHERE, LoadResult, Read, TimeLimit
from .._runtime.tasks import Task
from .core import Core
from .loads import report_failures
from .lookup import Hit

# A load leaves the GPU free, so it is refused only if it takes longer than both of these allow.
TIMES_COMPUTE = 2.0
LEAST_SECONDS = 0.25
RETRY_SECONDS = 2.0
_SAMPLE_PIECES_A_LANE = 2
_LEAST_CHUNK = 256  # The time of a smaller step says little about a token's cost.
_STEPS_KEPT = 9
_FIRST_BAND_BITS = 12


class Prefill(NamedTuple):
    """What a step computes."""

    step_tokens: int
    requests: int = 0
    chunk: int = 0  # The most tokens for one request.
    position: int = 0  # How far into its prompt those are.


class PrefillTimes:
    """What a token costs to compute. Later ones cost more, so each doubling has its own figure."""

    def __init__(self, step_tokens: int, now: Callable[[], float]) -> None:
        self._least_chunk = max(min(_LEAST_CHUNK, step_tokens // 2), 1)
        self._now = now
        self._under_way: deque[tuple[int, float, Prefill]] = deque()
        self._last_return = 0.0
        self._steps: dict[int, deque[float]] = defaultdict(partial(deque, maxlen=_STEPS_KEPT))
        self._cost: dict[int, float] = {}  # By band.

    def dispatched(self, number: int, prefill: Prefill) -> None:
        if prefill.chunk >= self._least_chunk:
            self._under_way.append((number, self._now(), prefill))

    def returned(self, number: int) -> None:
        now = self._now()
        while self._under_way and self._under_way[0][0] <= number:
            _, dispatched, prefill = self._under_way.popleft()
            steps = self._steps[band := _band(prefill.position)]
            steps.append((now - max(dispatched, self._last_return)) / prefill.step_tokens)
            self._cost[band] = statistics.median_low(steps)
        self._last_return = now

    def seconds(self, start: int, end: int) -> float | None:
        """The time to compute these tokens of a prompt. None until a prefill has been seen."""
        if not self._cost:
            return None
        total = 0.0
        cost = self._cost[min(self._cost)]
        for band in range(_band(end) + 1):
            cost = self._cost.get(band, cost)
            until = min(1 << band + _FIRST_BAND_BITS, end)
            total += cost * max(until - start, 0)
            start = max(start, until)
        return total


def _band(position: int) -> int:
    return max(position.bit_length() - _FIRST_BAND_BITS, 0)


class Costs:
    """Decides whether a hit is worth its load. `LoadPlanner` owns it."""

    def __init__(self, core: Core) -> None:
        self.prefill = PrefillTimes(core.engine.step_tokens, core.now)
        self.sampling: set[Source] = set()
        self._core = core
        self._paces: dict[str, tuple[float, float]] = {}  # By source: its pace, and when it was so.

    def note(self, results: Iterable[LoadResult]) -> None:
        """The results of one load. The slowest rank decides."""
        transfers = (each for result in results for each in result.transfers if each.pace)
        for source, _, _, pace in sorted(transfers, key=lambda each: each.pace or 0.0):
            self._paces[source] = pace or 0.0, self._core.now()

    def limits(self, hit: Hit) -> dict[Source, TimeLimit]:
        """For each source that has to be read: the time that its part of the hit is worth."""
        engine = self._core.engine
        limits = {}
        for source, segment in hit.segments.items():
            if not source.in_arena:
                # With only full attention, the hit could end where this source's part begins.
                first = min(segment.blocks.numbers) * engine.shape.groups[0].block_size
                start = first if engine.keeps_prefix else hit.start
                seconds = TIMES_COMPUTE * (self.prefill.seconds(start, hit.end) or math.inf)
                limits[source] = TimeLimit(seconds, LEAST_SECONDS, engine.keeps_prefix)
        return limits

    def too_slow(self, hit: Hit, loading: Sequence[Hit]) -> Source | None:
        """The slowest source that is not worth reading for this hit, behind these other loads."""
        for source, limit in reversed(self.limits(hit).items()):
            if source.name not in self._paces:
                continue
            blocks = len(hit.segments[source].blocks.groups)
            others = (other.segments.get(source) for other in loading)
            # Short loads go first, so a long one holds this one up only for part of its time.
            ahead = sum(min(len(other.blocks.groups), blocks) for other in others if other)
            lanes = self._core.workers.host.lanes[source.name]
            pace, _ = self._paces[source.name]
            if not limit.allows(lanes.seconds_for(blocks, pace, ahead)):
                return source
        return None

    def release_or_sample(self, source: Source, segment: Segment) -> None:
        """For a refused segment. Now and then a little is read, to see if the source is back."""
        _, measured = self._paces[source.name]
        if source in self.sampling or self._core.now() < measured + RETRY_SECONDS:
            source.release(segment)
        else:
            self._core.tasks.start(self._sample(source, segment))

    def _sample(self, source: Source, segment: Segment) -> Task[None]:
        lanes = self._core.workers.host.lanes[source.name]
        keys = segment.keys[: _SAMPLE_PIECES_A_LANE * lanes.lanes * lanes.lane_buffers]
        groups = segment.blocks.groups[: len(keys)]
        places = segment.places[: len(keys)]
        self.sampling.add(source)
        try:
            read = Read(source.name, segment.origin, groups, [NOWHERE] * len(keys), keys, places)
            results = yield from self._core.workers.read_ahead(read)
            del self._paces[source.name]  # If this was too little to measure, a load will tell.
            self.note(results)
            for result in results:
                report_failures(result.failures, {source: segment}, self._core.stats)
        finally:
            self.sampling.remove(source)
            source.release(segment)
