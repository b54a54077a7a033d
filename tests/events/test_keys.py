"""Streams with a key: who is let in, what crosses the wire, and what the others are told."""

import asyncio
import json
import os
import select
import socket
import subprocess
import sys
import threading
from contextlib import suppress

import pytest
import zmq
from zmq.utils import z85

from kvtier.events import EnginePool, Fault, Silent, Subscriber, Synced, _probe

from .support import ToyCache, curve, pack, prompt, read_until
from .test_command import run
from .test_examples import EXAMPLES

# The engine's key, the subscriber's key, and the fault.
MISMATCHES = [
    ("ours", None, "missing_key"),
    ("ours", "other", "wrong_key"),
    (None, "ours", "unencrypted"),
]


def events_until(subscriber, kind=Synced):
    return [message.event for message in read_until(subscriber, kind)]


def key_option(path):
    return ("--key-file", str(path)) if path else ()


@pytest.mark.parametrize("transport", ["tcp", "ipc"])
def test_the_key_opens_the_snapshot_and_the_stream(publish, cache, keys, folder, transport):
    cache.put(1)
    endpoint = f"ipc://{folder}/kv" if transport == "ipc" else "tcp://127.0.0.1:0"
    publisher = publish(cache, endpoint, curve=curve(keys["ours"]))
    with Subscriber(publisher.address, key_file=keys["ours"]) as subscriber:
        assert cache.held[1] in events_until(subscriber)
        cache.put(2)
        publisher.wake()
        assert [message.event for message in subscriber.get_events(20)] == [cache.held[2]]


@pytest.mark.parametrize(("engine", "reader", "reason"), MISMATCHES)
def test_a_mismatch_is_named_until_the_engine_is_mended(
    publish, cache, keys, monkeypatch, engine, reader, reason
):
    monkeypatch.setattr(_probe, "REFUSED_PAUSE_S", 0.01)
    cache.put(1)
    publisher = publish(cache, curve=curve(keys[engine]))
    with Subscriber(publisher.address, key_file=keys[reader], silent_after_s=60) as subscriber:
        for _ in range(20):  # Which side notices the mismatch first is a race.
            (fault,) = events_until(subscriber, Fault)
            assert fault.reason == reason
            assert "events_key_file" in fault.detail
        assert {name for name, count in subscriber.counts().items() if count} == {reason}
        assert publisher.counts()["joins"] == publisher.counts()["snapshots"] == 0
        publisher.close()
        mended = ToyCache()
        mended.put(2)
        publish(mended, publisher.address, curve=curve(keys[reader]))
        assert mended.held[2] in events_until(subscriber)


def test_the_protocol_pages_keys_are_the_ones_in_use(tmp_path):
    (tmp_path / "key").write_text(bytes(range(32)).hex())
    derived = curve(tmp_path / "key")
    page = (EXAMPLES.parent / "docs/protocol.md").read_text()
    for side, pair in ("server", derived.server), ("client", derived.client):
        assert f"{side}'s secret | `{z85.decode(pair.secret).hex()}`" in page
        assert f"{side}'s public | `{z85.decode(pair.public).hex()}`" in page


def test_a_subscriber_with_a_key_does_not_follow_a_restart_in_the_clear(publish, cache, keys):
    publisher = publish(cache, curve=curve(keys["ours"]))
    with Subscriber(publisher.address, key_file=keys["ours"], silent_after_s=60) as subscriber:
        read_until(subscriber)
        publisher.close()
        publish(ToyCache(), publisher.address)
        assert [event.reason for event in events_until(subscriber, Fault)] == ["unencrypted"]


def test_a_proxy_whose_engine_is_down_is_not_taken_for_a_wrong_key(keys):
    accepted = []

    def hang_up():
        with suppress(OSError):
            while True:
                accepted.append(proxy.accept()[0])
                accepted[-1].close()

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        threading.Thread(target=hang_up, daemon=True).start()
        address = f"tcp://127.0.0.1:{proxy.getsockname()[1]}"
        with Subscriber(address, key_file=keys["ours"], silent_after_s=0) as subscriber:
            heard = events_until(subscriber, Silent)
            while len(accepted) < 5:
                heard += [message.event for message in subscriber.get_events(0.05)]
        proxy.shutdown(socket.SHUT_RDWR)
    assert heard == [Silent()]


@pytest.mark.parametrize("kind", [zmq.SUB, zmq.DEALER], ids=["stream", "recovery"])
def test_the_engines_public_key_is_not_enough(publish, cache, keys, open_socket, kind):
    ours = curve(keys["ours"])
    publisher = publish(cache, curve=ours, heartbeat_s=0.05)
    request = pack({"type": "snapshot", "epoch": publisher._sender.header().epoch, "piece": 0})

    def connect(public, secret):
        sock = open_socket(kind)
        sock.curve_serverkey = ours.server.public
        sock.curve_publickey = public
        sock.curve_secretkey = secret
        refusals = sock.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH)
        if kind == zmq.SUB:
            sock.subscribe(b"")
            sock.connect(publisher.address)
        else:
            sock.connect(publisher._sender.header().recovery)
            with suppress(zmq.Again):  # It may have been refused already.
                sock.send(request, zmq.NOBLOCK)
        return sock, refusals

    stranger, refusals = connect(*zmq.curve_keypair())
    holder, _ = connect(ours.client.public, ours.client.secret)
    assert refusals.poll(20_000)
    assert holder.recv_multipart()
    assert not stranger.poll(0)
    for sock in stranger, holder:
        sock.disable_monitor()


