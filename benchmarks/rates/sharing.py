"""Engines on one large store: reading another's shard, a purge, and a smaller `disk_size`."""

import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from benchmarks.restart import fill
from kvtier.tiering._board.notes import Purge
from kvtier.tiering._ledger.origins import tenant_of
from kvtier.tiering._runtime.receipts import problems_in
from kvtier.tiering._scheduler import manager
from kvtier.tiering._scheduler.command_client import CommandClient
from tests.stores import eventually

from .background import TimedLock
from .engine import Engine, disk, prompt


def neighbours(block, folder, scale):
    """A shard of 200,000 blocks and one of 2 million: read by another engine, purged and shrunk."""
    for blocks in (200_000 * scale, 2_000_000 * scale):
        root = folder / str(blocks)
        settings = disk(root, 0, disk_size=blocks * (5000 + 8 * block))
        with Engine(block, 8192, 8192, settings) as empty:
            assert empty.cache.manager.wait_until_open(60)
        fill(root, blocks)
        yield from (f"{blocks:,} blocks, {line}" for line in _life(block, settings, blocks))


@contextmanager
def _timed(block, settings):
    lock = TimedLock()
    with mock.patch.object(manager, "threading", SimpleNamespace(RLock=lambda: lock)):
        engine = Engine(block, 8192, 8192, settings)
    with engine:
        lock.longest = 0.0
        yield engine.cache, lock


def _watch(lock, until):
    began = time.monotonic()
    waits = lock.watch(until)
    return f"{time.monotonic() - began:.1f} s; {waits}"


def _life(block, settings, blocks):
    with Engine(block, 8192, 8192, settings) as writer:
        assert writer.cache.manager.wait_until_open(600)
        with _timed(block, settings) as (cache, lock):
            mirrors = cache.disk.neighbours.mirrors
            delays = []
            yield f"another's shard: {_watch(lock, lambda: cache.disk.state == 'ready')}"
            assert mirrors.blocks == blocks
            for number in range(10):
                wanted = mirrors.blocks + 4096 // block
                began = time.monotonic()
                writer.serve([prompt(number, 4096 + 1)])
                eventually(lambda: mirrors.blocks == wanted)  # noqa: B023
                delays.append(time.monotonic() - began)
            yield f"another's new blocks: known after {max(delays):.1f} s at most"
    with _timed(block, settings) as (cache, lock):
        assert cache.manager.wait_until_open(600)
        lock.longest = 0.0
        purge = CommandClient(cache.manager).purge(Purge.new(tenant_of("a salt"), time.time()), 600)
        yield f"a purge: {_watch(lock, purge.done)}"
        assert problems_in(purge.result()) is None
    with _timed(block, settings | {"disk_size": settings["disk_size"] // 3}) as (cache, lock):
        yield f"opening at a third of the size: {_watch(lock, lambda: cache.disk.state == 'ready')}"
        assert blocks // 4 < cache.ledger.disk.slots.used < blocks // 2
