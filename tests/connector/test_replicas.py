"""Several engines on one disk path: deployments, tenants, and a router in front of them."""

import itertools
import json
import os
import random
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import zmq

from kvtier.events import Stopping, Subscriber
from kvtier.events._endpoints import rank_endpoint
from kvtier.tiering._disk.reclaim import GRACE_SECONDS
from tests import models
from tests.connector.test_serve import SMALL, ask, conversations, device_hit, fill
from tests.engines import Server, free_port
from tests.events.support import read_until
from tests.gpu.clients import at_once
from tests.inside import Inside
from tests.offline import Follower, Offline, connector
from tests.operations.support import kvtier, reported
from tests.stores import du, eventually, shards_in, traces

pytestmark = pytest.mark.slow

ROUTER = Path(__file__).parents[2] / "examples" / "router.py"
WARM, NOT_STORED = {"disk": 192}, {"kvtier": {"store": False}}
PATIENT = "--shutdown-timeout", 20
SLOWABLE = "--worker-extension-cls", "tests.connector.slow_drive.SlowDrive"


def flag(folder, events, host_size="1MiB"):
    settings = {"host_size": host_size, "disk_path": str(folder), "disk_size": "16MiB"}
    settings["allow_unencrypted"] = ["events"]  # `LossyRelay` has to read the stream.
    return "--kv-transfer-config", connector(**settings, flush="thread", events_endpoint=events)


def call(url, body=None):
    request = urllib.request.Request(url, body and json.dumps(body).encode())
    request.add_header("Content-Type", "application/json")
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.load(reply)
    except OSError:
        return None


def through_router(engines, *options):
    """The cached and the total prompt tokens of eight conversations of five turns."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    pairs = [part for server, events in engines for part in ("--engine", server.url, events)]
    with subprocess.Popen(
        [sys.executable, ROUTER, "--port", str(port), *pairs, *options]
    ) as router:
        try:
            eventually(lambda: str(call(f"{url}/health")).count("127.0.0.1") == 2)
            rng, talks, cached, total = random.Random(0), [[] for _ in range(8)], 0, 0
            for talk in (talk for _ in range(5) for talk in rng.sample(talks, 8)):
                talk += models.prompt(50, rng.random())
                usage = call(f"{url}/v1/completions", {"prompt": talk, "max_tokens": 1})["usage"]
                cached += (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
                total += usage["prompt_tokens"]
            return cached, total
        finally:
            router.kill()


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two engines on one folder. Its tests go in order: a reset ends their sharing."""
    folder = tmp_path_factory.mktemp("pair")
    model, streams = (
        models.llama(folder / "model"),
        [f"tcp://127.0.0.1:{free_port()}" for _ in "ab"],
    )
    flags = [flag(folder / "kv", each, "4MiB") for each in streams]  # Room for a whole burst.
    servers = [Server(model, *SMALL, *PATIENT, *SLOWABLE, *each) for each in flags]
    with ExitStack() as stack:
        for server in servers:
            stack.callback(server.start().kill)
        yield SimpleNamespace(
            servers=[server.wait() for server in servers], streams=streams, folder=folder / "kv"
        )


def test_engines_serve_each_others_blocks(pair):
    for number, (writer, reader) in enumerate((pair.servers, pair.servers[::-1])):
        follower = Follower(pair.streams[1 - number])
        right = device_hit(writer, prompt := models.prompt(200, number))
        eventually(lambda: follower.predict(prompt) == WARM, 10)  # noqa: B023
        assert ask(reader, prompt) == (right, WARM)
        assert not reader.metric("vllm:kvtier_faults")
    assert len(shards_in(pair.folder)) == 2


def test_a_purge_reaches_both_and_their_devices(pair):
    theirs, others = ({"cache_salt": salt} for salt in ("a tenant to purge", "another"))
    for server in pair.servers:
        server.complete(prompt := models.prompt(200, 2), **others)
        server.complete(secret := models.prompt(200, 3), **theirs)
    assert kvtier("drain").exit_code == 0
    assert "chain" in traces(pair.folder, secret, theirs["cache_salt"])
    result = kvtier("purge", "--salt", "-", "--yes", input=theirs["cache_salt"])
    assert result.exit_code == 0, result.output
    assert not traces(pair.folder, secret, theirs["cache_salt"])
    for stream in pair.streams:
        assert Follower(stream).predict(secret, salt=theirs["cache_salt"]) == {}
    for server in pair.servers:
        assert ask(server, secret, **theirs, kv_transfer_params=NOT_STORED)[1] == {}
        assert ask(server, prompt, **others)[1] == {"device": 192}


def test_the_router_beats_round_robin(pair):
    results = []
    for options in ((), ("--round-robin",)):
        for server in pair.servers:
            server.reset(external=True)
        results.append(through_router(list(zip(pair.servers, pair.streams, strict=True)), *options))
    print("cached and total tokens, by match and then round-robin:", results)
    assert results[0][0] > results[1][0]


