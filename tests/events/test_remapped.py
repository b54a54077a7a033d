"""Engines behind a port mapping, as in containers that all use one port inside."""

import select
import socket
import threading
from contextlib import ExitStack, suppress
from itertools import chain, repeat
from types import SimpleNamespace

import pytest

from kvtier.events import Fault, PrefixIndex, Subscriber, _requester

from .support import ToyCache, mirror, read_until
from .test_command import run


def relay(client, address):
    host, port = address.removeprefix("tcp://").split(":")
    with suppress(OSError), client, socket.create_connection((host, int(port))) as server:
        other = {client: server, server: client}
        while data := (sock := select.select(other, [], [])[0][0]).recv(1 << 16):
            other[sock].sendall(data)


@pytest.fixture
def forward():
    """Opens a port that passes each connection on to the next of some addresses."""

    def accept(listener, addresses):
        with suppress(OSError):
            for address in addresses:
                threading.Thread(target=relay, args=(listener.accept()[0], address)).start()

    with ExitStack() as stack:

        def start(addresses):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            stack.callback(listener.shutdown, socket.SHUT_RDWR)
            threading.Thread(target=accept, args=(listener, addresses)).start()
            return listener.getsockname()[1]

        yield start


@pytest.fixture
def mapped(publish, cache, forward, monkeypatch):
    """An engine whose own recovery port, on the subscriber's host, is another engine's."""
    monkeypatch.setattr(_requester, "REPLY_TIMEOUT_S", 0.5)
    cache.put(1)
    while True:
        other = publish(ToyCache())
        ours = publish(cache, other.address.replace("127.0.0.1", "127.0.0.2"), heartbeat_s=0.1)
        wrong, right = other._sender.header().recovery, ours._sender.header().recovery
        if wrong.rpartition(":")[2] == right.rpartition(":")[2]:
            stream = f"tcp://127.0.0.1:{forward(repeat(ours.address))}"
            return SimpleNamespace(stream=stream, wrong=wrong, right=right)


def test_another_engine_on_the_recovery_port_is_named_with_the_fix(mapped):
    with Subscriber(mapped.stream) as subscriber:
        while "no reply" in (fault := read_until(subscriber, Fault)[-1].event).detail:
            pass  # A busy machine can miss the shortened deadline.
    assert fault.reason == "recovery"
    assert f"{mapped.wrong} belongs to another engine" in fault.detail
    assert "?recovery=PORT" in fault.detail


def test_once_ends_with_a_failure(mapped):
    result = run(mapped.stream, "--once")
    assert result.exit_code == 1 and "?recovery=PORT" in result.output


@pytest.mark.parametrize("form", ["port", "address", "balancer"])
def test_the_recovery_address_can_be_given(mapped, cache, forward, form):
    if form == "address":
        recovery = mapped.right
    else:
        misses = [mapped.wrong] * 2 * (form == "balancer")
        recovery = forward(chain(misses, repeat(mapped.right)))
    with Subscriber({"a": f"{mapped.stream}?recovery={recovery}"}) as subscriber:
        mirror(subscriber, PrefixIndex(), cache, "a")


@pytest.mark.parametrize(
    "endpoint",
    [
        "tcp://127.0.0.1:5557?recovery=",
        "tcp://127.0.0.1:5557?recovery=0",
        "tcp://127.0.0.1:5557?recovery=70000",
        "tcp://127.0.0.1:5557?recovery=127.0.0.1:6557",
        "ipc:///run/kv?recovery=6557",
    ],
)
def test_a_bad_recovery_address_is_refused(endpoint):
    with pytest.raises(ValueError, match="bad recovery address: give a port"):
        Subscriber(endpoint)
