"""The thread that sends a source's events, heartbeats and recovery replies."""

import logging
import math
import socket
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Container, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

import zmq

from ._curve import Curve
from ._encode import encode
from ._endpoints import Listeners
from ._recovery import SNAPSHOT_IDLE_S, History, Recovery
from ._types import Event, EventSource, Header
from ._wire import TOPIC

logger = logging.getLogger(__name__)

_STREAM_COUNTS = "batches", "heartbeats", "events", "bytes", "joins"
_OTHER_COUNTS = "replays", "snapshots", "snapshot_pieces", "refused_requests", "errors"
_PEER_SHARE = 0.1  # Subscribers' share of one core, and so of the engine's interpreter lock.
_PEER_BURST_S = 0.02
_GATHER_S = 0.02  # After sending, further changes wait this long at most.
_TURN_S = 0.02  # How long events are sent before peers get a turn.
_GREETING_S = 0.01  # Subscribers that join within this time share one heartbeat.
_CLOSE_S = 2.0


class _Bell:
    """Lets any thread wake the publisher's. Only the first ring costs a system call."""

    def __init__(self) -> None:
        self.reader, self._writer = socket.socketpair()
        self.reader.setblocking(False)
        self._writer.setblocking(False)
        self._rung = False
        self.stopping = False

    def ring(self) -> None:
        if not self._rung:
            self._rung = True
            with suppress(OSError):
                self._writer.send(b"\0")

    def answer(self) -> None:
        # A ring between these two lines sends nothing, but the source is read next in any case.
        self.reader.recv(4096)
        self._rung = False

    def close(self) -> None:
        self._writer.close()
        self.reader.close()


