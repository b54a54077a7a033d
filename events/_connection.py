"""All that a subscriber does for one engine. Nothing here blocks."""

import math
import time

import zmq

from ._endpoints import Target, is_name
from ._follower import Follower
from ._messages import Fault, Silent
from ._probe import Probe
from ._requester import Requester
from ._sockets import Sockets, receive
from ._stream import Stream
from ._wire import MAX_FRAME_BYTES

_RECONNECT_S = 5.0


class Connection:
    """One engine's stream, follower and requester. The subscriber's reader owns it."""

    def __init__(
        self, sockets: Sockets, name: str, endpoint: str, silent_after_s: float | None
    ) -> None:
        now = time.monotonic()
        target = Target.parse(endpoint)
        self.follower = Follower(name, now, silent_after_s)
        self.due = now  # When it needs a step, even if its sockets have no news.
        self._sockets = sockets
        self._address = target.stream
        self._requester = Requester(sockets, self.follower, target)
        self._reopen_after = now
        self._probe: Probe | None = None  # After a failed handshake, it takes the stream's place.
        try:
            ipv6 = target.stream.startswith("tcp://[")
            self._stream = Stream(sockets, name, target.stream, ipv6, now)
        except zmq.ZMQError as error:
            raise ValueError(f"cannot follow {endpoint!r}: {error}") from None

    def step(self, now: float) -> bool:
        """Do a bounded amount of work. False means that there is no more until news or `due`."""
        follower = self.follower
        if follower.deliver_due():
            return True
        if self._probe:
            if fault := self._probe.read(now):
                follower.notify(fault)
            busy = self._reconnect(now)
        elif frames := receive(self._stream.sock):
            follower.on_batch(frames, now)
            busy = True
        else:
            self._stream.watch(now)
            busy = self._reconnect(now)
        follower.check_silence(now)
        if self._requester.step(now, self._stream.ipv6) or busy:
            return True
        stream_due = min(self._reopen_at(), self._stream.switch_at())
        self.due = min(stream_due, follower.silent_at(), self._requester.due)
        return False

    def close(self) -> None:
        self._requester.close()
        self._stream.close()
        self._close_probe()

    def _close_probe(self) -> None:
        if self._probe:
            self._probe.close()
            self._probe = None

    def _reopen_at(self) -> float:
        if self._probe:
            return max(self._probe.ends, self._reopen_after)
        # A silent engine gets a new socket, as TCP never tells a reader that its peer has gone.
        silent = isinstance(self.follower.state, Silent)
        stale_at = self._stream.changed + _RECONNECT_S if silent else math.inf
        return max(min(stale_at, self._stream.cut_at()), self._reopen_after)

    def _reconnect(self, now: float) -> bool:
        if self._stream.refused and not self._probe:
            self._stream.close()  # This frees more file descriptors than the probe takes.
            engine = self.follower.engine
            self._probe = Probe(self._sockets, engine, self._address, self._stream.ipv6, now)
        elif now >= self._stream.switch_at():
            self._stream.switch(now)
        elif now >= self._reopen_at():
            self._reopen(now)
        else:
            return False
        return True

    def _reopen(self, now: float) -> None:
        old = self._stream
        ipv6 = self._stream.ipv6
        if now >= old.cut_at():
            detail = f"a frame is over {MAX_FRAME_BYTES} bytes, or the peer is not a publisher"
            self.follower.notify(Fault("oversized", detail))
        elif is_name(self._address):
            ipv6 = not ipv6  # A firewall may be dropping the packets of this IP version.
        try:
            self._stream = Stream(self._sockets, self.follower.engine, self._address, ipv6, now)
        except zmq.ZMQError as error:
            self.follower.notify(Fault("recovery", f"cannot connect again: {error}"))
            self._reopen_after = now + _RECONNECT_S
        else:
            old.close()
            self._close_probe()
