"""The hit rate of a cache that knows the future (Belady's rule), which no policy can pass."""

from heapq import heappop, heappush

import numpy as np

from .trace import Trace


def clairvoyant_hit_rate(trace: Trace, capacity: int) -> float:
    """After each request, keep the `capacity` blocks that are needed soonest."""
    # Blocks are numbered by their place in the whole trace, so a block is always needed sooner
    # than those after it in a chain, and whatever is kept is an unbroken prefix.
    following = _next_places(trace)
    kept: set[int] = set()  # Each by the place where it is next needed.
    latest: list[int] = []  # A heap of those, negated, and of places already passed.
    hits = start = 0
    for request in trace.requests:
        end = start + len(request.hashes)
        for place in range(start, end):
            if place in kept:
                kept.remove(place)
                hits += 1
            if needed := following[place]:
                kept.add(needed)
                heappush(latest, -needed)
        while len(kept) > capacity:
            kept.remove(-heappop(latest))
        start = end
    return hits * trace.block_size / trace.input_tokens


def _next_places(trace: Trace) -> memoryview:
    """For each block of each request, the place where it comes next, or 0."""
    hashes = np.concatenate([request.hashes for request in trace.requests])
    order = np.argsort(hashes, kind="stable")
    again = hashes[order[1:]] == hashes[order[:-1]]
    following = np.zeros(len(hashes), np.int64)
    following[order[:-1][again]] = order[1:][again]
    return following.data
