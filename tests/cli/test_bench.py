"""`kvtier bench`, as a user runs it."""

import json
import subprocess

import pytest

from tests.operations.support import KVTIER


@pytest.mark.slow
def test_bench_measures_each_part_beside_its_ceiling_or_peer(tmp_path):
    small = ("--size", "4MiB", "--rounds", "1", "--ledger-blocks", "1000")
    command = [KVTIER, "bench", "--json", "--disk-path", tmp_path, *small]
    figures = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    measured = {(figure["work"].split(",")[0], figure["who"].split(":")[0]) for figure in figures}
    assert measured >= {
        *(("Cold disk reads", who) for who in ("raw direct I/O", "kvtier", "vLLM's file tier")),
        *(("Host to device", who) for who in ("one contiguous copy", "kvtier")),
        *(("Lookup", who) for who in ("vLLM's CPUOffloadingManager", "kvtier, adaptive")),
    }
    assert not list(tmp_path.iterdir())


def test_bench_refuses_a_size_without_a_unit():
    result = subprocess.run([KVTIER, "bench", "--size", "64"], capture_output=True, text=True)
    assert result.returncode == 1 and "missing a unit" in result.stderr
