"""What kvtier costs the engine's thread: under deep queues, in steady work and for a huge hit."""

import itertools
import random
import statistics
import time
from contextlib import ExitStack
from functools import partial

from kvtier.cli._bench.timing import race

from .drive import real_batches
from .engine import H100, Engine, disk, prompt


def waiting(block, folder, scale):
    """The engine thread's time for each host hit, with few waiting and with ten times as many."""
    for name, tokens, few, shared in (
        ("hits of 4k tokens", 4096, 60 * scale, 0),
        ("hits of 32k tokens", 32_768, 10 * scale, 0),
        ("sharing a 32k prefix", 32_768, 26 * scale, 32_768),
    ):
        host = 12 * (few * (tokens - shared + 64) + shared)
        with Engine(block, 8 * 32_768, host, {}) as engine:
            common = prompt("shared", shared)
            prompts = [common + prompt(n, tokens - shared + 9) for n in range(10 * few)]
            engine.serve(prompts)
            ways = {
                f"{count} waiting": partial(_cost_of_a_hit, engine, prompts[:count])
                for count in (few, 10 * few)
            }
            yield from race(name, "ms each", ways, 3)


def _cost_of_a_hit(engine, prompts):
    engine.forget()
    before = engine.totals
    engine.step_costs.clear()
    *hits, miss = engine.serve([*prompts, prompt(random.random(), 100)], outputs=4)
    moved = engine.totals - before
    whole = len(prompts[0]) // engine.block * engine.block
    assert moved["hit_tokens:cpu"] + moved["hit_tokens:gpu"] == len(prompts) * whole, moved
    assert moved["hit_tokens:cpu"] and miss < max(hits), "the miss waited behind every hit"
    return sum(engine.step_costs) / len(prompts) * 1e3


class Steady:
    """Keeps requests of 1k tokens running, with answers of 256 to 512. Nothing is reused."""

    def __init__(self, engine, running):
        self.engine = engine
        self._running = running
        self._seeds = itertools.count()
        self._chance = random.Random(0)
        self.others = []  # The share of the time that other threads took, in each round.
        self.microseconds_a_step(900, pause=0.001)  # Until the tiers are full, and evict.

    def microseconds_a_step(self, steps=64, pause=H100.step_seconds):
        engine = self.engine
        engine.step_costs.clear()
        began = time.monotonic()
        others = time.process_time() - time.thread_time()
        for _ in range(steps):
            while len(engine.scheduler.requests) < self._running:
                tokens = prompt(next(self._seeds), 1024)
                engine.submit(engine.request(tokens, self._chance.randint(256, 512)))
            engine.step()
            time.sleep(pause)  # The model's turn.
        others = time.process_time() - time.thread_time() - others
        self.others.append(others / (time.monotonic() - began))
        return sum(engine.step_costs) / steps * 1e6


def steady(block, folder, scale):
    """The engine thread's time for a step, with 256 requests running and nothing reused."""
    running = 256 * scale
    device = running * 1600
    events = {"events_endpoint": f"ipc://@{folder}"}
    with ExitStack() as stack:
        stack.enter_context(real_batches(block))
        ways = {
            name: Steady(
                stack.enter_context(
                    Engine(block, device, device // 2, settings, most_requests=running)
                ),
                running,
            )
            for name, settings in (
                ("a connector that does nothing", None),
                ("kvtier, host", {}),
                ("kvtier, disk and events", disk(folder, device // block) | events),
            )
        }
        contenders = {name: way.microseconds_a_step for name, way in ways.items()}
        yield from race("a step", "µs", contenders, 15)
        for name, way in ways.items():
            yield f"other threads, {name}: {statistics.median(way.others[1:]):.1%} of a core"


def million(block, folder, scale):
    """The worst step of a hit on a million tokens, from the host tier and from the device."""
    tokens = prompt(0, scale * (1 << 20) + 9)
    other = prompt(1, len(tokens))
    size = len(tokens) + 4096
    with Engine(block, size) as plain, Engine(block, size, 3 * size, {}) as ours:

        def worst_step(engine, forget, evicting=False):
            if forget:
                engine.forget()
            if evicting:
                engine.serve([other])
            before = engine.totals
            engine.step_costs.clear()
            engine.serve([tokens], outputs=4)
            assert (engine.totals - before)["hit_tokens:cpu"] == forget * (len(tokens) - 9)
            return max(engine.step_costs) * 1e3

        plain.serve([tokens])
        ours.serve([tokens])
        ways = {
            "vLLM's own device hit": partial(worst_step, plain, False),
            "kvtier's host hit": partial(worst_step, ours, True),
            "kvtier's host hit, evicting as much": partial(worst_step, ours, True, True),
            "kvtier's device hit": partial(worst_step, ours, False),
        }
        yield from race("the worst step", "ms", ways, 3)
