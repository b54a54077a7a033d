"""Time to first token from each tier, on SmolLM2-135M with 2,048 cached tokens.

    python -m benchmarks.first_token [ROUNDS]
    python -m benchmarks.first_token --prefill-saved | --throughput | --throughput-without

It uses the CPU host unless KVTIER_CPU_HOST=0. The device's pool is full of another prompt before
each host or disk hit. That prompt has been copied to the host beforehand, or else ("evicting") the
request waits for that copy too.
"""

import os
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0")
os.environ.setdefault("KVTIER_CPU_HOST", "1")

from vllm import SamplingParams

from kvtier.cli._bench.copies import _Copies
from kvtier.cli._bench.disk import _Disk
from kvtier.cli._bench.timing import race, seconds
from kvtier.kv_connector import wait_until_stored
from kvtier.tiering._ledger.table import GPU, HOST
from tests import models
from tests.inside import Inside
from tests.offline import Offline, connector
from tests.stores import eventually

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHED = 2048
BLOCKS = 32
PAGE = 2 * 3 * 64 * 64 * 4
BYTES = BLOCKS * 30 * PAGE
OPTIONS = {"dtype": "float32", "block_size": 64, "max_model_len": CACHED + 64}
OPTIONS |= {"num_gpu_blocks_override": BLOCKS + 2}


def on_disk(folder):
    return {"disk_path": f"{folder}/kv", "disk_size": "4GiB"}


class Bench:
    def __init__(self, tier):
        self.engine = Offline(MODEL, connector(host_size="1GiB", policy="lru", **tier), **OPTIONS)
        self.core = self.engine.llm.llm_engine.engine_core.engine_core
        self.cache = Inside.of(self.engine.llm)
        self.prompt, self.other = (models.prompt(CACHED + 1, seed) for seed in (0, 1))
        self._seeds = iter(range(2, 1000))
        for tokens in (self.prompt, self.other):
            self.ask(tokens)

    def device(self):
        self.ask(self.prompt)
        return self.timed(self.prompt, {"device": CACHED})

    def from_tier(self, tier, evicting):
        self.ask(self.prompt)
        self.ask(self.other)
        self.push_out(lambda on_device: evicting if on_device else tier == "disk")
        return self.timed(self.prompt, {tier: CACHED})

    def push_out(self, goes):
        """Copy the device to the host, and drop blocks from there as other traffic would."""
        assert wait_until_stored(self.engine.llm)
        cache = self.cache
        ledger = self.cache.ledger
        cache.copy_device_to_host()
        eventually(lambda: not cache.offloader.arriving)

        def drop():
            rows = ledger.where.all_in(HOST)
            ledger.host.drop(row for row in rows if goes(ledger.where.is_in(row, GPU)))

        cache.arrange(drop)

    def recompute(self):
        return self.timed(models.prompt(CACHED + 1, next(self._seeds)), {})

    def empty_step(self):
        scheduler = self.core.scheduler
        executor = self.core.model_executor

        def step():
            plan = scheduler.schedule()
            scheduler.update_from_output(plan, executor.execute_model(plan))
            time.sleep(0.001)  # As the engine's loop does.

        return statistics.median(seconds(step) for _ in range(50)) * 1e3

    def ask(self, tokens, store=True):
        """Steps as the engine's own loop does, which pauses after a step with nothing to run."""
        engine = self.engine.llm.llm_engine
        extra = None if store else {"kv_transfer_params": {"kvtier": {"store": False}}}
        sampling = SamplingParams(temperature=0, max_tokens=1, extra_args=extra)
        engine.add_request(str(time.monotonic_ns()), {"prompt_token_ids": tokens}, sampling)
        while engine.has_unfinished_requests():
            before = self.core.num_executed_steps
            started = time.perf_counter()
            outputs = engine.step()
            if self.core.num_executed_steps > before:
                self.forward = (time.perf_counter() - started) * 1e3
            elif not outputs:
                time.sleep(0.001)

    def timed(self, tokens, expected):
        assert wait_until_stored(self.engine.llm)
        before = self.engine._served()
        took = seconds(lambda: self.ask(tokens))
        served = {k: n - before[k] for k, n in self.engine._served().items() if n > before[k]}
        assert served == expected, served
        return took * 1e3


