"""The socket on which one engine's batches arrive."""

import math
import sys
import uuid
from contextlib import ExitStack

import zmq

from ._addresses import has_host_name
from ._sockets import Sockets, receive

# After an ordinary disconnection, ZeroMQ reports within this time that it will try again.
_RETRY_REPORTED_S = 0.3
_EVENT_NUMBER_BYTES = 2  # A monitor's message starts with the number of the event.
_HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)
_MONITORED = (
    zmq.EVENT_CONNECTED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED | _HANDSHAKE_FAILED
)


class Stream:
    """A SUB socket, and a monitor of its connection. The `Reader` owns it."""

    def __init__(self, sockets: Sockets, engine: str, address: str, ipv6: bool, now: float) -> None:
        self.ipv6 = ipv6
        self.changed_at = now  # When the socket last connected, tried to, or was disconnected.
        self._last_change = 0  # One of ZeroMQ's monitor events, or 0 before the first.
        self._address = address
        self._next_switch_at = now if has_host_name(address) else math.inf
        self._switch_pause_s = 2 * sockets.retry_s
        with ExitStack() as stack:
            self.sock = sockets.open(zmq.SUB, engine)
            stack.callback(sockets.discard, self.sock)
            self._monitor = sockets.open(zmq.PAIR, engine)
            stack.callback(sockets.discard, self._monitor)
            self._monitor.rcvhwm = 0  # A full queue would block every socket of the process.
            monitor_address = f"inproc://kvtier-monitor-{uuid.uuid4().hex}"
            self.sock.monitor(monitor_address, _MONITORED)
            stack.callback(self.sock.disable_monitor)
            self._monitor.connect(monitor_address)
            self.sock.subscribe(b"")
            self.sock.ipv6 = ipv6
            self.sock.connect(address)
            self._cleanup = stack.pop_all()

    @property
    def handshake_failed(self) -> bool:
        """Whether a handshake has failed. The stream is of no more use then."""
        return bool(self._last_change & _HANDSHAKE_FAILED)

    def read_monitor(self, now: float) -> None:
        """Learn what has happened to the connection."""
        while not self.handshake_failed:
            frames = receive(self._monitor)
            if frames is None:
                return
            self.changed_at = now
            self._last_change = int.from_bytes(frames[0][:_EVENT_NUMBER_BYTES], sys.byteorder)

    def abandoned_at(self) -> float:
        """When to conclude that ZeroMQ has given the connection up.

        After an oversized frame, ZeroMQ disconnects with no error and does not connect again.
        """
        if self._last_change == zmq.EVENT_DISCONNECTED:
            return self.changed_at + _RETRY_REPORTED_S
        return math.inf

    def switch_at(self) -> float:
        """When to try a host name's other IP version. ZeroMQ itself tries only one."""
        if self._last_change == zmq.EVENT_CONNECT_RETRIED:
            return self._next_switch_at
        return math.inf

    def switch_ip_version(self, now: float) -> None:
        self.sock.disconnect(self._address)
        self.ipv6 = not self.ipv6
        self.sock.ipv6 = self.ipv6
        self.sock.connect(self._address)
        self._last_change = 0
        self._next_switch_at = now + self._switch_pause_s

    def close(self) -> None:
        self._cleanup.close()
