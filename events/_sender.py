"""Numbers an engine's events and batches, and sends them on its stream."""

import time
from collections import Counter
from collections.abc import Sequence

import zmq

from ._addresses import Socket
from ._encode import encode
from ._history import History
from ._types import Event, Header
from ._wire import SEQ_BYTES, TOPIC

_HEARTBEAT_SOON_S = 0.01  # Subscribers that join within this time share one heartbeat.


class Sender:
    """The sending end of one epoch's stream. The publisher's thread owns it."""

    def __init__(
        self, sock: Socket, header: Header, history: History, counts: Counter[str]
    ) -> None:
        self.heartbeat_at = 0.0
        self.is_stopping = False
        self._sock = sock
        self._header = header
        self._history = history
        self._counts = counts
        self._next_id = 0

    def header(self) -> Header:
        """The header for a batch that is made now."""
        engine_id, epoch, dp_rank, _, heartbeat_s, recovery = self._header
        return Header(engine_id, epoch, dp_rank, time.time(), heartbeat_s, recovery)

    def send(self, events: Sequence[Event]) -> None:
        """Send events and keep them for replay. With no events, the batch is a heartbeat."""
        self.heartbeat_at = time.monotonic() + self._header.heartbeat_s
        payloads, next_id = encode(self.header(), events, self._next_id, self.is_stopping)
        for payload in payloads:
            seq = self._history.append(payload)
            # Sending never blocks. A subscriber whose queue is full misses the batch instead.
            self._sock.send(TOPIC, zmq.SNDMORE)
            self._sock.send(seq.to_bytes(SEQ_BYTES), zmq.SNDMORE)
            self._sock.send(payload)
            self._counts["bytes"] += len(payload)
        self._counts["batches" if events else "heartbeats"] += len(payloads)
        self._counts["events"] += next_id - self._next_id
        self._next_id = next_id

    def schedule_heartbeat_soon(self) -> None:
        self.heartbeat_at = min(self.heartbeat_at, time.monotonic() + _HEARTBEAT_SOON_S)
