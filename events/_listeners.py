"""Binds an engine's sockets, without taking over those of another process."""

import errno
import fcntl
import os
import socket
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import zmq

from ._addresses import MAX_PORT, RECOVERY_SUFFIX, VALID_FORMS, Socket, has_host_name, split_address
from ._curve import Curve, Gate

_RECOVERY_PORT_OFFSET = 1000
_MAX_REQUEST_BYTES = 1024
_QUEUED_BATCHES = 256  # For each subscriber.
_QUEUED_RECOVERY_MESSAGES = 4  # For each client, in each direction.
_STREAM_LINGER_MS = 200  # How long closing waits for the last batches to go out.
_LISTEN_BACKLOG = 128
_LOCK_ATTEMPTS = 100
_LOCK_RETRY_S = 0.01


class Listeners:
    """An engine's two bound sockets. Once the publisher's thread starts, it owns them."""

    def __init__(self, endpoint: str, curve: Curve | None) -> None:
        with ExitStack() as stack:
            # The context is not shared, because only ending it guarantees that the ports are free.
            context: zmq.Context[Socket] = zmq.Context()
            stack.callback(context.destroy)
            self.stream = _stream_socket(context)
            self.recovery = _recovery_socket(context)
            self.gate = Gate(curve, self.stream, self.recovery) if curve else None
            refusal = f"cannot publish events on {endpoint!r}"
            try:
                self.address, self.recovery_address = self._bind(endpoint, stack)
            except ValueError:
                raise OSError(errno.EINVAL, f"{refusal}: {VALID_FORMS}") from None
            except (OSError, zmq.ZMQError) as error:
                cause = error.strerror or error
                raise OSError(error.errno or errno.EINVAL, f"{refusal}: {cause}") from None
            self._cleanup = stack.pop_all()

    def sockets(self) -> list[Socket]:
        """The sockets on which clients' messages arrive."""
        if self.gate:
            return [self.stream, self.recovery, self.gate.sock]
        return [self.stream, self.recovery]

    def close(self) -> None:
        self._cleanup.close()

    def _bind(self, endpoint: str, stack: ExitStack) -> tuple[str, str]:
        """Bind both sockets. Returns the stream's address and the recovery socket's."""
        host, port = split_address(endpoint)
        if not host:
            stack.enter_context(_bind_ipc(self.stream, endpoint))
            stack.enter_context(_bind_ipc(self.recovery, endpoint + RECOVERY_SUFFIX))
            return endpoint, endpoint + RECOVERY_SUFFIX
        address = _bind_tcp(self.stream, host, port)
        host, port = split_address(address)
        if port + _RECOVERY_PORT_OFFSET <= MAX_PORT:
            with suppress(zmq.ZMQError):
                return address, _bind_tcp(self.recovery, host, port + _RECOVERY_PORT_OFFSET)
        return address, _bind_tcp(self.recovery, host, 0)


def _stream_socket(context: zmq.Context[Socket]) -> Socket:
    sock = context.socket(zmq.XPUB)
    sock.setsockopt(zmq.XPUB_VERBOSE, 1)  # Otherwise only the first subscriber would be reported.
    sock.sndhwm = _QUEUED_BATCHES
    sock.linger = _STREAM_LINGER_MS
    sock.maxmsgsize = _MAX_REQUEST_BYTES
    return sock


def _recovery_socket(context: zmq.Context[Socket]) -> Socket:
    sock = context.socket(zmq.ROUTER)
    sock.hwm = _QUEUED_RECOVERY_MESSAGES
    sock.linger = 0
    sock.maxmsgsize = _MAX_REQUEST_BYTES
    return sock


def _bind_tcp(sock: Socket, host: str, port: int) -> str:
    """Bind to an address, a host name or a network interface. Returns the address it got."""
    if has_host_name(f"tcp://{host}:0") and not _is_interface(host):
        host = _resolve(host)
    # An IPv6 wildcard takes IPv4 too, and ZeroMQ falls back to IPv4 on a machine without IPv6.
    sock.ipv6 = host.startswith(("[", "*"))
    sock.bind(f"tcp://{host}:{port or '*'}")
    bound = sock.getsockopt_string(zmq.LAST_ENDPOINT)
    if host == "*":
        # ZeroMQ reports `[::]`, which would send local subscribers to a `::1` that may not exist.
        return f"tcp://*:{split_address(bound).port}"
    return bound


def _is_interface(host: str) -> bool:
    return any(name == host for _, name in socket.if_nameindex())


def _resolve(host: str) -> str:
    """A name's IPv4 address if it has one, as subscribers try that first, and else its IPv6."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    for family, *_, address in found:
        if family == socket.AF_INET:
            return str(address[0])
    *_, address = found[0]
    return f"[{address[0]}]"


@contextmanager
def _bind_ipc(sock: Socket, endpoint: str) -> Iterator[None]:
    """Bind a socket that only this user can reach, and remove its file at the end."""
    path = endpoint.removeprefix("ipc://")
    if path.startswith("@"):
        # An abstract socket has no file whose mode could keep other users out.
        sock.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
        sock.bind(endpoint)
        yield
        return
    # ZeroMQ's own bind deletes whatever is at the path, so it is handed a listening socket.
    with socket.socket(socket.AF_UNIX) as listener, _locked_folder(path):
        _remove_if_dead(path)
        os.fchmod(listener.fileno(), 0o600)
        listener.bind(path)
        listener.listen(_LISTEN_BACKLOG)
        listener.setblocking(False)
        path = os.path.abspath(path)
        our_file = os.stat(path)
        sock.setsockopt(zmq.USE_FD, listener.detach())
    try:
        sock.bind(endpoint)
        yield
    finally:
        with suppress(OSError):
            if os.path.samestat(our_file, os.stat(path)):
                os.unlink(path)


@contextmanager
def _locked_folder(path: str) -> Iterator[None]:
    """Lock the folder of `path`, so that two engines cannot both take over one dead socket."""
    folder = os.open(os.path.dirname(path) or ".", os.O_RDONLY | os.O_DIRECTORY)
    try:
        # Anyone can lock a folder such as /tmp, so after a while the engine goes on without it.
        for _ in range(_LOCK_ATTEMPTS):
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(_LOCK_RETRY_S)
        yield
    finally:
        os.close(folder)


def _remove_if_dead(path: str) -> None:
    """Remove a socket file on which nobody listens. Raises `OSError` if anything else is there."""
    try:
        mode = os.lstat(path).st_mode
    except FileNotFoundError:
        return
    if not stat.S_ISSOCK(mode):
        raise OSError(errno.EEXIST, f"{path} exists and is not a socket")
    with socket.socket(socket.AF_UNIX) as client:
        client.setblocking(False)
        if client.connect_ex(path) != errno.ECONNREFUSED:
            raise OSError(errno.EADDRINUSE, f"{path} is already in use")
    os.unlink(path)
