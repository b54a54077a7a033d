"""The `vllm serve` that the demo talks to, as any client would."""

import json
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.request import Request

from .._cpu_host import SWITCH as CPU_HOST_SWITCH
from .._prometheus import direct_http, read_samples
from .._terminal import printable
from . import guardian

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The GPU cache is so small that one other prompt evicts the text. Host memory has room for the
# text and for blocks on their way to and from disk, but not for a second text.
BLOCK_TOKENS = 16
_GPU_BLOCKS = 80
_HOST_BLOCKS = 130
_BLOCK_ELEMENTS = 2 * 30 * 3 * 64 * BLOCK_TOKENS  # K and V, in 30 layers of 3 heads of 64.
_MODEL_LENGTH = (_GPU_BLOCKS - 1) * BLOCK_TOKENS  # vLLM keeps one block as a blank.
_LONGEST_PROMPT = _MODEL_LENGTH - 2
_START_SECONDS = 1800
_ANSWER_SECONDS = 600
_HEALTH_POLL_SECONDS = 0.2
_FLUSH_POLL_SECONDS = 1.2  # Gauges are refreshed once a second.
_FLUSH_POLLS = 60
_LOG_LINES_SHOWN = 30
# vLLM and the hub's library would otherwise report their use and look for an outward address.
_QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
}
_CACHED_TOKENS = "vllm:prompt_tokens_cached_by_source_total"
# What vLLM logs as it enters each stage of its start. If that changes, the demo only says less.
_STAGES = {
    "": "importing vLLM",
    "non-default args": "reading the model's config",
    "Initializing a V1 LLM engine": "starting the engine",
    "Loading model from scratch": "loading the weights (the first time, with a download)",
    "KV cache size": "making the caches and warming up",
}
_PROGRESS_SECONDS = 10


class DemoError(Exception):
    """The engine failed. The message ends with its log."""


class Reply(NamedTuple):
    """The engine's answer to one question, with the tokens of its prompt that each tier served."""

    first_token_s: float
    prompt_tokens: int
    served: Counter[str]
    answer: str


def has_gpu() -> bool:
    """Ask torch in another process, so that this one holds no memory on the device."""
    if os.environ.get(CPU_HOST_SWITCH) == "1":
        return False
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", probe]).returncode == 0


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _serve_command(folder: Path, events_endpoint: str, port: int, gpu: bool) -> list[str]:
    value_bytes = 2 if gpu else 4
    settings = {
        "host_size": _HOST_BLOCKS * _BLOCK_ELEMENTS * value_bytes,
        "disk_path": str(folder / "kv"),
        "disk_size": "512MiB",
        "events_endpoint": events_endpoint,
    }
    flag = {
        "kv_connector": "KVTierConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": settings,
    }
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", MODEL]
    command += [
        "--enforce-eager",
        f"--kv-transfer-config={json.dumps(flag)}",
        "--host=127.0.0.1",
        f"--port={port}",
        f"--dtype={'float16' if gpu else 'float32'}",
        f"--block-size={BLOCK_TOKENS}",
        f"--num-gpu-blocks-override={_GPU_BLOCKS}",
        f"--max-model-len={_MODEL_LENGTH}",
    ]
    if gpu:
        command.append("--gpu-memory-utilization=0.3")
    return command


def _serve_environment(gpu: bool) -> dict[str, str]:
    variables = dict(os.environ) | _QUIET
    if not gpu:
        variables[CPU_HOST_SWITCH] = "1"
    return variables


