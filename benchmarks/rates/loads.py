"""Loads from a drive of a set speed: fairness, deadlines, reading ahead, and computing instead."""

import random
import statistics
import time
from collections import Counter
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import islice
from unittest import mock

import numpy as np

from kvtier.cli._bench.timing import race

from .drive import slowed
from .engine import H100, Engine, disk, prompt


def warm_engine(block, folder, prompts, device, host):
    """It has these prompts only on disk, and has computed one of its own."""
    tokens = sum(map(len, prompts))
    settings = disk(folder, 2 * tokens // block + 4096)
    with Engine(block, max(device, tokens + 8192), host, settings) as first:
        first.serve(prompts)
        assert first.cache.flush(600)
    engine = Engine(block, device, host, settings, H100)
    assert engine.cache.manager.wait_until_open(600, with_all_memory=True)
    engine.serve([prompt("warm", 4096)])
    return engine


def run_for(engine, seconds):
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:
        engine.step() if engine.busy else time.sleep(left)


def fairness(block, folder, scale):
    """The first token of a 1k-token disk hit, alone and just behind one of 128k."""
    long = prompt("long", scale * (1 << 17) + 9)
    short = prompt("short", 1024 + 9)
    with (
        slowed(block) as drive,
        warm_engine(block, folder, [long, short], len(long) * 5 // 4, 1 << 16) as engine,
    ):
        drive.reads = 24_000

        def first_token(behind):
            engine.forget(host=True)
            before = engine.totals
            if behind:
                engine.submit(engine.request(long))
                run_for(engine, 0.05)
            (seconds,) = engine.serve([short])
            moved = engine.totals - before
            assert moved["hit_tokens:disk"] == 1024 + behind * (len(long) - 9), moved
            return seconds * 1e3

        ways = {"alone": partial(first_token, False), "behind": partial(first_token, True)}
        yield from race("a 1k-token hit", "ms", ways, 3)


def long_load(block, folder, scale):
    """A healthy load of 1.25 million tokens that needs 65 s."""
    tokens = prompt(0, 1_280_000 + 9)
    with (
        slowed(block) as drive,
        warm_engine(block, folder, [tokens], len(tokens) + 8192, 1 << 16) as engine,
    ):
        drive.reads = len(tokens) / 65
        (seconds,) = engine.serve([tokens])
        faults = sum(n for series, n in engine.totals.items() if series.startswith("faults"))
        yield (
            f"first token after {seconds:.1f} s, {engine.totals['hit_tokens:disk']:,} tokens from"
            f" disk, {drive.blocks_read * block:,} read, {faults} faults"
        )


def read_ahead(block, folder, scale):
    """Hits of 2k tokens that wait for room on the device, from disk and from the host tier."""
    prompts = [prompt(number, 2048 + 9) for number in range(128 * scale)]
    device = 72_000
    host = 1 << 19
    chance = random.Random(0)
    with ExitStack() as stack:
        drive = stack.enter_context(slowed(block))
        on_disk = stack.enter_context(warm_engine(block, folder, prompts, device, host))
        on_host = stack.enter_context(Engine(block, device, host * scale, {}))
        on_host.serve(prompts)
        on_host.gpu = H100
        drive.reads = 64_000

        def first_token(engine, aborts=0.0, ahead=True):
            engine.forget(host=engine is on_disk)
            before = engine.totals
            drive.blocks_read = 0
            for _ in range(32):  # They fill the device.
                engine.submit(engine.request(prompt(chance.random(), 2048), 128))
            run_for(engine, 2)
            reader = engine.cache.loads.read_ahead
            with nullcontext() if ahead else mock.patch.object(reader, "add"):
                names = [engine.submit(engine.request(tokens, 128)) for tokens in prompts]
            leaving = [name for name in names if chance.random() < aborts]
            while engine.busy:
                engine.step()
                # The worst time to leave is just before one's turn.
                for request in islice(engine.scheduler.waiting, 4) if leaving else ():
                    if request.request_id in leaving:
                        engine.abort(request.request_id)
                        break
            moved = engine.totals - before
            served = moved["hits:disk"] + moved["hits:cpu"] + moved["misses:too_slow"]
            assert aborts or served >= len(names), moved
            if engine is on_disk and not aborts:
                refused[ahead] += moved["misses:too_slow"]
            read.append(drive.blocks_read * block / max(moved["hit_tokens:disk"], 1))
            return statistics.mean(filter(None, map(engine.first_token.get, names)))

        read = []
        refused = Counter()
        ways = {
            "host": partial(first_token, on_host),
            "disk": partial(first_token, on_disk),
            "disk, not read ahead": partial(first_token, on_disk, ahead=False),
        }
        yield from race("the mean first token", "s", ways, 2)
        yield f"bytes read over bytes used: at most {max(read):.2f}"
        yield f"loads refused: {refused[True]}, and {refused[False]} when not read ahead"
        for _ in range(4):
            first_token(on_disk, aborts=0.5)
        rounds = ", ".join(f"{each:.2f}" for each in read[-4:])
        yield f"the same in four more rounds, in which half of the clients abort: {rounds}"


def slow_drive(block, folder, scale):
    """First tokens of disk hits of 1k to 8k tokens, from a drive at a tenth of prefill's speed."""
    chance = random.Random(0)
    prompts = [prompt(n, (1024 << chance.randrange(4)) + 9) for n in range(200 * scale)]
    gaps = [chance.expovariate(4) for _ in prompts]  # They keep the GPU about half busy.

    def first_tokens(engine):
        requests = [engine.request(each, 8) for each in prompts]
        names = []
        due = time.monotonic()
        for request, gap in zip(requests, gaps, strict=True):
            run_for(engine, (due := due + gap) - time.monotonic())
            names.append(name := engine.submit(request))
            engine.arrived[name] = due
        engine.drain()
        return np.percentile([engine.first_token[name] for name in names], (50, 99)) * 1e3

    with Engine(block, 1 << 18, gpu=H100) as engine:
        plain = first_tokens(engine)
    with slowed(block) as drive, warm_engine(block, folder, prompts, 1 << 18, 1 << 17) as engine:
        drive.reads = H100.tokens_a_second / 10
        ours = first_tokens(engine)
        for name, mine, theirs in zip(("median", "99th percentile"), ours, plain, strict=True):
            yield f"{name}: {mine:.0f} ms, against {theirs:.0f} without, ratio {mine / theirs:.2f}"
        yield f"{engine.totals['misses:too_slow']} of {len(prompts)} loads refused"
