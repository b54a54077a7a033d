"""A real `vllm serve` with random weights: host and disk hits give the output of a device hit.

A GPU's arithmetic depends on what else is in the batch, unless vLLM is batch invariant. So each
round has two halves. First all clients ask at once, and their loads race with the steps. Then each
asks alone, over the blocks that were just loaded, and its output must be equal bit for bit.
"""

import itertools
import operator
import statistics
from functools import partial

from tests import models
from tests.offline import connector

from . import NeedsGpu
from .clients import CLIENTS, at_once, served, settle

BLOCK, TOKENS_OUT = 64, 8
_UNSTORED = {"kvtier": {"store": False}}


def eager(run):
    """Small pages, a small pool, and no tolerance at all on a GPU."""
    layers, head = run.size((8, 64), (2, 16))
    model = models.wide_llama(run.folder / "model", layers, kv_heads=1, head_size=head)
    block_bytes = layers * 2 * head * BLOCK * run.size(2, 4)
    pool = run.size(640, 100) * block_bytes
    args = ("--enforce-eager", "--block-size", BLOCK, "--kv-cache-memory-bytes", pool)
    args += ("--gpu-memory-utilization", 0.1)
    env = run.size({"VLLM_BATCH_INVARIANT": "1"}, {})
    _Check(run, model, block_bytes, args, env).play(run.size("kernel", "cpu"), exact=run.gpu)


def graphs(run):
    """vLLM's defaults: compiled, with CUDA graphs, and an extensible cache that fills the GPU."""
    if not run.gpu:
        raise NeedsGpu("the CPU host has no CUDA graphs and no extensible cache")
    model = models.wide_llama(run.folder / "model", layers=8, kv_heads=16, head_size=128)
    check = _Check(run, model, 8 * 2 * 16 * 128 * BLOCK * 2, (), {})
    check.play("dma", exact=False)
    log = check.server.log()
    assert "Extended KV cache" in log, "the cache was not the extensible one"
    assert "Graph capturing finished" in log, "no CUDA graph was captured"


def gap(ours, right):
    """How far log-probabilities differ, up to the first place where the tokens do."""
    same = sum(itertools.takewhile(bool, map(operator.eq, ours.tokens, right.tokens)))
    pairs = zip(ours.logprobs[: same + 1], right.logprobs, strict=False)
    return max(abs(mine - theirs) for mine, theirs in pairs)


class _Check:
    def __init__(self, run, model, block_bytes, args, env):
        self._run, self._block_bytes = run, block_bytes
        self._tokens_out = run.size(TOKENS_OUT, 2)
        blocks = [run.size(4 + client % 7, 1 + client % 2) for client in range(CLIENTS)]
        self._prompts = [models.prompt(BLOCK * n + 9, seed) for seed, n in enumerate(blocks)]
        self._cached = BLOCK * sum(blocks)
        self._fillers = itertools.count(1000)
        self._host_blocks = 2 * sum(blocks)
        settings = {
            "host_size": self._host_blocks * block_bytes,
            "disk_path": str(run.folder / "kv"),
        }
        settings |= {"disk_size": 5 * settings["host_size"], "flush": "thread", "policy": "lru"}
        args += (
            "--kv-transfer-config",
            connector(**settings),
            "--dtype",
            run.size("half", "float"),
        )
        self.server = run.server(model, *args, **env)

    def play(self, path, exact):
        with self.server as server:
            try:
                self._play(path, exact)
            finally:
                print(server.log())
                server.kill()

    def _play(self, path, exact):
        server, figures = self.server, self._run.figures
        ask = partial(server.complete, max_tokens=self._tokens_out)
        at_once(ask, self._prompts)
        self._right = [ask(prompt) for prompt in self._prompts]
        assert sum(each.cached_tokens for each in self._right) == self._cached
        settle(server)
        assert server.metric("vllm:kvtier_copy_paths", path=path) == 1, f"not on the {path} path"
        device_bytes = server.metric("vllm:kvtier_budget_bytes", tier="gpu")
        self._device_blocks = int(device_bytes) // self._block_bytes
        figures.update({"path": path, "device bytes": device_bytes})

        # What one wrong block does to the output, which the tolerance must stay well below.
        altered = [models.prompt(BLOCK, "other") + prompt[BLOCK:] for prompt in self._prompts]
        wrong = at_once(partial(ask, kv_transfer_params=_UNSTORED), altered)
        figures["gap from one wrong block"] = effect = statistics.median(
            map(gap, wrong, self._right)
        )
        assert effect > 0, "this model's output does not depend on its KV"
        self._tolerance = figures["tolerance"] = 0 if exact else effect / 4

        self._round("device")
        self._fill(self._device_blocks, _UNSTORED)
        self._round("host")
        # The host tier is filled by what the device evicts, so that has to be other prompts.
        self._fill(self._host_blocks, clients=1)
        self._fill(self._device_blocks, _UNSTORED)
        self._round("disk")
        assert not server.metric("vllm:kvtier_faults"), "kvtier counted a fault"
        assert not server.metric("vllm:kvtier_misses", reason="load_failed")

    def _round(self, source):
        server = self.server
        ask = partial(server.complete, max_tokens=self._tokens_out)
        before = served(server)
        together = at_once(ask, self._prompts)
        moved = served(server) - before
        alone = [ask(prompt) for prompt in self._prompts]
        figures = self._run.figures[source] = {
            "tokens served": dict(moved),
            "worst gap, at once": max(map(gap, together, self._right)),
            "equal, at once": sum(map(operator.eq, together, self._right)),
            "equal, alone": sum(map(operator.eq, alone, self._right)),
        }
        assert moved == {source: self._cached}, figures
        assert figures["worst gap, at once"] <= self._tolerance, figures
        assert self._tolerance or figures["equal, at once"] == CLIENTS, figures
        assert figures["equal, alone"] == CLIENTS, figures

    def _fill(self, blocks, params=None, clients=8):
        each = self._run.size(63, 15)
        prompts = (
            models.prompt(BLOCK, next(self._fillers)) * each for _ in range(blocks // each + 3)
        )
        ask = partial(self.server.complete, max_tokens=1, kv_transfer_params=params)
        at_once(ask, prompts, clients)
        settle(self.server)
