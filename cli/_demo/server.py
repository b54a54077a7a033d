"""The `vllm serve` that the demo talks to, as any client would."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.request import Request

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
_LONGEST_PROMPT = (_GPU_BLOCKS - 1) * BLOCK_TOKENS - 2
_START_SECONDS = 1800
_ANSWER_SECONDS = 600
_FLUSH_POLLS = 60
_CACHED_TOKENS = "vllm:prompt_tokens_cached_by_source_total"
# What vLLM logs as it enters each stage of its start. If that changes, only the words are lost.
_STAGES = {
    "": "importing vLLM",
    "non-default args": "reading the model's config",
    "Initializing a V1 LLM engine": "starting the engine",
    "Loading model from scratch": "loading the weights (the first time, with a download)",
    "KV cache size": "making the caches and warming up",
}
_PROGRESS_SECONDS = 10


class DemoError(Exception):
    pass


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def has_gpu() -> bool:
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    forced = os.environ.get("KVTIER_CPU_HOST") == "1"
    return not forced and not subprocess.run([sys.executable, "-c", probe]).returncode


class DemoServer:
    """A vLLM process with kvtier, whose disk tier and log are in `folder`."""

    def __init__(self, folder: Path, events_endpoint: str, gpu: bool) -> None:
        port = free_port()
        self._url = f"http://127.0.0.1:{port}"
        self._log = folder / "vllm.log"
        settings = {
            "host_size": _HOST_BLOCKS * _BLOCK_ELEMENTS * (2 if gpu else 4),
            "disk_path": str(folder / "kv"),
            "disk_size": "512MiB",
            "events_endpoint": events_endpoint,
        }
        flag = {"kv_connector": "KVTierConnector", "kv_role": "kv_both"}
        options = {
            "kv-transfer-config": json.dumps(flag | {"kv_connector_extra_config": settings}),
            "host": "127.0.0.1",
            "port": port,
            "dtype": "float16" if gpu else "float32",
            "block-size": BLOCK_TOKENS,
            "num-gpu-blocks-override": _GPU_BLOCKS,
            "max-model-len": _LONGEST_PROMPT + 2,
        } | ({"gpu-memory-utilization": 0.3} if gpu else {})
        quiet = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        host = {} if gpu else {"KVTIER_CPU_HOST": "1"}
        guard = [sys.executable, "-I", guardian.__file__, str(folder)]
        command = [*guard, sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", MODEL]
        with open(self._log, "wb") as output:
            self._process = subprocess.Popen(
                [*command, "--enforce-eager", *(f"--{k}={v}" for k, v in options.items())],
                env={**os.environ, **quiet, **host, "VLLM_HOST_IP": "127.0.0.1"},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def wait_until_ready(self, say: Callable[[str], None]) -> None:
        """Says each stage of the start, and that it goes on if it takes long."""
        started = time.monotonic()
        said = list[str]()
        say_at = 0.0
        while self._process.poll() is None and time.monotonic() < started + _START_SECONDS:
            log = self._log.read_text(errors="replace")
            seconds = time.monotonic() - started
            new = [name for marker, name in _STAGES.items() if marker in log and name not in said]
            said += new
            for stage in new or [f"still {said[-1]}"] * (seconds >= say_at):
                say(f"  {seconds:3.0f} s: {stage}")
                say_at = seconds + _PROGRESS_SECONDS
            with contextlib.suppress(OSError), self._open("/health"):
                break
            time.sleep(0.2)
        else:
            raise self._failure("the engine did not start")
        self.ask("Hello", 2)  # So that no later time includes the engine's warm-up.

    def ask(self, question: str, max_tokens: int) -> dict[str, Any]:
        """The answer, the time to its first token, and the tokens that each tier served."""
        body = {
            "messages": [{"role": "user", "content": question}],
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        before = self._metric(_CACHED_TOKENS, "source")
        started = time.perf_counter()
        first = 0.0
        text = ""
        tokens = 0
        with self._open("/v1/chat/completions", body) as stream:
            for line in filter(lambda line: line.startswith(b"data: {"), stream):
                chunk = json.loads(line[6:])
                if "error" in chunk:
                    raise self._failure("the engine failed a request")
                first = first or time.perf_counter() - started
                text += "".join(c["delta"].get("content") or "" for c in chunk["choices"])
                tokens = (chunk.get("usage") or {}).get("prompt_tokens", tokens)
        served = self._metric(_CACHED_TOKENS, "source") - before
        return {"first_token_s": first, "prompt_tokens": tokens, "served": served, "answer": text}

    def fill_gpu(self, seed: int) -> None:
        prompt = [1000 + seed, *range(2000, 2000 + _LONGEST_PROMPT - 1)]
        with self._open("/v1/completions", {"prompt": prompt, "max_tokens": 1}) as reply:
            reply.read()

    def wait_for_flush(self) -> None:
        for _ in range(_FLUSH_POLLS):
            time.sleep(1.2)  # Gauges are refreshed once a second.
            if not self._metric("vllm:kvtier_queued_blocks", "queue"):
                return

    def close(self) -> None:
        """The guardian kills all of vLLM's processes with SIGKILL."""
        self._process.communicate(b"stop")

    def _metric(self, name: str, label: str) -> Counter[str]:
        """A series' values above zero, by the value of one label."""
        if not (samples := read_samples(f"{self._url}/metrics", name, _ANSWER_SECONDS)):
            raise self._failure(f"the engine has no metric {name}")
        return +Counter({sample.labels[label]: round(sample.value) for sample in samples})

    def _failure(self, what: str) -> DemoError:
        tail = self._log.read_text(errors="replace").splitlines()[-30:]
        return DemoError("\n".join([f"{what}. Its log ends:", *map(printable, tail)]))

    def _open(self, path: str, body: object = None) -> Any:
        data = json.dumps(body).encode() if body else None
        request = Request(self._url + path, data, {"Content-Type": "application/json"})
        return direct_http.open(request, timeout=_ANSWER_SECONDS)
