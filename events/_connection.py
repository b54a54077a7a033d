"""A subscriber's sockets to one engine. Nothing here blocks."""

import math
import sys
import time
import uuid

import zmq

from ._endpoints import Socket, connect_address, recovery_address
from ._follower import Follower
from ._messages import Fault, Silent
from ._wire import MAX_FRAME_BYTES, Request, pack

REPLY_TIMEOUT_S = 5.0
_RETRY_S = 0.2
_CUT_S = 0.3
_RECONNECT_S = 5.0
_QUEUED_FRAMES = 64


def _socket(kind: int, address: str) -> Socket:
    sock: Socket = zmq.Context.instance().socket(kind)
    sock.linger = 0
    sock.maxmsgsize = MAX_FRAME_BYTES
    sock.rcvhwm = _QUEUED_FRAMES
    sock.ipv6 = address.startswith("tcp://[")
    return sock


def _receive(sock: Socket) -> list[bytes] | None:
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


class _Stream:
    """A SUB socket, and a monitor of its disconnections. The subscriber's reader owns it."""

    def __init__(self, address: str, now: float) -> None:
        self.opened = now
        self.sock = _socket(zmq.SUB, address)
        self._lost_at = math.inf
        monitor = f"inproc://kvtier-monitor-{uuid.uuid4().hex}"
        self.sock.monitor(monitor, zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
        self._monitor = _socket(zmq.PAIR, monitor)
        self._monitor.rcvhwm = 0  # A full queue would block every socket of the process.
        self._monitor.connect(monitor)
        self.sock.subscribe(b"")
        try:
            self.sock.connect(address)
        except zmq.ZMQError as error:
            self.close()
            raise ValueError(f"cannot follow {address!r}: {error}") from None

    def was_cut(self, now: float) -> bool:
        """After an oversized frame, ZeroMQ disconnects with no error and does not reconnect."""
        while frames := _receive(self._monitor):
            lost = int.from_bytes(frames[0][:2], sys.byteorder) == zmq.EVENT_DISCONNECTED
            self._lost_at = now if lost else math.inf
        return now - self._lost_at > _CUT_S

    def close(self) -> None:
        self.sock.disable_monitor()
        self._monitor.close()
        self.sock.close()


class Connection:
    """The stream and recovery sockets to one engine. The subscriber's reader owns it."""

    def __init__(self, name: str, endpoint: str, silent_after_s: float | None) -> None:
        self.follower = Follower(name, time.monotonic(), silent_after_s)
        self._address = connect_address(endpoint)
        self._stream = _Stream(self._address, time.monotonic())
        self._dealer: Socket | None = None
        self._asked: Request | None = None
        self._deadline = 0.0  # When the reply is overdue, or else when to ask next.

    def sockets(self) -> list[Socket]:
        return [self._stream.sock, self._dealer] if self._dealer else [self._stream.sock]

    def step(self, now: float) -> bool:
        """Do a bounded amount of work. False means that there was none."""
        if self.follower.deliver_due():
            return True
        if frames := _receive(self._stream.sock):
            self.follower.on_batch(frames, now)
        else:
            self._reconnect(now)
        self.follower.check_silence(now)
        return self._recover(now) or frames is not None

    def close(self) -> None:
        self._close_dealer()
        self._stream.close()

    def _reconnect(self, now: float) -> None:
        if self._stream.was_cut(now):
            detail = f"a frame is over {MAX_FRAME_BYTES} bytes, or the peer is not a publisher"
            self.follower.notify(Fault("oversized", detail))
        # A silent engine gets a new socket, as TCP never tells a reader that its peer has gone.
        elif not (self.follower.state == Silent() and now - self._stream.opened > _RECONNECT_S):
            return
        self._stream.close()
        self._stream = _Stream(self._address, now)

    def _recover(self, now: float) -> bool:
        wanted = self.follower.request()
        if wanted is None or self._asked not in (None, wanted):
            self._close_dealer()  # This discards any late reply to the old request.
        if wanted is None:
            return False
        if self._dealer and self._asked:
            if frames := _receive(self._dealer):
                self._asked = None
                self._deadline = now if self.follower.on_reply(frames) else now + _RETRY_S
                return True
            if now > self._deadline:
                address = self._dealer.getsockopt_string(zmq.LAST_ENDPOINT)
                self._fail(f"no reply from {address}; is that address reachable?", now)
        elif now >= self._deadline:
            self._ask(wanted, now)
        return False

    def _ask(self, request: Request, now: float) -> None:
        try:
            if self._dealer is None:
                address = recovery_address(self._address, self.follower.recovery)
                self._dealer = _socket(zmq.DEALER, address)
                self._dealer.connect(address)
            self._dealer.send(pack(request), zmq.NOBLOCK)
        except (ValueError, zmq.ZMQError):
            self._fail("the engine's recovery address cannot be used", now + REPLY_TIMEOUT_S)
        else:
            self._asked, self._deadline = request, now + REPLY_TIMEOUT_S

    def _fail(self, detail: str, retry_at: float) -> None:
        self.follower.notify(Fault("recovery", detail))
        self._close_dealer()
        self._deadline = retry_at

    def _close_dealer(self) -> None:
        if self._dealer:
            self._dealer.close()
        if self._asked:
            self._deadline = 0.0
        self._dealer = self._asked = None
