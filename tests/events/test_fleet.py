"""One process that follows very many engines. Costs are counted in engines' turns, not timed."""

import asyncio
import os
import resource
import subprocess
import sys

import pytest
import zmq

from kvtier.events import AsyncSubscriber, Fault, Subscriber, Synced, _requester
from kvtier.events._connection import Connection

from .support import HEADER, ToyCache, batch, curve, read_until

ENGINES = 1000
COMMAND = """
import resource, sys
from kvtier.cli._app import main
resource.setrlimit(resource.RLIMIT_NOFILE, (int(sys.argv.pop(1)), int(sys.argv.pop(1))))
main()
"""


@pytest.fixture
def allow_files():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)

    def allow(more):
        if (limit := len(os.listdir("/dev/fd")) + more) > before[1]:
            pytest.skip(f"needs {limit} file descriptors")
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, before[1]))

    yield allow
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.fixture
def turns(monkeypatch):
    """The engine of each turn that a subscriber gives."""
    taken, step = [], Connection.step

    def counted(self, now):
        taken.append(self.follower.engine)
        return step(self, now)

    monkeypatch.setattr(Connection, "step", counted)
    return taken


@pytest.mark.parametrize("key", ["ours", None])
@pytest.mark.parametrize("kind", [Subscriber, AsyncSubscriber])
def test_a_thousand_engines_sync_and_quiet_ones_cost_nothing(
    publish, allow_files, turns, keys, kind, key
):
    allow_files(9 * ENGINES)  # The engines' ends are in this process too.
    caches = [ToyCache() for _ in range(21)]
    for seed, cache in enumerate(caches):
        cache.put(seed)
    # The subscriber cannot tell that most of its connections share a publisher.
    lone, *shared = (publish(cache, heartbeat_s=1000, curve=curve(keys[key])) for cache in caches)
    endpoints = {"lone": lone.address} | {str(n): shared[n % 20].address for n in range(1, ENGINES)}

    async def call(method, *arguments):
        return await method(*arguments) if kind is AsyncSubscriber else method(*arguments)

    async def main():
        subscriber = kind(endpoints, silent_after_s=600, key_file=keys[key])
        synced, stored = set(), set()
        try:
            while len(synced) < ENGINES:
                messages = await call(subscriber.get_events, 30)
                assert messages
                synced |= {m.engine for m in messages if m.event == Synced()}
                stored |= {m.engine for m in messages if m.id == 1}
            assert stored == endpoints.keys()
            for _ in range(20):  # Until the last greetings have been read.
                turns.clear()
                await call(subscriber.get_events, 0.25)
                if not turns:
                    break
            assert not turns
            caches[0].put(99)
            lone.wake()
            assert [m.event for m in await call(subscriber.get_events, 30)] == [caches[0].held[99]]
            assert turns.count("lone") and len(turns) < 10
        finally:
            await call(subscriber.close)

    asyncio.run(main())


def test_each_of_a_thousand_engines_reports_a_wrong_key(publish, cache, allow_files, keys):
    allow_files(6 * ENGINES)
    address = publish(cache, curve=curve(keys["ours"])).address
    endpoints = dict.fromkeys(map(str, range(ENGINES)), address)
    refused = set()
    with Subscriber(endpoints, silent_after_s=600, key_file=keys["other"]) as subscriber:
        while len(refused) < ENGINES:
            messages = subscriber.get_events(30)
            assert {message.event.reason for message in messages} == {"wrong_key"}
            refused |= {message.engine for message in messages}


def follow(soft, hard, publisher, *options, engines=100):
    # An address is its own name, so each is spelled differently.
    folder, name = publisher.address.rsplit("/", 1)
    addresses = [f"{folder}/{name}{n}" for n in range(engines)]
    for address in addresses:
        for suffix in "", ".recovery":
            os.symlink(name + suffix, address.removeprefix("ipc://") + suffix)
    command = [sys.executable, "-c", COMMAND, str(soft), str(hard), "events", "--once", *addresses]
    command += options
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def test_too_few_descriptors_get_one_message(publish, cache, folder):
    result = follow(256, 256, publish(cache, f"ipc://{folder}/kv"))
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert "to follow 100 this process needs 46" in result.stderr
    assert "its limit is 256; raise it with `ulimit -n`" in result.stderr


def test_the_command_takes_its_hard_limit_and_the_stated_need_is_enough(publish, cache, folder):
    result = follow(256, 470, publish(cache, f"ipc://{folder}/kv"))
    assert (result.returncode, result.stdout.count(" synced")) == (0, 100)


@pytest.mark.parametrize(
    ("key", "status", "word"), [("ours", 0, " synced"), ("other", 1, " wrong_key")]
)
def test_a_key_needs_no_more_descriptors(publish, cache, folder, keys, key, status, word):
    publisher = publish(cache, f"ipc://{folder}/kv", curve=curve(keys["ours"]))
    result = follow(256, 470, publisher, "--key-file", keys[key])
    assert (result.returncode, result.stdout.count(word)) == (status, 100)


def test_engines_that_cannot_recover_take_turns_with_the_others(open_socket, monkeypatch):
    monkeypatch.setattr(_requester, "REPLY_TIMEOUT_S", 0.01)
    stream, mute = open_socket(zmq.XPUB), open_socket(zmq.ROUTER)
    stream.setsockopt(zmq.XPUB_VERBOSE, 1)
    for sock in stream, mute:
        sock.bind("tcp://127.0.0.1:*")
    endpoints = dict.fromkeys("abc", stream.last_endpoint.decode())
    with Subscriber(endpoints, silent_after_s=60) as subscriber:
        subscriber._reader.sockets.free_recoveries = 1
        for _ in endpoints:
            stream.recv()
        stream.send_multipart(
            batch(5, header=HEADER._replace(recovery=mute.last_endpoint.decode()))
        )
        assert {read_until(subscriber, Fault)[-1].engine for _ in range(5)} == set("abc")
