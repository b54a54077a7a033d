"""Calls between kvtier's own processes: msgpack over a socket, with a future for each reply."""

import contextlib
import hmac
import inspect
import itertools
import operator
import os
import queue
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

import msgspec

from .stats import log

ErrorKind = Literal["failed", "gone", "stalled", "setup", "missing", "full", "unanswered"]

_TOKEN_BYTES = 32
_LENGTH_BYTES = 4
_GREETING_SECONDS = 5.0
_ACCEPT_PAUSE = 0.1
_UCRED = struct.Struct("iII")


class RemoteError(Exception):
    """A call to another process has failed.

    `kind` is `gone` if the channel has closed, and `stalled` if no reply came in time, in which
    case the call may still be running. If the handler raised, `kind` is that exception's own `kind`
    attribute, or else `failed`.
    """

    def __init__(self, message: str, kind: ErrorKind = "failed") -> None:
        super().__init__(message)
        self.kind = kind


def as_utf8(text: object) -> str:
    """A path need not be UTF-8, but text that goes to another process must be."""
    return str(text).encode(errors="backslashreplace").decode()


def refused_call(error: RemoteError) -> Future[Any]:
    """The reply to a call that cannot be made."""
    reply = Future[Any]()
    reply.set_exception(error)
    return reply


class Connection(Protocol):
    def call(self, method: str, *args: Any) -> Future[Any]:
        """Send a call without blocking. Calls arrive in the order in which they were made."""

    def close(self) -> None: ...


class Address(NamedTuple):
    """Where a `Listener` is. A caller must know the token."""

    host: str  # With no port, this is a Unix socket's abstract name.
    port: int | None
    token: bytes


class Call(msgspec.Struct, array_like=True, tag=True):
    number: int
    method: str
    args: Sequence[Any]


class Reply(msgspec.Struct, array_like=True, tag=True):
    number: int
    result: Any = None
    error: tuple[str, ErrorKind] | None = None

    @staticmethod
    def of(number: int, outcome: Future[Any]) -> "Reply":
        error = outcome.exception()
        if not error:
            return Reply(number, outcome.result())
        text = str(error) if isinstance(error, RemoteError | ValueError | OSError) else repr(error)
        text = as_utf8(text)
        return Reply(number, error=(text, getattr(error, "kind", "failed")))

    def settle(self, future: Future[Any]) -> None:
        if self.error:
            future.set_exception(RemoteError(*self.error))
        else:
            future.set_result(self.result)


class _Handler(NamedTuple):
    function: Callable[..., Any]
    argument_types: list[Any]
    run: Callable[[Callable[[], Any]], Any]


class Handlers:
    """The calls that a process answers. Arguments are checked against each handler's annotations.

    A handler runs on the channel's reading thread, so one that may block must return a future.
    """

    def __init__(self, **handlers: Callable[..., Any]) -> None:
        self._known: dict[str, _Handler] = {}
        self.add(operator.call, **handlers)

    def add(self, run: Callable[[Callable[[], Any]], Any], **handlers: Callable[..., Any]) -> None:
        """Answer these calls. Each is made through `run`, which can be a pool's `submit`."""
        for name, handler in handlers.items():
            assert name not in self._known, f"two handlers are named {name}"
            parameters = inspect.signature(handler).parameters.values()
            types = [Any if p.annotation is p.empty else p.annotation for p in parameters]
            self._known[name] = _Handler(handler, types, run)

    def clear(self) -> None:
        self._known.clear()

    def answer(self, call: Call) -> Future[Any]:
        """Make the call. Any error goes to the future, so it cannot harm this process."""
        outcome: Future[Any] = Future()
        try:
            handler, types, run = self._known[call.method]
            args = map(msgspec.convert, call.args, itertools.chain(types, itertools.repeat(Any)))
            result = run(partial(handler, *args))
        except Exception as error:
            outcome.set_exception(error)
            return outcome
        if isinstance(result, Future):
            return result
        outcome.set_result(result)
        return outcome


