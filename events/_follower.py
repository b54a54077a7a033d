"""The subscriber's side of recovery, with no socket or clock of its own."""

import math
from collections import Counter, deque
from enum import Enum, auto
from itertools import repeat

from ._decode import Decoded, decode
from ._messages import Fault, Message, Notice, Recovering, Silent, Synced
from ._types import Header
from ._wire import ReplayRequest, Reply, Request, SnapshotRequest, WireError, unpack

_EARLY_BYTES = 32 << 20
_ENTRY_BYTES = 128
_MISSED_HEARTBEATS = 3
_MIN_SILENCE_S = 1.0
_MAX_SILENCE_S = 300.0


class Answer(Enum):
    """What a recovery reply came to."""

    PROGRESS = auto()
    LATER = auto()
    STRANGER = auto()  # It did not come from the engine that is being followed.


class _Position:
    """How far one epoch has been read. The thread that reads from the subscriber owns it."""

    def __init__(self, header: Header, seq: int) -> None:
        self.header = header
        self.latest = seq  # The last seen, not the highest, so that a false number does not last.
        self.next: int | None = 0 if seq == 0 else None  # None until a snapshot has been read.
        self.piece = 0
        self.snapshot_seq: int | None = None
        self.early: dict[int, bytes] = {}  # Live batches that came before their turn.
        self.early_bytes = 0
        # Batches to deliver next. They stay encoded until then, which takes far less memory.
        self.due: deque[bytes] = deque()

    def keep_early(self, seq: int, payload: bytes) -> None:
        """A batch that does not fit is dropped, and replayed later."""
        if self.early_bytes < _EARLY_BYTES and seq not in self.early:
            self.early[seq] = payload
            self.early_bytes += len(payload) + _ENTRY_BYTES

    def catch_up(self) -> bool:
        """Queue the early batches whose turn has come. True if nothing is missing or queued."""
        while self.next in self.early:
            self.due.append(self.early.pop(self.next))
            self.early_bytes -= len(self.due[-1]) + _ENTRY_BYTES
            self.next += 1
        return self.next is not None and self.next > self.latest and not self.due

    def accept(self, seq: int, payloads: list[bytes]) -> None:
        """Queue the batches of a replay or of a snapshot's piece."""
        if self.next is not None:
            if seq != self.next or not payloads:
                raise WireError("the replay does not start where it was asked to")
            self.next += len(payloads)
        elif self.snapshot_seq not in (None, seq):
            raise WireError("the piece belongs to another snapshot")
        elif payloads:
            self.snapshot_seq = seq
            self.piece += 1
        elif self.piece == 0:
            raise WireError("the snapshot is empty")
        else:
            self.next = seq + 1
        self.due.extend(payloads)

    def start_over(self) -> None:
        self.next = None
        self.piece = 0
        self.snapshot_seq = None
        self.due.clear()


class Follower:
    """Puts one engine's batches in order, as `messages`. The subscriber's reader owns it."""

    def __init__(self, engine: str, now: float, silent_after_s: float | None) -> None:
        self.messages: list[Message] = []  # The subscriber takes them after each step.
        self.counts: Counter[str] = Counter()
        self.state: Recovering | Synced | Silent | None = None
        self.recovery = ""  # The address that the engine advertises.
        self.engine = engine
        self._silent_after_s = silent_after_s
        self._heard = now
        self._at: _Position | None = None

    def notify(self, notice: Notice) -> None:
        if not isinstance(notice, Fault):
            self.state = notice
        if not isinstance(notice, Synced):
            self.counts["silent" if isinstance(notice, Silent) else notice.reason] += 1
        self.messages.append(Message(self.engine, notice))

    def on_batch(self, frames: list[bytes], now: float) -> None:
        try:
            if len(frames) != 3 or len(frames[1]) != 8:
                raise WireError("expected a topic, an 8-byte number and a payload")
            batch = decode(frames[2])
        except WireError as error:
            self.notify(Fault(error.reason, str(error)))
            return
        seq = int.from_bytes(frames[1])
        header = batch.header
        at = self._at
        self._heard = now
        if at is None or at.header.epoch != header.epoch:
            self.notify(Recovering("restart" if at else "join"))
            at = self._at = _Position(header, seq)
            self.recovery = header.recovery
        at.latest = seq
        if seq == at.next and not at.due:
            at.next += 1
            self._deliver(batch)
        elif at.next is None or seq >= at.next:
            at.keep_early(seq, frames[2])
        self._settle(at)

    def request(self) -> Request | None:
        """What to ask the engine for. It stays the same until answered, or no longer needed."""
        at = self._at
        if at is None or not isinstance(self.state, Recovering):
            return None
        if at.next is None:
            return SnapshotRequest(at.header.epoch, at.piece, at.snapshot_seq)
        return ReplayRequest(at.header.epoch, at.next) if at.next <= at.latest else None

    def on_reply(self, frames: list[bytes]) -> Answer:
        """Take the answer to `request()`."""
        at = self._at
        assert at is not None
        try:
            reply: Reply = unpack(frames[0], Reply)
            if reply.status == "busy":
                return Answer.LATER
            if reply.status == "gone":
                replaying = at.next is not None
                piece = at.piece
                at.start_over()
                if replaying:
                    return Answer.PROGRESS
                # An engine can always start a snapshot of its own epoch.
                return Answer.LATER if piece else Answer.STRANGER
            if reply.status != "ok" or not isinstance(reply.seq, int):
                raise WireError("the engine refused a recovery request")
            at.accept(reply.seq, frames[1:])
        except WireError as error:
            self.notify(Fault(error.reason, str(error)))
            at.start_over()
            return Answer.STRANGER
        self._settle(at)
        return Answer.PROGRESS

    def deliver_due(self) -> bool:
        """Deliver one recovered batch, if there is any."""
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

    def silent_at(self) -> float:
        """When the engine will count as silent, unless it is heard or already does."""
        if isinstance(self.state, Silent):
            return math.inf
        limit = self._silent_after_s
        if limit is None:
            heartbeat_s = self._at.header.heartbeat_s if self._at else 1.0
            limit = min(max(_MISSED_HEARTBEATS * heartbeat_s, _MIN_SILENCE_S), _MAX_SILENCE_S)
        return self._heard + limit

    def check_silence(self, now: float) -> None:
        if now > self.silent_at():
            self.notify(Silent())

    def _deliver(self, batch: Decoded) -> None:
        fields = zip(repeat(self.engine), batch.events, batch.ids, repeat(batch.header))
        # Calling `Message` would run a Python function for each event, which takes twice as long.
        self.messages += map(tuple.__new__, repeat(Message), fields)

    def _settle(self, at: _Position) -> None:
        if not at.catch_up():
            if not isinstance(self.state, Recovering):
                self.notify(Recovering("gap"))
        elif not isinstance(self.state, Synced):
            at.early = {}
            at.early_bytes = 0
            self.notify(Synced())
