"""Puts one engine's batches in order, and knows what to ask for. It owns no socket or clock."""

from collections import deque
from collections.abc import Callable
from typing import Any

from ._messages import Fault, Message, Notice, Recovering, Silent, Synced
from ._wire import Batch, Header, WireError, decode, number, unpack

_EARLY_BYTES = 32 << 20
_ENTRY_BYTES = 128
_MISSED_HEARTBEATS = 3
_MIN_SILENCE_S, _MAX_SILENCE_S = 1.0, 300.0

Request = dict[str, Any]


class _Early:
    """Live batches that came before their turn. What does not fit is replayed later."""

    def __init__(self) -> None:
        self._payloads: dict[int, bytes] = {}
        self._size = 0

    def add(self, seq: int, payload: bytes) -> None:
        if self._size < _EARLY_BYTES and seq not in self._payloads:
            self._payloads[seq] = payload
            self._size += len(payload) + _ENTRY_BYTES

    def pop(self, seq: int) -> bytes | None:
        payload = self._payloads.pop(seq, None)
        if payload is not None:
            self._size -= len(payload) + _ENTRY_BYTES
        return payload

    def clear(self) -> None:
        self._payloads.clear()
        self._size = 0


class _Position:
    """How far one epoch has been read."""

    def __init__(self, header: Header, seq: int) -> None:
        self.header = header
        self.latest = seq  # The last seen, not the highest, so one wild number is soon forgotten.
        self.next: int | None = 0 if seq == 0 else None  # None until a snapshot has been read.
        self.piece = 0
        self.snapshot_seq: int | None = None
        self.early = _Early()
        # In order and due. They are decoded one at a time, as events are much larger than bytes.
        self.due: deque[bytes] = deque()

    def start_over(self) -> None:
        self.next, self.piece, self.snapshot_seq = None, 0, None
        self.due.clear()


class Follower:
    def __init__(
        self, engine: str, emit: Callable[[Message], None], now: float, silent_after_s: float | None
    ) -> None:
        self._engine = engine
        self._emit = emit
        self._silent_after_s = silent_after_s
        self._heard = now
        self._state: Recovering | Synced | Silent | None = None
        self._at: _Position | None = None

    @property
    def silent(self) -> bool:
        return isinstance(self._state, Silent)

    @property
    def recovery(self) -> str:
        """The address that the engine advertises."""
        return self._at.header.recovery if self._at else ""

    def notify(self, notice: Notice) -> None:
        if not isinstance(notice, Fault):
            self._state = notice
        self._emit(Message(self._engine, notice))

    def on_batch(self, frames: list[bytes], now: float) -> None:
        try:
            if len(frames) != 3 or len(frames[1]) != 8:
                raise WireError("expected a topic, an 8-byte number and a payload")
            seq, batch = int.from_bytes(frames[1], "big"), decode(frames[2])
        except WireError as error:
            self.notify(Fault(error.reason, str(error)))
            return
        self._heard, at = now, self._at
        if at is None or at.header.epoch != batch.header.epoch:
            self.notify(Recovering("restart" if at else "join"))
            at = self._at = _Position(batch.header, seq)
        at.latest = seq
        if seq == at.next and not at.due:
            at.next += 1
            self._deliver(batch)
        elif at.next is None or seq >= at.next:
            at.early.add(seq, frames[2])
        self._settle(at)

    def request(self) -> Request | None:
        """What to ask the engine for. It stays the same until answered, or no longer needed."""
        at = self._at
        if at is None or not isinstance(self._state, Recovering):
            return None
        epoch = at.header.epoch
        if at.next is None:
            return {"type": "snapshot", "epoch": epoch, "piece": at.piece, "seq": at.snapshot_seq}
        return {"type": "replay", "epoch": epoch, "seq": at.next} if at.next <= at.latest else None

    def on_reply(self, frames: list[bytes]) -> bool:
        """Take the answer to `request()`. False means to pause before asking again."""
        at = self._at
        assert at is not None
        replaying, payloads = at.next is not None, frames[1:]
        try:
            reply = unpack(frames[0])
            if reply.get("status") == "busy":
                return False
            if reply.get("status") == "gone":
                at.start_over()
                return replaying
            if reply.get("status") != "ok":
                raise WireError("the engine refused a recovery request")
            self._accept(at, number(reply, "seq"), payloads)
        except WireError as error:
            self.notify(Fault(error.reason, str(error)))
            at.start_over()
            return False
        self._settle(at)
        return True

    def deliver_due(self) -> bool:
        """Emit one recovered batch, if there is any."""
        at = self._at
        if at is None or not at.due:
            return False
        try:
            self._deliver(decode(at.due.popleft()))
        except WireError as error:
            self.notify(Fault(error.reason, str(error)))
            at.start_over()
        self._settle(at)
        return True

    def check_silence(self, now: float) -> None:
        limit = self._silent_after_s
        if limit is None:
            heartbeat_s = self._at.header.heartbeat_s if self._at else 1.0
            limit = min(max(_MISSED_HEARTBEATS * heartbeat_s, _MIN_SILENCE_S), _MAX_SILENCE_S)
        if now - self._heard > limit and not self.silent:
            self.notify(Silent())

    @staticmethod
    def _accept(at: _Position, seq: int, payloads: list[bytes]) -> None:
        if at.next is not None:
            if seq != at.next or not payloads:
                raise WireError("the replay does not start where it was asked to")
            at.next += len(payloads)
        elif at.snapshot_seq not in (None, seq):
            raise WireError("the piece belongs to another snapshot")
        elif payloads:
            at.snapshot_seq = seq
            at.piece += 1
        elif at.piece == 0:
            raise WireError("the snapshot is empty")
        else:
            at.next = seq + 1
        at.due.extend(payloads)

    def _deliver(self, batch: Batch) -> None:
        for id_, event in batch.events:
            self._emit(Message(self._engine, event, id_, batch.header))

    def _settle(self, at: _Position) -> None:
        while at.next is not None and (payload := at.early.pop(at.next)) is not None:
            at.due.append(payload)
            at.next += 1
        if at.next is None or at.next <= at.latest or at.due:
            if not isinstance(self._state, Recovering):
                self.notify(Recovering("gap"))
        elif not isinstance(self._state, Synced):
            at.early.clear()
            self.notify(Synced())
