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

from ._curve import Curve, Gate

Socket = zmq.Socket[bytes]

_RECOVERY_PORT_OFFSET = 1000
_RECOVERY_SUFFIX = ".recovery"
_MAX_REQUEST_BYTES = 1024
_QUEUED_BATCHES = 256
_FORMS = "write tcp://HOST:PORT, with a port up to 65535, or ipc://PATH"


def _parse(endpoint: str) -> tuple[str, int]:
    """The host, which is empty for an ipc address, and the port, which is 0 for any."""
    if re.fullmatch(r"ipc://[^\0*][^\0]*", endpoint):
        return "", 0
    match = re.fullmatch(r"tcp://(\*|[\w.-]+|\[[\w:.%]+\]):(\*|[0-9]{1,5})", endpoint)
    # ZeroMQ would wrap a larger port around.
    if match and (port := int(match[2].replace("*", "0"))) <= 65535:
        return match[1], port
    raise ValueError(f"{endpoint!r} is not an events endpoint: {_FORMS}")


def well_formed(endpoint: str) -> str:
    """The endpoint itself. Raises `ValueError` if no machine could bind it."""
    _parse(endpoint)
    return endpoint


def rank_endpoint(endpoint: str, dp_rank: int) -> str:
    """Where a data-parallel rank publishes: the port plus its rank, or the path plus `.dpRANK`."""
    try:
        host, port = _parse(endpoint)
    except ValueError:
        return endpoint  # The error is reported when it is bound.
    if dp_rank == 0 or (host and port == 0):
        return endpoint
    return f"tcp://{host}:{port + dp_rank}" if host else f"{endpoint}.dp{dp_rank}"


def connect_address(endpoint: str) -> str:
    """Where to reach a stream. An engine's wildcard address means this machine."""
    host, port = _parse(endpoint)
    if host and port == 0:
        raise ValueError(f"{endpoint!r} has no port to connect to")
    host = {"*": "127.0.0.1", "0.0.0.0": "127.0.0.1", "[::]": "[::1]"}.get(host, host)
    return f"tcp://{host}:{port}" if host else endpoint


def is_name(address: str) -> bool:
    """Whether its host is a name, which may stand for IPv4 addresses, IPv6 addresses or both."""
    return not re.fullmatch(r"[0-9.*]*|\[.*", _parse(address)[0])


class Target(NamedTuple):
    """Where a subscriber connects to one engine."""

    stream: str
    recovery: str | None  # Only if the user gave it, or the stream's address implies it.

    @classmethod
    def parse(cls, endpoint: str) -> "Target":
        """Reads `ADDRESS`, `ADDRESS?recovery=PORT` or `ADDRESS?recovery=ADDRESS`."""
        stream, given, recovery = endpoint.partition("?recovery=")
        host = _parse(stream := connect_address(stream))[0]
        if not given:
            return cls(stream, None if host else stream + _RECOVERY_SUFFIX)
        try:
            port_only = host and recovery.isdigit()
            return cls(
                stream, connect_address(f"tcp://{host}:{recovery}" if port_only else recovery)
            )
        except ValueError:
            fix = "give a port from 1 to 65535 on the stream's host, tcp://HOST:PORT or ipc://PATH"
            raise ValueError(f"{endpoint!r} has a bad recovery address: {fix}") from None

    def recovery_address(self, advertised: str) -> str:
        """Uses only the advertised port, so a stream cannot send its readers to another host."""
        if self.recovery:
            return self.recovery
        if not (port := _parse(advertised)[1]):
            raise ValueError("the recovery address has no port")
        return f"tcp://{_parse(self.stream)[0]}:{port}"


def check_endpoint(endpoint: str, curve: Curve | None = None) -> None:
    """Raise the OSError that a `Publisher` on this endpoint would."""
    Listeners(endpoint, curve).close()


class Listeners:
    """An engine's two bound sockets. Once the publisher's thread starts, it owns them."""

    def __init__(self, endpoint: str, curve: Curve | None) -> None:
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
            self.gate = Gate(curve, self.stream, self.recovery) if curve else None
            refusal = f"cannot publish events on {endpoint!r}"
            try:
                self.address, self.recovery_address = self._bind(endpoint, stack)
            except ValueError:
                raise OSError(errno.EINVAL, f"{refusal}: {_FORMS}") from None
            except (OSError, zmq.ZMQError) as error:
                cause = error.strerror or error
                raise OSError(error.errno or errno.EINVAL, f"{refusal}: {cause}") from None
            self.close = stack.pop_all().close

    def _bind(self, endpoint: str, stack: ExitStack) -> tuple[str, str]:
        host, port = _parse(endpoint)
        if not host:
            stack.enter_context(_bind_ipc(self.stream, endpoint))
            stack.enter_context(_bind_ipc(self.recovery, endpoint + _RECOVERY_SUFFIX))
            return endpoint, endpoint + _RECOVERY_SUFFIX
        host, port = _parse(address := _bind_tcp(self.stream, host, port))
        if port + _RECOVERY_PORT_OFFSET <= 65535:
            with suppress(zmq.ZMQError):
                return address, _bind_tcp(self.recovery, host, port + _RECOVERY_PORT_OFFSET)
        return address, _bind_tcp(self.recovery, host, 0)


def _bind_tcp(sock: Socket, host: str, port: int) -> str:
    if is_name(f"tcp://{host}:0") and host not in dict(socket.if_nameindex()).values():
        host = _resolve(host)
    # An IPv6 wildcard takes IPv4 too, and ZeroMQ falls back to IPv4 on a machine without IPv6.
    sock.ipv6 = host.startswith(("[", "*"))
    sock.bind(f"tcp://{host}:{port or '*'}")
    bound = sock.getsockopt_string(zmq.LAST_ENDPOINT)
    # ZeroMQ calls it `[::]`, which would send local subscribers to a `::1` that may not exist.
    return f"tcp://*:{_parse(bound)[1]}" if host == "*" else bound


def _resolve(host: str) -> str:
    """A name's IPv4 address if it has one, as subscribers try that first, and else its IPv6."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return f"{address[0]}" if family == socket.AF_INET else f"[{address[0]}]"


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
