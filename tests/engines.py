"""A real `vllm serve` on the CPU host, for end-to-end tests."""

import contextlib
import json as jsonlib
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

_START_TIMEOUT_S = 300
_REQUEST_TIMEOUT_S = 120
_STOP_TIMEOUT_S = 20

_ENV = {
    "KVTIER_CPU_HOST": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "FLASHINFER_CUBINS_REPOSITORY": "none",
    "VLLM_SERVER_DEV_MODE": "1",
    "PYTHONUNBUFFERED": "1",
    "VLLM_LOGGING_LEVEL": "INFO",  # Tests read the log.
    # Tiny models gain nothing from threads, and idle ones spin on cores that others need.
    "OMP_NUM_THREADS": "1",
    # A forked engine skips a second round of imports. `vllm serve` by itself spawns.
    "VLLM_WORKER_MULTIPROC_METHOD": "fork",
    # Without cached bytecode, which uv does not write, most of a start goes into compiling.
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONPYCACHEPREFIX": str(Path(__file__).parents[1] / "build" / "pycache"),
}

# An empty proxy table, so that no proxy setting can take a request off loopback.
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def engine_env(**overrides):
    """The environment for any process that runs vLLM on the CPU host."""
    return {**os.environ, **_ENV, **overrides}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


_RAY_HEAD = """
import sys, ray
sys.modules["ray.dashboard.optional_deps"] = None  # Without them a head starts much sooner.
head = ray.init(
    "local", num_cpus=2, num_gpus=2, include_dashboard=False, log_to_driver=False,
    object_store_memory=100 << 20, _temp_dir=sys.argv[1],
)
print(head.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def ray_head():
    """Run a private Ray on loopback, and yield the variables that a client needs to join it.

    It claims two GPUs, by which vLLM places its workers:
    `Server(model, "--distributed-executor-backend", "ray", env=variables)`. Never use that
    executor without them, or vLLM starts a head of its own, with none of these precautions.
    """
    shared = {
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name, this keeps Ray on loopback on Linux too.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }
    # Not pytest's folder, whose path is too long for Ray's Unix sockets.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        # Without this file, a head asks cloud metadata addresses where it runs.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        env = engine_env(HOME=home, RAY_worker_niceness="0", **shared)
        env.pop("CUDA_VISIBLE_DEVICES", None)
        # Leaving the block closes the head's input, which ends it.
        with subprocess.Popen(
            [sys.executable, "-c", _RAY_HEAD, home],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as head:
            address = head.stdout.readline().strip()
            if not address.startswith("127.0.0.1:"):
                raise RuntimeError(f"no Ray head on loopback: it printed {address!r}")
            yield shared | {"RAY_ADDRESS": address}


class ServerError(RuntimeError):
    """The server did not start, or refused a request. The message ends with its log."""


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    logprobs: list[float]
    cached_tokens: int


class Server:
    """`with Server(model, "--flag", value) as server:` starts it, waits for it and stops it.

    An argument that is a dict is passed as JSON. To start several at once, call `start()` on
    each before entering it.
    """

    def __init__(self, model, *args, env=None):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._command = [
            *(sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)),
            *("--host", "127.0.0.1", "--port", str(port), "--enable-prompt-tokens-details"),
            *(jsonlib.dumps(arg) if isinstance(arg, dict) else str(arg) for arg in args),
        ]
        self._env = engine_env(**(env or {}))
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - stays readable after the stop
        self._process = None
        self._engine_processes = []

    def __enter__(self):
        try:
            return self.start().wait()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *exc_info):
        self.stop()

    @property
    def pid(self):
        """The API server's process. The engine and its workers descend from it."""
        return self._process.pid

    def start(self):
        """Launch the server, if that is still to do, without waiting for it."""
        if self._process is None:
            self._process = subprocess.Popen(
                self._command,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
            )
        return self

    def wait(self):
        """Return once the server is healthy."""
        deadline = time.monotonic() + _START_TIMEOUT_S
        while self._process.poll() is None:
            with contextlib.suppress(OSError), _http.open(f"{self.url}/health", timeout=5):
                self._find_engine_processes()
                return self
            if time.monotonic() > deadline:
                raise self._error(f"not healthy after {_START_TIMEOUT_S} s")
            time.sleep(0.1)
        raise self._error(f"exited with status {self._process.returncode}")

    def stop(self):
        """Send SIGTERM, as an operator would, then kill what is left of vLLM."""
        if self._process is not None and self._process.poll() is None:
            self._find_engine_processes()
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_TIMEOUT_S)
        self.kill()

    def kill(self):
        """SIGKILL vLLM's own processes. Whatever a plugin started must notice by itself."""
        if self._process is None:
            return
        self._find_engine_processes()
        # Freeze them all first, so that none can react to another's death by cleaning up.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            self._process.send_signal(number)
            for process in self._engine_processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
        self._process.wait()
        deadline = time.monotonic() + _STOP_TIMEOUT_S
        while any(map(alive, self._engine_processes)) and time.monotonic() < deadline:
            time.sleep(0.02)

    def log(self):
        """Everything that the server and its children have printed."""
        size = os.fstat(self._log.fileno()).st_size
        return os.pread(self._log.fileno(), size, 0).decode(errors="replace")

    def get(self, path):
        return self._request("GET", path)

    def post(self, path, json=None, headers=None):
        """Return the reply: parsed if it is JSON, else as text."""
        return self._request("POST", path, json, headers)

    def reset(self, external=False):
        """vLLM refuses a reset until the last request's final step has given its blocks back."""
        deadline = time.monotonic() + 30
        while not self.post(f"/reset_prefix_cache?reset_external={external}")["success"]:
            assert time.monotonic() < deadline, "the prefix cache cannot be reset"
            time.sleep(0.02)

    def complete(self, token_ids, max_tokens=4, headers=None, **extra_body):
        """Generate exactly `max_tokens` tokens, greedily."""
        body = {
            "prompt": list(token_ids),
            "max_tokens": max_tokens,
            "temperature": 0,
            "logprobs": 0,
            "ignore_eos": True,
            "return_token_ids": True,
        }
        reply = self.post("/v1/completions", body | extra_body, headers)
        (choice,) = reply["choices"]
        details = reply["usage"].get("prompt_tokens_details") or {}
        return Completion(
            choice["token_ids"],
            choice["logprobs"]["token_logprobs"],
            details.get("cached_tokens") or 0,
        )

    def metric(self, name, **labels):
        """Sum the samples that have these labels. A counter's `_total` may be left off.

        Raises `LookupError` if there is none, so that a wrong name cannot pass for a count of 0.
        """
        values = [
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics"))
            for sample in family.samples
            if sample.name in (name, f"{name}_total")
            and all(sample.labels.get(key) == str(value) for key, value in labels.items())
        ]
        if not values:
            raise LookupError(f"the server has no {name} with the labels {labels}")
        return sum(values)

    def _request(self, method, path, json=None, headers=None):
        request = urllib.request.Request(
            self.url + path,
            data=None if json is None else jsonlib.dumps(json).encode(),
            headers={"Content-Type": "application/json", **(headers or {})},
            method=method,
        )
        try:
            with _http.open(request, timeout=_REQUEST_TIMEOUT_S) as reply:
                text = reply.read().decode()
                is_json = reply.headers.get_content_type() == "application/json"
        except urllib.error.HTTPError as error:
            raise self._error(f"{path} answered {error.code}: {error.read().decode()}") from None
        except OSError as error:
            raise self._error(f"{path} failed: {error}") from error
        return jsonlib.loads(text) if is_json else text

    def _find_engine_processes(self):
        # They are remembered because they cannot be found once their parent is dead.
        if self._process.poll() is not None:
            return
        for child in psutil.Process(self.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.name().startswith("VLLM::") and child not in self._engine_processes:
                    self._engine_processes.append(child)

    def _error(self, what):
        tail = "\n".join(self.log().splitlines()[-150:])
        return ServerError(f"vllm serve: {what}. Its log ends:\n{tail}")


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
