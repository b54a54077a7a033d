"""Replays a trace on simulated engines, and counts hits."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import takewhile, zip_longest
from typing import NamedTuple

import numpy as np

from ...events._scoring import Match, choose, score
from ...tiering._ledger.table import DISK, GPU, HOST
from ...tiering._peer.source import LEAST_TOKENS
from ...tiering._policy.registry import DEFAULT_POLICY
from .arrivals import Arrivals
from .bound import Foresight
from .bucket import Bucket
from .engine import Job, SimulatedEngine, Sizes, Start
from .trace import Trace

ROUTINGS = ("round-robin", "best-match", "pool")

# The router's model of load: an engine has so many slots, and a request takes one while it runs. If
# requests are not timed, the router assumes that they generate at this rate.
_SLOTS = 32
_TOKENS_PER_SECOND = 50

# These are bits that the ledger's tiers do not use.
_PEER = 32
_REMOTE = 64
_TIER_NAMES = {GPU: "device", HOST: "host", DISK: "disk", _PEER: "peer", _REMOTE: "remote"}


class Setup(NamedTuple):
    sizes: Sizes
    policy: str = DEFAULT_POLICY
    engines: int = 1
    routing: str = ROUTINGS[0]
    tenant_share: float = 1.0


class Waits(NamedTuple):
    """The seconds that requests have spent in the queue."""

    mean: float
    p99: float


@dataclass(slots=True)
class TenantResult:
    requests: int = 0
    input_tokens: int = 0
    hit_tokens: int = 0


class Result(NamedTuple):
    input_tokens: int
    hit_tokens: dict[str, int]  # By the fastest tier that had each block.
    disk_written_tokens: int
    waits: Waits | None  # None if the requests took no time.
    bound: float | None  # The hit rate of tiers that know the future, if that was asked for.
    tenants: dict[str | None, TenantResult]

    @property
    def hit_rate(self) -> float:
        return sum(self.hit_tokens.values()) / self.input_tokens


def is_timed(trace: Trace, sizes: Sizes) -> bool:
    """Whether a replay has requests take time. They wait for room on a device, so it needs one."""
    return sizes.device > 0 and trace.has_durations


class _BestMatch:
    """A router that scores as `EnginePool` does, and knows when each running request ends."""

    def __init__(self, engines: list[SimulatedEngine], block_size: int, is_timed: bool) -> None:
        self._ends: dict[SimulatedEngine, list[float]] = {engine: [] for engine in engines}
        self._block_size = block_size
        self._is_timed = is_timed

    def route(self, job: Job) -> SimulatedEngine:
        request = job.request
        scores = []
        for engine, ends in self._ends.items():
            while ends and ends[0] <= job.arrived:
                heappop(ends)
            load = (engine.requests if self._is_timed else len(ends)) / _SLOTS
            scores.append(score(self._match(engine.tiers_of(job.keys)), request.input_tokens, load))
        engine = list(self._ends)[choose(scores)]
        # The most recently chosen engine goes last, so that it loses the next tie.
        ends = self._ends.pop(engine)
        self._ends[engine] = ends
        heappush(ends, job.arrived + request.output_tokens / _TOKENS_PER_SECOND)
        return engine

    def _match(self, held: list[int]) -> Match:
        def tokens_in(tiers: int) -> int:
            prefix = takewhile(tiers.__and__, held)
            return sum(1 for _ in prefix) * self._block_size

        gpu = tokens_in(GPU)
        cpu = tokens_in(GPU | HOST)
        disk = tokens_in(GPU | HOST | DISK)
        return Match(gpu, cpu - gpu, disk - cpu)


class _Replay:
    """Some engines, and the counts of what they have served."""

    def __init__(self, trace: Trace, setup: Setup, warm_up: int, with_bound: bool) -> None:
        self._trace = trace
        self._setup = setup
        self._warm_up = warm_up
        self._hits = Counter[int]()
        self._waits: list[float] = []
        self._tenants = defaultdict[str | None, TenantResult](TenantResult)
        # Engines serve each other through a pool or a bucket, so their tiers then count as one.
        records = 1 if setup.routing == "pool" or setup.sizes.remote else setup.engines
        self._foresights = [Foresight() for _ in range(records if with_bound else 0)]
        # Tiers larger than the whole trace would change nothing, but would cost address space.
        most = trace.blocks + sum(r.output_tokens // trace.block_size + 2 for r in trace.requests)
        sizes = Sizes(*(min(size, most) for size in setup.sizes))
        self._bucket = Bucket(sizes.remote, trace.block_size) if sizes.remote else None
        self._engines = [
            SimulatedEngine(
                sizes,
                setup.policy,
                trace.block_size,
                is_timed(trace, setup.sizes),
                self._count,
                self._foresights[number % records] if with_bound else None,
                setup.tenant_share,
            )
            for number in range(setup.engines)
        ]

    def run(self, advance: Callable[[int], object]) -> Result:
        engines = self._engines
        trace = self._trace
        takes_time = is_timed(trace, self._setup.sizes)
        router = _BestMatch(engines, trace.block_size, takes_time)
        arrivals = Arrivals(trace.requests, waits_for_answers=takes_time)
        for turn in range(len(trace.requests)):
            self._finish_before_next(arrivals)
            now = arrivals.next_time
            number = arrivals.take()
            job = Job.of(number, trace.requests[number], now)
            if self._setup.routing == "best-match":
                router.route(job).submit(job)
            else:
                engines[turn % len(engines)].submit(job)
            advance(1)
        self._finish_before_next(arrivals)
        return self._result()

    def _finish_before_next(self, arrivals: Arrivals) -> None:
        """End the requests that are over by the next arrival.

        An end can schedule a conversation's next turn, so that time is read again after each.
        """
        while busy := [engine for engine in self._engines if engine.requests]:
            first = min(busy, key=lambda engine: engine.next_end)
            time = first.next_end
            if time > arrivals.next_time:
                return
            arrivals.note_end(first.finish_next().number, time)

    def _count(self, start: Start) -> None:
        job, time, held = start
        in_bucket = self._bucket.serve(job, time) if self._bucket else 0
        if job.number < self._warm_up:
            return
        if self._setup.routing == "pool":
            peers = (peer.tiers_of(job.keys) for peer in self._engines)
            held = _with_a_peer(held, peers, self._trace.block_size)
        if in_bucket:
            held = [
                own or remote
                for own, remote in zip_longest(held, [_REMOTE] * in_bucket, fillvalue=0)
            ]
        hit = _prefix(held)
        self._hits.update(tiers & -tiers for tiers in hit)  # The lowest bit is the fastest tier.
        tenant = self._tenants[job.request.tenant]
        tenant.requests += 1
        tenant.input_tokens += job.request.input_tokens
        tenant.hit_tokens += len(hit) * self._trace.block_size
        self._waits.append(time - job.arrived)

    def _result(self) -> Result:
        trace = self._trace
        setup = self._setup
        size = trace.block_size
        waits = None
        if is_timed(trace, setup.sizes):
            waits = Waits(float(np.mean(self._waits)), float(np.percentile(self._waits, 99)))
        bound = None
        if self._foresights:
            capacity = (setup.sizes.host + setup.sizes.disk) * setup.engines + setup.sizes.remote
            share = capacity // len(self._foresights)
            most_hits = sum(foresight.most_hits(share) for foresight in self._foresights)
            bound = most_hits * size / trace.input_tokens
        return Result(
            sum(request.input_tokens for request in trace.requests[self._warm_up :]),
            {name: self._hits[bit] * size for bit, name in _TIER_NAMES.items()},
            sum(engine.ledger.disk.commits for engine in self._engines) * size,
            waits,
            bound,
            dict(self._tenants),
        )


def replay(
    trace: Trace,
    setup: Setup,
    warm_up: int = 0,
    advance: Callable[[int], object] = lambda _: None,
    with_bound: bool = False,
) -> Result:
    """Serve the requests. The hits and waits of the first `warm_up` of them are not counted."""
    return _Replay(trace, setup, warm_up, with_bound).run(advance)


def _prefix(held: list[int]) -> list[int]:
    """The blocks' tiers, up to the first block that is in none."""
    return held[: held.index(0)] if 0 in held else held


def _with_a_peer(held: list[int], peers: Iterable[list[int]], block_size: int) -> list[int]:
    """The tiers of each block of the hit, once the best peer has extended it.

    `held` has the tier bits of a prompt's blocks on its own engine, and `peers` has such a list for
    each engine. A peer counts only if it adds at least `LEAST_TOKENS` to the hit.
    """
    own = _prefix(held)
    best = own
    for theirs in peers:
        added = []
        for ours, lent in zip_longest(held[len(own) :], theirs[len(own) :], fillvalue=0):
            if not ours and not lent:
                break
            added.append(ours or _PEER)
        if len(added) * block_size >= LEAST_TOKENS and len(own) + len(added) > len(best):
            best = own + added
    return best
