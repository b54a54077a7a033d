import asyncio
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import zmq

from kvtier.events import (
    AsyncSubscriber,
    Fault,
    PrefixIndex,
    Recovering,
    Silent,
    Stored,
    Subscriber,
    Synced,
    _connection,
    _requester,
)
from kvtier.events._wire import MAX_FRAME_BYTES

from .support import CREATED, HEADER, ToyCache, batch, chain, mirror, prompt, read_until, wait_for

ENGINE = """
import sys
from kvtier.events._publisher import Publisher
from tests.events.support import ToyCache
cache = ToyCache()
cache.put(7)
publisher = Publisher(sys.argv[1], cache, engine_id="engine", heartbeat_s=0.05)
print(publisher.address, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def impostor(open_socket):
    """A bare socket that sends what it is told to, and a subscriber that is in step with it."""
    sock = open_socket(zmq.XPUB)
    sock.setsockopt(zmq.XPUB_VERBOSE, 1)
    sock.bind("tcp://127.0.0.1:*")
    with Subscriber(sock.last_endpoint.decode(), silent_after_s=60) as subscriber:
        sock.recv()
        sock.send_multipart(batch(0, [CREATED]))
        read_until(subscriber)
        yield sock, subscriber


def test_a_late_subscriber_gets_the_state_and_then_the_changes(publish, cache):
    cache.put(1)
    publisher = publish(cache)
    with Subscriber(publisher.address) as subscriber:
        messages = read_until(subscriber)
        assert [m.event for m in messages] == [Recovering("join"), CREATED, cache.held[1], Synced()]
        assert {m.engine for m in messages} == {publisher.address}
        assert subscriber.get_events(0) == subscriber.get_events(0.01) == []
        cache.put(2, ("disk",))
        publisher.wake()
        assert [m.event for m in subscriber.get_events(20)] == [cache.held[2]]


@pytest.mark.parametrize(("replay_bytes", "repair"), [(32 << 20, "replays"), (0, "snapshots")])
def test_a_subscriber_that_stalls_catches_up(publish, cache, folder, replay_bytes, repair):
    publisher = publish(cache, f"ipc://{folder}/kv", replay_bytes=replay_bytes, heartbeat_s=0.2)
    index = PrefixIndex()
    with Subscriber({"a": publisher.address}) as subscriber:
        for message in read_until(subscriber):
            index.apply(message)
        before = publisher.counts()[repair]
        for step in range(2500):
            cache.put(step % 7, [("gpu",), ("cpu", "disk"), ()][step % 3])
        cache.put(99)
        publisher.wake()
        wait_for(lambda: not cache.queue)
        mirror(subscriber, index, cache, "a")
        assert subscriber.counts()["gap"] > 0
    assert publisher.counts()[repair] > before


@pytest.mark.parametrize("transport", ["tcp", "ipc"])
def test_a_killed_engine_goes_silent_and_its_successor_is_followed(
    publish, cache, folder, transport
):
    endpoint = f"ipc://{folder}/kv" if transport == "ipc" else "tcp://127.0.0.1:0"
    command, index = [sys.executable, "-c", ENGINE, endpoint], PrefixIndex()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes) as engine:
        address = engine.stdout.readline().strip()
        with Subscriber({"a": address}) as subscriber:
            for message in read_until(subscriber):
                index.apply(message)
            assert index.match(prompt(7))["a"].gpu == 12
            engine.kill()
            engine.wait()
            for message in read_until(subscriber, Silent):
                index.apply(message)
            assert index.match(prompt(7)) == {}
            cache.put(1, ("disk",))
            publish(cache, address)
            mirror(subscriber, index, cache, "a")
            assert subscriber.counts()["restart"] == 1


def test_a_silent_engine_gets_a_new_socket(impostor, monkeypatch):
    sock, _ = impostor
    monkeypatch.setattr(_connection, "_RECONNECT_S", 0.1)
    with Subscriber(sock.last_endpoint.decode(), silent_after_s=0) as subscriber:
        joins = 0
        for _ in range(1000):
            subscriber.get_events(0.02)
            joins += bool(sock.poll(0)) and sock.recv() == b"\1"
            if joins == 2:
                break
        assert joins == 2
        assert subscriber.counts()["silent"] == 1


@pytest.mark.parametrize(
    ("frames", "reason"),
    [
        ([b"one frame"], "malformed"),
        ([b"kvtier", b"short", batch(1)[2]], "malformed"),
        ([b"kvtier", bytes(8), b"\x91" * 5000], "malformed"),
        ([b"kvtier", bytes(8), b"\xdd\xff\xff\xff\xff"], "malformed"),
        (batch(1, heartbeat_s=float("nan")), "malformed"),
        (batch(1, version=2), "newer_version"),
    ],
)
def test_bad_frames_are_reported_and_survived(impostor, frames, reason):
    sock, subscriber = impostor
    sock.send_multipart(frames)
    sock.send_multipart(batch(1, [chain(prompt(1))]))
    fault, _ = read_until(subscriber, Stored)
    assert fault.event.reason == reason
    assert subscriber.counts()[reason] == 1


def test_an_oversized_frame_is_reported_and_survived(impostor):
    sock, subscriber = impostor
    sock.send_multipart([b"kvtier", bytes(8), bytes(MAX_FRAME_BYTES + 1)])
    assert read_until(subscriber, Fault)[-1].event.reason == "oversized"
    while sock.recv() != b"\1":
        pass
    sock.send_multipart(batch(1, [chain(prompt(1))]))
    assert len(read_until(subscriber, Stored)) == 1


@pytest.mark.parametrize("usable", [True, False])
def test_failed_recovery_is_reported(impostor, open_socket, monkeypatch, usable):
    sock, subscriber = impostor
    monkeypatch.setattr(_requester, "REPLY_TIMEOUT_S", 0.05)
    mute = open_socket(zmq.ROUTER)
    mute.bind("tcp://127.0.0.1:*")
    recovery = mute.last_endpoint.decode() if usable else "nowhere"
    sock.send_multipart(batch(5, header=HEADER._replace(epoch="next", recovery=recovery)))
    faults = [read_until(subscriber, Fault)[-1].event for _ in range(2)]
    assert [fault.reason for fault in faults] == ["recovery"] * 2
    assert (recovery in faults[0].detail) == usable


def test_closing_from_another_thread_ends_iteration(publish, cache):
    subscriber = Subscriber(publish(cache).address)
    read_until(subscriber)
    threading.Timer(0.05, subscriber.close).start()
    assert list(subscriber) == []
    assert subscriber.get_events() == []


@pytest.mark.parametrize("endpoints", [[], "5557", "tcp://127.0.0.1:0", "ipc:///" + "x" * 200])
def test_bad_endpoints_are_refused(endpoints):
    with pytest.raises(ValueError, match=r"endpoint|port|cannot follow"):
        Subscriber(endpoints)


def test_async_subscribers_follow_many_engines_and_survive_cancellation(publish):
    caches = {"a": ToyCache(), "b": ToyCache()}
    caches["a"].put(1)
    publishers = {name: publish(cache) for name, cache in caches.items()}

    async def main():
        index, synced = PrefixIndex(), set()
        async with AsyncSubscriber({n: p.address for n, p in publishers.items()}) as subscriber:
            async for message in subscriber:
                index.apply(message)
                synced |= {message.engine} if message.event == Synced() else set()
                if len(synced) == 2:
                    break
            assert {n: m.tokens for n, m in index.match(prompt(1)).items()} == {"a": 12, "b": 0}

            assert await subscriber.get_events(0.01) == []
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(subscriber.get_events(), 0.01)
            caches["b"].put(2)
            publishers["b"].wake()
            assert [m.event for m in await subscriber.get_events()] == [caches["b"].held[2]]
            reader = asyncio.create_task(subscriber.get_events())
            await asyncio.sleep(0.01)
        assert await reader == []

    asyncio.run(asyncio.wait_for(main(), 20))


def test_importing_needs_no_engine_and_no_numpy():
    code = "import sys, kvtier.events; print({'vllm', 'torch', 'ray', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
