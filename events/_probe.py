"""Finds out why an engine broke off a handshake, by reading whether it encrypts.

ZeroMQ's monitor cannot tell. It often reports only that the peer hung up, and does so alike for a
wrong key, a missing key, and a proxy whose engine is down.
"""

import zmq

from ._addresses import Socket
from ._messages import Fault
from ._sockets import Sockets, receive

_TIMEOUT_S = 1.0
REFUSED_PAUSE_S = 5.0
# The start of a ZMTP 3 greeting. It is enough to make the peer send the whole of its own.
_GREETING_START = b"\xff" + bytes(8) + b"\x7f\x03"
_ROUTING_ID = b"engine"
_MECHANISM = slice(12, 32)  # This part of a greeting says whether the peer encrypts.
_NEVER_RECONNECT = -1

_MISSING_KEY = Fault(
    "missing_key",
    "the engine encrypts its events, and this subscriber has no key:"
    " give it the engine's events_key_file, as key_file or --key-file",
)
_WRONG_KEY = Fault(
    "wrong_key",
    "the engine refused this subscriber's key: give it a copy of the engine's events_key_file",
)
_UNENCRYPTED = Fault(
    "unencrypted",
    "this subscriber has a key, and the engine does not encrypt its events:"
    " set the engine's events_key_file, or follow it without a key",
)


class Probe:
    """One plain connection, which never gets as far as events. The `Reader` owns it."""

    def __init__(self, sockets: Sockets, engine: str, address: str, ipv6: bool, now: float) -> None:
        self.ends_at = now + _TIMEOUT_S + sockets.retry_s  # When to try the stream again.
        self._sockets = sockets
        self._greeting = b""
        self._sock: Socket | None = None
        try:
            self._sock = sockets.open(zmq.STREAM, engine)
            self._sock.ipv6 = ipv6
            # A second connection could reach an engine that has started since the handshake failed.
            self._sock.reconnect_ivl = _NEVER_RECONNECT
            self._sock.setsockopt(zmq.CONNECT_ROUTING_ID, _ROUTING_ID)
            self._sock.connect(address)
            self._sock.send_multipart([_ROUTING_ID, _GREETING_START], zmq.NOBLOCK)
        except zmq.ZMQError:
            self.close()  # The next handshake that fails brings another probe.

    def read(self, now: float) -> Fault | None:
        """Read the engine's greeting. Returns a fault, once, if the key was the cause."""
        if self._sock is None:
            return None
        while len(self._greeting) < _MECHANISM.stop:
            frames = receive(self._sock)
            if frames is None:
                return None
            self._greeting += frames[1]
        self.close()
        fault = self._key_fault(self._greeting[_MECHANISM].rstrip(b"\0"))
        if fault:
            self.ends_at = now + REFUSED_PAUSE_S
        return fault

    def close(self) -> None:
        if self._sock:
            self._sockets.discard(self._sock)
            self._sock = None

    def _key_fault(self, mechanism: bytes) -> Fault | None:
        has_key = self._sockets.curve is not None
        if mechanism == b"CURVE":
            return _WRONG_KEY if has_key else _MISSING_KEY
        if mechanism == b"NULL" and has_key:
            return _UNENCRYPTED
        return None
