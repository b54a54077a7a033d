"""Replays a trace on simulated engines, or on a cache that knows the future, and counts hits."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from heapq import heappop, heappush
from itertools import repeat, takewhile, zip_longest
from typing import NamedTuple

import numpy as np

from ...events._groups import Group
from ...events._scoring import Match, choose, score
from ...tiering._ledger.ledger import Ledger
from ...tiering._ledger.residency import Residency
from ...tiering._ledger.shape import Shape
from ...tiering._ledger.table import DISK, GPU, HOST
from ...tiering._peer.source import LEAST_TOKENS
from ...tiering._policy.registry import DEFAULT_POLICY, POLICIES
from .trace import Request, Trace

ROUTINGS = ("round-robin", "best-match", "pool")

# The load model: a request holds one of an engine's slots while it generates, and never queues.
_SLOTS = 32
_TOKENS_PER_SECOND = 50

_PEER = 32  # A bit that the ledger's tiers do not use.
_TIER_NAMES = {GPU: "device", HOST: "host", DISK: "disk", _PEER: "peer"}


class Sizes(NamedTuple):
    """One engine's tiers, in blocks."""

    device: int = 0
    host: int = 0
    disk: int = 0


class Setup(NamedTuple):
    sizes: Sizes
    policy: str = DEFAULT_POLICY
    engines: int = 1
    routing: str = ROUTINGS[0]


class Result(NamedTuple):
    input_tokens: int
    hit_tokens: dict[str, int]  # By the fastest tier that had each block.
    disk_written_tokens: int

    @property
    def hit_rate(self) -> float:
        return sum(self.hit_tokens.values()) / self.input_tokens


class Prompt(NamedTuple):
    """A request as the ledger reads it. Every block has the same tokens."""

    chain: Sequence[bytes]
    prompt_tokens: int
    block_tokens: bytes = b""

    def keys(self, group: int) -> Sequence[bytes]:
        return self.chain

    def tokens(self, group: int, start: int, end: int) -> Iterable[bytes]:
        return repeat(self.block_tokens, end - start)

    def extras(self, group: int, start: int, end: int) -> None:
        return None


class SimulatedEngine:
    """The real ledger and policy behind an LRU GPU cache. It holds no KV, and copies at once."""

    def __init__(self, sizes: Sizes, policy: str, block_size: int) -> None:
        shape = Shape([Group("full", block_size)], block_size)
        blocks = max(sum(sizes), 1)
        self.ledger = Ledger(shape, blocks, POLICIES[policy](blocks), lambda: self._now)
        self.ledger.host.slots.limit = sizes.host
        self.ledger.disk.slots.limit = sizes.disk
        self._now = 0.0
        self._gpu: OrderedDict[int, None] = OrderedDict()
        self._gpu_size = sizes.device

    def tiers_of(self, keys: list[bytes]) -> list[int]:
        """The tiers that hold each block, as bits, up to the first unknown block."""
        return self.ledger.where.tiers_of(self.ledger.blocks.known(keys))

    def serve(self, request: Request, keys: list[bytes], now: float) -> int:
        """Serve a request at once, and give the number of blocks written to disk."""
        self._now = now
        ledger = self.ledger
        gpu = self._gpu
        tracked = ledger.begin(Prompt(keys, request.input_tokens))
        rows = ledger.extend(tracked, 0, len(keys))
        ledger.enter_device([row for row in rows if row not in gpu])
        # As in an engine, the disk is written before the policy knows how the request ends.
        written = store(ledger.disk, rows)
        ledger.end(tracked, request.output_tokens)
        # vLLM frees a chain from its end, so that is evicted first.
        for row in reversed(rows):
            gpu[row] = None
            gpu.move_to_end(row)
        leaving = [gpu.popitem(last=False)[0] for _ in range(len(gpu) - self._gpu_size)]
        ledger.host.expect(set(leaving))
        store(ledger.host, leaving[::-1])
        ledger.leave_device(leaving)
        ledger.host.expect(set())
        return written


def store(tier: Residency, rows: list[int]) -> int:
    """Store blocks with no copy to wait for. Returns how many the tier took."""
    placed = tier.reserve(rows) if tier.slots.limit else []
    tier.commit(placed)
    tier.unpin(placed)
    return len(placed)


