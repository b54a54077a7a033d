"""The thread that sends a source's events, heartbeats and recovery replies."""

import logging
import math
import socket
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import zmq

from ._endpoints import Listeners
from ._recovery import SNAPSHOT_IDLE_S, History, Recovery
from ._source import Source
from ._types import Event
from ._wire import TOPIC, Header, encode

logger = logging.getLogger(__name__)

_COUNTS = (
    "batches",
    "heartbeats",
    "events",
    "bytes",
    "joins",
    "replays",
    "snapshots",
    "snapshot_pieces",
    "refused_requests",
    "errors",
)
_PEER_SHARE = 0.1  # Of one core, and so of the engine's interpreter lock.
_PEER_BURST_S = 0.02
_TURN_S = 0.02  # How long events are sent before peers get a turn.
_GREETING_S = 0.01  # Subscribers that join within this time share one heartbeat.
_CLOSE_S = 2.0


class Publisher:
    """Binds `endpoint` at once, or raises OSError, and speaks for `source` until closed."""

    def __init__(
        self,
        endpoint: str,
        source: Source,
        *,
        engine_id: str,
        dp_rank: int = 0,
        heartbeat_s: float = 1.0,
        replay_bytes: int = 32 << 20,
    ) -> None:
        if not 0 < heartbeat_s < math.inf:
            raise ValueError(f"heartbeat_s must be a positive number, not {heartbeat_s}")
        listeners = Listeners(endpoint)
        self.address = listeners.address
        header = Header(
            engine_id, uuid.uuid4().hex, dp_rank, 0.0, heartbeat_s, listeners.recovery_address
        )
        self._counts = Counter(dict.fromkeys(_COUNTS, 0))
        self._bell = _Bell()
        stream = _Stream(listeners, header, History(replay_bytes), self._counts)
        loop = _Loop(source, stream, self._bell, self._counts)
        self._thread = threading.Thread(target=loop.run, name="kvtier-events", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        """Say that the source may have events. Never blocks, and any thread may call it."""
        self._bell.ring()

    def counts(self) -> dict[str, int]:
        """Running totals. `batches` leaves heartbeats out; `snapshots` counts readers' starts."""
        return dict(self._counts)

    def close(self) -> None:
        """Send what is left, briefly, and release the addresses."""
        self._bell.stopping = True
        self._bell.ring()
        self._thread.join(2 * _CLOSE_S)


class _Bell:
    """Interrupts the thread's poll, with at most one system call until it is answered."""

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
        # In this order, a ring that is skipped is covered by the work that follows.
        self.reader.recv(4096)
        self._rung = False

    def close(self) -> None:
        self._writer.close()
        self.reader.close()


class _Stream:
    """Numbers and sends batches, and knows when a heartbeat is due."""

    def __init__(
        self, listeners: Listeners, header: Header, history: History, counts: Counter[str]
    ) -> None:
        self.listeners = listeners
        self.history = history
        self.heartbeat_at = 0.0
        self._header = header
        self._counts = counts
        self._next_id = 0

    def header(self) -> Header:
        return self._header._replace(ts=time.time())

    def send(self, events: Sequence[Event]) -> None:
        self.heartbeat_at = time.monotonic() + self._header.heartbeat_s
        payloads, next_id = encode(self.header(), events, self._next_id)
        sock = self.listeners.stream
        for payload in payloads:
            # A subscriber whose queue is full misses the batch, and sees a gap.
            sock.send(TOPIC, zmq.SNDMORE)
            sock.send(self.history.append(payload).to_bytes(8, "big"), zmq.SNDMORE)
            sock.send(payload)
            self._counts["bytes"] += len(payload)
        self._counts["batches" if events else "heartbeats"] += len(payloads)
        self._counts["events"] += next_id - self._next_id
        self._next_id = next_id

    def beat_soon(self) -> None:
        self.heartbeat_at = min(self.heartbeat_at, time.monotonic() + _GREETING_S)


class _Loop:
    """All that the thread does."""

    def __init__(self, source: Source, stream: _Stream, bell: _Bell, counts: Counter[str]) -> None:
        self._source = source
        self._stream = stream
        self._bell = bell
        self._counts = counts
        self._recovery = Recovery(source, stream.history, stream.header, counts)
        self._peers_at = 0.0  # Peers' messages wait in ZeroMQ's bounded queues until then.

    def run(self) -> None:
        try:
            with self._losing_events():
                self._stream.send([self._source.created()])
            while not self._bell.stopping:
                with self._surviving():
                    self._turn()
            self._publish(_CLOSE_S / 2)
            with self._surviving():
                self._recovery.close_snapshot()
        finally:
            self._stream.listeners.close()
            self._bell.close()

    def _turn(self) -> None:
        started = time.thread_time()
        sent = self._stream.history.next
        more = self._publish(_TURN_S)
        if sent != self._stream.history.next:
            started = time.thread_time()  # Peers pay for a turn, but not for its events.
        now = time.monotonic()
        if now >= self._stream.heartbeat_at:
            self._stream.send([])
        self._recovery.expire(now)

        listeners, bell = self._stream.listeners, self._bell.reader.fileno()
        poller = zmq.Poller()
        poller.register(bell, zmq.POLLIN)
        until = min(self._stream.heartbeat_at, now + SNAPSHOT_IDLE_S)
        if now >= self._peers_at:
            poller.register(listeners.stream, zmq.POLLIN)
            poller.register(listeners.recovery, zmq.POLLIN)
        else:
            until = min(until, self._peers_at)
        ready = dict(poller.poll(0 if more else max(math.ceil((until - now) * 1000), 0)))
        if bell in ready:
            self._bell.answer()
        if listeners.stream in ready or listeners.recovery in ready:
            try:
                self._serve(listeners.stream in ready, listeners.recovery in ready)
            finally:
                earliest = time.monotonic() - _PEER_BURST_S / _PEER_SHARE
                cost = time.thread_time() - started
                self._peers_at = max(self._peers_at, earliest) + cost / _PEER_SHARE

    def _publish(self, seconds: float) -> bool:
        """Whether the source may have more."""
        deadline = time.monotonic() + seconds
        with self._losing_events():
            while (events := self._source.take()) is not None:
                if events:
                    self._stream.send(events)
                if time.monotonic() >= deadline:
                    return True
        return False

    def _serve(self, subscription: bool, request: bool) -> None:
        listeners = self._stream.listeners
        if subscription and listeners.stream.recv(zmq.NOBLOCK).startswith(b"\1"):
            self._counts["joins"] += 1
            self._stream.beat_soon()
        if request:
            *envelope, payload = listeners.recovery.recv_multipart(zmq.NOBLOCK)
            reply = self._recovery.answer(payload, time.monotonic())
            listeners.recovery.send_multipart([*envelope, *reply], zmq.NOBLOCK)

    @contextmanager
    def _losing_events(self) -> Iterator[None]:
        """After a fault here nobody knows what was lost, so subscribers must start over."""
        try:
            yield
        except Exception:
            self._report()
            self._stream.history.skip()
            self._stream.beat_soon()
            with self._surviving():
                self._recovery.close_snapshot()

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._report()
            time.sleep(_TURN_S)  # A fault that repeats must not spin.

    def _report(self) -> None:
        self._counts["errors"] += 1
        if (errors := self._counts["errors"]).bit_count() == 1:
            logger.exception("The event publisher carries on after its error number %d", errors)
