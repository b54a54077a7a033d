"""kvtier, vLLM's `OffloadingConnector` and no connector, on a model of Llama 3 8B's shape.

The engines are up together if the GPU has room, and take turns. Their pools are small, so that
each evicts all the time, as a full pool does.
"""

import contextlib
import itertools
import statistics
import time
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import torch

from kvtier.tiering._config.memory import free_memory
from tests import models
from tests.engines import ServerError
from tests.offline import connector

from .clients import CLIENTS, at_once, served

OURS, THEIRS, NONE = "kvtier", "OffloadingConnector", "no connector"
BLOCK = 64
_ENGINE_BYTES = 24 << 30  # Weights, pool and activations.


class Sizes(NamedTuple):
    token_bytes: int
    pool: int  # All these are tokens.
    long: int
    short: int
    answer: int
    clients: int
    rounds: int


ON_GPU = Sizes(128 << 10, pool=40_960, long=8192, short=1024, answer=64, clients=CLIENTS, rounds=5)
ON_CPU = Sizes(1 << 10, pool=640, long=256, short=128, answer=2, clients=2, rounds=1)


def compare(run):
    sizes = run.size(ON_GPU, ON_CPU)
    host_bytes = 4 * sizes.pool * sizes.token_bytes
    model = run.size(models.llama_8b, models.llama)(run.folder / "model")
    theirs = {"cpu_bytes_to_use": host_bytes}
    connectors = {  # With one policy, both serve the same hits.
        NONE: None,
        OURS: connector(host_size=host_bytes, policy="lru"),
        THEIRS: connector(**theirs) | {"kv_connector": THEIRS},
    }
    args = ["--load-format", "dummy", "--kv-cache-memory-bytes", sizes.pool * sizes.token_bytes]
    args += ["--block-size", BLOCK, "--max-model-len", sizes.long + BLOCK]
    if run.gpu:
        total = torch.cuda.get_device_properties(0).total_memory
        # Graphs for more requests than there are clients would only slow the start.
        args += ["--max-num-seqs", 2 * CLIENTS, "--gpu-memory-utilization", 0.2]
        together = total >= 3 * _ENGINE_BYTES and free_memory()[0] > 3 * host_bytes
    else:
        del connectors[THEIRS]  # It has no copies for a CPU.
        together = True
    run.figures.update(sizes=sizes._asdict(), together=together)
    taken = run.figures["rounds"] = defaultdict(lambda: defaultdict(list))
    not_started = {}
    for names in [list(connectors)] if together else [[name] for name in connectors]:
        with contextlib.ExitStack() as stack:
            servers = {}
            for name in names:
                flag = ["--kv-transfer-config", connectors[name]] if connectors[name] else []
                servers[name] = server = run.server(model, *args, *flag).start()
                stack.callback(server.kill)
                stack.callback(lambda server=server: print(server.log()[-6000:]))
            engines = []
            for name, server in servers.items():
                try:
                    engines.append(_Engine(name, server.wait(), sizes, taken))
                except ServerError as error:  # The others' figures are still worth having.
                    not_started[name] = str(error)
            if engines:
                _measure(engines, sizes, host_bytes)
    assert not not_started, "\n".join(f"{name}: {error}" for name, error in not_started.items())
    _judge(run, taken)


def _measure(engines, sizes, host_bytes):
    def in_turns(work, rounds):
        for turn in range(rounds):
            for engine in engines[turn % len(engines) :] + engines[: turn % len(engines)]:
                work(engine)

    in_turns(partial(_Engine.warm_up, host_bytes=host_bytes), 1)
    in_turns(_Engine.one_at_a_time, min(sizes.rounds, 2))
    in_turns(_Engine.remember_shared, 1)
    in_turns(_Engine.with_reuse, min(sizes.rounds, 3))
    in_turns(_Engine.without_reuse, sizes.rounds)
    for engine in engines:
        if engine.name == OURS:  # The others have no kvtier metrics.
            assert not engine.server.metric("vllm:kvtier_faults"), "kvtier counted a fault"


