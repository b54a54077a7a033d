"""All that a subscriber does for one engine. Nothing here blocks."""

import time

import zmq

from ._addresses import Target, has_host_name, has_ipv6_host
from ._follower import Follower
from ._messages import Fault, Silent
from ._probe import Probe
from ._requester import Requester
from ._sockets import Sockets, receive
from ._stream import Stream
from ._wire import MAX_FRAME_BYTES

_RECONNECT_S = 5.0
# A step reads several small batches, up to these limits, so that they share its fixed cost.
# Higher limits are slower, because the decoded events then outgrow the CPU's caches.
_STEP_BYTES = 32 << 10
_MAX_STEP_BATCHES = 4


class Connection:
    """One engine's stream, follower and requester. The `Reader` owns it."""

    def __init__(
        self, sockets: Sockets, name: str, endpoint: str, silent_after_s: float | None
    ) -> None:
        now = time.monotonic()
        target = Target.parse(endpoint)
        self.follower = Follower(name, now, silent_after_s)
        self.due_at = now  # When the next step is needed, even if no message arrives.
        self._sockets = sockets
        self._address = target.stream
        self._requester = Requester(sockets, self.follower, target)
        self._no_reopen_before = now
        self._probe: Probe | None = None  # After a failed handshake, it takes the stream's place.
        try:
            self._stream = Stream(sockets, name, target.stream, has_ipv6_host(target.stream), now)
        except zmq.ZMQError as error:
            raise ValueError(f"cannot follow {endpoint!r}: {error}") from None

    def step(self, now: float) -> bool:
        """Do a bounded amount of work. False means no more work until `due_at` or a message."""
        if self.follower.deliver_queued():
            return True
        stream_has_more = self._step_stream(now)
        self.follower.check_silence(now)
        requester_has_more = self._requester.step(now, self._stream.ipv6)
        if stream_has_more or requester_has_more:
            return True
        self.due_at = min(
            self._reopen_at(),
            self._stream.switch_at(),
            self.follower.silent_at(),
            self._requester.due_at,
        )
        return False

    def close(self) -> None:
        self._requester.close()
        self._stream.close()
        self._close_probe()

    def _step_stream(self, now: float) -> bool:
        """Read the stream, or look after its connection. Returns whether there may be more work."""
        if self._probe:
            fault = self._probe.read(now)
            if fault:
                self.follower.notify(fault)
        elif self._read_batches(now):
            return True
        else:
            self._stream.read_monitor(now)
        return self._repair_stream(now)

    def _read_batches(self, now: float) -> bool:
        """Give the follower one step's worth of batches. Returns whether there were any."""
        batches = 0
        size = 0
        while batches < _MAX_STEP_BATCHES and size < _STEP_BYTES:
            frames = receive(self._stream.sock)
            if frames is None:
                break
            self.follower.on_batch(frames, now)
            batches += 1
            size += len(frames[-1])
        return batches > 0

    def _repair_stream(self, now: float) -> bool:
        """Take the next measure against a connection that does not work, if one is due."""
        if self._stream.handshake_failed and not self._probe:
            self._stream.close()  # This frees more file descriptors than the probe takes.
            engine = self.follower.engine
            self._probe = Probe(self._sockets, engine, self._address, self._stream.ipv6, now)
        elif now >= self._stream.switch_at():
            self._stream.switch_ip_version(now)
        elif now >= self._reopen_at():
            self._reopen(now)
        else:
            return False
        return True

    def _reopen_at(self) -> float:
        """When to replace the stream's socket with a new one."""
        if self._probe:
            return max(self._probe.ends_at, self._no_reopen_before)
        reopen_at = self._stream.abandoned_at()
        if isinstance(self.follower.state, Silent):
            # TCP never tells a side that only reads that the other machine has gone.
            reopen_at = min(reopen_at, self._stream.changed_at + _RECONNECT_S)
        return max(reopen_at, self._no_reopen_before)

    def _reopen(self, now: float) -> None:
        old = self._stream
        ipv6 = old.ipv6
        if now >= old.abandoned_at():
            detail = f"a frame is over {MAX_FRAME_BYTES} bytes, or the peer is not a publisher"
            self.follower.notify(Fault("oversized", detail))
        elif has_host_name(self._address):
            ipv6 = not ipv6  # A firewall may be dropping the packets of this IP version.
        try:
            self._stream = Stream(self._sockets, self.follower.engine, self._address, ipv6, now)
        except zmq.ZMQError as error:
            self.follower.notify(Fault("recovery", f"cannot connect again: {error}"))
            self._no_reopen_before = now + _RECONNECT_S
        else:
            old.close()
            self._close_probe()

    def _close_probe(self) -> None:
        if self._probe:
            self._probe.close()
            self._probe = None
