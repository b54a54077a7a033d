"""A release of vLLM that kvtier does not support: what users see, and what a port starts with."""

import json
import os
import subprocess
import sys
from importlib import metadata

import pytest

from kvtier.kv_connector._version import SUPPORTED
from tests import models
from tests.contract.support import ROOT
from tests.engines import engine_env
from tests.offline import connector

pytestmark = pytest.mark.slow

NEXT_RELEASE = """
from vllm import envs
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1.worker.gpu_worker import Worker
from tests.contract.__main__ import main

envs.environment_variables["VLLM_TELEPORT"] = lambda: None
KVConnectorBase_V1.teleport = lambda self: None
Worker.sleep = lambda self, level=1, dream=False: None
raise SystemExit(main())
"""


def test_an_unsupported_release_gets_one_plain_line(tmp_path):
    (info := tmp_path / "vllm-99.1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: vllm\nVersion: 99.1.0\n")
    flag = "--kv-transfer-config", json.dumps(connector())
    serve = "-m", "vllm.entrypoints.cli.main", "serve", models.llama(tmp_path / "model"), *flag
    path = os.pathsep.join(filter(None, (str(tmp_path), os.getenv("PYTHONPATH"))))
    done = subprocess.run(
        [sys.executable, *serve, "--host", "127.0.0.1", "--port", "0"],
        env=engine_env(PYTHONPATH=path),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 1 and "Traceback" not in done.stdout, done.stdout
    assert done.stdout.splitlines()[-1].endswith(
        f"kvtier: vLLM {SUPPORTED[0]} to {SUPPORTED[-1]} is needed, but 99.1.0 is installed:"
        f" pip install 'vllm=={SUPPORTED[-1]}.*'"
    )


@pytest.mark.skipif(not metadata.version("vllm").startswith("0.36."), reason="it ports to 0.36")
@pytest.mark.soak
def test_a_trial_lists_what_a_release_breaks():
    """With the adapter of the release before, and with some changes that the next could make."""
    command = sys.executable, "-c", NEXT_RELEASE, "--adapter", "0.35", "--no-types"
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    expected = (
        "needs vllm.v1.kv_offload.cpu.gpu_worker",
        "parse_cpu_actions() missing 1 required positional argument: 'session_id'",
        "new reason to skip a connector's hit, Request.has_failed_kv_load",
        "CALLS_CONNECTOR_BEFORE_WRITING should be True",
        "new connector method teleport",
        "new parameter dream of Worker.sleep",
        "new variable VLLM_TELEPORT",
    )
    assert [text for text in expected if text not in done.stdout] == [], done.stdout
    assert done.returncode == 1 and "Traceback" not in done.stdout
    assert len(done.stdout.splitlines()) < 2 * len(expected)