def throughput(engine):
    """Batches of 12 requests of 256 and 16 tokens, none of which shares anything."""
    sampling = SamplingParams(temperature=0, max_tokens=16, ignore_eos=True)

    def batch(first):
        prompts = [{"prompt_token_ids": models.prompt(256, first + n)} for n in range(12)]
        return 12 * 272 / seconds(lambda: engine.llm.generate(prompts, sampling, use_tqdm=False))

    rates = [batch(1000 + 100 * turn) for turn in range(3)]
    print("throughput: {1:.1f} tokens/s ({0:.1f} to {2:.1f})".format(*sorted(rates)))


def prefill_saved(folder):
    """The engine's estimate beside a client's, with a bucket, whose lookups cause empty steps."""
    bucket = {"remote_url": Path(folder, "bucket").resolve().as_uri(), "remote_size": "1GiB"}
    Path(folder, "bucket").mkdir()
    transfer = connector(host_size="1GiB", allow_unencrypted=["remote"], **bucket)
    engine = Offline(MODEL, transfer, **OPTIONS)
    cache = Inside.of(engine.llm)
    prompts = [models.prompt(768 + 50, seed) for seed in range(4)]
    cold = sum(seconds(partial(engine.ask, tokens)) for tokens in prompts)
    assert wait_until_stored(engine.llm) and engine.llm.reset_prefix_cache()
    engine.ask(models.prompt(100, 9))  # The first request after a reset waits for a check.
    warm = sum(seconds(partial(engine.ask, tokens)) for tokens in prompts)
    assert cache.manager.totals()["hit_tokens:cpu"] == 4 * 768
    estimate = 4 * cache.loads.costs.prefill.seconds_saved(0, 768)
    print(f"four requests: {cold:.1f} s cold, and {warm:.1f} s warm")
    print(f"prefill saved: {cold - warm:.1f} s for the client, and {estimate:.1f} s by kvtier")


def main(folder, rounds):
    bench = Bench(on_disk(folder))
    waits = {}
    ways = {"device": bench.device}
    for tier in ("host", "disk"):
        ways[tier] = partial(bench.from_tier, tier, evicting=False)
        ways[f"{tier}, evicting"] = partial(bench.from_tier, tier, evicting=True)

    def timed(name):
        # The forward pass is the same for all, and varies by more than the rest takes.
        waits.setdefault(name, []).append((took := ways[name]()) - bench.forward)
        return took

    for f in race("first token", "ms", {name: partial(timed, name) for name in ways}, rounds):
        wait = statistics.median(waits[f.who]) - statistics.median(waits["device"])
        print(
            f"{f.who:15} {f.median:4.0f} ms ({f.least:.0f} to {f.most:.0f}), {f.ratio:.2f} times,"
        )
        print(f"{'':15} {wait:4.0f} ms beyond a device hit outside the forward pass")
    print(f"recompute: {statistics.median(bench.recompute() for _ in range(3)):.0f} ms")

    copies = _Copies(BYTES, 30, PAGE)
    disk = _Disk(Path(folder), BYTES, 30 * PAGE)
    disk.raw(write=True)
    ceilings = {"host": partial(copies.contiguous, True), "disk": partial(disk.raw, False)}
    step = bench.empty_step()
    for rate in race("ceiling", "GB/s", ceilings, 7):
        aim = 1.25 * BYTES / rate.median / 1e6 + 2 * step
        print(f"{rate.who}: {rate.median:.1f} GB/s and {step:.1f} ms a step allow {aim:.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as temporary:
        match sys.argv[1:]:
            case ["--prefill-saved"]:
                prefill_saved(temporary)
            case ["--throughput"]:
                throughput(Bench(on_disk(temporary)).engine)
            case ["--throughput-without"]:
                throughput(Offline(MODEL, **OPTIONS))
            case rounds:
                main(temporary, int(*rounds) or 20)
