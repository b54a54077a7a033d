"""One load on the scheduler's side: what the workers are told, and what they have answered."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from .._interfaces import Segment, Source
from .._ledger.shape import Shape
from .._runtime.messages import ARENA, Failure, Load, LoadResult, Moves, Read, TimeLimit
from .._runtime.stats import Miss, Stats
from .engine import Engine
from .lookup import Hit, share_tokens
from .request import RequestState

Tables = Sequence[Sequence[int]]
"""Each group's device blocks for a request, where 0 is no block."""

# After these failures, the blocks that did arrive are sound and still belong to the request.
_PARTIAL = ("missing", "slow", "unreadable")


def plan_load(
    shape: Shape,
    request: str,
    hit: Hit,
    tokens: int,
    tables: Tables,
    limits: Mapping[Source, TimeLimit] = {},
) -> Load:
    """The load that fills the device blocks in `tables` from the hit, or one that must fail."""
    # vLLM does not zero what it allocates for a load, so each of those blocks must be filled.
    refused = Load(request, refusal="vLLM allocated other blocks than the hit fills")
    allocated = 0
    for group, table in zip(shape.groups, tables, strict=True):
        blocks = table[hit.start // group.block_size : -(-hit.end // group.block_size)]
        allocated += len(blocks) - blocks.count(0)
    if tokens != hit.end - hit.start or allocated != hit.size:
        return refused
    direct = Moves([], [], [])
    reads = []
    for source, segment in hit.segments.items():
        try:
            targets = [tables[group][number] for group, number in segment.blocks.pairs()]
        except IndexError:
            return refused
        if 0 in targets:
            return refused
        groups = segment.blocks.groups
        places = segment.places
        if source.in_arena:
            direct = Moves(direct.groups + groups, direct.blocks + targets, direct.buffers + places)
        else:
            limit = limits.get(source)
            read = Read(source.name, segment.origin, groups, targets, segment.keys, places, limit)
            reads.append(read)
    return Load(request, direct, reads)


def _transfer_of(source: Source) -> str:
    """The `Transfer.source` under which workers report the blocks of this source."""
    return ARENA if source.in_arena else source.name


def report_failures(
    failures: Iterable[Failure], segments: Mapping[Source, Segment], stats: Stats
) -> None:
    """Count failed copies to the device, and tell each source that could not be read.

    A source that was only slow is not told.
    """
    for failure in failures:
        if failure.kind == "device":
            stats.fault("device_copy", f"a load failed: {failure.detail}")
        for source, segment in segments.items():
            if source.name == failure.source and failure.kind != "slow":
                source.load_failed(segment, failure)


@dataclass(slots=True, eq=False)
class Loading:
    """A load that the workers have been told of. The manager's lock guards it."""

    hit: Hit
    # How many blocks each source gave. A block that was read ahead counts for the source that it
    # was read from, and not for host memory.
    credited: Counter[str]
    engine: Engine
    request: RequestState | None = None  # None for a script's read.
    miss: Miss | None = None  # Set if it has failed.
    seconds: dict[str, float] = field(default_factory=dict)  # By `Transfer.source`.
    # The token at which the loaded prefix ends. It starts as the hit's end, and a worker's failure
    # lowers it.
    end: int = field(init=False)

    def __post_init__(self) -> None:
        self.end = self.hit.end

    def report(self, result: LoadResult, stats: Stats) -> None:
        """Take in one worker's result."""
        for transfer in result.transfers:
            longest = self.seconds.get(transfer.source, 0.0)
            self.seconds[transfer.source] = max(longest, transfer.seconds)
        if not result.failures:
            return
        report_failures(result.failures, self.hit.segments, stats)
        slow = self.miss != "load_failed" and all(f.kind == "slow" for f in result.failures)
        self.miss = "too_slow" if slow else "load_failed"
        self.end = min(self.end, self._first_gap(result))

    def count(self, stats: Stats, slot_bytes: int) -> dict[str, int]:
        """Add the finished load to the metrics, and give the tokens that each source has served.

        Of a failed load, only what was kept counts.
        """
        hit = self.hit
        credited = self.credited.copy()
        if self.miss:
            stats.missed(self.miss)
        if self.end == hit.start:
            return {}
        for source, segment in hit.segments.items():
            blocks = len(segment.blocks.numbers)
            if self.miss:
                blocks = bisect_left(segment.blocks.numbers, self.end // self._block_size)
                credited[source.name] -= len(segment.blocks.numbers) - blocks
            seconds = self.seconds.get(_transfer_of(source), 0.0)
            stats.moved(source.route, blocks * slot_bytes, seconds)
        served = share_tokens(self.end - hit.start, credited)
        for name, tokens in served.items():
            stats.hit(name, tokens)
        return served

    @property
    def _block_size(self) -> int:
        return self.engine.shape.groups[0].block_size

    def _first_gap(self, result: LoadResult) -> int:
        """The first token that a worker's failed load has not left on its device."""
        usable = all(failure.kind in _PARTIAL for failure in result.failures)
        if not usable or not self.engine.keeps_prefix:
            return self.hit.start
        arrived = {each.source: each.blocks for each in result.transfers}
        gap = self.hit.end
        for source, segment in self.hit.segments.items():
            count = arrived.get(_transfer_of(source), 0)
            if count < len(segment.blocks.numbers):
                gap = min(gap, segment.blocks.numbers[count] * self._block_size)
        return gap