class DemoServer:
    """A vLLM process with kvtier, whose disk tier and log are in `folder`."""

    def __init__(self, folder: Path, events_endpoint: str, gpu: bool) -> None:
        port = _free_port()
        self._url = f"http://127.0.0.1:{port}"
        self._log = folder / "vllm.log"
        self._fillers = 0
        guard = [sys.executable, "-I", guardian.__file__, str(folder)]
        with open(self._log, "wb") as output:
            self._process = subprocess.Popen(
                guard + _serve_command(folder, events_endpoint, port, gpu),
                env=_serve_environment(gpu),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def wait_until_ready(self, say: Callable[[str], None]) -> None:
        """Wait for the engine. Say each stage of its start, and repeat a stage that lasts long."""
        started = time.monotonic()
        said: list[str] = []
        repeat_at = 0.0
        while True:
            seconds = time.monotonic() - started
            if self._process.poll() is not None or seconds > _START_SECONDS:
                raise self._failure("the engine did not start")
            news = [stage for stage in self._stages_reached() if stage not in said]
            said += news
            if not news and seconds >= repeat_at:
                news = [f"still {said[-1]}"]
            for stage in news:
                say(f"  {seconds:3.0f} s: {stage}")
                repeat_at = seconds + _PROGRESS_SECONDS
            if self._is_healthy():
                break
            time.sleep(_HEALTH_POLL_SECONDS)
        self.ask("Hello", 2)  # This keeps the engine's warm-up out of the times that are shown.

    def ask(self, question: str, max_tokens: int) -> Reply:
        body = {
            "messages": [{"role": "user", "content": question}],
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        served_before = self._metric(_CACHED_TOKENS, "source")
        started = time.perf_counter()
        first_token_s = 0.0
        prompt_tokens = 0
        answer = ""
        for chunk in self._stream("/v1/chat/completions", body):
            if not first_token_s:
                first_token_s = time.perf_counter() - started
            for choice in chunk["choices"]:
                answer += choice["delta"].get("content") or ""
            if chunk.get("usage"):
                prompt_tokens = chunk["usage"]["prompt_tokens"]
        served = self._metric(_CACHED_TOKENS, "source") - served_before
        return Reply(first_token_s, prompt_tokens, served, answer)

    def fill_device(self) -> None:
        """Send a prompt that takes the whole device cache, and shares no block with any other."""
        self._fillers += 1
        prompt = [1000 + self._fillers, *range(2000, 2000 + _LONGEST_PROMPT - 1)]
        with self._open("/v1/completions", {"prompt": prompt, "max_tokens": 1}) as reply:
            reply.read()

    def wait_for_flush(self) -> None:
        """Wait, for a bounded time, until no block is on its way to another tier."""
        for _ in range(_FLUSH_POLLS):
            time.sleep(_FLUSH_POLL_SECONDS)
            if not self._metric("vllm:kvtier_queued_blocks", "queue"):
                return

    def close(self) -> None:
        """Have the guardian kill all of vLLM's processes with SIGKILL."""
        self._process.communicate(b"stop")

    def _stages_reached(self) -> list[str]:
        log = self._log.read_text(errors="replace")
        return [stage for marker, stage in _STAGES.items() if marker in log]

    def _is_healthy(self) -> bool:
        try:
            with self._open("/health"):
                return True
        except OSError:
            return False

    def _stream(self, path: str, body: object) -> Iterator[dict[str, Any]]:
        """Yield the JSON chunks of a streamed reply."""
        with self._open(path, body) as lines:
            for line in lines:
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise self._failure("the engine failed a request")
                yield chunk

    def _metric(self, name: str, label: str) -> Counter[str]:
        """Return a metric's values above zero, by the value of one label."""
        samples = read_samples(f"{self._url}/metrics", name, _ANSWER_SECONDS)
        if not samples:
            raise self._failure(f"the engine has no metric {name}")
        positive = [sample for sample in samples if sample.value > 0]
        return Counter({sample.labels[label]: round(sample.value) for sample in positive})

    def _failure(self, what: str) -> DemoError:
        tail = self._log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
        return DemoError("\n".join([f"{what}. Its log ends:", *map(printable, tail)]))

    def _open(self, path: str, body: object = None) -> Any:
        data = json.dumps(body).encode() if body else None
        request = Request(self._url + path, data, {"Content-Type": "application/json"})
        return direct_http.open(request, timeout=_ANSWER_SECONDS)
