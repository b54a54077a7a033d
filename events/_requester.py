"""Carries a follower's requests to its engine's recovery socket, and says why if it cannot."""

import math

import zmq

from ._endpoints import Socket, Target, is_name
from ._follower import Answer, Follower
from ._messages import Fault
from ._sockets import Sockets, receive
from ._wire import Request, pack

REPLY_TIMEOUT_S = 5.0
_RETRY_S = 0.2
_REMAPPED = "if the port is mapped to another, add ?recovery=PORT to the engine's address"


class Requester:
    """It has a socket only while the follower is recovering. The subscriber's reader owns it."""

    def __init__(self, sockets: Sockets, follower: Follower, target: Target) -> None:
        self._sockets = sockets
        self._follower = follower
        self._target = target
        self._dealer: Socket | None = None
        self._asked: Request | None = None
        self._refused: tuple[str, float] | None = None  # An epoch, and since when it is refused.
        self._timeouts = 0
        self.due = math.inf  # When the reply is overdue, or else when to ask next.

    def step(self, now: float, stream_ipv6: bool) -> bool:
        """False means that there is nothing to do until `due`, or until the socket has news."""
        wanted = self._follower.request()
        if wanted is None or self._asked not in (None, wanted):
            self.close()  # This discards any late reply to the old request.
            self.due = math.inf
        if wanted is None:
            self._refused = None
            return False
        if self._dealer and (frames := receive(self._dealer)):
            if self._asked:
                self._take(wanted, frames, now)
            return True
        if self.due == math.inf:
            self.due = now
        if now < self.due:
            return False
        if self._asked:
            self._timeouts += 1
            detail = f"no reply from {self._address()}, which must be reachable; {_REMAPPED}"
            self._fail(detail, now + _RETRY_S)  # The pause lets a waiting engine have the socket.
        elif self._dealer or self._sockets.free_recoveries:
            self._ask(wanted, now, stream_ipv6)
        else:
            return False  # It stays due, and those that have been due longest go first.
        return True

    def close(self) -> None:
        if self._dealer:
            self._sockets.discard(self._dealer)
            self._sockets.free_recoveries += 1
        self._dealer = self._asked = None

    def _address(self) -> str:
        return self._target.recovery_address(self._follower.recovery)

    def _ask(self, request: Request, now: float, stream_ipv6: bool) -> None:
        try:
            (self._dealer or self._connect(stream_ipv6)).send(pack(request), zmq.NOBLOCK)
        except ValueError:
            self._fail("the engine's recovery address cannot be used", now + REPLY_TIMEOUT_S)
        except zmq.ZMQError as error:
            cause = zmq.strerror(error.errno or 0)
            self._fail(f"cannot connect to {self._address()}: {cause}", now + REPLY_TIMEOUT_S)
        else:
            self._asked = request
            self.due = now + REPLY_TIMEOUT_S

    def _connect(self, stream_ipv6: bool) -> Socket:
        address = self._address()
        self._dealer = self._sockets.open(zmq.DEALER, self._follower.engine)
        self._sockets.free_recoveries -= 1
        if not is_name(address):
            self._dealer.ipv6 = address.startswith("tcp://[")
        elif address.rpartition(":")[0] == self._target.stream.rpartition(":")[0]:
            self._dealer.ipv6 = stream_ipv6
        else:  # Another host may need the other IP version.
            self._dealer.ipv6 = stream_ipv6 != bool(self._timeouts % 2)
        self._dealer.connect(address)
        return self._dealer

    def _take(self, request: Request, frames: list[bytes], now: float) -> None:
        answer = self._follower.on_reply(frames)
        self._asked = None
        self.due = now if answer is Answer.PROGRESS else now + _RETRY_S
        if answer is not Answer.STRANGER:
            self._refused = None
            return
        self.close()  # Behind a load balancer, the next connection may reach the right engine.
        if self._refused is None or self._refused[0] != request.epoch:
            self._refused = request.epoch, now
        # An engine that has just restarted refuses too, but its stream soon shows that.
        if now - self._refused[1] >= REPLY_TIMEOUT_S:
            detail = f"{self._address()} belongs to another engine or program; {_REMAPPED}"
            self._fail(detail, now + REPLY_TIMEOUT_S)

    def _fail(self, detail: str, retry_at: float) -> None:
        self._follower.notify(Fault("recovery", detail))
        self.close()
        self.due = retry_at
