"""The thread that sends a source's events, heartbeats and recovery replies."""

import logging
import math
import threading
import time
import uuid
from collections import Counter, deque
from collections.abc import Container
from concurrent.futures import Future
from typing import Any, NamedTuple

import zmq

from ._curve import Curve
from ._history import History
from ._listeners import Listeners
from ._pacing import Bell, ClientBudget, Gathering
from ._recovery import SNAPSHOT_IDLE_S, Recovery
from ._sender import Sender
from ._types import EventSource, Header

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
_TURN_S = 0.02  # How long events are sent before clients' requests get a turn.
_ERROR_PAUSE_S = 0.02  # Without a pause, an error that repeats would take a whole core.
_LAST_EVENTS_S = 1.0
_JOIN_THREAD_S = 4.0
_SUBSCRIBED = b"\1"  # An XPUB socket reports a new subscription with this first byte.


class _ForgetRequest(NamedTuple):
    close_snapshot: bool
    done: Future[None]


class Publisher:
    """Binds `endpoint`, or raises OSError, and publishes `source` from a thread of its own.

    With `curve`, both sockets are encrypted and admit only subscribers that hold the key.
    The thread owns all of the state. Any thread may call the public methods.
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
        header = Header(
            engine_id=engine_id,
            epoch=uuid.uuid4().hex,
            dp_rank=dp_rank,
            ts=0.0,
            heartbeat_s=heartbeat_s,
            recovery=self._listeners.recovery_address,
        )
        self._source = source
        self._counts = Counter(dict.fromkeys(_COUNTS, 0))
        self._history = History(replay_bytes)
        self._sender = Sender(self._listeners.stream, header, self._history, self._counts)
        self._recovery = Recovery(source, self._history, self._sender.header, self._counts)
        self._bell = Bell()
        self._gathering = Gathering()
        self._client_budget = ClientBudget()
        self._forget_requests: deque[_ForgetRequest] = deque()
        self._is_stopping = False
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="kvtier-events", daemon=True)
        self._thread.start()

    @property
    def address(self) -> str:
        """The address to which the stream is bound."""
        return self._listeners.address

    def wake(self) -> None:
        """Say that the source may have events. The call never blocks."""
        self._bell.ring()

    def announce_stop(self) -> None:
        """Say at once, and in every batch from now on, that the engine wants no new requests."""
        self._is_stopping = True
        self._bell.ring()

    def forget_past(self, close_snapshot: bool) -> Future[None]:
        """Send all of the source's events, and then drop the batches that are kept for replay.

        The batches stay if a snapshot is open, unless `close_snapshot` is set.
        """
        done: Future[None] = Future()
        self._forget_requests.append(_ForgetRequest(close_snapshot, done))
        self._bell.ring()
        return done

    def counts(self) -> dict[str, int]:
        """Running totals. `batches` leaves heartbeats out; `snapshots` counts readers' starts."""
        return dict(self._counts)

    def close(self) -> None:
        """Send what is left, for up to a second, and release the addresses."""
        self._is_closing = True
        self._bell.ring()
        self._thread.join(_JOIN_THREAD_S)

    def _run(self) -> None:
        try:
            self._send_created()
            while not self._is_closing:
                try:
                    self._turn()
                except Exception:
                    self._log_error()
                    time.sleep(_ERROR_PAUSE_S)
            self._send_stop()
            self._send_events(_LAST_EVENTS_S)
            self._close_snapshot()
        finally:
            self._listeners.close()
            self._bell.close()

    def _turn(self) -> None:
        """Send what is due, wait for more to do, and answer clients."""
        self._send_stop()
        cpu_start = time.thread_time()
        first_seq = self._history.next_seq
        # A request that arrives during the sending may concern events that the sending misses.
        forget_requests = len(self._forget_requests)
        has_more = self._send_events(_TURN_S)
        if not has_more:
            for _ in range(forget_requests):
                self._forget(self._forget_requests.popleft())
        batches = self._history.next_seq - first_seq
        if batches:
            # Sending events does not count against the clients' budget.
            cpu_start = time.thread_time()

        now = time.monotonic()
        if now >= self._sender.heartbeat_at:
            self._sender.send([])
        self._recovery.expire(now)

        ready = self._wait(now, has_more, self._gathering.pause_after(batches))
        if ready:
            try:
                self._answer_clients(ready)
            finally:
                self._client_budget.spend(time.thread_time() - cpu_start, time.monotonic())

    def _wait(self, now: float, has_more: bool, gather_s: float) -> Container[object]:
        """Wait until there is something to do. Returns the sockets that have a client's message."""
        bell = self._bell.fileno()
        polled: list[Any] = []
        until = min(self._sender.heartbeat_at, now + SNAPSHOT_IDLE_S)
        if gather_s:
            # The bell is left unanswered meanwhile, so that ringing it costs the engine nothing.
            until = min(until, now + gather_s)
        else:
            polled.append(bell)
        if now < self._client_budget.next_turn_at:
            until = min(until, self._client_budget.next_turn_at)
        else:
            polled += self._listeners.sockets()

        wait_ms = 0 if has_more else max(math.ceil((until - now) * 1000), 0)
        if not polled:
            time.sleep(wait_ms / 1000)
            return ()
        ready: dict[Any, int] = dict(zmq.zmq_poll([(each, zmq.POLLIN) for each in polled], wait_ms))
        if bell in ready:
            del ready[bell]
            self._bell.answer()
        return ready

    def _send_created(self) -> None:
        try:
            self._sender.send([self._source.created()])
        except Exception:
            self._report_lost_events()

    def _send_stop(self) -> None:
        if self._is_stopping and not self._sender.is_stopping:
            self._sender.is_stopping = True
            self._sender.send([])

    def _send_events(self, seconds: float) -> bool:
        """Send the source's events for up to this long. Returns whether it may have more."""
        deadline = time.monotonic() + seconds
        try:
            while (events := self._source.take()) is not None:
                if events:
                    self._sender.send(events)
                if time.monotonic() >= deadline:
                    return True
        except Exception:
            self._report_lost_events()
        return False

    def _forget(self, request: _ForgetRequest) -> None:
        try:
            if request.close_snapshot:
                self._recovery.close_snapshot()
            # The readers of a snapshot need the batches that have been sent since it was taken.
            if not self._recovery.has_snapshot:
                self._history.forget()
        finally:
            request.done.set_result(None)

    def _answer_clients(self, ready: Container[object]) -> None:
        """Handle one message from each socket that is ready."""
        listeners = self._listeners
        if listeners.gate and listeners.gate.sock in ready:
            listeners.gate.answer()
        if listeners.stream in ready:
            subscription = listeners.stream.recv(zmq.NOBLOCK)
            if subscription.startswith(_SUBSCRIBED):
                self._counts["joins"] += 1
                self._sender.schedule_heartbeat_soon()
        if listeners.recovery in ready:
            *envelope, request = listeners.recovery.recv_multipart(zmq.NOBLOCK)
            reply = self._recovery.answer(request, time.monotonic())
            listeners.recovery.send_multipart([*envelope, *reply], zmq.NOBLOCK)

    def _report_lost_events(self) -> None:
        """Make subscribers take a new snapshot, since nobody knows which events an error lost."""
        self._log_error()
        self._history.skip()
        self._sender.schedule_heartbeat_soon()
        self._close_snapshot()

    def _close_snapshot(self) -> None:
        """Close any open snapshot, and survive an error of the source."""
        try:
            self._recovery.close_snapshot()
        except Exception:
            self._log_error()

    def _log_error(self) -> None:
        """Count the exception that is being handled. Only the 1st, 2nd, 4th, 8th... is logged."""
        self._counts["errors"] += 1
        errors = self._counts["errors"]
        if errors.bit_count() == 1:
            logger.exception("The event publisher carries on after its error number %d", errors)
