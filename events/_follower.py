"""The subscriber's side of recovery, with no socket or clock of its own."""

import math
from collections import Counter
from enum import Enum, auto
from itertools import repeat

from ._decode import Decoded, decode
from ._messages import Fault, Message, Notice, Recovering, Silent, Stopping, Synced
from ._position import Position
from ._wire import SEQ_BYTES, Reply, Request, WireError, unpack

_ASSUMED_HEARTBEAT_S = 1.0  # For an engine that has not been heard yet.
_MISSED_HEARTBEATS = 3
_MIN_SILENCE_S = 1.0
_MAX_SILENCE_S = 300.0


class ReplyOutcome(Enum):
    """What a recovery reply came to."""

    PROGRESS = auto()  # The next request can go at once.
    RETRY_LATER = auto()
    WRONG_ENGINE = auto()  # The reply cannot have come from the engine that is being followed.


class Follower:
    """Puts one engine's batches in order, as `messages`. The `Reader` owns it."""

    def __init__(self, engine: str, now: float, silent_after_s: float | None) -> None:
        self.engine = engine
        self.messages: list[Message] = []  # The subscriber takes them after each step.
        self.counts: Counter[str] = Counter()
        self.state: Recovering | Synced | Silent | None = None
        self._silent_after_s = silent_after_s
        self._heard_at = now
        self._position: Position | None = None
        self._stopping_epoch: str | None = None

    @property
    def advertised_recovery(self) -> str:
        """The address that the engine gives for its recovery socket, once it has been heard."""
        return self._position.header.recovery if self._position else ""

    def notify(self, notice: Notice) -> None:
        """Count a notice, and add it to `messages`."""
        if isinstance(notice, Recovering | Fault):
            self.counts[notice.reason] += 1
        elif isinstance(notice, Silent):
            self.counts["silent"] += 1
        if not isinstance(notice, Fault | Stopping):
            self.state = notice
        self.messages.append(Message(self.engine, notice))

    def on_batch(self, frames: list[bytes], now: float) -> None:
        """Take a message from the stream."""
        try:
            if len(frames) != 3 or len(frames[1]) != SEQ_BYTES:
                raise WireError("expected a topic, an 8-byte number and a payload")
            _topic, number, payload = frames
            batch = decode(payload)
        except WireError as error:
            self.notify(Fault(error.reason, str(error)))
            return
        seq = int.from_bytes(number)
        self._heard_at = now

        position = self._position
        if position is None or position.header.epoch != batch.header.epoch:
            self.notify(Recovering("join" if position is None else "restart"))
            position = Position(batch.header, seq)
            self._position = position
        # This does not wait for the batch's turn, since a recovery can take long.
        if batch.is_stopping and self._stopping_epoch != batch.header.epoch:
            self._stopping_epoch = batch.header.epoch
            self.notify(Stopping())
        position.last_seen_seq = seq
        if seq == position.next_seq and not position.queued:
            position.next_seq += 1
            self._deliver(batch)
        elif position.next_seq is None or seq >= position.next_seq:
            position.keep_early(seq, payload)
        self._update_state(position)

    def request(self) -> Request | None:
        """What to ask the engine for. The request stays the same until answered or not needed."""
        if self._position is None or not isinstance(self.state, Recovering):
            return None
        return self._position.request()

    def on_reply(self, frames: list[bytes]) -> ReplyOutcome:
        """Take the answer to `request()`."""
        position = self._position
        assert position is not None
        try:
            reply: Reply = unpack(frames[0], Reply)
            if reply.status == "busy":
                return ReplyOutcome.RETRY_LATER
            if reply.status == "gone":
                return self._on_gone(position)
            if reply.status != "ok" or not isinstance(reply.seq, int):
                raise WireError("the engine refused a recovery request")
            position.queue_reply(reply.seq, frames[1:])
        except WireError as error:
            self.notify(Fault(error.reason, str(error)))
            position.start_over()
            return ReplyOutcome.WRONG_ENGINE
        self._update_state(position)
        return ReplyOutcome.PROGRESS

    def deliver_queued(self) -> bool:
        """Deliver one recovered batch. Returns False if there was none."""
        position = self._position
        if position is None or not position.queued:
            return False
        try:
            self._deliver(decode(position.queued.popleft()))
        except WireError as error:
            self.notify(Fault(error.reason, str(error)))
            position.start_over()
        self._update_state(position)
        return True

    def silent_at(self) -> float:
        """When the engine will turn silent unless it is heard. Infinite if it is silent already."""
        if isinstance(self.state, Silent):
            return math.inf
        if self._silent_after_s is not None:
            return self._heard_at + self._silent_after_s
        heartbeat_s = self._position.header.heartbeat_s if self._position else _ASSUMED_HEARTBEAT_S
        limit = max(_MISSED_HEARTBEATS * heartbeat_s, _MIN_SILENCE_S)
        return self._heard_at + min(limit, _MAX_SILENCE_S)

    def check_silence(self, now: float) -> None:
        if now > self.silent_at():
            self.notify(Silent())

    def _on_gone(self, position: Position) -> ReplyOutcome:
        """Fall back to a new snapshot, as the engine no longer has what was asked for."""
        if position.next_seq is not None:
            outcome = ReplyOutcome.PROGRESS  # A replay was asked for.
        elif position.next_piece > 0:
            outcome = ReplyOutcome.RETRY_LATER  # The snapshot was closed while it was being read.
        else:
            outcome = ReplyOutcome.WRONG_ENGINE  # No engine refuses a snapshot of its own epoch.
        position.start_over()
        return outcome

    def _deliver(self, batch: Decoded) -> None:
        self.messages += map(
            Message, repeat(self.engine), batch.events, batch.ids, repeat(batch.header)
        )

    def _update_state(self, position: Position) -> None:
        """Queue what can now be delivered, and give notice if a gap has opened or closed."""
        position.queue_early()
        if position.is_up_to_date():
            if not isinstance(self.state, Synced):
                position.drop_early()
                self.notify(Synced())
        elif not isinstance(self.state, Recovering):
            self.notify(Recovering("gap"))