def stored_blocks(folder):
    (store,) = reported("store", "list", folder)["stores"]
    return store["blocks"]


def test_sigterm_after_a_burst_loses_no_block_and_logs_no_fault(pair):
    for server in pair.servers:
        server.reset(external=True)
    server.post("/collective_rpc", {"method": "delay_writes", "args": ["2"]})
    prompts = [models.prompt(200, 50 + number) for number in range(12)]
    at_once(partial(server.complete, max_tokens=1), prompts)
    assert stored_blocks(pair.folder) < 12 * len(prompts) / 2
    with Subscriber(pair.streams[-1]) as subscriber:
        read_until(subscriber)
        server.stop()
        read_until(subscriber, Stopping)
    assert stored_blocks(pair.folder) == 12 * len(prompts)
    assert "faults so far" not in server.log()


@pytest.mark.soak
@pytest.mark.timeout(1200)
def test_a_rolling_update_behind_the_router_fails_no_request_and_stays_warm(tmp_path):
    model, listing = models.llama(tmp_path / "model"), tmp_path / "engines"
    url = f"http://127.0.0.1:{(port := free_port())}"
    engines, answers, is_over = {}, [], threading.Event()

    def publish():
        lines = (f"{server.url} {events}\n" for server, events in engines.items())
        (tmp_path / "next").write_text("".join(lines))
        (tmp_path / "next").rename(listing)

    def add():
        events = f"tcp://127.0.0.1:{free_port()}"
        server = Server(model, *SMALL, *PATIENT, *flag(tmp_path / "kv", events))
        engines[stack.enter_context(server)] = events
        publish()
        eventually(lambda: server.url in (call(f"{url}/health") or {}).get("in_flight", ()))
        return server

    def send(number):
        body = {"prompt": models.prompt(200, number), "max_tokens": 2, "temperature": 0}
        return call(f"{url}/v1/completions", body | {"ignore_eos": True, "return_token_ids": True})

    def keep_asking(first):
        for number in itertools.cycle(range(first, 12, 2)):
            answers.append((number, send(number)))
            if is_over.wait(0.2):
                return

    with ExitStack() as stack:
        publish()
        command = [sys.executable, ROUTER, "--port", str(port), "--engine-file", listing]
        stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        old = [add(), add()]
        right = [send(number)["choices"][0]["token_ids"] for number in range(12)]
        assert kvtier("drain").exit_code == 0
        time.sleep(10)
        clients = [threading.Thread(target=keep_asking, args=(first,)) for first in (0, 1)]
        for client in clients:
            client.start()
            stack.callback(client.join)
        stack.callback(is_over.set)
        for server in old:
            add()
            server.stop()
            del engines[server]  # The router has had to cope until now.
            publish()
        seen = len(answers)
        eventually(lambda: len(answers) > seen + 24)
        is_over.set()
        for client in clients:
            client.join()
        assert sum(server.metric("vllm:kvtier_hit_tokens", tier="disk") for server in engines)
    assert all(answer for _, answer in answers)
    assert all(answer["choices"][0]["token_ids"] == right[number] for number, answer in answers)
    cached = [answer["usage"]["prompt_tokens_details"]["cached_tokens"] for _, answer in answers]
    print(f"{len(answers)} requests, of which {cached.count(192)} hit in full")
    assert set(cached) == {192}


def in_budget(folder, writers):
    return du(folder) <= writers * (16 << 20) + 4096


@pytest.mark.soak
@pytest.mark.timeout(1200)
def test_a_rolling_update_and_scaling_out_and_in_stay_warm_and_in_budget(tmp_path):
    model, folder, answers = models.llama(tmp_path / "model"), tmp_path / "kv", {}

    def add():
        return stack.enter_context(Server(model, *SMALL, *PATIENT, *flag(folder, None)))

    def fill_and_learn(server, seed):
        fill(server, 60)  # More than a shard holds.
        answers[seed] = device_hit(server, models.prompt(200, seed))
        assert kvtier("drain").exit_code == 0

    def assert_warm(server, seed, writers):
        assert ask(server, models.prompt(200, seed)) == (answers[seed], WARM)
        assert in_budget(folder, writers) and not server.metric("vllm:kvtier_faults")

    with ExitStack() as stack:
        fill_and_learn(old := add(), 0)
        assert_warm(new := add(), 0, writers=2)
        fill_and_learn(old, 1)
        old.stop()
        time.sleep(10)
        assert_warm(new, 1, writers=2)
        time.sleep(GRACE_SECONDS)
        fill_and_learn(new, 2)
        assert in_budget(folder, 1)

        assert_warm(second := add(), 2, writers=2)
        fill(new, 10)
        fill_and_learn(second, 3)
        second.kill()
        assert not in_budget(folder, 1)
        eventually(lambda: in_budget(folder, 1), 125)
        assert_warm(new, 3, writers=1)