class _BestMatch:
    """A router that scores as `EnginePool` does, and knows when each running request ends."""

    def __init__(self, engines: list[SimulatedEngine], block_size: int) -> None:
        self._ends: dict[SimulatedEngine, list[float]] = {engine: [] for engine in engines}
        self._block_size = block_size

    def route(self, request: Request, keys: list[bytes], now: float) -> SimulatedEngine:
        scores = []
        for engine, ends in self._ends.items():
            while ends and ends[0] <= now:
                heappop(ends)
            match = self._match(engine.tiers_of(keys))
            scores.append(score(match, request.input_tokens, len(ends) / _SLOTS))
        engine = list(self._ends)[choose(scores)]
        # The most recently chosen engine goes last, so that it loses the next tie.
        ends = self._ends.pop(engine)
        self._ends[engine] = ends
        heappush(ends, now + request.output_tokens / _TOKENS_PER_SECOND)
        return engine

    def _match(self, held: list[int]) -> Match:
        def tokens_in(tiers: int) -> int:
            prefix = takewhile(tiers.__and__, held)
            return sum(1 for _ in prefix) * self._block_size

        gpu = tokens_in(GPU)
        cpu = tokens_in(GPU | HOST)
        disk = tokens_in(GPU | HOST | DISK)
        return Match(gpu, cpu - gpu, disk - cpu)


def replay(
    trace: Trace, setup: Setup, warm_up: int = 0, advance: Callable[[int], object] = lambda _: None
) -> Result:
    """Serve the requests in order. The first `warm_up` of them are not counted."""
    # Room beyond the whole trace would change nothing, but would cost the ledger address space.
    sizes = Sizes(*(min(size, trace.blocks) for size in setup.sizes))
    size = trace.block_size
    engines = [SimulatedEngine(sizes, setup.policy, size) for _ in range(setup.engines)]
    router = _BestMatch(engines, size)
    hits = Counter[int]()
    now = 0.0
    written = 0
    for number, request in enumerate(trace.requests):
        now = max(now, request.time)
        keys = request.keys()
        if setup.routing == "best-match":
            engine = router.route(request, keys, now)
        else:
            engine = engines[number % len(engines)]
        held = engine.tiers_of(keys)
        if setup.routing == "pool":
            held = _with_a_peer(held, (peer.tiers_of(keys) for peer in engines), size)
        writes = engine.serve(request, keys, now)
        if number >= warm_up:
            # The lowest bit is the fastest tier.
            hits.update(tiers & -tiers for tiers in _prefix(held))
            written += writes
        advance(1)
    return Result(
        sum(request.input_tokens for request in trace.requests[warm_up:]),
        {name: hits[bit] * size for bit, name in _TIER_NAMES.items()},
        written * size,
    )


def _prefix(held: list[int]) -> list[int]:
    """The blocks' tiers, up to the first block that is in none."""
    return held[: held.index(0)] if 0 in held else held


def _with_a_peer(held: list[int], peers: Iterable[list[int]], block_size: int) -> list[int]:
    """The blocks' tiers with those of the peer that makes the hit longest, if it adds enough."""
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


def clairvoyant_hit_rate(trace: Trace, capacity: int) -> float:
    """Belady's rule, which no policy can beat: keep the `capacity` blocks needed soonest."""
    # Blocks are numbered by their position in the whole trace, so a block is always needed sooner
    # than those after it in a chain, and whatever is kept is an unbroken prefix.
    hashes = np.concatenate([request.hashes for request in trace.requests])
    order = np.argsort(hashes, kind="stable")
    again = hashes[order[1:]] == hashes[order[:-1]]
    next_use = np.zeros(len(hashes), np.int64)  # For each position; 0 if there is none.
    next_use[order[:-1][again]] = order[1:][again]
    kept: set[int] = set()  # The next use of each cached block.
    latest: list[int] = []  # Those as a max-heap. Stale entries are in the past, so never on top.
    hits = 0
    start = 0
    for request in trace.requests:
        end = start + len(request.hashes)
        for position in range(start, end):
            if position in kept:
                kept.remove(position)
                hits += 1
            needed = next_use.item(position)
            if needed:
                kept.add(needed)
                heappush(latest, -needed)
        while len(kept) > capacity:
            kept.remove(-heappop(latest))
        start = end
    return hits * trace.block_size / trace.input_tokens