class Channel:
    """A `Connection` over a socket, with one thread that reads and one that writes."""

    def __init__(self, connection: socket.socket, handlers: Handlers) -> None:
        self.closed: Future[None] = Future()
        self._socket = connection
        self._handlers = handlers
        self._numbers = itertools.count()
        self._waiting: dict[int, Future[Any]] = {}
        self._outbox: queue.SimpleQueue[Call | Reply | None] = queue.SimpleQueue()
        for loop in (self._read, self._write):
            start_thread("channel", loop)

    def call(self, method: str, *args: Any) -> Future[Any]:
        number = next(self._numbers)
        reply = Future[Any]()
        self._waiting[number] = reply
        self._outbox.put(Call(number, method, args))
        if self.closed.done():
            self._fail(number)
        return reply

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _write(self) -> None:
        with contextlib.closing(self), contextlib.suppress(OSError):
            while (message := self._outbox.get()) is not None:
                try:
                    body = msgspec.msgpack.encode(message)
                except (TypeError, ValueError, OverflowError) as error:
                    self._unsendable(message, error)
                else:
                    self._socket.sendall(len(body).to_bytes(_LENGTH_BYTES) + body)

    def _read(self) -> None:
        decode = msgspec.msgpack.Decoder(Call | Reply).decode
        try:
            with (
                contextlib.suppress(OSError, msgspec.DecodeError),
                self._socket.makefile("rb") as file,
            ):
                while length := int.from_bytes(file.read(_LENGTH_BYTES)):
                    message = decode(file.read(length))
                    if isinstance(message, Reply):
                        message.settle(self._waiting.pop(message.number))
                    else:
                        reply = partial(self._reply, message.number)
                        self._handlers.answer(message).add_done_callback(reply)
        finally:
            self._outbox.put(None)
            self.closed.set_result(None)
            for number in list(self._waiting):
                self._fail(number)
            self._socket.close()

    def _reply(self, number: int, outcome: Future[Any]) -> None:
        self._outbox.put(Reply.of(number, outcome))

    def _unsendable(self, message: Call | Reply, error: Exception) -> None:
        """Fail this one call, at whichever end it was made."""
        if isinstance(message, Call):
            problem = RemoteError(f"the call {message.method} cannot be encoded: {error}")
            self._fail(message.number, problem)
        else:
            reason = f"the reply cannot be encoded: {error!a}"
            self._outbox.put(Reply(message.number, error=(reason, "failed")))

    def _fail(self, number: int, error: RemoteError | None = None) -> None:
        if reply := self._waiting.pop(number, None):
            reply.set_exception(error or RemoteError("the other process is gone", "gone"))


class Listener:
    """Hands each caller that knows the token to `welcome`.

    One thread accepts all callers and runs `welcome`, so the next caller waits until that returns.
    """

    def __init__(
        self,
        welcome: Callable[[socket.socket], object],
        host: str | None = None,
        for_user: Address | None = None,
    ) -> None:
        """Listen on TCP if there is a `host`, and otherwise on a Unix socket.

        `for_user` is an address that is no secret. There, only callers of the same user get in.
        """
        token = secrets.token_bytes(_TOKEN_BYTES)
        self._closed = threading.Event()
        self._user = os.geteuid() if for_user else None
        if host is None:
            # An abstract name needs no writable folder, and leaves nothing behind.
            name = f"kvtier-{os.getpid()}-{secrets.token_hex(8)}"
            self.address = for_user or Address(name, None, token)
            self._socket = socket.socket(socket.AF_UNIX)
            self._socket.bind(f"\0{self.address.host}")
            self._socket.listen()
        else:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, 0), family=family)
            self.address = Address(host, self._socket.getsockname()[1], token)
        start_thread("listener", self._accept, welcome)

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
                    is_closed = self._closed.wait(_ACCEPT_PAUSE)
                    if not is_closed and not failing:
                        log.warning("kvtier: a private socket cannot take a caller: %r", error)
                    failing = True

    def _greet(self, connection: socket.socket, welcome: Callable[[socket.socket], object]) -> None:
        """Close the connection unless the caller is let in."""
        with contextlib.ExitStack() as refusal, contextlib.suppress(OSError):
            refusal.enter_context(connection).settimeout(_GREETING_SECONDS)
            if self._user is not None and peer_of(connection).user != self._user:
                return
            if hmac.compare_digest(connection.recv(_TOKEN_BYTES), self.address.token):
                welcome(_prepared(connection))
                refusal.pop_all()


def start_thread(name: str, work: Callable[..., object], *args: object) -> None:
    threading.Thread(target=work, args=args, name=f"kvtier-{name}", daemon=True).start()


class Credentials(NamedTuple):
    pid: int
    user: int


def peer_of(connection: socket.socket) -> Credentials:
    """Who is at the other end of a Unix socket, as the kernel tells it."""
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    pid, user, _group = _UCRED.unpack(raw)
    return Credentials(pid, user)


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
    if address.token:
        connection.sendall(address.token)
    return _prepared(connection)


def _prepared(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    if connection.family != socket.AF_UNIX:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