@pytest.mark.soak
def test_data_parallel_ranks_have_a_shard_and_a_stream_each_and_restart_warm(tmp_path):
    model, events = models.llama(tmp_path / "model"), f"ipc://@kvtier-ranks-{os.getpid()}"
    terms = model, *SMALL, "--data-parallel-size", 2, *flag(folder := tmp_path / "kv", events)
    ranks, answers = [{"X-data-parallel-rank": str(rank)} for rank in (0, 1)], []
    with Server(*terms, *PATIENT) as server:
        for rank, to_rank in enumerate(ranks):
            for seed in range(60):
                server.complete(models.prompt(290, f"{rank} {seed}"), 1, to_rank)
            server.complete(prompt := models.prompt(200, rank), headers=to_rank)
            answers.append(server.complete(prompt, headers=to_rank))
            time.sleep(10)
            streams = [Follower(rank_endpoint(events, each)) for each in (rank, 1 - rank)]
            assert [each.predict(prompt) for each in streams] == [{"device": 192}, WARM]
    (before,) = reported("store", "list", folder)["stores"]
    with Server(*terms) as server:
        for to_rank in ranks:
            for seed, right in enumerate(answers):
                assert ask(server, models.prompt(200, seed), headers=to_rank) == (right, WARM)
        time.sleep(GRACE_SECONDS + 10)
        (after,) = reported("store", "list", folder)["stores"]
        # Each rank has stored what it read from the other's shard, and has cut nothing from that.
        stored = server.metric("vllm:kvtier_stored_blocks", tier="disk")
        evicted = server.metric("vllm:kvtier_evicted_blocks", tier="disk")
        assert evicted <= stored == 2 * 192 // 16
        assert (after["shards"], after["blocks"]) == (2, before["blocks"] + stored - evicted)
        assert in_budget(folder, 2) and not server.metric("vllm:kvtier_faults")


def purge_offline(model, folder):
    from kvtier.kv_connector import purge, wait_until_stored

    engine, prompt = Offline(model, flag(folder, None)[1]), models.prompt(200)
    first, _ = engine.ask(prompt, salt="a tenant to purge")
    assert wait_until_stored(engine.llm) and traces(folder, prompt, "a tenant to purge")
    with pytest.raises(LookupError):
        purge(engine.llm, "a tenant to purge ")
    amounts = purge(engine.llm, "a tenant to purge")
    assert [count for place, count in amounts.items() if place.endswith("the disk tier")] == [12]
    assert not traces(folder, prompt, "a tenant to purge")
    assert engine.ask(prompt, salt="a tenant to purge") == (first, {})


def test_an_llm_purges_a_tenant(forked, tmp_path):
    forked(purge_offline, models.llama(tmp_path / "model"), tmp_path / "kv")


class LossyRelay:
    """Passes a stream on, except while it is told to lose it."""

    def __init__(self, source):
        self.losing = False
        self.address = f"tcp://127.0.0.1:{free_port()}"
        threading.Thread(target=self._run, args=(source,), daemon=True).start()

    def _run(self, source):
        inward, outward = (zmq.Context.instance().socket(kind) for kind in (zmq.SUB, zmq.PUB))
        inward.subscribe(b"")
        inward.connect(source)
        outward.bind(self.address)
        while frames := inward.recv_multipart():
            if not self.losing:
                outward.send_multipart(frames)


def follow_with_losses(model, folder):
    from kvtier.events._publisher import Publisher

    Publisher.__init__.__kwdefaults__.update(replay_bytes=16_384, heartbeat_s=0.1)
    events = f"tcp://127.0.0.1:{free_port()}"
    engine, relay = Offline(model, flag(folder, events)[1], max_model_len=300), LossyRelay(events)
    follower, prompts, sources = Follower(relay.address), conversations(4, 80, count=16), set()
    follower.catch_up()
    for lost in (1, 25, 2, 25):
        relay.losing = True
        for _ in range(lost):
            engine.ask(next(prompts))
        time.sleep(0.2)
        relay.losing = False
        time.sleep(0.3)  # For the heartbeat that shows the gap.
        for _ in range(6):
            predicted = follower.predict(prompt := next(prompts))
            assert engine.ask(prompt)[1] == predicted
            sources.update(predicted)
    return sorted(sources), Inside.of(engine.llm).events.publisher.counts()


def test_a_subscriber_that_loses_batches_still_predicts_exactly(forked, tmp_path):
    sources, counts = forked(follow_with_losses, models.llama(tmp_path / "model"), tmp_path / "kv")
    assert sources == ["device", "disk", "host"]
    assert counts["replays"] >= 2
    assert counts["snapshots"] >= 3  # One to join, and one for each overrun of the replay buffer.
