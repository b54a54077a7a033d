"""Opens a subscriber's sockets, within the process's limits, and says which have messages."""

import errno
import os
import resource
import selectors
from functools import cache

import zmq

from ._addresses import Socket
from ._curve import Curve
from ._wire import MAX_FRAME_BYTES

_QUEUED_FRAMES = 64
_STREAM_FILES = 4  # A connection, its socket, and the two ends of its monitor.
_RECOVERY_FILES = 2
_SPARE_FILES = 64
_MIN_RETRY_S = 0.1
_CONNECTS_PER_S = 1000  # This bounds the cost of a large fleet that is down.


@cache
def _context(pid: int) -> zmq.Context[Socket]:
    """The context that a process's subscribers share. A forked child must not use its parent's."""
    context: zmq.Context[Socket] = zmq.Context()
    # By default, a context is limited to 1,023 sockets.
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))
    return context


def _recoveries_that_fit(engines: int) -> int:
    """How many engines may recover at once. Raises `OSError` if their streams do not fit."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    in_use = len(os.listdir("/dev/fd"))
    taken = in_use + _STREAM_FILES * engines
    if taken + _SPARE_FILES > limit:
        raise OSError(
            errno.EMFILE,
            f"too few file descriptors: each engine takes {_STREAM_FILES}, so to follow {engines}"
            f" this process needs {taken + _SPARE_FILES}, and its limit is {limit};"
            " raise it with `ulimit -n`",
        )
    # Half of the free descriptors are left to the rest of the program.
    return (limit - taken) // 2 // _RECOVERY_FILES


def receive(sock: Socket) -> list[bytes] | None:
    """The frames of a socket's next message, or None if it has none now."""
    try:
        frame = sock.recv(zmq.NOBLOCK, copy=False)
    except zmq.Again:
        return None
    # This is quicker than recv_multipart, which asks the socket about every frame.
    frames = [frame.bytes]
    while frame.more:
        frame = sock.recv(copy=False)
        frames.append(frame.bytes)
    return frames


class Sockets:
    """One subscriber's sockets, by the name of their engine. The `Reader` owns it.

    ZeroMQ signals only changes, and any call on a socket can swallow the signal. So `wait` reports
    a socket's next message only if the last call on it was a `receive` that found nothing.
    """

    def __init__(self, engines: int, curve: Curve | None) -> None:
        self.curve = curve
        self.free_recoveries = _recoveries_that_fit(engines)
        self.retry_s = max(engines / _CONNECTS_PER_S, _MIN_RETRY_S)
        self._selector = selectors.DefaultSelector()

    def open(self, kind: int, engine: str) -> Socket:
        sock = _context(os.getpid()).socket(kind)
        sock.linger = 0
        sock.maxmsgsize = MAX_FRAME_BYTES
        sock.rcvhwm = _QUEUED_FRAMES
        sock.reconnect_ivl = round(self.retry_s * 1000)
        # Only these two kinds carry events. The others are monitors and probes.
        if self.curve and kind in (zmq.SUB, zmq.DEALER):
            self.curve.secure_client(sock)
        self._selector.register(sock.fileno(), selectors.EVENT_READ, engine)
        return sock

    def discard(self, sock: Socket) -> None:
        # A selector that has been closed has no map.
        if self._selector.get_map():
            self._selector.unregister(sock.fileno())
        sock.close()

    def wait(self, timeout: float) -> list[str]:
        """Wait for messages, and name the engines that have some. Quiet engines cost nothing."""
        return [key.data for key, _ in self._selector.select(timeout)]

    def fileno(self) -> int:
        """A descriptor that is readable when `wait` would return at once."""
        return self._selector.fileno()

    def close(self) -> None:
        self._selector.close()
