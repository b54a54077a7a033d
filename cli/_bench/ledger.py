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
from ...tiering._policy.registry import DEFAULT_POLICY, POLICIES
from .._simulate.replay import Prompt, store
from .timing import Figure, race

_SMALL_BLOCKS = 100_000
_BLOCK_TOKENS = 64
_TURN_BLOCKS = 64
_TURNS = 3
_CHATS = 50
_REQUESTS = 600
_TOKENS = bytes(4 * _BLOCK_TOKENS)

Serve = Callable[[Sequence[bytes]], int]


def _ledger(blocks: int, policy: str) -> Serve:
    shape = Shape([Group("full", _BLOCK_TOKENS)], _BLOCK_TOKENS)
    ledger = Ledger(shape, blocks, POLICIES[policy](blocks), time.time)
    host = ledger.host
    tiers = ledger.states.tiers
    host.slots.limit = blocks

    def serve(keys: Sequence[bytes]) -> int:
        length = len(keys) * _BLOCK_TOKENS
        rows = ledger.blocks.known(keys)
        held = [[tiers[row] for row in rows]]
        found = longest_hit(shape.groups, held, length, _BLOCK_TOKENS) // _BLOCK_TOKENS
        host.pin(rows[:found])
        tracked = ledger.begin(Prompt(keys, length, _TOKENS))
        host.unpin(rows[:found])
        store(host, ledger.extend(tracked, 0, len(keys))[found:])
        ledger.end(tracked, 100)
        return found

    return serve


def _traffic() -> Iterator[list[bytes]]:
    """Conversations of three turns, each of which adds 64 blocks, so half of all blocks hit."""
    rng = random.Random(0)
    chats: list[list[bytes]] = [[] for _ in range(_CHATS)]
    for number in itertools.cycle(range(_CHATS)):
        earlier = chats[number] if len(chats[number]) < _TURNS * _TURN_BLOCKS else []
        chats[number] = earlier + [rng.randbytes(32) + bytes(4) for _ in range(_TURN_BLOCKS)]
        # Copy the keys: as in an engine, Python must not have their hashes cached.
        yield [bytes(memoryview(key)[:KEY_BYTES]) for key in chats[number]]


class _FullCache:
    """A cache under test and its traffic. It starts full, so that each store evicts."""

    def __init__(self, serve: Serve, blocks: int) -> None:
        self._serve = serve
        self._traffic = _traffic()
        self.longest = 0.0
        for _ in range(blocks * 11 // 10 // _TURN_BLOCKS):
            self._time(next(self._traffic))

    def microseconds_a_block(self) -> float:
        requests = list(itertools.islice(self._traffic, _REQUESTS))
        return sum(map(self._time, requests)) / sum(map(len, requests)) * 1e6

    def _time(self, keys: list[bytes]) -> float:
        started = time.thread_time()
        self._serve(keys)
        took = time.thread_time() - started
        self.longest = max(self.longest, took)
        return took


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def measure(blocks: int, rounds: int, with_vllm: bool) -> Iterator[Figure]:
    ways: dict[str, Callable[[], Serve]] = {}
    if with_vllm:
        from .baselines import cpu_manager

        ways["vLLM's CPUOffloadingManager"] = partial(cpu_manager, _SMALL_BLOCKS)
    ways |= {f"kvtier, {policy}": partial(_ledger, _SMALL_BLOCKS, policy) for policy in POLICIES}
    gc.collect()
    gc.freeze()  # As vLLM does after start-up.
    filled = {name: _FullCache(way(), _SMALL_BLOCKS) for name, way in ways.items()}
    contenders = {name: each.microseconds_a_block for name, each in filled.items()}
    yield from race("Lookup, store and eviction", "µs a block", contenders, rounds)

    small = filled[f"kvtier, {DEFAULT_POLICY}"]
    before = _resident_bytes()
    large = _FullCache(_ledger(blocks, DEFAULT_POLICY), blocks)
    size = (_resident_bytes() - before) / blocks - len(_TOKENS)
    contenders = {f"{_SMALL_BLOCKS:,} blocks": small.microseconds_a_block}
    contenders[who := f"{blocks:,} blocks, full"] = large.microseconds_a_block
    yield from race("The ledger by size", "µs a block", contenders, rounds)
    yield Figure("Ledger memory besides tokens", who, "bytes a block", size, size, size, 1.0)
    longest = large.longest * 1e3
    yield Figure("Longest request, filling included", who, "ms", longest, longest, longest, 1.0)
