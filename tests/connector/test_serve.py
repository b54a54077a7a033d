"""`vllm serve` with the one flag, against the same server without it."""

import hashlib
import os
import random
import re
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import msgspec
import psutil
import pytest
import zmq

from kvtier.events._key_file import write_key
from kvtier.tiering._ledger.repeats import USED_SECONDS
from tests import models
from tests.dynamo import Dynamo
from tests.engines import Server, alive, free_port
from tests.gpu.clients import served, settle
from tests.offline import SOURCES, Follower, connector
from tests.operations.support import kvtier, reported
from tests.stores import eventually

pytestmark = pytest.mark.slow

SMALL = ("--num-gpu-blocks-override", 48, "--max-model-len", 300)


def ask(server, prompt, **extra):
    """The completion, and the tokens that each of vLLM's sources served for it."""
    before = served(server)
    completion = server.complete(prompt, **extra)
    return completion, dict(served(server) - before)


def fill(server, prompts, seeds=iter(range(1000, 10**6))):  # noqa: B008
    for _ in range(prompts):
        server.complete(models.prompt(290, next(seeds)), max_tokens=1)


def conversations(seed, turns, count=10):
    """Prompts that share beginnings, grow and branch."""
    rng = random.Random(seed)
    talks = [models.prompt(40, seed * 100 + n // 2) for n in range(count)]
    for _ in range(turns):
        number = rng.randrange(count)
        kept = talks[number][: rng.choice([60, 220, 220, 220])]
        talks[number] = kept + models.prompt(rng.randrange(1, 70), rng.random())
        yield talks[number]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.llama(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def plain(model):
    with Server(model, "--num-gpu-blocks-override", 2000, "--max-model-len", 300) as server:
        yield server


def device_hit(plain, prompt, **extra_body):
    plain.complete(prompt, **extra_body)
    return plain.complete(prompt, **extra_body)


def assert_alike(ours, right):
    """For runs that computed in other batches, which changes the last bits."""
    assert ours.tokens == right.tokens
    assert ours.logprobs == pytest.approx(right.logprobs, abs=1e-3)


class Deployment:
    """One command line, started again and again on the same disk."""

    def __init__(self, model, folder, private):
        self.folder = folder
        self.key = private / "events.key"
        write_key(self.key)
        self.events = f"tcp://127.0.0.1:{free_port()}"
        self.theirs = f"ipc://{private}/vllm"
        self.replay = f"{self.theirs}-replay"
        stream = {"endpoint": self.theirs, "replay_endpoint": self.replay}
        settings = {"host_size": "2MiB", "disk_path": str(folder), "disk_size": "12MiB"}
        settings["policy"] = "lru"  # So that a test can say which tier will serve.
        settings["events_key_file"] = str(self.key)
        self._args = (
            *(model, *SMALL, "--enable-sleep-mode"),
            *("--kv-transfer-config", connector(**settings, events_endpoint=self.events)),
            *("--kv-events-config", {"enable_kv_cache_events": True, **stream}),
        )
        self.server = None

    def restart(self, **env):
        if self.server:
            self.server.kill()
        self.server = Server(*self._args, env=env).start()
        return self.server.wait()


@pytest.fixture(scope="module")
def deployment(model, plain, tmp_path_factory):
    deployment = Deployment(model, tmp_path_factory.mktemp("kv"), tmp_path_factory.mktemp("run"))
    try:
        deployment.restart(VLLM_WORKER_MULTIPROC_METHOD="spawn")
        yield deployment
    finally:
        deployment.server.kill()


@pytest.fixture
def server(deployment):
    deployment.server.reset(external=True)
    yield deployment.server
    assert not deployment.server.metric("vllm:kvtier_faults", kind="internal")


def test_host_and_disk_hits_equal_a_device_hit(server, plain):
    prompt = models.prompt(200, 1)
    assert ask(server, prompt) == (plain.complete(prompt), {})
    right = plain.complete(prompt)
    fill(server, 3)
    assert ask(server, prompt) == (right, {"host": 192})
    settle(server)
    server.reset()  # The host tier goes on to hold the blocks of others.
    fill(server, 12)
    assert ask(server, prompt) == (right, {"disk": 192})
    assert server.metric("vllm:kvtier_copy_paths", path="cpu") == 1
    assert "set kv_load_failure_policy to recompute" in server.log()
    assert re.search(
        r"fingerprint \w+; host 2MiB \(\d+ blocks, [\d,]+ tokens\); disk", server.log()
    )


def report_on(server, prompt, **extra):
    body = {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": {"kvtier": {"report": True}}}
    return server.post("/v1/completions", body | extra)["kv_transfer_params"]["kvtier"]


def test_a_report_says_why_a_hit_ended(server):
    def reason_and_tokens(prompt, **extra):
        found = report_on(server, prompt, **extra)
        assert found["computed"] == len(prompt) - sum(found["tokens"].values())
        return found["reason"], found["tokens"]

    text, date = models.prompt(280, "talk"), models.prompt(8, "date")
    assert reason_and_tokens(text[:140]) == ("new", {})
    assert reason_and_tokens(text[:200]) == ("continued", {"gpu": 128})
    assert reason_and_tokens(text[:70] + text[140:]) == ("diverged", {"gpu": 64})
    assert reason_and_tokens(date + text[:200]) == ("new", {})
    assert reason_and_tokens(text[:200], prompt_logprobs=0) == ("not_cacheable", {})
    fill(server, 3)
    assert reason_and_tokens(text[:200]) == ("continued", {"cpu": 192})
    before = server.metric("vllm:kvtier_computed_tokens", reason="evicted")
    fill(server, 45)
    assert reason_and_tokens(text[:200]) == ("evicted", {})
    eventually(lambda: server.metric("vllm:kvtier_computed_tokens", reason="evicted") > before)
    (engine,) = reported("top", server.url, "--interval", 0.05)["engines"]
    assert engine["computed_tokens"]["evicted"] == before + 200
    assert engine["other_sizes"]["disk"]["2x"] > 0


def test_tenants_are_listed_by_digest(server):
    for seed in (1, 1, 2):
        server.complete(models.prompt(200, seed), cache_salt="ferries")
    (ours,) = reported("tenants", "--salt", "ferries")["tenants"]
    assert hashlib.sha256(b"ferries").hexdigest().startswith(ours["tenant"])
    assert (ours["requests"], ours["hit_rate"]) == (3, 192 / 600)
    assert ours["held_bytes"]["gpu"] == 24 * 16384
    listing = kvtier("tenants").stdout
    assert ours["tenant"] in listing and "ferries" not in listing + server.get("/metrics")
    assert kvtier("tenants", "--salt", "nobody").exit_code == 3


def test_a_recording_has_no_prompt_and_predicts_the_hit_rate(server, tmp_path, monkeypatch):
    rng, talks, served = random.Random(0), [[] for _ in range(150)], []

    def serve_between_fetches(_):
        for turn in range(len(served), len(served) + 10):
            number = int(rng.expovariate(1 / 60)) % len(talks)
            talk = talks[number] if 0 < len(talks[number]) < 270 else models.prompt(200, f"t{turn}")
            prompt = talk + models.prompt(5, f"u{turn}")
            done = server.complete(
                prompt, rng.choice([1, 1, 1, 12]), cache_salt=f"salt-{number % 2}"
            )
            talks[number] = prompt + done.tokens
            served.append((done.cached_tokens, len(prompt)))
        return len(served) == 170

    stop = nullcontext(SimpleNamespace(wait=serve_between_fetches))
    monkeypatch.setattr("kvtier.cli._record.command._stop_signal", lambda: stop)
    result = kvtier("record", "--seconds", 600, trace := tmp_path / "trace.jsonl")
    assert (result.exit_code, result.stdout) == (0, f"Wrote 170 requests to {trace}\n")
    cached, total = map(sum, zip(*served, strict=True))
    assert "salt-" not in trace.read_text() and trace.stat().st_mode & 0o777 == 0o600
    sizes = []
    for option, tier in (("device", "gpu"), ("host", "cpu"), ("disk", "disk")):
        sizes += f"--{option}-size", f"{server.metric('vllm:kvtier_budget_bytes', tier=tier):.0f}B"
    found = reported("simulate", trace, "--bytes-per-token", 1024, "--policy", "lru", *sizes)
    print("hit rates, real and simulated:", cached / total, found["hit_rate"])
    assert (found["input_tokens"], len(found["tenants"])) == (total, 2)
    assert found["hit_rate"] == pytest.approx(cached / total, abs=0.03)
    unbounded = reported("simulate", trace, "--capacity-tokens", 10**6)["hit_rate"]
    assert unbounded > found["hit_rate"] + 0.03


def test_a_ray_actor_writes_and_serving_goes_on_when_it_is_killed(server, plain):
    def actors():
        return re.findall(r"the flusher actor of rank 0 is up \(pid (\d+)\)", server.log())

    def written():
        settle(server)
        return {
            by: server.metric("vllm:kvtier_flushed_blocks", flusher=by) for by in ("ray", "thread")
        }

    actor = psutil.Process(int(eventually(actors, 180)[-1]))
    assert "ray::Flusher" in actor.cmdline()[0]
    before, wrote = written(), actor.io_counters().write_chars
    server.complete(first := models.prompt(200, 2))
    assert written() == {"ray": before["ray"] + 12, "thread": before["thread"]}
    assert actor.io_counters().write_chars - wrote >= 12 * 16384

    known = len(actors())
    actor.send_signal(signal.SIGKILL)
    server.complete(second := models.prompt(200, 3))
    assert sum(written().values()) == sum(before.values()) + 24
    eventually(lambda: len(actors()) > known, 180)
    fill(server, 12)
    for prompt in (first, second):
        assert ask(server, prompt) == (device_hit(plain, prompt), {"disk": 192})
    assert server.metric("vllm:kvtier_faults", kind="flusher") >= 1


def test_a_damaged_record_is_a_counted_miss(deployment, server, plain):
    prompt = models.prompt(200, 4)
    server.complete(prompt)
    settle(server)
    fill(server, 12)
    (data,) = deployment.folder.glob("*/data")
    with open(data, "r+b") as file:
        (byte,) = os.pread(file.fileno(), 1, at := 7 * 16384 + 99)
        os.pwrite(file.fileno(), bytes([byte ^ 1]), at)
    before = server.metric("vllm:kvtier_faults", kind="checksum")
    completion = server.complete(prompt)
    assert 0 < completion.cached_tokens < 192
    assert_alike(completion, plain.complete(prompt))
    assert server.metric("vllm:kvtier_faults", kind="checksum") == before + 1
    assert "1 records on disk are damaged" in server.log()


def test_many_requests_at_once_get_the_right_answers(server, plain):
    prompts = list(conversations(1, 60))
    before = served(server)
    with ThreadPoolExecutor(12) as pool:
        ours, theirs = (list(pool.map(each.complete, prompts)) for each in (server, plain))
    for mine, right in zip(ours, theirs, strict=True):
        assert_alike(mine, right)
    assert (served(server) - before)["host"] > 0
    assert server.metric("vllm:kv_cache_usage_perc") == 0


def test_requests_set_priorities_and_opt_out(deployment, server):
    follower = Follower(deployment.events, deployment.key)
    private, precious = models.prompt(200, 5), models.prompt(200, 6)
    server.complete(private, kv_transfer_params={"kvtier": {"store": False}})
    server.complete(precious)
    follower.catch_up()
    wish = {"ranges": [{"start": 0, "end": 96, "priority": 90}], "priority": "top\nsecret"}
    server.complete(precious, kv_transfer_params={"kvtier": wish})
    fill(server, 12)
    follower.catch_up()
    raised = [e for e in follower.heard if getattr(e, "old_priority", 0) == 35 and e.priority == 90]
    assert sum(len(event.block_hashes) for event in raised) == 6
    assert ask(server, precious)[1] == {"host": 96, "disk": 96}
    assert ask(server, private)[1] == {}
    assert server.metric("vllm:kvtier_faults", kind="retention") == 1
    assert r"'priority'='top\nsecret'" in server.log()


def test_only_an_explicit_reset_drops_the_cache(server, plain):
    prompt = models.prompt(200, 7)
    right = device_hit(plain, prompt)
    server.complete(prompt)
    for stop, go in (("/sleep", "/wake_up"), ("/sleep?level=2", "/wake_up"), ("/pause", "/resume")):
        server.post(stop)
        server.post(go)
        assert ask(server, prompt) == (right, {"host": 192})
    settle(server)
    fill(server, 12)
    assert ask(server, prompt) == (right, {"disk": 192})
    server.reset(external=True)
    assert ask(server, prompt)[1] == {}


@pytest.mark.parametrize(
    "body",
    [
        {"kv_transfer_params": {"kvtier": {"store": "false"}}},
        {"kv_transfer_params": {"kvtier": {"store": 0}}},
        {"kv_transfer_params": {"kvtier": {"Store": False}}},
        {"kv_transfer_params": {"KVTier": {"store": False}}},
        {"vllm_xargs": {"kvtier": '{"store": false}'}},
    ],
)
def test_a_request_that_may_mean_not_to_be_stored_is_not(server, body):
    # Each case has prompts of its own, since its last request does let the private one be stored.
    private, usual = (models.prompt(200, f"{name} {body}") for name in ("private", "usual"))
    server.complete(private, **body)
    server.complete(usual)
    server.reset()
    settle(server)
    assert [ask(server, prompt)[1] for prompt in (private, usual)] == [{}, {"host": 192}]


def test_vllms_own_stream_carries_the_tiers(deployment, server):
    from vllm.distributed.kv_events import AllBlocksCleared, BlockStored, KVEventBatch

    decoder, counts, seen = msgspec.msgpack.Decoder(KVEventBatch), Counter(), {None}
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.subscribe(b"")
        socket.connect(deployment.theirs)
        while not socket.poll(100):
            fill(server, 1)
        for number, prompt in enumerate(conversations(2, 50)):
            if number in (0, 30):
                server.reset(external=not number)
            server.complete(prompt)
        fill(server, 45)
        settle(server)
        events = []
        while socket.poll(1000):
            events += decoder.decode(socket.recv_multipart()[2]).events
    clears = [at for at, event in enumerate(events) if isinstance(event, AllBlocksCleared)]
    for event in events[clears[-2] :]:
        if isinstance(event, AllBlocksCleared):
            counts.clear()
            continue
        stored = isinstance(event, BlockStored)
        if stored:
            assert event.parent_block_hash in seen
            assert len(event.token_ids) == 16 * len(event.block_hashes)
            seen.update(event.block_hashes)
        for block in event.block_hashes if event.medium != "GPU" else ():
            counts[block, event.medium] += 1 if stored else -1
            assert counts[block, event.medium] == stored  # So a set would say the same.
    settle(server)
    for medium, tier in [("CPU", "cpu"), ("STORAGE", "disk")]:
        held = sum(count for (_, where), count in counts.items() if where == medium)
        assert held * 16384 == server.metric("vllm:kvtier_held_bytes", tier=tier) > 0


def test_dynamo_follows_each_move_and_catches_up_when_it_joins_late(deployment, server):
    prompt = models.prompt(200, 10)

    def agree(router, source):
        eventually(lambda: router.overlap(prompt) == {source: 192})
        assert ask(server, prompt)[1] == {source: 192}

    with Dynamo(deployment.theirs, deployment.replay) as early:
        server.complete(prompt)
        agree(early, "device")
        fill(server, 3)
        agree(early, "host")
        settle(server)
        server.reset()
        eventually(lambda: "device" not in early.overlap(prompt))  # Though the engine is idle.
        fill(server, 12)
        eventually(lambda: early.overlap(prompt) == {"disk": 192})
        with Dynamo(deployment.theirs) as late:  # It cannot ask for what it has missed.
            time.sleep(USED_SECONDS)
            server.complete(prompt)
            fill(server, 12)
            eventually(lambda: early.overlap(prompt) == {"disk": 192})
            agree(late, "disk")


def test_an_idle_engine_loses_nothing_to_sigkill_and_subscribers_follow(deployment, server, plain):
    early, totals = Follower(deployment.events, deployment.key), Counter()

    def churn(server, followers, prompts):
        for prompt in prompts:
            predictions = [follower.predict(prompt, quiet=0.1) for follower in followers]
            completion, sources = ask(server, prompt)
            assert predictions == [sources] * len(followers)
            assert completion.cached_tokens == sum(sources.values())
            totals.update(sources)

    prompts = list(conversations(3, 60, count=24))
    churn(server, [early], prompts[:30])
    churn(server, [early, Follower(deployment.events, deployment.key)], prompts[30:])
    assert all(totals[source] for source in SOURCES)

    never_evicted = models.prompt(200, 8)
    server.complete(never_evicted)
    family = psutil.Process(server.pid).children(recursive=True)
    time.sleep(20)
    server.kill()
    eventually(lambda: not any(map(alive, family)), 10)

    server = deployment.restart()
    early.await_new_epoch()
    with Dynamo(deployment.theirs, deployment.replay) as router:  # Before any request.
        eventually(lambda: router.overlap(never_evicted) == {"disk": 192})
    assert early.predict(never_evicted) == {"disk": 192}
    assert ask(server, never_evicted) == (device_hit(plain, never_evicted), {"disk": 192})
    for prompt in prompts:
        assert sum(early.predict(prompt, quiet=0).values()) == (len(prompt) - 1) // 16 * 16
    churn(server, [early], prompts[::6])


def test_no_kv_of_old_weights_is_served(server, tmp_path):
    """It is last, since the disk tier stays off afterwards."""
    prompt, newer = models.prompt(200, 9), models.llama(tmp_path, seed=1)
    old = server.complete(prompt)
    fill(server, 3)
    server.complete(prompt)
    reload = {"method": "reload_weights", "kwargs": {"weights_path": str(newer)}}
    server.post("/collective_rpc", reload)
    fill(server, 3)  # It evicts the old blocks, which must not be kept.
    server.reset()
    new, sources = ask(server, prompt)
    assert sources == {} and new.logprobs != old.logprobs
    right = server.complete(prompt)
    fill(server, 3)
    assert ask(server, prompt) == (right, {"host": 192})
    assert server.metric("vllm:kvtier_disk_state", state="off") == 1
    assert "any other tier is off until a restart" in server.log()
