"""Runs test functions in forks of a process that has imported vLLM once, on the CPU host.

Imports are most of an engine's start, and an in-process `LLM` cannot be undone.
"""

import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from tests.engines import engine_env

ROOT = Path(__file__).parents[1]


class Forker:
    def __init__(self, python=sys.executable, cwd=ROOT, **env):
        self._process = subprocess.Popen(
            [python, "-m", __name__],
            env=engine_env(VLLM_ENABLE_V1_MULTIPROCESSING="0", **env),
            cwd=cwd,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    @staticmethod
    def of_release(source):
        """It runs in the release's folder, or this tree's own entry points would be found first."""
        return Forker(cwd=source, PYTHONPATH=f"{source}{os.pathsep}{ROOT}")

    def __call__(self, function, *args):
        """Arguments and result go as JSON, with paths as strings."""
        with tempfile.NamedTemporaryFile("r") as log, tempfile.NamedTemporaryFile("r") as outcome:
            call = [function.__module__, function.__name__, args, log.name, outcome.name]
            print(json.dumps(call, default=str), file=self._process.stdin, flush=True)
            while (line := self._process.stdout.readline()) not in ("done\n", ""):
                pass
            self.log = log.read()
            error, result = json.loads(outcome.read() or '["it died", null]')
        assert line and not error, f"{self.log[-6000:]}\n{error}"
        return result

    def close(self):
        self._process.stdin.close()
        self._process.wait()


def _run(module, name, args, log, outcome):
    os.setsid()
    signal.alarm(400)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    try:
        reply = [None, getattr(importlib.import_module(module), name)(*args)]
    except BaseException:
        reply = [traceback.format_exc(), None]
    Path(outcome).write_text(json.dumps(reply))
    sys.stdout.flush()


def _serve():
    from vllm import LLM  # noqa: F401

    for module in ("engine.core", "worker.gpu_worker", "worker.gpu.model_runner"):
        importlib.import_module(f"vllm.v1.{module}")
    for line in sys.stdin:
        if not (child := os.fork()):
            try:
                _run(*json.loads(line))
            finally:
                os.killpg(0, signal.SIGKILL)  # With its workers, as a crash would.
        os.waitpid(child, 0)
        print("done", flush=True)


if __name__ == "__main__":
    _serve()
