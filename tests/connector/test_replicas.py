"""Several engines on one disk path, with a router in front of them."""

import json
import os
import random
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import pytest
import zmq

from kvtier.events._endpoints import rank_endpoint
from tests import models
from tests.connector.test_serve import SMALL, ask, conversations, fill, settle
from tests.engines import Server, free_port
from tests.inside import Inside
from tests.offline import Follower, Offline, connector
from tests.stores import eventually

pytestmark = pytest.mark.slow

ROUTER = Path(__file__).parents[2] / "examples" / "router.py"


def flag(folder, events):
    settings = {"host_size": "1MiB", "disk_path": str(folder), "disk_size": "16MiB"}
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


def test_engines_share_a_disk_path_and_the_router_beats_round_robin(tmp_path):
    model, prompt = models.llama(tmp_path / "model"), models.prompt(200)
    streams = [f"tcp://127.0.0.1:{free_port()}" for _ in range(2)]
    servers = [Server(model, *SMALL, *flag(tmp_path / "kv", events)) for events in streams]
    with ExitStack() as stack:
        for server in servers:
            stack.callback(server.start().kill)
        for server in servers:
            server.wait().complete(prompt)
            right = server.complete(prompt)
            settle(server)
            fill(server, 8)
            assert ask(server, prompt) == (right, {"disk": 192})
        assert len(os.listdir(tmp_path / "kv")) == 2

        results = []
        for options in ((), ("--round-robin",)):
            for server in servers:
                server.post("/reset_prefix_cache?reset_external=true")
            results.append(through_router(list(zip(servers, streams, strict=True)), *options))
    print("cached and total tokens, by match and then round-robin:", results)
    assert results[0][0] > results[1][0]


@pytest.mark.soak
def test_data_parallel_ranks_have_a_shard_and_a_stream_each(tmp_path):
    model, events = models.llama(tmp_path / "model"), f"ipc://@kvtier-ranks-{os.getpid()}"
    with Server(model, *SMALL, "--data-parallel-size", 2, *flag(tmp_path / "kv", events)) as server:
        for rank in (0, 1):
            prompt, to_rank = models.prompt(200, rank), {"X-data-parallel-rank": str(rank)}
            server.complete(prompt, headers=to_rank)
            right = server.complete(prompt, headers=to_rank)
            settle(server)
            for seed in range(8):
                server.complete(models.prompt(290, 100 + seed), max_tokens=1, headers=to_rank)
            assert Follower(rank_endpoint(events, rank)).predict(prompt) == {"disk": 192}
            assert Follower(rank_endpoint(events, 1 - rank)).predict(prompt) == {}
            assert ask(server, prompt, headers=to_rank) == (right, {"disk": 192})
        server.kill()
    assert len(os.listdir(tmp_path / "kv")) == 2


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
    return sorted(sources), Inside.of(engine.llm).events.counts()


def test_a_subscriber_that_loses_batches_still_predicts_exactly(forked, tmp_path):
    sources, counts = forked(follow_with_losses, models.llama(tmp_path / "model"), tmp_path / "kv")
    assert sources == ["device", "disk", "host"]
    assert counts["replays"] >= 2
    assert counts["snapshots"] >= 3  # One to join, and one for each overrun of the replay buffer.
