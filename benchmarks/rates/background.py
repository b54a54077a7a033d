"""Work beside the engine: opening a large store, writing under overload, and the flushers."""

import ctypes
import re
import threading
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from benchmarks.restart import fill
from kvtier.cli._bench.timing import race
from kvtier.tiering._disk import lifecycle
from kvtier.tiering._scheduler import manager
from tests.stores import eventually

from .drive import real_batches, slowed
from .engine import H100, Engine, disk, prompt
from .loads import run_for


class TimedLock:
    """The manager's lock, which notes the most CPU time that another thread has held it for."""

    def __init__(self):
        self.longest = 0.0
        self._depth = 0
        self._lock = threading.RLock()

    def __enter__(self):
        self._lock.acquire()
        self._depth += 1
        if self._depth == 1:
            self._since = time.thread_time()

    def __exit__(self, *_):
        self._depth -= 1
        if not self._depth and threading.current_thread() is not threading.main_thread():
            self.longest = max(self.longest, time.thread_time() - self._since)
        self._lock.release()

    def watch(self, until):
        """Wake often, as an engine does. The waits are for the interpreter and this lock both."""
        waits = [0.0]
        while not until():
            due = time.monotonic() + 0.01
            others = time.process_time()
            time.sleep(0.01)
            with self:
                waits.append(min(time.monotonic() - due, time.process_time() - others))
        held = self.longest
        self.longest = 0.0
        usual, longest = np.percentile(waits, (99, 100)) * 1e3
        return (
            f"the lock is held for {held * 1e3:.1f} ms at most; 99% of waits are under"
            f" {usual:.1f} ms, and the longest is {longest:.1f}"
        )


def _memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def large_store(block, folder, scale):
    """A store of 200,000 blocks and one of 2 million: opened, at its write limit, and set aside."""
    for blocks in (200_000 * scale, 2_000_000 * scale):
        root = folder / str(blocks)
        lock = TimedLock()
        host = blocks // 16 * block
        settings = disk(root, 0, disk_size=blocks * (5000 + 8 * block), disk_write_limit="1MiB")
        with Engine(block, 8192, 8192, settings) as empty:
            assert empty.cache.manager.wait_until_open(60)
        fill(root, blocks)
        with (
            mock.patch.object(manager, "threading", SimpleNamespace(RLock=lambda: lock)),  # noqa: B023
            mock.patch.object(lifecycle, "FIRST_PAUSE", 3600),
            mock.patch.object(lifecycle.DiskLifecycle, "_reopen"),  # Not before it is measured.
        ):
            engine = Engine(block, 1 << 16, host, settings)
        with engine:
            yield from (f"{blocks:,} blocks, {line}" for line in _life(engine, lock, blocks))


def _life(engine, lock, blocks):
    cache = engine.cache
    slots = engine.cache.ledger.disk.slots
    eventually(lambda: cache.ledger.host.slots.limit == cache.workers.host.slots)
    ctypes.CDLL(None).malloc_trim(0)  # Or what earlier parts have freed would count as a gain.
    Path("/proc/self/clear_refs").write_text("5")
    before = _memory("VmRSS")
    began = time.monotonic()
    lock.longest = 0.0
    cache.arrange(cache.disk._reopen, "opening", 0)
    yield f"opening: {lock.watch(lambda: cache.disk.state == 'ready')}"
    assert slots.used == blocks
    peak, kept = ((_memory(field) - before) / blocks for field in ("VmHWM", "VmRSS"))
    rate = blocks / (time.monotonic() - began)
    yield f"opening: {rate:,.0f} a second, {peak:.0f} bytes each at the peak and {kept:.0f} kept"
    for number in range(blocks // 8 * engine.block // 8192):
        engine.serve([prompt(number, 8192)])
    until = time.monotonic() + 3
    yield f"write limit: {lock.watch(lambda: time.monotonic() > until)}"
    cache.arrange(cache.disk.set_aside, "disk_error", "for the benchmark")
    yield f"set aside: {lock.watch(lambda: not slots.used)}"


def overload(block, folder, scale):
    """The tokens that hit after a restart, when the drive wrote 70% of what was prefilled."""
    prompts = [prompt(number, 4096 + 9) for number in range(150 * scale)]
    gap = 1.25 * 4096 / H100.tokens_a_second
    for groups in (("full",), ("full", "window"), ("full", "recurrent")):
        settings = disk(folder / groups[-1], 3 * 4096 * len(prompts) // block)
        start = partial(Engine, block, 1 << 15, 1 << 15, settings, groups=groups)
        with slowed(block) as drive, start(H100) as engine:
            engine.serve([prompt("first", 4096 + 9)], outputs=4)
            assert engine.cache.flush(60)
            drive.writes = 0.7 * engine.totals["flushed_blocks:thread"] * block / gap
            due = time.monotonic()
            for tokens in prompts:
                engine.submit(engine.request(tokens, 4))
                run_for(engine, (due := due + gap) - time.monotonic())
        with start() as engine:
            assert engine.cache.manager.wait_until_open(60)
            with mock.patch.object(engine.cache.writer, "_dispatch"):
                engine.serve(prompts)
            share = engine.totals["hit_tokens:disk"] / engine.totals["lookup_tokens:"]
        yield f"{' and '.join(groups)}: {share:.0%} of tokens hit"


def flushers(block, folder, scale):
    """The CPU time of the engine's process for each block that is written from the host tier."""
    blocks = 20_000 * scale
    rates = {"thread": [], "ray": []}
    with ExitStack() as stack:
        stack.enter_context(real_batches(16))
        ways = {}
        for flush in rates:
            settings = disk(folder / flush, 2 * blocks, flush=flush)
            engine = Engine(block, (blocks + 64) * block, 2 * blocks * block, settings)
            stack.enter_context(engine).serve(
                [prompt(n, 100 * block) for n in range(blocks // 100)]
            )
            engine.forget()
            ways[flush] = partial(_write_all, engine, flush, blocks, rates[flush])
        eventually(lambda: engine.cache.manager.report().levels["flushers:ray"], 300)
        yield from race("a block", "µs", ways, 5)
        for flush, each in rates.items():
            yield f"{flush}: {sorted(each)[len(each) // 2]:,.0f} blocks a second"


def _write_all(engine, flush, blocks, rates):
    before = engine.totals
    began = time.monotonic()
    used = time.process_time()
    engine.cache.arrange(engine.cache.disk.wipe)
    while not engine.cache.writer.idle:
        time.sleep(0.02)
    rates.append(blocks / (time.monotonic() - began))
    assert (engine.totals - before)[f"flushed_blocks:{flush}"] == blocks
    return (time.process_time() - used) / blocks * 1e6