class Publisher:
    """Binds `endpoint`, or raises OSError, and publishes `source` from a thread of its own.

    With `curve`, both sockets are encrypted and admit only subscribers that hold the key.
    The thread owns all of the state. Any thread may call its public methods.
    """

    def __init__(
        self,
        endpoint: str,
        source: EventSource,
        *,
        engine_id: str,
        dp_rank: int = 0,
        curve: Curve | None = None,
        heartbeat_s: float = 1.0,
        replay_bytes: int = 32 << 20,
    ) -> None:
        if not 0 < heartbeat_s < math.inf:
            raise ValueError(f"heartbeat_s must be a positive number, not {heartbeat_s}")
        self._listeners = Listeners(endpoint, curve)
        self.address = self._listeners.address
        recovery = self._listeners.recovery_address
        self._header = Header(engine_id, uuid.uuid4().hex, dp_rank, 0.0, heartbeat_s, recovery)
        self._source = source
        self._counts = Counter(dict.fromkeys(_STREAM_COUNTS + _OTHER_COUNTS, 0))
        self._history = History(replay_bytes)
        self._recovery = Recovery(source, self._history, self._header_now, self._counts)
        self._bell = _Bell()
        self._forgets: deque[tuple[bool, Future[None]]] = deque()
        self._next_id = 0
        self._heartbeat_at = 0.0
        self._peers_at = 0.0  # Peers' messages wait in ZeroMQ's bounded queues until then.
        self._thread = threading.Thread(target=self._run, name="kvtier-events", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        """Say that the source may have events. It never blocks."""
        self._bell.ring()

    def forget_past(self, close_snapshot: bool) -> Future[None]:
        """Done when the source has no more events, and no batch is kept for replay."""
        self._forgets.append((close_snapshot, done := Future[None]()))
        self._bell.ring()
        return done

    def counts(self) -> dict[str, int]:
        """Running totals. `batches` leaves heartbeats out; `snapshots` counts readers' starts."""
        return dict(self._counts)

    def close(self) -> None:
        """Send what is left, for up to a second, and release the addresses."""
        self._bell.stopping = True
        self._bell.ring()
        self._thread.join(2 * _CLOSE_S)

    def _run(self) -> None:
        try:
            with self._surviving(loses_events=True):
                self._send([self._source.created()])
            while not self._bell.stopping:
                with self._surviving():
                    self._turn()
            self._publish(_CLOSE_S / 2)
            with self._surviving():
                self._recovery.close_snapshot()
        finally:
            self._listeners.close()
            self._bell.close()

    def _turn(self) -> None:
        started = time.thread_time()
        sent = self._history.next
        asked = len(self._forgets)
        more = self._publish(_TURN_S)
        for _ in range(0 if more else asked):
            self._forget(*self._forgets.popleft())
        if busy := sent != self._history.next:
            started = time.thread_time()  # Sending events does not count against the peers' share.
        now = time.monotonic()
        if now >= self._heartbeat_at:
            self._send([])
        self._recovery.expire(now)

        bell = self._bell.reader.fileno()
        sockets = self._listeners
        polled: list[Any] = [bell, sockets.stream, sockets.recovery]
        if sockets.gate:
            polled.append(sockets.gate.sock)
        until = min(self._heartbeat_at, now + SNAPSHOT_IDLE_S)
        if now < self._peers_at:
            polled = [bell]
            until = min(until, self._peers_at)
        if busy:  # The bell is left ringing, so that a busy engine makes no system call for it.
            polled = polled[1:]
            until = min(until, now + _GATHER_S)
        wait_ms = 0 if more else max(math.ceil((until - now) * 1000), 0)
        if not polled:
            time.sleep(wait_ms / 1000)
        ready: dict[Any, int] = dict(zmq.zmq_poll([(each, zmq.POLLIN) for each in polled], wait_ms))
        if ready.pop(bell, None):
            self._bell.answer()
        if ready:
            try:
                self._serve(ready)
            finally:
                earliest = time.monotonic() - _PEER_BURST_S / _PEER_SHARE
                cost = time.thread_time() - started
                self._peers_at = max(self._peers_at, earliest) + cost / _PEER_SHARE

    def _publish(self, seconds: float) -> bool:
        """Send events for up to this long. Returns whether the source may have more."""
        deadline = time.monotonic() + seconds
        with self._surviving(loses_events=True):
            while (events := self._source.take()) is not None:
                if events:
                    self._send(events)
                if time.monotonic() >= deadline:
                    return True
        return False

    def _send(self, events: Sequence[Event]) -> None:
        self._heartbeat_at = time.monotonic() + self._header.heartbeat_s
        payloads, next_id = encode(self._header_now(), events, self._next_id)
        sock = self._listeners.stream
        for payload in payloads:
            # A subscriber whose queue is full misses the batch, and sees a gap.
            sock.send(TOPIC, zmq.SNDMORE)
            sock.send(self._history.append(payload).to_bytes(8), zmq.SNDMORE)
            sock.send(payload)
            self._counts["bytes"] += len(payload)
        self._counts["batches" if events else "heartbeats"] += len(payloads)
        self._counts["events"] += next_id - self._next_id
        self._next_id = next_id

    def _forget(self, close_snapshot: bool, done: Future[None]) -> None:
        try:
            if close_snapshot:
                self._recovery.close_snapshot()
            if not self._recovery.is_open:  # Its readers need the batches since.
                self._history.forget()
        finally:
            done.set_result(None)

    def _header_now(self) -> Header:
        return self._header._replace(ts=time.time())

    def _beat_soon(self) -> None:
        self._heartbeat_at = min(self._heartbeat_at, time.monotonic() + _GREETING_S)

    def _serve(self, ready: Container[object]) -> None:
        listeners = self._listeners
        if listeners.gate and listeners.gate.sock in ready:
            listeners.gate.answer()
        if listeners.stream in ready and listeners.stream.recv(zmq.NOBLOCK).startswith(b"\1"):
            self._counts["joins"] += 1
            self._beat_soon()
        if listeners.recovery in ready:
            *envelope, payload = listeners.recovery.recv_multipart(zmq.NOBLOCK)
            reply = self._recovery.answer(payload, time.monotonic())
            listeners.recovery.send_multipart([*envelope, *reply], zmq.NOBLOCK)

    @contextmanager
    def _surviving(self, loses_events: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._counts["errors"] += 1
            if (errors := self._counts["errors"]).bit_count() == 1:
                logger.exception("The event publisher carries on after its error number %d", errors)
            if loses_events:  # Nobody knows which were lost, so subscribers must take a snapshot.
                self._history.skip()
                self._beat_soon()
                with self._surviving():
                    self._recovery.close_snapshot()
            else:
                time.sleep(_TURN_S)  # Otherwise an error that repeats would take a whole core.
