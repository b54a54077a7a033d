"""Flusher actors, on a cluster and on a private Ray, with toy engines."""

import contextlib
import ipaddress
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from kvtier.tiering._ray import supervisor
from kvtier.tiering._runtime.interpreter import this_interpreter
from kvtier.tiering._runtime.rpc import Address
from tests.cluster.nodes import Cluster, eventually
from tests.cluster.toy import Text, Toy
from tests.engines import alive
from tests.inside import tokens_by_source

pytestmark = pytest.mark.slow

_TAKE_EVERY_CPU = """
import sys, ray
ray.init(sys.argv[1], log_to_driver=False)
group = ray.util.placement_group([{"CPU": 1}] * 2)
group.wait(120)
print("taken", flush=True)
sys.stdin.read()
"""


def disk(folder):
    return {"disk_path": str(folder), "disk_size": "1MiB"}


def from_disk(toy, text):
    toy.inside.forget()
    hit = toy.load(text)
    return tokens_by_source(hit).get("disk", 0) if hit else 0


def written_by(toy, flusher):
    """Whether a new prompt is written by just this flusher, and comes back whole."""
    before = toy.count(f"flushed_blocks:{flusher}")
    text = toy.compute(Text())
    assert toy.flush() and from_disk(toy, text) == 320
    return toy.count(f"flushed_blocks:{flusher}") == before + 20


@contextlib.contextmanager
def child(*arguments, **options):
    """A Python process that has printed its first line. It ends with its input."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, *arguments], **pipes, **options) as process:
        assert process.stdout.readline()
        yield process


def gone_in_ten_seconds(engine, processes):
    engine.kill()
    psutil.wait_procs(processes, timeout=10)
    return not any(map(alive, processes))


@pytest.fixture(scope="module")
def toy(cluster, toys, tmp_path_factory):
    """Its actor has started while all the cluster's CPUs were taken."""
    with toys() as start:
        with cluster.nodes[0].inside(), child("-c", _TAKE_EVERY_CPU, cluster.address):
            toy = start(1, **disk(tmp_path_factory.mktemp("disk")))
            eventually(lambda: toy.level("flushers:ray"))
        yield toy


@pytest.mark.every_release
def test_the_actor_writes_and_takes_no_resources(cluster, toy):
    before = toy.actor().io_counters().write_chars
    assert written_by(toy, "ray")
    assert toy.actor().io_counters().write_chars - before >= 20 * toy.block_bytes
    free = cluster.ask("ray.available_resources()")
    assert (free["CPU"], free["GPU"]) == (2, 2)


def test_a_thread_stands_in_for_a_killed_actor_until_a_new_one_comes(toy):
    (old := toy.actor()).kill()
    assert written_by(toy, "thread")
    eventually(lambda: toy.level("flushers:ray") and toy.actor() != old)
    assert written_by(toy, "ray") and toy.count("faults:flusher")


def test_a_frozen_actor_is_dead_before_its_slots_are_reused(toy, monkeypatch):
    monkeypatch.setattr(supervisor, "ACTOR_SECONDS", 1.0)
    eventually(lambda: toy.level("flushers:ray"))
    (frozen := toy.actor()).suspend()
    first = toy.compute(Text())
    assert toy.flush() and not alive(frozen)
    assert from_disk(toy, first) == 320
    for _ in range(8):
        assert written_by(toy, "thread") or toy.level("flushers:ray")
    assert toy.inside.ledger.disk.evictions and not toy.count("faults:checksum")


def test_a_worker_that_no_node_can_reach_flushes_in_a_thread(toys, tmp_path, caplog):
    elsewhere = {"arena_address": Address("kvtier-on-another-machine", None, bytes(32))}
    with toys() as start:
        toy = start(0, info=elsewhere, **disk(tmp_path))
        eventually(lambda: "no node of the Ray cluster shares this worker's memory" in caplog.text)
        assert written_by(toy, "thread")


def test_a_node_that_lacks_the_workers_python_uses_its_own(toys, tmp_path):
    in_a_container = {"python": this_interpreter()._replace(executable="/no such/python")}
    with toys() as start:
        toy = start(0, info=in_a_container, **disk(tmp_path))
        eventually(lambda: toy.level("flushers:ray"))
        assert written_by(toy, "ray")


def test_a_killed_engine_leaves_no_actor_on_the_cluster(cluster, toy):
    def running():
        return {*cluster.processes("ray::Flusher"), *cluster.processes("ray::Directory")}

    # The other engine may be replacing its actor, which must not be taken for this one's.
    eventually(lambda: toy.level("flushers:ray"))
    before = running()
    settings = json.dumps({"ray_address": cluster.address, "pool": "of one"})
    with cluster.nodes[1].inside(), child("-m", "tests.cluster.toy", settings) as engine:
        actors = running() - before
        drivers = psutil.Process(engine.pid).children()
        assert len(actors) >= 5 and len(drivers) == 1
        assert gone_in_ten_seconds(engine, [*actors, *drivers])


def test_a_private_ray_is_quiet_stays_on_loopback_and_leaves_nothing(cluster, tmp_path):
    # What a head leaves when its driver is killed along with the engine.
    (abandoned := Path(f"/tmp/kvtier-ray-test{os.getpid()}")).mkdir()
    (abandoned / "kvtier.lock").touch()
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    arguments = "-m", "tests.cluster.toy", json.dumps(disk(tmp_path / "disk"))
    with (
        cluster.nodes[0].inside(),
        open(tmp_path / "log", "w") as log,
        child(*arguments, env=env | {"TMPDIR": "/tmp"}, stderr=log) as engine,
    ):
        processes = psutil.Process(engine.pid).children(recursive=True)
        (head,) = (process for process in processes if process.name() == "gcs_server")
        home = Path(head.environ()["HOME"])
        assert home.stat().st_mode & 0o777 == 0o700 and not abandoned.exists()
        listening = set()
        shared = set()
        for process in filter(alive, processes):
            with contextlib.suppress(psutil.NoSuchProcess):
                ports = (c for c in process.net_connections() if not c.raddr)
                listening |= {(process.name(), c.laddr.ip) for c in ports}
                shared |= {m.path for m in process.memory_maps() if m.path.startswith("/dev/shm")}
        assert listening
        assert not {(name, ip) for name, ip in listening if not is_loopback(ip)}
        assert gone_in_ten_seconds(engine, processes)
    assert not home.exists() and not any(map(os.path.exists, shared))
    assert (tmp_path / "log").read_text() == ""


def is_loopback(ip):
    return ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback


@pytest.mark.soak
def test_ninety_seconds_without_the_head(tmp_path, monkeypatch):
    with Cluster() as cluster, contextlib.ExitStack() as stack:
        for name, value in cluster.env.items():
            monkeypatch.setenv(name, value)
        with cluster.nodes[1].inside():
            toy = stack.enter_context(Toy(ray_address=cluster.address, **disk(tmp_path)))
        eventually(lambda: toy.level("flushers:ray"))
        cluster.nodes[0].kill()
        deadline = time.monotonic() + 90
        while time.monotonic() < deadline:
            written_by(toy, "ray")
            time.sleep(3)
        assert written_by(toy, "thread")
