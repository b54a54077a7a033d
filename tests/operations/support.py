"""The command, small disk stores, and a server of metrics."""

import contextlib
import json
import re
import shlex
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import prometheus_client
from typer.testing import CliRunner

from kvtier.cli._app import app
from kvtier.cli._check.parse_flag import read_flag
from kvtier.tiering._disk.budget import DiskBudget
from kvtier.tiering._disk.files import Write
from kvtier.tiering._disk.format import ChainEntry
from kvtier.tiering._disk.shard import Shard, ShardPlan
from kvtier.tiering._keys import KEY_BYTES
from kvtier.tiering._registry import metric_series
from kvtier.tiering._scheduler.engine import identify
from kvtier.tiering._scheduler.metrics import PREFIX
from kvtier.tiering._worker.arena import Arena

ROOT = Path(__file__).resolve().parents[2]
KVTIER = str(Path(sys.executable).with_name("kvtier"))
SLOT_BYTES, SLOTS = 8192, 32


def kvtier(*arguments, input=None):
    """Any exception but an exit would be a traceback for the user, so it fails the test."""
    words = [json.dumps(word) if isinstance(word, dict) else str(word) for word in arguments]
    return CliRunner().invoke(app, words, input=input, catch_exceptions=False)


def reported(*arguments):
    return json.loads(kvtier(*arguments, "--json").stdout)


def settings_in(command):
    """What a command gives kvtier."""
    words = shlex.split(command.replace("\\\n", " "))
    return read_flag(words[words.index("--kv-transfer-config") + 1]).settings


def flag(settings, **others):
    named = {"kv_connector": "KVTierConnector", "kv_role": "kv_both"}
    return named | {"kv_connector_extra_config": settings} | others


def contents(root):
    """Everything about a tree that a change would alter."""
    return {p: p.is_file() and (p.lstat().st_mtime_ns, p.read_bytes()) for p in root.rglob("*")}


def code_blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def table(page, heading):
    """The rows of the first table under a heading, by the name in their first cell."""
    section = (ROOT / "docs" / page).read_text().split(f"# {heading}\n")[1]
    lines = re.search(r"(^\|.*\n)+", section, re.MULTILINE)[0].splitlines()[2:]
    rows = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]
    return {row[0].strip("`"): row[1:] for row in rows}


class Writer:
    """Holds a shard as an engine's worker does, until `close`."""

    def __init__(self, *roots, blocks=10, model="tiny", rank=0, shard=0, **facts):
        identity = identify(model, {"dtype": "bfloat16", "model": {"weights": "a"}} | facts)
        notes = identity._asdict() | {"slot_bytes": SLOT_BYTES, "width": 16, "block_size": 16}
        budget = DiskBudget(1 << 30, SLOTS, SLOTS, SLOT_BYTES, 0)
        self.fingerprint = identity.fingerprint
        self.folder = roots[0] / f"kvtier-{self.fingerprint}-shard{shard}-rank{rank}"
        self.shard = Shard(ShardPlan(list(map(str, roots)), self.fingerprint, rank, notes, budget))
        self._rows, self._random = Arena.create(SLOTS, SLOT_BYTES).buffers, np.random.default_rng(0)
        assert self.shard.claim(shard, 0, False)
        self.shard.grow(np.arange(1, SLOTS + 1, dtype=np.int32).tobytes(), 1 << 30)
        self.write(blocks)

    def write(self, blocks):
        """Fill the first slots with new blocks."""
        self._rows[:] = self._random.integers(256, size=self._rows.shape, dtype=np.uint8)
        slots = list(range(1, blocks + 1))
        keys = [self._random.bytes(KEY_BYTES) for _ in slots]
        chain = [ChainEntry(n, keys[n - 1], b"", bytes(64), b"") for n in slots]
        self.shard.store.write(self._rows, Write(0, list(range(blocks)), slots, keys, slots, chain))

    def close(self):
        self.shard.release()
        return self


class Metrics:
    """The engine's series, exposed by the library that vLLM uses."""

    def __init__(self, model="tiny", engines=1):
        self.registry, self._series = prometheus_client.CollectorRegistry(), {}
        for name, series in metric_series().items():
            labels = ["model_name", "engine", *filter(None, [series.label])]
            kind = getattr(prometheus_client, series.kind.title())
            metric = kind(PREFIX + name, series.help, labels, registry=self.registry)
            for engine in range(engines):
                for value in series.values:
                    child = metric.labels(model, engine, *filter(None, [value]))
                    self._series[name, value, engine] = child

    def add(self, name, label, amount, engine=0):
        child = self._series[name, label, engine]
        (child.observe if metric_series()[name].kind == "histogram" else child.inc)(amount)

    def __call__(self):
        return 200, prometheus_client.generate_latest(self.registry)


@contextlib.contextmanager
def serving(answer):
    """Yields the address of a server whose /metrics gives `answer()`: a status and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answer() if self.path == "/metrics" else (404, b"")
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
