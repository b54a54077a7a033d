"""The benchmarks' engine still runs. Nothing here is timed."""

from benchmarks.rates.drive import real_batches
from benchmarks.rates.engine import Engine, disk, prompt


def test_the_rates_engine_gets_a_disk_hit(tmp_path):
    tokens = prompt(0, 1024 + 9)
    with real_batches(16), Engine(16, 4096, 8192, disk(tmp_path, 1000)) as engine:
        assert engine.cache.manager.wait_until_open(60)
        engine.serve([tokens])
        engine.forget(host=True)
        engine.serve([tokens])
        assert engine.totals["hit_tokens:disk"] == 1024
