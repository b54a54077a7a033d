"""The ledger's time and memory for each block, against vLLM's CPU offloading manager."""

import gc
import itertools
import os
import random
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from ...events._groups import Group, longest_hit
from ...tiering._keys import KEY_BYTES
from ...tiering._ledger.ledger import Ledger
from ...tiering._ledger.shape import Shape
from ...tiering._ledger.table import HOST
from ...tiering._policy.base import Answer
from ...tiering._policy.registry import DEFAULT_POLICY, POLICIES
from .._simulate.engine import Prompt, store
from .timing import Figure, race, single_figure

_SMALL_BLOCKS = 100_000
_BLOCK_TOKENS = 64
_TURN_BLOCKS = 64
_TURNS = 3
_CHATS = 50
_REQUESTS = 600
_OUTPUT_TOKENS = 100
_TOKENS = bytes(4 * _BLOCK_TOKENS)

Serve = Callable[[Sequence[bytes]], int]
"""Serves one request, given the keys of its blocks, and returns how many of them hit."""


def _ledger(blocks: int, policy: str) -> Serve:
    """Make a ledger with a host tier of `blocks`, and drive it as an engine would."""
    shape = Shape([Group("full", _BLOCK_TOKENS)], _BLOCK_TOKENS)
    ledger = Ledger(shape, blocks, POLICIES[policy](blocks), time.time)
    host = ledger.host
    host.slots.limit = blocks

    def serve(keys: Sequence[bytes]) -> int:
        length = len(keys) * _BLOCK_TOKENS
        rows = ledger.blocks.known(keys)
        held = [ledger.where.coverage(rows, HOST)]
        found = longest_hit(shape.groups, held, length, _BLOCK_TOKENS) // _BLOCK_TOKENS
        host.pin(rows[:found])
        tracked = ledger.begin(Prompt(keys, length, _TOKENS))
        host.unpin(rows[:found])
        store(host, ledger.extend(tracked, 0, len(keys))[found:])
        ledger.end(tracked, Answer(_OUTPUT_TOKENS))
        return found

    return serve


def _traffic() -> Iterator[list[bytes]]:
    """Yield the prompts of chats whose three turns each add 64 blocks, so half of all hit."""
    rng = random.Random(0)
    chats: list[list[bytes]] = [[] for _ in range(_CHATS)]
    for number in itertools.cycle(range(_CHATS)):
        if len(chats[number]) == _TURNS * _TURN_BLOCKS:
            chats[number] = []
        # A key is a hash of 32 bytes, followed by the cache group's number (0) in 4 bytes.
        chats[number] += [rng.randbytes(32) + bytes(4) for _ in range(_TURN_BLOCKS)]
        # Python caches `hash()` in each bytes object. An engine makes new key objects for each
        # request, so the benchmark must too. `bytes(key)` would return the same object, whereas
        # going through a memoryview makes a copy.
        yield [bytes(memoryview(key)[:KEY_BYTES]) for key in chats[number]]


class _FullCache:
    """A cache under test and its traffic. It starts full, so that each store evicts."""

    def __init__(self, serve: Serve, blocks: int) -> None:
        self._serve = serve
        self._traffic = _traffic()
        self.longest_seconds = 0.0
        for _ in range(blocks * 11 // 10 // _TURN_BLOCKS):
            self._time(next(self._traffic))

    def microseconds_a_block(self) -> float:
        requests = list(itertools.islice(self._traffic, _REQUESTS))
        return sum(map(self._time, requests)) / sum(map(len, requests)) * 1e6

    def _time(self, keys: list[bytes]) -> float:
        started = time.thread_time()
        self._serve(keys)
        took = time.thread_time() - started
        self.longest_seconds = max(self.longest_seconds, took)
        return took


def _resident_bytes() -> int:
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return resident_pages * os.sysconf("SC_PAGE_SIZE")


def measure(blocks: int, rounds: int, with_vllm: bool) -> Iterator[Figure]:
    """Compare the policies on a small cache, and then the default one on a cache of `blocks`."""
    builders: dict[str, Callable[[], Serve]] = {}
    if with_vllm:
        from .baselines import cpu_manager

        builders["vLLM's CPUOffloadingManager"] = partial(cpu_manager, _SMALL_BLOCKS)
    for policy in POLICIES:
        builders[f"kvtier, {policy}"] = partial(_ledger, _SMALL_BLOCKS, policy)
    gc.collect()
    gc.freeze()  # vLLM does this after start-up.
    caches = {name: _FullCache(build(), _SMALL_BLOCKS) for name, build in builders.items()}
    contenders = {name: cache.microseconds_a_block for name, cache in caches.items()}
    yield from race("Lookup, store and eviction", "µs a block", contenders, rounds)
    yield from _measure_large(blocks, caches[f"kvtier, {DEFAULT_POLICY}"], rounds)


def _measure_large(blocks: int, small: _FullCache, rounds: int) -> Iterator[Figure]:
    before = _resident_bytes()
    large = _FullCache(_ledger(blocks, DEFAULT_POLICY), blocks)
    bytes_a_block = (_resident_bytes() - before) / blocks - len(_TOKENS)
    name = f"{blocks:,} blocks, full"
    contenders = {
        f"{_SMALL_BLOCKS:,} blocks": small.microseconds_a_block,
        name: large.microseconds_a_block,
    }
    yield from race("The ledger by size", "µs a block", contenders, rounds)
    yield single_figure("Ledger memory besides tokens", name, "bytes a block", bytes_a_block)
    longest_ms = large.longest_seconds * 1e3
    yield single_figure("Longest request, filling included", name, "ms", longest_ms)