def _judge(run, taken):
    medians = run.figures["medians"] = {
        what: {name: statistics.median(values) for name, values in by_name.items()}
        for what, by_name in taken.items()
    }

    def over(what, peer):
        pairs = zip(taken[what][OURS], taken[what][peer], strict=True)
        return statistics.median(ours / theirs for ours, theirs in pairs)

    what = "tokens a second, without reuse"
    run.aim(f"{what}, over {NONE}", over(what, NONE), at_least=0.99)
    for what in medians:
        if what.startswith("first token, ms, repeat") and THEIRS in medians[what]:
            run.aim(f"{what}, over {THEIRS}", over(what, THEIRS), at_most=1)
    for what, by_name in medians.items():
        for name, share in by_name.items():
            if what.startswith("share from the host") and name != NONE:
                assert (share > 0.5) == (not what.endswith(", new")), f"{name}: {what}: {share}"


class _Engine:
    """All engines get the same prompts in the same order."""

    def __init__(self, name, server, sizes, taken):
        self.name, self.server = name, server
        self._sizes, self._taken = sizes, taken
        self._seeds = itertools.count()
        self._shared = []

    def warm_up(self, host_bytes):
        self._ask(self._new(self._sizes.long))
        metric = self.server.metric
        while self.name == OURS and metric("vllm:kvtier_budget_bytes", tier="cpu") < host_bytes:
            assert not metric("vllm:kvtier_faults"), "the host tier could not be pinned whole"
            time.sleep(0.2)
        at_once(partial(self._ask, tokens=4), self._many(self._sizes.short, self._sizes.pool))

    def one_at_a_time(self):
        """More long prompts than the pool holds, so that each has left it by its next turn. The
        first repeats displace blocks that were just computed, and the later ones older blocks."""
        prompts = self._many(self._sizes.long, self._sizes.pool + 2 * self._sizes.long)
        for what in ("new", "repeat that displaces new blocks", "repeat"):
            before = served(self.server)
            for prompt in prompts:
                began = time.perf_counter()
                self._ask(prompt)
                self._note(f"first token, ms, {what}", (time.perf_counter() - began) * 1e3)
            self._note_hits(before, prompts, what)

    def remember_shared(self):
        self._shared = self._many(self._sizes.short, 2 * self._sizes.pool)
        at_once(self._ask, self._shared, self._sizes.clients)

    def with_reuse(self):
        before = served(self.server)
        self._under_load(self._shared, "with reuse")
        self._note_hits(before, self._shared, "with reuse")

    def without_reuse(self):
        self._under_load(self._many(self._sizes.short, 2.4 * self._sizes.pool), "without reuse")

    def _under_load(self, prompts, what):
        sizes, metric = (
            self._sizes,
            partial(self.server.metric, "vllm:time_to_first_token_seconds_sum"),
        )
        waited, began = metric(), time.perf_counter()
        at_once(partial(self._ask, tokens=sizes.answer), prompts, sizes.clients)
        tokens = sum(len(prompt) + sizes.answer for prompt in prompts)
        self._note(f"tokens a second, {what}", tokens / (time.perf_counter() - began))
        self._note(f"mean first token, ms, {what}", (metric() - waited) / len(prompts) * 1e3)

    def _new(self, tokens):
        return models.prompt(tokens + 1, next(self._seeds))

    def _many(self, each, tokens):
        return [self._new(each) for _ in range(int(tokens) // each)]

    def _ask(self, prompt, tokens=1):
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        self.server.post("/v1/completions", body)

    def _note_hits(self, before, prompts, what):
        moved = served(self.server) - before
        for source in ("device", "host"):
            self._note(f"share from the {source}, {what}", moved[source] / sum(map(len, prompts)))

    def _note(self, what, value):
        self._taken[what][self.name].append(value)
