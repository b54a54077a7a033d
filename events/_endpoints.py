"""Addresses of streams, and binding them without taking over another process's socket."""

import errno
import fcntl
import os
import re
import socket
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import zmq

Socket = zmq.Socket[bytes]

_RECOVERY_PORT_OFFSET = 1000
_RECOVERY_SUFFIX = ".recovery"
_MAX_REQUEST_BYTES = 1024
_QUEUED_BATCHES = 256
_FORMS = "write tcp://HOST:PORT, with a port up to 65535, or ipc://PATH"


class _Tcp(NamedTuple):
    host: str
    port: int  # 0 for any.

    def __str__(self) -> str:
        return f"tcp://{self.host}:{self.port}"


def _parse(endpoint: str) -> _Tcp | None:
    """Returns None for an ipc address."""
    if re.fullmatch(r"ipc://[^\0*][^\0]*", endpoint):
        return None
    match = re.fullmatch(r"tcp://(\*|[\w.-]+|\[[\w:.%]+\]):(\*|[0-9]{1,5})", endpoint)
    # ZeroMQ would wrap a larger port around.
    if match and (port := int(match[2].replace("*", "0"))) <= 65535:
        return _Tcp(match[1], port)
    raise ValueError(f"{endpoint!r} is not an events endpoint: {_FORMS}")


def well_formed(endpoint: str) -> str:
    """The endpoint itself. Raises `ValueError` if no machine could bind it."""
    _parse(endpoint)
    return endpoint


def rank_endpoint(endpoint: str, dp_rank: int) -> str:
    """Where a data-parallel rank publishes: the port plus its rank, or the path plus `.dpRANK`."""
    try:
        tcp = _parse(endpoint)
    except ValueError:
        return endpoint  # The error is reported when it is bound.
    if dp_rank == 0 or (tcp and tcp.port == 0):
        return endpoint
    return str(_Tcp(tcp.host, tcp.port + dp_rank)) if tcp else f"{endpoint}.dp{dp_rank}"


def connect_address(endpoint: str) -> str:
    """Where to reach a stream. An engine's wildcard address means this machine."""
    tcp = _parse(endpoint)
    if tcp is None:
        return endpoint
    if tcp.port == 0:
        raise ValueError(f"{endpoint!r} has no port to connect to")
    host = {"*": "127.0.0.1", "0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(tcp.host, tcp.host)
    return str(_Tcp(host, tcp.port))


def recovery_address(stream: str, advertised: str) -> str:
    """Uses only the advertised port, so a stream cannot send its readers to another host."""
    tcp = _parse(stream)
    if tcp is None:
        return stream + _RECOVERY_SUFFIX
    other = _parse(advertised)
    if other is None or other.port == 0:
        raise ValueError("the recovery address has no port")
    return str(_Tcp(tcp.host, other.port))


def check_endpoint(endpoint: str) -> None:
    """Raise the OSError that a `Publisher` on this endpoint would."""
    Listeners(endpoint).close()


class Listeners:
    """An engine's two bound sockets. Once the publisher's thread starts, it owns them."""

    def __init__(self, endpoint: str) -> None:
        with ExitStack() as stack:
            # The context is not shared, because only ending it guarantees that the ports are free.
            context: zmq.Context[Socket] = zmq.Context()
            stack.callback(context.destroy)
            self.stream = context.socket(zmq.XPUB)
            self.stream.setsockopt(zmq.XPUB_VERBOSE, 1)
            self.stream.sndhwm = _QUEUED_BATCHES
            self.stream.linger = 200
            self.recovery = context.socket(zmq.ROUTER)
            self.recovery.hwm = 4
            self.recovery.linger = 0
            self.stream.maxmsgsize = self.recovery.maxmsgsize = _MAX_REQUEST_BYTES
            try:
                self.address, self.recovery_address = self._bind(endpoint, stack)
            except ValueError:
                raise OSError(errno.EINVAL, _refusal(endpoint, _FORMS)) from None
            except (OSError, zmq.ZMQError) as error:
                cause = _refusal(endpoint, error.strerror or str(error))
                raise OSError(error.errno or errno.EINVAL, cause) from None
            self._cleanup = stack.pop_all()

    def _bind(self, endpoint: str, stack: ExitStack) -> tuple[str, str]:
        tcp = _parse(endpoint)
        if tcp is None:
            stack.enter_context(_bind_ipc(self.stream, endpoint))
            stack.enter_context(_bind_ipc(self.recovery, endpoint + _RECOVERY_SUFFIX))
            return endpoint, endpoint + _RECOVERY_SUFFIX
        bound = _bind_tcp(self.stream, tcp)
        if (port := bound.port + _RECOVERY_PORT_OFFSET) <= 65535:
            with suppress(zmq.ZMQError):
                return str(bound), str(_bind_tcp(self.recovery, _Tcp(bound.host, port)))
        return str(bound), str(_bind_tcp(self.recovery, _Tcp(bound.host, 0)))

    def close(self) -> None:
        self._cleanup.close()


def _refusal(endpoint: str, cause: str) -> str:
    return f"cannot publish events on {endpoint!r}: {cause}"


def _bind_tcp(sock: Socket, tcp: _Tcp) -> _Tcp:
    sock.ipv6 = tcp.host.startswith("[")
    try:
        sock.bind(f"tcp://{tcp.host}:{tcp.port or '*'}")
    except zmq.ZMQError as error:
        if error.errno != errno.ENODEV:
            raise
        # ZeroMQ binds to addresses and interfaces, but not to host names.
        sock.bind(f"tcp://{socket.gethostbyname(tcp.host)}:{tcp.port or '*'}")
    bound = _parse(sock.getsockopt_string(zmq.LAST_ENDPOINT))
    assert bound is not None
    return bound


@contextmanager
def _bind_ipc(sock: Socket, endpoint: str) -> Iterator[None]:
    path = endpoint.removeprefix("ipc://")
    if path.startswith("@"):
        # An abstract socket has no file to leave behind, and so no mode either.
        sock.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
        sock.bind(endpoint)
        yield
        return
    # ZeroMQ's own bind deletes whatever is at the path, so it is handed a listening socket.
    with socket.socket(socket.AF_UNIX) as listener, _locked_folder(path):
        _remove_if_dead(path)
        os.fchmod(listener.fileno(), 0o600)
        listener.bind(path)
        listener.listen(128)
        listener.setblocking(False)
        path, ours = os.path.abspath(path), os.stat(path)
        sock.setsockopt(zmq.USE_FD, listener.detach())
    try:
        sock.bind(endpoint)
        yield
    finally:
        with suppress(OSError):
            if os.path.samestat(ours, os.stat(path)):
                os.unlink(path)


@contextmanager
def _locked_folder(path: str) -> Iterator[None]:
    """Keeps two engines that start together from both taking over one dead socket."""
    folder = os.open(os.path.dirname(path) or ".", os.O_RDONLY | os.O_DIRECTORY)
    try:
        # Anyone can lock a folder such as /tmp, so the wait for the lock is limited.
        for _ in range(100):
            with suppress(BlockingIOError):
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.01)
        yield
    finally:
        os.close(folder)


def _remove_if_dead(path: str) -> None:
    try:
        mode = os.lstat(path).st_mode
    except FileNotFoundError:
        return
    if not stat.S_ISSOCK(mode):
        raise OSError(errno.EEXIST, f"{path} exists and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) != errno.ECONNREFUSED:
            raise OSError(errno.EADDRINUSE, f"{path} is already in use")
    os.unlink(path)
