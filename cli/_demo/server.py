"""The `vllm serve` that the demo talks to, as any client would."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any, NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_TOKENS, DEVICE_BLOCKS = 16, 80
LONGEST_PROMPT = (DEVICE_BLOCKS - 1) * BLOCK_TOKENS - 2

_START_SECONDS, _ANSWER_SECONDS = 1800, 600
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class DemoError(Exception):
    pass


class Answer(NamedTuple):
    text: str
    first_token_s: float
    prompt_tokens: int


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def has_gpu() -> bool:
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    forced = os.environ.get("KVTIER_CPU_HOST") == "1"
    return not forced and not subprocess.run([sys.executable, "-c", probe]).returncode


class DemoServer:
    def __init__(self, settings: dict[str, Any], gpu: bool, log: Path) -> None:
        self._port, self._log = free_port(), log
        flag = {"kv_connector": "KVTierConnector", "kv_role": "kv_both"}
        options = {
            "kv-transfer-config": json.dumps(flag | {"kv_connector_extra_config": settings}),
            "host": "127.0.0.1",
            "port": self._port,
            "dtype": "float16" if gpu else "float32",
            # A pool so small that one other prompt evicts the text.
            "block-size": BLOCK_TOKENS,
            "num-gpu-blocks-override": DEVICE_BLOCKS,
            "max-model-len": LONGEST_PROMPT + 2,
        } | ({"gpu-memory-utilization": 0.3} if gpu else {})
        quiet = {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        host = {} if gpu else {"KVTIER_CPU_HOST": "1"}
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", MODEL]
        with open(log, "wb") as output:
            self._process = subprocess.Popen(
                [*command, "--enforce-eager", *(f"--{k}={v}" for k, v in options.items())],
                env={**os.environ, **quiet, **host, "VLLM_HOST_IP": "127.0.0.1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def wait(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), self._open("/health"):
                return
            time.sleep(0.2)
        raise self.failure("the engine did not start")

    def ask(self, question: str, max_tokens: int) -> Answer:
        body = {
            "messages": [{"role": "user", "content": question}],
            "max_tokens": max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        started, first, text, tokens = time.perf_counter(), 0.0, "", 0
        with self._open("/v1/chat/completions", body) as stream:
            for line in filter(lambda line: line.startswith(b"data: {"), stream):
                chunk = json.loads(line[6:])
                if "error" in chunk:
                    raise self.failure("the engine failed a request")
                first = first or time.perf_counter() - started
                text += "".join(c["delta"].get("content") or "" for c in chunk["choices"])
                tokens = (chunk.get("usage") or {}).get("prompt_tokens", tokens)
        return Answer(text, first, tokens)

    def fill_device(self, seed: int) -> None:
        prompt = [1000 + seed, *range(2000, 2000 + LONGEST_PROMPT - 1)]
        with self._open("/v1/completions", {"prompt": prompt, "max_tokens": 1}) as reply:
            reply.read()

    def metric(self, name: str, label: str = "") -> int:
        with self._open("/metrics") as reply:
            values = re.findall(rf"^{name}{{.*{label}.*}} (\S+)$", reply.read().decode(), re.M)
        return round(sum(map(float, values)))

    def kill(self) -> None:
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def failure(self, what: str) -> DemoError:
        tail = self._log.read_text(errors="replace").splitlines()[-30:]
        return DemoError("\n".join([f"{what}. Its log ends:", *tail]))

    def _open(self, path: str, body: object = None) -> Any:
        data = json.dumps(body).encode() if body else None
        url, headers = f"http://127.0.0.1:{self._port}{path}", {"Content-Type": "application/json"}
        return _http.open(urllib.request.Request(url, data, headers), timeout=_ANSWER_SECONDS)
