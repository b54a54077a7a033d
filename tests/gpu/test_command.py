"""`make gpu-test`, rehearsed on the CPU host so that it still works when a GPU comes."""

import json
import os
import subprocess
import sys

import pytest

from tests.gpu import __main__ as command


def run(tmp_path, *arguments):
    report = tmp_path / "report.json"
    result = subprocess.run(
        [sys.executable, "-m", "tests.gpu", "--report", report, "--folder", tmp_path, *arguments],
        cwd=command.ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    return result, report.exists() and json.loads(report.read_text())


@pytest.mark.slow
def test_every_part_that_can_runs_on_the_cpu_host(tmp_path):
    result, report = run(tmp_path, "--cpu")
    statuses = {name: part["status"] for name, part in report["parts"].items()}
    assert statuses == dict.fromkeys(command.PARTS, "passed") | {"graphs": "skipped"}, report
    assert result.returncode == 0 and report["machine"]["gpu"] is None
    assert report["parts"]["eager"]["figures"]["disk"]["equal, alone"] == 32
    assert os.listdir(tmp_path) == ["report.json"]


def test_without_a_gpu_it_says_so(tmp_path):
    result, report = run(tmp_path)
    assert (result.returncode, report) == (1, False) and "finds no GPU" in result.stderr


def test_it_goes_on_after_a_part_that_is_out_of_time(tmp_path, monkeypatch):
    monkeypatch.setitem(command.PARTS, "soak", command.PARTS["soak"]._replace(seconds=1))
    report = tmp_path / "report.json"
    assert command.main(["--cpu", "--report", str(report), "soak", "graphs"]) == 1
    parts = json.loads(report.read_text())["parts"]
    assert "took over 1 s" in parts["soak"]["error"] and parts["graphs"]["status"] == "skipped"
