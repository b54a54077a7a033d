"""`kvtier demo`, as a user runs it."""

import json
import os
import signal
import subprocess
import sys
import tomllib
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from huggingface_hub import hf_hub_download
from typer.testing import CliRunner

from kvtier.cli._app import app
from kvtier.cli._demo import steps
from kvtier.cli._demo.results import Results
from kvtier.cli._demo.server import _STAGES, MODEL, Reply
from tests.engines import alive, engine_env
from tests.events.support import wait_for
from tests.operations.support import KVTIER

FILES = "config.json generation_config.json model.safetensors tokenizer.json tokenizer_config.json"


@pytest.mark.slow
def test_the_demo_gets_one_answer_from_every_tier():
    for name in FILES.split():  # By name, as not every mirror of the hub can list a commit's files.
        hf_hub_download(MODEL, name)
    env = engine_env(OMP_NUM_THREADS="2")
    demo = subprocess.run([KVTIER, "demo", "--json"], env=env, capture_output=True, text=True)
    assert demo.returncode == 0, demo.stderr
    for stage in _STAGES.values():  # Each is known by words in vLLM's log.
        assert f" s: {stage}" in demo.stderr
    result = json.loads(demo.stdout)
    cold, *hits = result["asked"]
    assert {stop["answer"] for stop in result["asked"]} == {cold["answer"]}
    assert "Biscuit" in cold["answer"] and sum(cold["served"].values()) < 100
    tiers = [max(stop["served"], key=stop["served"].get) for stop in hits]
    assert tiers == ["device", "host", "disk", "disk"]
    assert {sum(stop["served"].values()) for stop in hits} == {992}
    assert result["events"]["created"] == 2 and result["events"]["stored"] > 0


# In vLLM's place: a server that never gets ready, and a child that would outlive it.
STAND_IN = """
import os, sys, time
if "fail" in os.environ:
    sys.exit("\\x1b[2J[red]no room")
if os.fork():
    print("Loading model from scratch", flush=True)
time.sleep(120)
"""
DEMO = """
from kvtier.cli._demo import server
from kvtier.cli._app import main
server._PROGRESS_SECONDS = 0.1
main()
"""


@pytest.fixture
def start_demo(tmp_path):
    """Starts the demo with no terminal, in a folder where `python -m vllm...` finds a stand-in."""
    (package := tmp_path / "vllm/entrypoints/cli").mkdir(parents=True)
    for folder in package, *package.parents[:2]:
        (folder / "__init__.py").touch()
    (package / "main.py").write_text(STAND_IN)
    (tmp_path / "temp").mkdir()

    def start(**variables):
        env = engine_env(TMPDIR=str(tmp_path / "temp"), **variables)
        options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "start_new_session": True}
        return subprocess.Popen(
            [sys.executable, "-Pc", DEMO, "demo"], env=env, text=True, **options
        )

    return start


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT, signal.SIGHUP])
def test_a_slow_start_shows_progress_and_a_signal_leaves_nothing(start_demo, tmp_path, number):
    with start_demo() as demo:
        assert any(" s: still loading the weights" in line for line in demo.stderr)
        started = psutil.Process(demo.pid).children(recursive=True)
        try:
            assert len(started) == 3 and list(tmp_path.glob("temp/kvtier-demo-*"))
            assert "policy" not in " ".join(started[0].cmdline())
            os.killpg(demo.pid, number)
            wait_for(lambda: not any(map(alive, started)) and demo.poll() is not None)
        finally:
            for process in demo, *started:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    assert not list(tmp_path.glob("temp/*"))


def test_an_engine_that_fails_has_its_log_shown_as_text(start_demo):
    with start_demo(fail="1") as demo:
        errors = demo.stderr.read()
    assert demo.returncode == 1
    assert errors.endswith("the engine did not start. Its log ends:\n\\x1b[2J[red]no room\n")


@pytest.mark.parametrize(
    ("second", "status", "advice"), [("a", 0, "vllm serve"), ("b", 1, "report")]
)
def test_the_report_explains_the_events_and_ends_with_a_next_step(
    monkeypatch, second, status, advice
):
    replies = {"cold": Reply(1, 9, Counter(), "a"), "warm": Reply(1, 9, Counter(), second)}
    results = Results(replies, Counter(created=2, stored=1234, updated=7))
    monkeypatch.setattr(steps, "run_steps", lambda *_: results)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setenv("KVTIER_CPU_HOST", "1")
    outcome = CliRunner().invoke(app, ["demo"], catch_exceptions=False)
    *_, events, last = outcome.stdout.split("\n\n")
    assert "In 2 starts" in events and "1,234 added to the cache" in events
    assert (outcome.exit_code, "Next, " in last, advice in last) == (status, True, True)


def test_the_version_is_the_projects():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    outcome = CliRunner().invoke(app, ["--version"])
    assert (outcome.exit_code, outcome.stdout) == (0, f"kvtier {project['version']}\n")
