"""One engine in a locked-down container, and the operator's commands beside it."""

import json
import os
import re
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests import models
from tests.engines import Server

from .container import USER, contained, unavailable
from .support import KVTIER, Metrics, Writer, contents, flag, kvtier, reported

pytestmark = pytest.mark.slow

PROMPT = models.prompt(200)
CACHED = 192


@pytest.fixture(scope="module", autouse=True)
def _needs_root():
    if reason := unavailable():
        pytest.skip(reason)


class ContainedServer(Server):
    def __init__(self, model, settings, read_only=(), writable=()):
        arguments = "--num-gpu-blocks-override", 32, "--max-model-len", 300
        # The tests' own folder of bytecode could not be written, so the installed one is used.
        env = {"PYTHONPYCACHEPREFIX": ""}
        super().__init__(model, "--kv-transfer-config", flag(settings), *arguments, env=env)
        self._command = contained(self._command, [model, *read_only], writable)

    def ask(self, prompt):
        """The completion, and the tokens that each tier served for it."""
        before = self._served()
        completion = self.complete(prompt)
        until(
            lambda: sum(self._served().values()) == sum(before.values()) + completion.cached_tokens
        )
        return completion, {t: n - before[t] for t, n in self._served().items() if n > before[t]}

    def fill(self, seeds):
        for seed in seeds:
            self.complete(models.prompt(200, seed), max_tokens=1)
            until(lambda: not self.metric("vllm:kvtier_queued_blocks"))

    def _served(self):
        return {t: self.metric("vllm:kvtier_hit_tokens", tier=t) for t in ("gpu", "cpu", "disk")}


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def volume(path):
    path.mkdir(exist_ok=True)
    for each in (path, *path.rglob("*")):
        os.chown(each, USER, USER)
    return path


def tiny_model(path):
    return volume(models.llama(path))


def run(command, **volumes):
    return subprocess.run(contained(command, **volumes), capture_output=True, text=True)


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    return volume(tmp_path_factory.mktemp("kv"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model") / "tiny")


def settings(disk):
    return {"host_size": "1MiB", "disk_path": str(disk), "disk_size": "20MiB"}


@pytest.fixture(scope="module")
def engine(model, disk):
    """The server, once the same prompt has been served from each tier, and those answers."""
    with ContainedServer(model, settings(disk), writable=[disk]) as server:
        server.complete(PROMPT)
        answers = [server.ask(PROMPT)]
        until(lambda: "flusher actor" in server.log() or "in a thread" in server.log())
        for seeds in (range(1, 4), range(4, 16)):
            server.fill(seeds)
            answers.append(server.ask(PROMPT))
        yield server, answers


def test_the_engine_is_really_confined(engine):
    process = psutil.Process(engine[0].pid)
    mounts = [line.split() for line in Path(f"/proc/{process.pid}/mounts").read_text().splitlines()]
    options = {mount[1]: mount[3].split(",") for mount in mounts}
    assert set(process.uids()) == {USER}
    assert "ro" in options["/"] and "ro" in options["/tmp/home"]
    assert "size=65536k" in options["/dev/shm"]
    assert re.search(
        r"locked memory +65536 +65536", Path(f"/proc/{process.pid}/limits").read_text()
    )


def test_host_and_disk_hits_equal_a_device_hit(engine):
    completions, tiers = zip(*engine[1], strict=True)
    assert tiers == ({"gpu": CACHED}, {"cpu": CACHED}, {"disk": CACHED})
    assert completions[0] == completions[1] == completions[2]


def test_a_ray_actor_flushes_with_no_fault(engine):
    server, _ = engine
    assert server.metric("vllm:kvtier_flushed_blocks", flusher="ray") > 0, server.log()
    assert server.metric("vllm:kvtier_faults") == 0, server.log()


def test_top_shows_each_tiers_hits(engine):
    (figures,) = reported("top", engine[0].url, "--interval", 0.05)["engines"]
    for name in ("gpu", "cpu", "disk"):
        tier = figures["tiers"][name]
        assert tier["hit_rate"] == CACHED / (19 * len(PROMPT))
        assert 0 < tier["held_bytes"] <= tier["budget_bytes"]
    assert (figures["disk_state"], figures["flushers"]) == ("ready", {"ray": 1})


def test_the_stand_in_for_metrics_has_the_engines_names_and_labels(engine):
    def shape(text):
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        ours = (s for s in samples if "kvtier" in s.name and not s.name.endswith("_created"))
        return {(sample.name, frozenset(sample.labels)) for sample in ours}

    assert shape(engine[0].get("/metrics")) == shape(Metrics()()[1].decode())


def test_check_foretells_the_engines_sizes(engine, disk):
    as_on_the_cpu_host = "--bytes-per-token", 1024, "--block-size", 16
    tokens = reported("check", settings(disk), *as_on_the_cpu_host)["tokens"]
    for tier in ("cpu", "disk"):
        assert engine[0].metric("vllm:kvtier_budget_bytes", tier=tier) == tokens[tier] * 1024


def test_store_beside_the_engine(engine, model, disk):
    server, _ = engine
    until(lambda: not server.metric("vllm:kvtier_queued_blocks"))
    (store,) = reported("store", "list", disk)["stores"]
    assert (store["model"], store["blocks"], store["in_use"]) == (str(model), 16 * 12, True)
    assert reported("store", "verify", disk)["ok"]
    refusal = kvtier("store", "remove", store["fingerprint"], disk, "--yes")
    assert refusal.exit_code == 2 and "running engine" in refusal.stderr


def test_commands_on_a_read_only_mount(tmp_path):
    writer = Writer(tmp_path).close()
    before = contents(volume(tmp_path))

    def there(*words):
        return run([KVTIER, *words], read_only=[tmp_path])

    (store,) = json.loads(there("store", "list", tmp_path, "--json").stdout)["stores"]
    assert (store["blocks"], store["in_use"]) == (10, None)
    assert "10 records, all intact" in there("store", "verify", tmp_path).stdout
    assert "read-only" in there("store", "remove", writer.fingerprint, tmp_path, "-y").stderr
    assert "not writable" in there("check", json.dumps(settings(tmp_path))).stdout
    assert contents(tmp_path) == before


def test_another_users_store_is_not_taken_for_empty(tmp_path):
    Writer(tmp_path).close()
    tmp_path.chmod(0o755)
    result = run([KVTIER, "store", "list", tmp_path], read_only=[tmp_path])
    assert result.returncode == 2 and "as the engine's user" in result.stderr


@pytest.mark.soak
def test_an_engine_serves_a_prepared_store_from_a_read_only_mount(engine, model, disk):
    reading = {"host_size": "1MiB", "disk_path": str(disk), "disk_mode": "read-only"}
    with ContainedServer(model, reading, read_only=[disk]) as server:
        until(lambda: "the disk tier is open" in server.log())
        assert server.ask(PROMPT) == (engine[1][0][0], {"disk": CACHED})
