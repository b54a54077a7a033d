"""How far a subscriber has read one epoch, and the batches that it cannot deliver yet."""

from collections import deque

from ._history import ENTRY_BYTES
from ._types import Header
from ._wire import ReplayRequest, Request, SnapshotRequest, WireError

_EARLY_BYTES = 32 << 20


class Position:
    """A subscriber's place in one epoch. A `Follower` owns it."""

    def __init__(self, header: Header, seq: int) -> None:
        self.header = header
        # This is the number seen last and not the highest, so that a false number does not last.
        self.last_seen_seq = seq
        # The batch to queue or deliver next. It is None while a snapshot is needed.
        self.next_seq: int | None = 0 if seq == 0 else None
        self.next_piece = 0
        # These batches are next in order. They stay encoded, which takes far less memory.
        self.queued: deque[bytes] = deque()
        self._snapshot_seq: int | None = None
        self._early: dict[int, bytes] = {}  # Live batches that came before their turn.
        self._early_bytes = 0

    def request(self) -> Request | None:
        """The request for what is missing, or None if nothing is."""
        if self.next_seq is None:
            return SnapshotRequest(self.header.epoch, self.next_piece, self._snapshot_seq)
        if self.next_seq <= self.last_seen_seq:
            return ReplayRequest(self.header.epoch, self.next_seq)
        return None

    def is_up_to_date(self) -> bool:
        """Whether every batch that is known to exist has been delivered."""
        return self.next_seq is not None and self.next_seq > self.last_seen_seq and not self.queued

    def keep_early(self, seq: int, payload: bytes) -> None:
        """Keep a live batch until its turn. One that does not fit is left for a replay."""
        if self._early_bytes < _EARLY_BYTES and seq not in self._early:
            self._early[seq] = payload
            self._early_bytes += len(payload) + ENTRY_BYTES

    def queue_early(self) -> None:
        """Queue the early batches whose turn has come."""
        while self.next_seq in self._early:
            payload = self._early.pop(self.next_seq)
            self._early_bytes -= len(payload) + ENTRY_BYTES
            self.queued.append(payload)
            self.next_seq += 1

    def drop_early(self) -> None:
        self._early = {}
        self._early_bytes = 0

    def queue_reply(self, seq: int, payloads: list[bytes]) -> None:
        """Queue the batches that answer `request()`. Raises `WireError` if they do not fit it."""
        if self.next_seq is None:
            self._advance_snapshot(seq, is_end=not payloads)
        elif seq == self.next_seq and payloads:
            self.next_seq += len(payloads)
        else:
            raise WireError("the replay does not start where it was asked to")
        self.queued.extend(payloads)

    def start_over(self) -> None:
        """Give up the replay or snapshot in progress, so that a new snapshot is asked for."""
        self.next_seq = None
        self.next_piece = 0
        self._snapshot_seq = None
        self.queued.clear()

    def _advance_snapshot(self, seq: int, is_end: bool) -> None:
        if self._snapshot_seq not in (None, seq):
            raise WireError("the piece belongs to another snapshot")
        if not is_end:
            self._snapshot_seq = seq
            self.next_piece += 1
        elif self.next_piece == 0:
            raise WireError("the snapshot is empty")
        else:
            self.next_seq = seq + 1
