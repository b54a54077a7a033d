"""Loads on the scheduler's side: which may start, what the workers are told, and how they ended."""

from collections.abc import Sequence
from dataclasses import dataclass

from .._ledger.shape import Shape
from .._runtime.messages import Load, LoadResult, Moves, Read
from .._runtime.stats import Stats
from .core import Engine
from .lookup import Hit

Tables = Sequence[Sequence[int]]
"""Each group's device blocks for a request, where 0 is no block."""

_STANDSTILL_PASSES = 16  # Well above the empty steps that a pipeline has between full ones.


def plan_load(shape: Shape, request: str, hit: Hit, tokens: int, tables: Tables) -> Load:
    # vLLM does not zero what it allocates for a load, so each of those blocks must be filled.
    allocated = {
        (g, n)
        for g, (group, table) in enumerate(zip(shape.groups, tables, strict=True))
        for n in range(hit.start // group.block_size, len(table))
        if table[n] and n * group.block_size < hit.end
    }
    filled = {place for each in hit.segments.values() for place in zip(*each.blocks, strict=True)}
    if tokens != hit.end - hit.start or allocated != filled:
        return Load(request, refusal="vLLM allocated other blocks than the hit fills")
    direct, reads = Moves([], [], []), []
    for source, (blocks, keys, places, origin, _) in hit.segments.items():
        targets = [tables[g][n] for g, n in zip(*blocks, strict=True)]
        if source.in_arena:
            direct = Moves(
                direct.groups + blocks.groups, direct.blocks + targets, direct.buffers + places
            )
        else:
            reads.append(Read(source.name, origin, blocks.groups, targets, keys, places))
    return Load(request, direct, reads)


@dataclass(slots=True, eq=False)
class Loading:
    """A load that the workers have been told of. The manager's lock guards it."""

    hit: Hit
    started: float
    failed: bool = False

    def report(self, result: LoadResult, stats: Stats) -> None:
        """Take in one worker's result."""
        for failure in result.failures:
            self.failed = True
            if failure.kind == "device":
                stats.fault("device_copy", f"a load failed: {failure.detail}")
            for source, segment in self.hit.segments.items():
                if source.name == failure.source:
                    source.load_failed(segment, failure)

    def count(self, stats: Stats, slot_bytes: int) -> None:
        if self.failed:
            stats.missed("load_failed")
            return
        for source, segment in self.hit.segments.items():
            stats.moved(source.route, len(segment.blocks.groups) * slot_bytes, self.started)
        for name, tokens in self.hit.tokens_by_source().items():
            stats.hit(name, tokens)


class Admission:
    """Decides which hits may start loading. The manager owns it.

    A request that loads cannot be preempted, so loads may take only part of the device's pool. The
    first is always let in, since vLLM has checked that it fits.
    """

    def __init__(self, engine: Engine) -> None:
        self.offers: dict[str, Hit] = {}  # They last for one pass of vLLM's scheduler.
        self.loading: dict[str, Loading] = {}
        self.parked: dict[str, int] = {}  # The blocks of each request from its load until it runs.
        self.hopeless: set[str] = set()  # vLLM will never find room for their loads.
        self._engine = engine
        self._planned: list[Load] = []
        self._queue_is_stopped = False
        self._idle_passes = 0

    def offer(self, request: str, hit: Hit) -> bool:
        """False, with the hit released, if the request has to wait its turn."""
        # What another request is loading will be a device hit in a moment.
        shared = any(self._overlaps(hit, other.hit) for other in self.loading.values())
        if not shared and self.parked:
            # Once one waits, so do those behind it, or small loads could starve a large one.
            self._queue_is_stopped |= (
                len(self.parked) >= self._engine.most_loads
                or sum(self.parked.values()) + hit.size > self._engine.device_blocks // 2
            )
        if shared or self._queue_is_stopped:
            hit.release()
            return False
        self.offers[request] = hit
        return True

    def withdraw(self, request: str) -> None:
        """The request is running, has finished, or is being looked up afresh."""
        self.parked.pop(request, None)
        if hit := self.offers.pop(request, None):
            hit.release()

    def start(self, request: str, tokens: int, tables: Tables, now: float) -> None:
        hit = self.offers.pop(request)
        self.loading[request], self.parked[request] = Loading(hit, now), hit.size
        self._planned.append(plan_load(self._engine.shape, request, hit, tokens, tables))

    def end_pass(self, computing: bool) -> list[Load]:
        # vLLM keeps blocks reserved for a request whose load failed, and counts them against every
        # later load, that request's own too. Only computing gets the queue moving again.
        idle = self.offers and not computing and not self.loading
        self._idle_passes = self._idle_passes + 1 if idle else 0
        self.hopeless = set(self.offers) if self._idle_passes >= _STANDSTILL_PASSES else set()
        for request in list(self.offers):
            self.withdraw(request)
        self._queue_is_stopped = False
        planned, self._planned = self._planned, []
        return planned

    def _overlaps(self, hit: Hit, other: Hit) -> bool:
        """Whether the other hit has this one's first block."""
        (group, *_), (number, *_) = next(iter(hit.segments.values())).blocks
        layers, theirs = self._engine.shape.groups[group], other.prompt.keys(group)
        first = layers.first_needed(other.end, other.prompt.prompt_tokens)
        within = (
            max(first, other.start // layers.block_size) <= number < other.end // layers.block_size
        )
        return within and theirs[number] == hit.prompt.keys(group)[number]
