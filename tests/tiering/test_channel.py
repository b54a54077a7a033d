"""The private channel outlives one bad message, and its listener one bad caller."""

import errno
import socket

import pytest

from kvtier.kv_connector._weights.adapters import Loaded
from kvtier.tiering._runtime.rpc import Handlers, RemoteError
from kvtier.tiering._runtime.runtime import Runtime


def is_the_path(load: Loaded):
    return load.path == "caf\udce9"


def fail():
    raise ValueError("caf\udce9")


HANDLERS = Handlers(
    echo=lambda value: value, is_the_path=is_the_path, fail=fail, make=lambda: object()
)


@pytest.fixture
def runtime():
    yield (runtime := Runtime())
    runtime.close()


def connect(runtime, linked=lambda _: None):
    return runtime.connect(runtime.listen(HANDLERS, linked), Handlers())


def test_a_path_need_not_be_utf8(runtime):
    load = Loaded(1, "caf\udce9".encode(errors="surrogatepass"), False, True)
    assert connect(runtime).call("is_the_path", load).result(20)
    with pytest.raises(RemoteError, match="caf"):
        connect(runtime).call("fail").result(20)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (("echo", object()), "the call echo"),
        (("echo", 1 << 64), "the call echo"),
        (("make",), "the reply"),
    ],
)
def test_what_cannot_be_encoded_fails_only_its_own_call(runtime, call, message):
    link = connect(runtime)
    with pytest.raises(RemoteError, match=f"{message} cannot be encoded"):
        link.call(*call).result(20)
    assert link.call("echo", 1).result(20) == 1


def test_a_listener_goes_on_after_a_failed_accept(runtime, monkeypatch):
    accept, failures = socket.socket.accept, [OSError(errno.EMFILE, "Too many open files")] * 2

    def failing(listener):
        if failures:
            raise failures.pop()
        return accept(listener)

    monkeypatch.setattr(socket.socket, "accept", failing)
    assert connect(runtime).call("echo", 1).result(20) == 1 and not failures


def test_a_caller_with_a_wrong_token_is_refused_and_the_next_is_served(runtime):
    address = runtime.listen(HANDLERS, lambda _: None)
    with pytest.raises(RemoteError, match="gone"):
        runtime.connect(address._replace(token=bytes(32)), Handlers()).call("echo", 1).result(20)
    assert runtime.connect(address, Handlers()).call("echo", 1).result(20) == 1
