"""The choice between loading and computing, from what each has lately taken on this engine.

A source's *pace* is the time that one lane takes to read one block from it. A source that is too
slow gets no loads, and so no new measurements. To notice when it recovers, kvtier now and then
reads a *sample*: a few blocks that are timed and thrown away.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._interfaces import Segment, Source
from .._runtime.messages import NOWHERE, LoadResult, Read, TimeLimit
from .._runtime.stats import Stats
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Task
from .engine import Engine
from .loads import report_failures
from .lookup import Hit
from .prefill import PrefillTimes
from .workers import Workers

# A load leaves the GPU free. So it is refused only if it takes over `TIMES_COMPUTE` times as long
# as computing, and also over `LEAST_SECONDS`.
TIMES_COMPUTE = 2.0
LEAST_SECONDS = 0.25
RETRY_SECONDS = 2.0  # A refused source is sampled once its last measurement is this old.
_SAMPLE_PIECES_A_LANE = 2


class _Pace(NamedTuple):
    seconds: float  # For one lane to read one block.
    measured_at: float


class Costs:
    """Decides whether a hit is worth its load. `LoadPlanner` owns it."""

    def __init__(self, engine: Engine, workers: Workers, tasks: TaskLoop, stats: Stats) -> None:
        self.prefill = PrefillTimes(engine.step_tokens, tasks.now)
        self.sampling: set[Source] = set()
        self._engine = engine
        self._workers = workers
        self._tasks = tasks
        self._stats = stats
        self._paces: dict[str, _Pace] = {}  # By source.

    def note(self, results: Iterable[LoadResult]) -> None:
        """Learn each source's pace from the results of a load. The slowest rank decides."""
        slowest: dict[str, float] = {}
        for result in results:
            for transfer in result.transfers:
                if transfer.pace:
                    slowest[transfer.source] = max(slowest.get(transfer.source, 0.0), transfer.pace)
        for source, seconds in slowest.items():
            self._paces[source] = _Pace(seconds, self._tasks.now())

    def limits(self, hit: Hit) -> dict[Source, TimeLimit]:
        """For each source that has to be read: how long that may take before computing wins."""
        engine = self._engine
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
            lanes = self._workers.host.lanes[source.name]
            pace = self._paces[source.name].seconds
            if not limit.allows(lanes.seconds_for(blocks, pace, ahead)):
                return source
        return None

    def release_or_sample(self, source: Source, segment: Segment) -> None:
        """Release a segment that is too slow to load, after reading a sample if one is due."""
        measured = self._paces[source.name].measured_at
        if source in self.sampling or self._tasks.now() < measured + RETRY_SECONDS:
            source.release(segment)
        else:
            self._tasks.start(self._sample(source, segment))

    def _sample(self, source: Source, segment: Segment) -> Task[None]:
        lanes = self._workers.host.lanes[source.name]
        keys = segment.keys[: _SAMPLE_PIECES_A_LANE * lanes.lanes * lanes.lane_buffers]
        groups = segment.blocks.groups[: len(keys)]
        places = segment.places[: len(keys)]
        self.sampling.add(source)
        try:
            read = Read(source.name, segment.origin, groups, [NOWHERE] * len(keys), keys, places)
            results = yield from self._workers.read_ahead(read)
            # If the sample was too small to give a pace, the source now has none. Its next hit is
            # then loaded, and that measures it.
            del self._paces[source.name]
            self.note(results)
            for result in results:
                report_failures(result.failures, {source: segment}, self._stats)
        finally:
            self.sampling.remove(source)
            source.release(segment)
