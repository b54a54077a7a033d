"""Calls between kvtier's own processes: msgpack over a socket, with a future for each reply."""

import contextlib
import hmac
import itertools
import os
import queue
import secrets
import socket
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple, Protocol

import msgpack

from .stats import log

Handlers = Mapping[str, Callable[..., Any]]
"""A handler runs on the channel's one reading thread. One that may block returns a future."""

_TOKEN_BYTES = 32
_GREETING_SECONDS, _ACCEPT_PAUSE = 5.0, 0.1
_ANY_TEXT = "surrogatepass"  # A path that is not UTF-8 has lone surrogates in Python.


class RemoteError(Exception):
    """A call failed at the other end, or the other end is gone."""


class Connection(Protocol):
    def call(self, method: str, *args: Any) -> Future[Any]:
        """Never blocks. Calls arrive in order."""

    def close(self) -> None: ...


class Address(NamedTuple):
    """A Unix socket's abstract name if there is no port. Only who knows the token may connect."""

    host: str
    port: int | None
    token: bytes


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, RemoteError | ValueError | OSError) else repr(error)


class Channel:
    def __init__(self, connection: socket.socket, handlers: Handlers) -> None:
        self.closed: Future[None] = Future()
        self._socket = connection
        self._handlers = handlers
        self._numbers = itertools.count()
        self._waiting: dict[int, Future[Any]] = {}
        self._outbox: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
        for loop in (self._read, self._write):
            threading.Thread(target=loop, name="kvtier-channel", daemon=True).start()

    def call(self, method: str, *args: Any) -> Future[Any]:
        number, reply = next(self._numbers), Future[Any]()
        self._waiting[number] = reply
        self._outbox.put([number, method, args])
        if self.closed.done():
            self._fail(number)
        return reply

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _write(self) -> None:
        try:
            while (message := self._outbox.get()) is not None:
                try:
                    self._socket.sendall(msgpack.packb(message, unicode_errors=_ANY_TEXT))
                except (TypeError, ValueError, OverflowError) as error:
                    self._unsendable(message[0], message[1], error)
        except OSError:
            pass
        finally:
            self.close()

    def _read(self) -> None:
        messages = msgpack.Unpacker(max_buffer_size=0, unicode_errors=_ANY_TEXT)
        try:
            while data := self._socket.recv(1 << 18):
                messages.feed(data)
                for number, subject, body in messages:
                    if isinstance(subject, str):
                        self._serve(number, subject, body)
                    elif subject:
                        self._waiting.pop(number).set_result(body)
                    else:
                        self._waiting.pop(number).set_exception(RemoteError(body))
        except OSError:
            pass
        finally:
            self._outbox.put(None)
            self.closed.set_result(None)
            for number in list(self._waiting):
                self._fail(number)
            self._socket.close()

    def _serve(self, number: int, method: str, args: list[Any]) -> None:
        answer(self._handlers, method, args).add_done_callback(partial(self._reply, number))

    def _reply(self, number: int, outcome: Future[Any]) -> None:
        error = outcome.exception()
        self._outbox.put([number, not error, describe(error) if error else outcome.result()])

    def _unsendable(self, number: int, subject: str | bool, error: Exception) -> None:
        """Fail this one call, at whichever end it was made."""
        if isinstance(subject, str):
            self._fail(number, f"the call {subject} cannot be encoded: {error}")
        else:
            self._outbox.put([number, False, f"the reply cannot be encoded: {error}"])

    def _fail(self, number: int, reason: str = "the other process is gone") -> None:
        if reply := self._waiting.pop(number, None):
            reply.set_exception(RemoteError(reason))


def answer(handlers: Handlers, method: str, args: list[Any]) -> Future[Any]:
    """Run a handler. Whatever goes wrong belongs to the caller, not to this process."""
    outcome: Future[Any] = Future()
    try:
        result = handlers[method](*args)
    except Exception as error:
        outcome.set_exception(error)
        return outcome
    if isinstance(result, Future):
        return result
    outcome.set_result(result)
    return outcome


class Listener:
    """Hands each caller that knows the token to `welcome`. It is on TCP only if given a host."""

    def __init__(self, welcome: Callable[[socket.socket], object], host: str | None = None) -> None:
        token = secrets.token_bytes(_TOKEN_BYTES)
        self._closed = threading.Event()
        if host is None:
            # An abstract name needs no writable folder, and leaves nothing behind.
            self.address = Address(f"kvtier-{os.getpid()}-{secrets.token_hex(8)}", None, token)
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.bind(f"\0{self.address.host}")
            self._socket.listen()
        else:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, 0), family=family)
            self.address = Address(host, self._socket.getsockname()[1], token)
        threading.Thread(
            target=self._accept, args=(welcome,), name="kvtier-listener", daemon=True
        ).start()

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _accept(self, welcome: Callable[[socket.socket], object]) -> None:
        failing = False
        with self._socket:
            while not self._closed.is_set():
                try:
                    self._greet(self._socket.accept()[0], welcome)
                    failing = False
                except Exception as error:  # Such as no free descriptor or thread, for a while.
                    if not self._closed.wait(_ACCEPT_PAUSE) and not failing:
                        log.warning("kvtier: a private socket cannot take a caller: %r", error)
                    failing = True

    def _greet(self, connection: socket.socket, welcome: Callable[[socket.socket], object]) -> None:
        with contextlib.ExitStack() as refusal, contextlib.suppress(OSError):
            refusal.enter_context(connection).settimeout(_GREETING_SECONDS)
            if hmac.compare_digest(connection.recv(_TOKEN_BYTES), self.address.token):
                welcome(_prepared(connection))
                refusal.pop_all()


def dial(address: Address) -> socket.socket:
    if address.port is None:
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.settimeout(_GREETING_SECONDS)
            connection.connect(f"\0{address.host}")
        except OSError:
            connection.close()
            raise
    else:
        connection = socket.create_connection((address.host, address.port), _GREETING_SECONDS)
    connection.sendall(address.token)
    return _prepared(connection)


def _prepared(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
