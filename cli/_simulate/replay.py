"""Replays a trace over simulated engines, and counts the hits."""

from collections import Counter
from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from itertools import takewhile
from typing import NamedTuple

from ...events._scoring import Match, choose, score
from ...tiering._ledger.table import DISK, GPU, HOST
from ...tiering._policy.registry import DEFAULT_POLICY
from .engine import SimulatedEngine, Sizes
from .trace import Request, Trace

ROUTINGS = ("round-robin", "best-match", "pool")

# The load model: a request holds one of an engine's slots while it generates, and never queues.
_SLOTS = 32
_TOKENS_PER_SECOND = 50

_PEER = 8  # Beside the bits of the tiers.
_SOURCES = {GPU: "device", HOST: "host", DISK: "disk", _PEER: "peer"}


class Setup(NamedTuple):
    sizes: Sizes
    policy: str = DEFAULT_POLICY
    engines: int = 1
    routing: str = ROUTINGS[0]


class Result(NamedTuple):
    input_tokens: int
    hit_tokens: dict[str, int]  # By the fastest place that had each block.
    disk_written_tokens: int

    @property
    def hit_rate(self) -> float:
        return sum(self.hit_tokens.values()) / self.input_tokens


class _BestMatch:
    """Chooses as `EnginePool` does, with an index that is never behind."""

    def __init__(self, engines: list[SimulatedEngine], block_size: int) -> None:
        self._ends: dict[SimulatedEngine, list[float]] = {engine: [] for engine in engines}
        self._block_size = block_size

    def route(self, request: Request, keys: list[bytes], now: float) -> SimulatedEngine:
        scores = []
        for engine, ends in self._ends.items():
            while ends and ends[0] <= now:
                heappop(ends)
            match = self._match(engine.places(keys))
            scores.append(score(match, request.input_tokens, len(ends) / _SLOTS))
        engine = list(self._ends)[choose(scores)]
        ends = self._ends[engine] = self._ends.pop(engine)  # The most recently chosen is last.
        heappush(ends, now + request.output_tokens / _TOKENS_PER_SECOND)
        return engine

    def _match(self, places: list[int]) -> Match:
        gpu, cpu, disk = (
            sum(1 for _ in takewhile(tiers.__and__, places)) * self._block_size
            for tiers in (GPU, GPU | HOST, GPU | HOST | DISK)
        )
        return Match(gpu, cpu - gpu, disk - cpu)


def replay(
    trace: Trace, setup: Setup, warm_up: int = 0, tick: Callable[[], object] = lambda: None
) -> Result:
    """Serve the requests in order. The first `warm_up` are not counted, and each calls `tick`."""
    # Room beyond the whole trace would change nothing, and the ledger reserves addresses for it.
    sizes = Sizes(*(min(size, trace.blocks) for size in setup.sizes))
    size = trace.block_size
    engines = [SimulatedEngine(sizes, setup.policy, size) for _ in range(setup.engines)]
    router = _BestMatch(engines, size)
    hits = Counter[int]()
    now, written = 0.0, 0
    for number, request in enumerate(trace.requests):
        now, keys = max(now, request.time), request.keys()
        if setup.routing == "best-match":
            engine = router.route(request, keys, now)
        else:
            engine = engines[number % len(engines)]
        places = engine.places(keys)
        if setup.routing == "pool":
            places = _with_peers(places, (peer.places(keys) for peer in engines))
        writes = engine.serve(request, keys, now)
        if number >= warm_up:
            hits.update(tiers & -tiers for tiers in takewhile(bool, places))
            written += writes
        tick()
    return Result(
        sum(request.input_tokens for request in trace.requests[warm_up:]),
        {name: hits[bit] * size for bit, name in _SOURCES.items()},
        written * size,
    )


def _with_peers(places: list[int], peers: Iterable[list[int]]) -> list[int]:
    """Peers serve from host memory and disk, not from their devices."""
    for theirs in peers:
        places += [0] * (len(theirs) - len(places))
        for index, tiers in enumerate(theirs):
            if tiers & (HOST | DISK):
                places[index] |= _PEER
    return places
