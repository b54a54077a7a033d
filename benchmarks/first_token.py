"""Time to first token from each tier, on SmolLM2-135M with 2,048 cached tokens.

    python -m benchmarks.first_token [ROUNDS]

It uses the CPU host unless KVTIER_CPU_HOST=0. The device's pool is full of another prompt before
each host or disk hit, so a load also pays for the eviction that makes its room. It ends with the
engine's throughput; run it again with `--plain` for the same without kvtier.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_LOGGING_LEVEL="ERROR")
os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0")
os.environ.setdefault("KVTIER_CPU_HOST", "1")

from vllm import SamplingParams

from kvtier.cli._bench_copies import _Copies
from kvtier.cli._bench_disk import _Disk
from kvtier.cli._bench_race import race, seconds
from kvtier.kv_connector import wait_until_stored
from kvtier.tiering._blocks import HOST
from tests import models
from tests.offline import Offline, connector

MODEL, CACHED, BLOCKS = "HuggingFaceTB/SmolLM2-135M-Instruct", 2048, 128
PAGE = 2 * 3 * 64 * 16 * 4
BYTES = BLOCKS * 30 * PAGE
OPTIONS = {"dtype": "float32", "block_size": 16, "max_model_len": CACHED + 16}
OPTIONS |= {"num_gpu_blocks_override": BLOCKS + 2}
ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1)


class Bench:
    def __init__(self, folder):
        settings = {"host_size": "1GiB", "disk_path": f"{folder}/kv", "disk_size": "4GiB"}
        self.engine = Offline(MODEL, connector(**settings, policy="lru"), **OPTIONS)
        self.core = self.engine.llm.llm_engine.engine_core.engine_core
        self.cache = self.core.scheduler.connector._scheduler.cache
        self.prompt, self.other = (models.prompt(CACHED + 1, seed) for seed in (0, 1))
        self._seeds = iter(range(2, 1000))
        for tokens in (self.prompt, self.other):
            self._ask(tokens)

    def device(self):
        self._ask(self.prompt)
        return self._timed(self.prompt, {"device": CACHED})

    def host(self):
        self._ask(self.prompt)
        self._ask(self.other)
        self._drop_host(but=self.prompt)
        return self._timed(self.prompt, {"host": CACHED})

    def disk(self):
        self._ask(self.other)
        self._drop_host()
        return self._timed(self.prompt, {"disk": CACHED})

    def recompute(self):
        return self._timed(models.prompt(CACHED + 1, next(self._seeds)), {})

    def empty_step(self):
        scheduler, executor = self.core.scheduler, self.core.model_executor

        def step():
            plan = scheduler.schedule()
            scheduler.update_from_output(plan, executor.execute_model(plan))
            time.sleep(0.001)  # As the engine's loop does.

        return statistics.median(seconds(step) for _ in range(50)) * 1e3

    def _drop_host(self, but=None):
        """As if other traffic had pushed it out. What is on the device then has to be copied."""
        assert wait_until_stored(self.engine.llm)
        ledger = self.cache.ledger
        with self.cache.clerk.lock:
            rows = ledger.blocks.where(ledger.marks.tiers, HOST)
            ledger.host.drop([row for row in rows if not but or ledger.marks.tiers[row] & 1])

    def _ask(self, tokens):
        """Steps as the engine's own loop does, which pauses after a step with nothing to run."""
        engine = self.engine.llm.llm_engine
        engine.add_request(str(time.monotonic_ns()), {"prompt_token_ids": tokens}, ONE_TOKEN)
        while engine.has_unfinished_requests():
            before = self.core.num_executed_steps
            if not engine.step() and self.core.num_executed_steps == before:
                time.sleep(0.001)

    def _timed(self, tokens, expected):
        assert wait_until_stored(self.engine.llm)
        before = self.engine._served()
        took = seconds(lambda: self._ask(tokens))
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


def main(rounds):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        bench = Bench(folder)
        tiers = {"device": bench.device, "host": bench.host, "disk": bench.disk}
        figures = race("first token", "ms", tiers, rounds)
        figures += race("", "ms", {"device": bench.device, "recompute": bench.recompute}, 2)[1:]
        for f in figures:
            print(f"{f.who:10} {f.median:7.0f} ms ({f.least:.0f} to {f.most:.0f})  {f.ratio:.2f}")

        copies, disk, step = (
            _Copies(BYTES, 30, PAGE),
            _Disk(Path(folder), BYTES, 30 * PAGE),
            bench.empty_step(),
        )
        disk.raw(write=True)
        ceilings = {
            "host": lambda: copies.contiguous(load=True),
            "disk": lambda: disk.raw(write=False),
        }
        for rate, hit in zip(race("", "GB/s", ceilings, 7), figures[1:3], strict=True):
            allowed = 1.25 * BYTES / rate.median / 1e6 + 2 * step
            beyond = hit.median - figures[0].median
            print(
                f"{hit.who}: {beyond:.0f} ms beyond a device hit; ceiling {rate.median:.1f} GB/s,"
            )
            print(f"  an empty step {step:.1f} ms, so the aim is {allowed:.0f} ms")
        throughput(bench.engine)


if __name__ == "__main__":
    if "--plain" in sys.argv:
        throughput(Offline(MODEL, **OPTIONS))
    else:
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 15)