@pytest.mark.parametrize("key", ["ours", None])
def test_with_a_key_neither_socket_carries_anything_readable(publish, cache, keys, key):
    def tap(address):
        """A port that passes one connection on, and all that has crossed it."""
        listener = socket.create_server(("127.0.0.1", 0))
        target = "127.0.0.1", int(address.rpartition(":")[2])
        crossed = bytearray()

        def relay():
            with listener, listener.accept()[0] as near, socket.create_connection(target) as far:
                other = {near: far, far: near}
                with suppress(OSError):
                    while data := (sock := select.select(other, [], [])[0][0]).recv(1 << 16):
                        crossed.extend(data)
                        other[sock].sendall(data)

        threading.Thread(target=relay, daemon=True).start()
        return listener.getsockname()[1], crossed

    publisher = publish(cache, curve=curve(keys[key]))
    stream_port, on_stream = tap(publisher.address)
    recovery_port, on_recovery = tap(publisher._sender.header().recovery)
    address = f"tcp://127.0.0.1:{stream_port}?recovery={recovery_port}"
    with Subscriber(address, key_file=keys[key]) as subscriber:
        read_until(subscriber)
    for crossed in on_stream, on_recovery:
        assert (b"engine_id" in crossed) == (key is None)


@pytest.mark.parametrize(("engine", "reader", "reason"), MISMATCHES)
def test_a_pool_names_the_mismatch_and_uses_the_other_engines(
    publish, keys, caplog, monkeypatch, engine, reader, reason
):
    monkeypatch.setattr(_probe, "REFUSED_PAUSE_S", 0.01)
    bad = publish(ToyCache(), curve=curve(keys[engine]))
    good = publish(ToyCache(), curve=curve(keys[reader]))

    async def main():
        endpoints = {"bad": bad.address, "good": good.address}
        async with asyncio.timeout(30), EnginePool(endpoints, key_file=keys[reader]) as pool:
            while pool._subscriber.counts()[reason] < 3:
                await asyncio.sleep(0.01)
            assert list(pool.key_faults()) == ["bad"]
            fault = pool.key_faults()["bad"]
            assert fault.reason == reason
            assert caplog.text.count(f"Engine bad gets no requests: {fault.detail}") == 1
            async with pool.acquire(prompt(1)) as lease:
                assert lease.engine == "good"
            bad.close()
            publish(ToyCache(), bad.address, curve=curve(keys[reader]))
            while "bad" not in pool.in_flight():
                await asyncio.sleep(0.01)
            assert not pool.key_faults()

    asyncio.run(main())


@pytest.mark.parametrize(("engine", "reader", "reason"), MISMATCHES)
def test_the_command_names_the_mismatch_and_fails(publish, cache, keys, engine, reader, reason):
    address = publish(cache, curve=curve(keys[engine])).address
    result = run(address, "--once", "--json", *key_option(keys[reader]))
    assert (result.exit_code, json.loads(result.output)["reason"]) == (1, reason)
    assert run(address, "--once", *key_option(keys[engine])).exit_code == 0


def test_the_command_names_a_key_file_that_it_cannot_read(folder):
    result = run(f"ipc://{folder}/kv", *key_option(folder / "absent"))
    assert (result.exit_code, result.output.count("\n")) == (2, 1)
    assert "absent' cannot be read: No such file" in result.output


@pytest.mark.parametrize(("engine", "reader", "_reason"), MISMATCHES)
def test_the_raw_example_stops_at_a_mismatch(publish, cache, keys, engine, reader, _reason):
    address = publish(cache, curve=curve(keys[engine])).address
    command = [sys.executable, EXAMPLES / "subscribe_raw.py", address, *key_option(keys[reader])]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (1, "")
    assert "broke off the handshake" in result.stderr


# It says whether the socket greets it. The user changes last, as that user may not read Python.
GREETED = """
import os, socket, sys
os.setgroups([])
os.setgid(int(sys.argv[2]))
os.setuid(int(sys.argv[2]))
with socket.socket(socket.AF_UNIX) as sock:
    sock.settimeout(20)
    try:
        sock.connect(sys.argv[1].removeprefix("ipc://").replace("@", "\\0"))
        print(bool(sock.recv(1)))
    except (PermissionError, ConnectionResetError):
        print(False)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize("abstract", [False, True])
def test_ipc_admits_only_the_engines_user(publish, cache, folder, abstract):
    def greets(address, user):
        command = [sys.executable, "-c", GREETED, address, str(user)]
        return subprocess.check_output(command, text=True).strip()

    folder.chmod(0o777)
    umask = os.umask(0)
    try:
        publisher = publish(cache, f"ipc://{'@' if abstract else ''}{folder}/kv")
    finally:
        os.umask(umask)
    for address in publisher.address, publisher._sender.header().recovery:
        assert (greets(address, 0), greets(address, 65534)) == ("True", "False")
