"""`KVTIER_CHECK`, which makes vLLM's own server print the check and exit."""

import json
import os
import runpy
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

from kvtier.cli._dry_run import ask
from kvtier.kv_connector import _plugin
from tests import models
from tests.engines import engine_env
from tests.operations.support import contents, flag

SMALL = {"host_size": "8MiB"}
FLAG = "--kv-transfer-config", json.dumps(flag(SMALL))
COMMAND_LINE = "vllm.entrypoints.cli.main"
SCRIPT = """#!/bin/bash
set -euo pipefail
cd "$(dirname "$0")/there"
export VLLM_PLUGINS=kvtier
ARGS=(gemma -tp 2 --host 127.0.0.1 --kv-transfer-config "$(cat kv.json)")
exec vllm serve "${ARGS[@]}" "$@"
"""


@pytest.mark.parametrize(
    ("value", "checks"),
    [*((off, False) for off in ("", " ", "0", "False", "off")), ("1", True), ("flase", True)],
)
def test_only_a_plain_no_lets_the_engine_serve(monkeypatch, value, checks):
    monkeypatch.setenv("KVTIER_CHECK", value)
    assert bool(_plugin.requested_check()) == checks


def test_a_connector_that_is_named_by_its_module_does_not_serve_without_the_plugin(monkeypatch):
    monkeypatch.setenv("KVTIER_CHECK", "1")
    with pytest.raises(SystemExit, match="VLLM_PLUGINS"):
        from kvtier.kv_connector import KVTierConnector  # noqa: F401


@pytest.mark.slow
def test_an_unchanged_script_is_checked_and_binds_no_port(tmp_path):
    """This is the real `vllm`, with no GPU, and with its dry run in a process of its own."""
    there = tmp_path / "there"
    models.gemma3(there / "gemma")
    for weights in there.glob("gemma/*.safetensors"):
        weights.unlink()
    settings = SMALL | {"disk_path": "kv", "disk_size": "10MiB", "flush": "thread"}
    (there / "kv.json").write_text(json.dumps(flag(settings)))
    (tmp_path / "start.sh").write_text(SCRIPT)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = engine_env(KVTIER_CHECK="--json", KVTIER_CPU_HOST="0", PATH=path)
    before = contents(there)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = "bash", tmp_path / "start.sh", "--port", str(taken.getsockname()[1])
        done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout.splitlines()[-1])
    assert (report["ok"], report["bytes_per_token"]) == (True, 512)
    assert report["settings"]["disk_path"] == [str(there / "kv")]
    assert contents(there) == before


def _dry_run_here(question):
    """Make the dry run in this fork, which already has the stand-in and vLLM's imports."""
    from kvtier.cli._dry_run._vllm.steps import answer

    del os.environ["KVTIER_CHECK"]
    _plugin.register()
    return answer(question, stood_in=True)


def _failing_dry_run(question):
    raise RuntimeError("a fault in the check")


def _run_program(value, module, arguments, fails):
    """Run `python -m module` in a child, and return its exit status."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        os.environ["KVTIER_CHECK"] = value
        ask._run = _failing_dry_run if fails else _dry_run_here
        sys.argv[1:] = arguments
        runpy.run_module(module, run_name="__main__")
    except SystemExit as ending:
        print(f"The program ended by itself with {ending.code}.", flush=True)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(99)


@pytest.fixture
def run(stand_in, tmp_path):
    def run(module, *arguments, value="1", fails=False):
        return stand_in(_run_program, value, module, arguments, fails), stand_in.log

    return run


@pytest.fixture
def llama(tmp_path):
    return models.llama(tmp_path / "llama")


@pytest.mark.slow
@pytest.mark.every_release
def test_each_kind_of_server_is_checked(run, llama, tmp_path):
    multi = flag({"connectors": [flag(SMALL)]}, kv_connector="MultiConnector")
    multi["kv_load_failure_policy"] = "recompute"
    config = tmp_path / "serve.yaml"
    config.write_text(f"model: {llama}\nkv-transfer-config: {json.dumps(multi)}")
    for command in (
        (COMMAND_LINE, "serve", "--config", config, "--api-server-count", "2"),
        (COMMAND_LINE, "serve", llama, "--headless", *FLAG),
        ("vllm.entrypoints.openai.api_server", "--model", llama, *FLAG),
    ):
        status, log = run(*command, value="True")
        assert status == 0 and "host memory holds 16,384 tokens" in log, log


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "status", "message"),
    [
        ({}, 1, "no --kv-transfer-config"),
        ({"value": "flase"}, 2, "give 1 to check"),
        ({"value": "--jsno"}, 2, "No such option"),
        ({"fails": True}, 2, "a fault in the check"),
    ],
)
def test_no_server_goes_on_whatever_is_wrong(run, llama, how, status, message):
    found, log = run(COMMAND_LINE, "serve", llama, **how)
    assert found == status and message in log, log


@pytest.mark.slow
def test_another_program_runs_until_it_starts_an_engine(run, llama):
    assert "ended by itself with 0" in run(COMMAND_LINE, "--version")[1]
    status, log = run(__name__, llama)
    assert status == 2 and "it can check only `vllm serve`" in log, log


if __name__ == "__main__":
    # A program that would go on after any exception.
    import contextlib

    from vllm import LLM

    with contextlib.suppress(BaseException):
        LLM(sys.argv[1])
