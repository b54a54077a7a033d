"""Real engines under Ray: pools, vLLM's Ray executor, and the example jobs."""

import contextlib
import re
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests import models
from tests.cluster.jobs import EXAMPLES, JOB, SMALL, assert_batch_job_shared
from tests.cluster.nodes import Cluster, eventually
from tests.engines import Server
from tests.offline import connector

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

_seeds = iter(range(1, 1000))


class Engine:
    """`vllm serve` on one node of a cluster."""

    def __init__(self, cluster, node, model, *arguments, **settings):
        self.node = cluster.nodes[node]
        flag = connector(ray_address=cluster.address, pool="engines", host_size="32MiB", **settings)
        env = dict(cluster.env)
        if "ray" in arguments:
            env |= {"RAY_ADDRESS": cluster.address, "VLLM_HOST_IP": self.node.ip}
        small = (f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items())
        with self.node.inside():
            self.server = Server(model, "--kv-transfer-config", flag, *small, *arguments, env=env)
            self.server.start()

    def ask(self, prompt, **extra):
        with self.node.inside():
            return self.server.complete(prompt, **extra)

    def metric(self, name, **labels):
        with self.node.inside():
            return self.server.metric(f"vllm:{name}", **labels)

    def served_by(self, source):
        return self.metric("prompt_tokens_cached_by_source", source=source)

    def await_peers(self, count):
        eventually(lambda: self.metric("kvtier_peers") == count, 240)


@contextlib.contextmanager
def running(*engines):
    try:
        for engine in engines:
            with engine.node.inside():
                engine.server.wait()
            engine.ask([1, 2, 3])  # Metrics start with the first step.
        for engine in engines:
            engine.await_peers(len(engines) - 1)
        yield engines
    finally:
        for engine in engines:
            engine.server.kill()


def computed(engine, **extra):
    """A new prompt, its answer when computed, and its answer from the device."""
    prompt = models.prompt(300, next(_seeds))
    return prompt, engine.ask(prompt, **extra), engine.ask(prompt, **extra)


def assert_peer_hit(owner, other, idle=0.5):
    """A busy machine can make a lookup late, so it takes a few tries. Each must be right."""
    for _ in range(8):
        prompt, cold, warm = computed(owner)
        time.sleep(idle)
        before = other.served_by("p2p")
        answer = other.ask(prompt)
        assert answer == (warm if answer.cached_tokens else cold)
        if answer.cached_tokens:
            assert other.served_by("p2p") - before == answer.cached_tokens >= 256
            return
        time.sleep(2)
    pytest.fail(f"no peer hit:\n{other.server.log()[-3000:]}")


class TestTwoEngines:
    """A reads a store that a job has prepared, and vLLM's Ray executor puts its worker on the
    head's node, away from its scheduler. B is on the other node, and has no disk."""

    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls, cluster, llama, documents, tmp_path_factory):
        store = tmp_path_factory.mktemp("store")
        b = Engine(cluster, 1, llama)
        try:
            cluster.run(EXAMPLES / "precompute.py", llama, documents, store, "--size=32MiB", *JOB)
        except BaseException:
            b.server.kill()
            raise
        disk = {"disk_path": str(store), "disk_mode": "read-only"}
        with running(
            Engine(cluster, 1, llama, "--distributed-executor-backend", "ray", **disk), b
        ) as pair:
            if cluster.isolated:  # There are no peer hits while the directory spreads.
                eventually(lambda: cluster.partitions() == [2, 2])
            for engine in pair:
                engine.await_peers(1)
            yield pair

    def test_a_prepared_store_is_a_hit_here_and_on_a_peer(self, pair, documents):
        a, b = pair
        for engine, source, names in ((a, "disk", "0"), (b, "p2p", "123")):
            for name in names:
                prompt = list((documents / f"{name}.txt").read_bytes())
                with engine.node.inside():
                    tokenized = engine.server.post("/tokenize", {"prompt": bytes(prompt).decode()})
                answer = engine.ask(tokens := tokenized["tokens"])
                if answer.cached_tokens:
                    break
            assert engine.served_by(source) == answer.cached_tokens == 304
            assert engine.ask(tokens, cache_salt="other").cached_tokens == 0
            assert engine.ask(tokens, cache_salt="other") == answer

    def test_what_an_idle_engine_computed_is_an_exact_hit_on_the_other(self, pair):
        a, b = pair
        assert_peer_hit(a, b, idle=10)
        assert_peer_hit(b, a)
        assert b.metric("kvtier_hit_tokens", tier="peer") == b.served_by("p2p")
        assert b.metric("kvtier_transfer_bytes", route="peer_to_device") == 1024 * b.served_by(
            "p2p"
        )
        assert "pool 'engines'" in b.server.log()

    def test_salts_do_not_mix(self, pair):
        a, b = pair
        prompt, cold, _ = computed(a, cache_salt="one")
        assert_peer_hit(a, b)  # So the directory has heard of that prompt too.
        assert b.ask(prompt, cache_salt="two") == cold

    def test_a_killed_partition_costs_only_hits(self, cluster, pair):
        a, b = pair
        prompt, cold, warm = computed(a)
        for partition in cluster.processes("ray::Directory"):
            partition.kill()
        assert b.ask(prompt) in (cold, warm)
        eventually(lambda: b.metric("kvtier_faults", kind="pool"))
        b.await_peers(1)
        assert_peer_hit(a, b)

    def test_an_owner_killed_in_mid_transfer_costs_only_the_hit(self, cluster, pair):
        a, b = pair
        actor = psutil.Process(int(re.findall(r"is up \(pid (\d+)", a.server.log())[-1]))
        assert actor in cluster.nodes[0].processes("ray::Flusher")
        prompt, cold, _ = computed(a)
        assert_peer_hit(a, b)
        failed = b.metric("kvtier_misses", reason="load_failed")
        actor.suspend()
        with ThreadPoolExecutor(1) as thread:
            answer = thread.submit(b.ask, prompt)
            time.sleep(1)
            actor.kill()
            a.server.kill()
            assert answer.result().logprobs == cold.logprobs
        eventually(lambda: b.metric("kvtier_misses", reason="load_failed") == failed + 1, 10)
        b.await_peers(0)


@pytest.mark.soak
def test_the_batch_job(cluster, llama, documents):
    job = EXAMPLES / "batch_job.py", llama, documents, *["Who?"] * 3, "--max-tokens=4", *JOB
    assert_batch_job_shared(cluster, llama, documents, cluster.run(*job))


@pytest.mark.soak
def test_a_hybrid_model_on_two_ranks_and_then_ninety_seconds_without_the_head(tmp_path):
    model = models.lfm2(tmp_path / "model")
    ranks = ("--tensor-parallel-size", 2)
    with Cluster() as cluster:
        engines = [Engine(cluster, node, model, *ranks) for node in range(2)]
        with running(*engines) as (a, b):
            assert_peer_hit(a, b)
            cluster.nodes[0].kill()
            deadline = time.monotonic() + 90
            while time.monotonic() < deadline:
                prompt, cold, _ = computed(a)
                assert b.ask(prompt).logprobs == cold.logprobs
                time.sleep(3)
            assert b.metric("kvtier_peers") == 0
