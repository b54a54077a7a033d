"""The socket on which one engine's batches arrive."""

import math
import sys
import uuid
from contextlib import ExitStack

import zmq

from ._endpoints import is_name
from ._sockets import Sockets, receive

_CUT_S = 0.3
_REFUSALS = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
_WATCHED = zmq.EVENT_CONNECTED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED | _REFUSALS


class Stream:
    """A SUB socket, and a monitor of its connection. The subscriber's reader owns it."""

    def __init__(self, sockets: Sockets, engine: str, address: str, ipv6: bool, now: float) -> None:
        self.changed = now  # When it last connected, tried to, or lost its connection.
        self.ipv6 = ipv6
        self._change: int | None = None
        self._address = address
        self._switch_at = now if is_name(address) else math.inf
        self._switch_s = 2 * sockets.retry_s
        with ExitStack() as stack:
            self.sock = sockets.open(zmq.SUB, engine)
            stack.callback(sockets.discard, self.sock)
            self._monitor = sockets.open(zmq.PAIR, engine)
            stack.callback(sockets.discard, self._monitor)
            self._monitor.rcvhwm = 0  # A full queue would block every socket of the process.
            monitor = f"inproc://kvtier-monitor-{uuid.uuid4().hex}"
            self.sock.monitor(monitor, _WATCHED)
            stack.callback(self.sock.disable_monitor)
            self._monitor.connect(monitor)
            self.sock.subscribe(b"")
            self.sock.ipv6 = ipv6
            self.sock.connect(address)
            self.close = stack.pop_all().close

    def watch(self, now: float) -> None:
        while not self.refused and (frames := receive(self._monitor)):
            self.changed = now
            self._change = int.from_bytes(frames[0][:2], sys.byteorder)

    @property
    def refused(self) -> bool:
        """Whether a handshake has failed. The stream is of no more use then."""
        return bool(self._change and self._change & _REFUSALS)

    def cut_at(self) -> float:
        """After an oversized frame, ZeroMQ disconnects with no error and does not reconnect."""
        return self.changed + _CUT_S if self._change == zmq.EVENT_DISCONNECTED else math.inf

    def switch_at(self) -> float:
        """When to try a name's other IP version, as ZeroMQ tries only one address of one."""
        return self._switch_at if self._change == zmq.EVENT_CONNECT_RETRIED else math.inf

    def switch(self, now: float) -> None:
        self.sock.disconnect(self._address)
        self.ipv6 = not self.ipv6
        self.sock.ipv6 = self.ipv6
        self.sock.connect(self._address)
        self._change, self._switch_at = None, now + self._switch_s
