"""Carries a follower's requests to its engine's recovery socket, and says why if it cannot."""

import math
from typing import NamedTuple

import zmq

from ._addresses import Socket, Target, has_host_name, has_ipv6_host, split_address
from ._follower import Follower, ReplyOutcome
from ._messages import Fault
from ._sockets import Sockets, receive
from ._wire import Request, pack

REPLY_TIMEOUT_S = 5.0
_RETRY_S = 0.2
_REMAPPED = "if the port is mapped to another, add ?recovery=PORT to the engine's address"


class _Refusal(NamedTuple):
    """The recovery socket has refused every request for `epoch` since the time `since`."""

    epoch: str
    since: float


class Requester:
    """Asks one engine for replays and snapshots. The `Reader` owns it.

    A requester has a socket only while its follower is recovering.
    """

    def __init__(self, sockets: Sockets, follower: Follower, target: Target) -> None:
        self.due_at = math.inf  # When the reply is overdue, or else when to ask next.
        self._sockets = sockets
        self._follower = follower
        self._target = target
        self._dealer: Socket | None = None
        self._unanswered: Request | None = None
        self._refusal: _Refusal | None = None
        self._timeouts = 0

    def step(self, now: float, stream_ipv6: bool) -> bool:
        """Take a reply or send a request. False means no more work until `due_at` or a message."""
        wanted = self._follower.request()
        if wanted is None:
            self._cancel()
            self._refusal = None
            return False
        if self._unanswered is not None and self._unanswered != wanted:
            self._cancel()
        if self._receive_reply(now):
            return True

        if self.due_at == math.inf:
            self.due_at = now
        if now < self.due_at:
            return False
        if self._unanswered is not None:
            self._time_out(now)
            return True
        if self._dealer is None and not self._sockets.free_recoveries:
            # The requester stays due, and those that have been due longest get a socket first.
            return False
        self._ask(wanted, now, stream_ipv6)
        return True

    def close(self) -> None:
        """Give up the socket. This also discards any late reply."""
        if self._dealer:
            self._sockets.discard(self._dealer)
            self._sockets.free_recoveries += 1
        self._dealer = None
        self._unanswered = None

    def _cancel(self) -> None:
        self.close()
        self.due_at = math.inf

    def _address(self) -> str:
        return self._target.recovery_address(self._follower.advertised_recovery)

    def _ask(self, request: Request, now: float, stream_ipv6: bool) -> None:
        try:
            dealer = self._dealer or self._connect(stream_ipv6)
            dealer.send(pack(request), zmq.NOBLOCK)
        except ValueError:
            self._fail("the engine's recovery address cannot be used", now + REPLY_TIMEOUT_S)
        except zmq.ZMQError as error:
            cause = zmq.strerror(error.errno or 0)
            self._fail(f"cannot connect to {self._address()}: {cause}", now + REPLY_TIMEOUT_S)
        else:
            self._unanswered = request
            self.due_at = now + REPLY_TIMEOUT_S

    def _connect(self, stream_ipv6: bool) -> Socket:
        address = self._address()
        self._dealer = self._sockets.open(zmq.DEALER, self._follower.engine)
        self._sockets.free_recoveries -= 1
        self._dealer.ipv6 = self._needs_ipv6(address, stream_ipv6)
        self._dealer.connect(address)
        return self._dealer

    def _needs_ipv6(self, address: str, stream_ipv6: bool) -> bool:
        if not has_host_name(address):
            return has_ipv6_host(address)
        if split_address(address).host == split_address(self._target.stream).host:
            return stream_ipv6
        # Another host may need the other IP version, so each timeout switches between the two.
        if self._timeouts % 2 == 1:
            return not stream_ipv6
        return stream_ipv6

    def _receive_reply(self, now: float) -> bool:
        """Pass a reply on to the follower. Returns False if the socket had no message."""
        frames = receive(self._dealer) if self._dealer else None
        if frames is None:
            return False
        request = self._unanswered
        if request is None:
            return True  # Nothing was asked, so the message is dropped.
        self._unanswered = None
        outcome = self._follower.on_reply(frames)
        self.due_at = now if outcome is ReplyOutcome.PROGRESS else now + _RETRY_S
        if outcome is ReplyOutcome.WRONG_ENGINE:
            self._on_wrong_engine(request.epoch, now)
        else:
            self._refusal = None
        return True

    def _on_wrong_engine(self, epoch: str, now: float) -> None:
        self.close()  # Behind a load balancer, the next connection may reach the right engine.
        if self._refusal is None or self._refusal.epoch != epoch:
            self._refusal = _Refusal(epoch, now)
        # An engine that has just restarted refuses too, but its stream soon shows the new epoch.
        if now - self._refusal.since >= REPLY_TIMEOUT_S:
            detail = f"{self._address()} belongs to another engine or program; {_REMAPPED}"
            self._fail(detail, now + REPLY_TIMEOUT_S)

    def _time_out(self, now: float) -> None:
        self._timeouts += 1
        detail = f"no reply from {self._address()}, which must be reachable; {_REMAPPED}"
        # The pause lets an engine that is waiting for a recovery socket have this one's place.
        self._fail(detail, now + _RETRY_S)

    def _fail(self, detail: str, retry_at: float) -> None:
        self._follower.notify(Fault("recovery", detail))
        self.close()
        self.due_at = retry_at
