"""The engine's side of recovery: it answers requests for replays and snapshots."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from ._encode import encode
from ._history import History
from ._types import EventSource, Header
from ._wire import ReplayRequest, Reply, Request, SnapshotRequest, WireError, pack, unpack

_PIECE_CACHE_BYTES = 16 << 20
# Snapshots are closed soon, because the ledger cannot reuse the rows that an open one may list.
SNAPSHOT_IDLE_S = 5.0
SNAPSHOT_MAX_S = 600.0
_READER_PAUSE_S = 1.0  # A reader that asks for no piece in this time has probably left.


class _Response(NamedTuple):
    reply: Reply
    batches: list[bytes]


_GONE = _Response(Reply("gone"), [])
_BUSY = _Response(Reply("busy"), [])


class _SharedSnapshot:
    """The state after batch `seq`, encoded for all readers. The publisher's thread owns it."""

    def __init__(self, source: EventSource, header: Header, seq: int, now: float) -> None:
        self.seq = seq
        self._opened_at = now
        self._read_at = now
        self._was_read_to_end = True  # So that it does not count as being read before it is.
        self._header = header
        first_piece, next_id = encode(header, [source.created()], 0)
        self._first_ids = [0, next_id]  # The id of each piece's first event, as far as known.
        self._cached_pieces = {0: first_piece}
        self._cached_bytes = 0
        self._snapshot = source.snapshot()

    def piece(self, index: int, now: float) -> list[bytes]:
        """The batches of one piece, or none past the end. Piece 0 is the `created` event."""
        if index >= len(self._first_ids):
            raise WireError("pieces must be asked for in order")
        payloads = self._cached_pieces.get(index) or self._encode_piece(index)
        self._read_at = now
        self._was_read_to_end = not payloads
        return payloads

    def is_being_read(self, now: float) -> bool:
        return not self._was_read_to_end and now - self._read_at < _READER_PAUSE_S

    def is_recent(self, now: float) -> bool:
        return now - self._opened_at < SNAPSHOT_IDLE_S

    def has_expired(self, now: float) -> bool:
        return now - self._read_at > SNAPSHOT_IDLE_S or now - self._opened_at > SNAPSHOT_MAX_S

    def close(self) -> None:
        self._snapshot.close()

    def _encode_piece(self, index: int) -> list[bytes]:
        events = self._snapshot.piece(index - 1)
        if events is None:
            return []
        payloads, next_id = encode(self._header, events, self._first_ids[index])
        if index + 1 == len(self._first_ids):
            self._first_ids.append(next_id)
        size = sum(map(len, payloads))
        if self._cached_bytes + size <= _PIECE_CACHE_BYTES:
            self._cached_bytes += size
            self._cached_pieces[index] = payloads
        return payloads


class Recovery:
    """Answers requests, on the publisher's thread. It has no socket or clock of its own."""

    def __init__(
        self,
        source: EventSource,
        history: History,
        header: Callable[[], Header],
        counts: Counter[str],
    ) -> None:
        self._source = source
        self._history = history
        self._header = header
        self._counts = counts
        self._snapshot: _SharedSnapshot | None = None

    @property
    def has_snapshot(self) -> bool:
        return self._snapshot is not None

    def answer(self, payload: bytes, now: float) -> list[bytes]:
        """The frames that answer a request: a `Reply`, then any batches."""
        try:
            response = self._respond(unpack(payload, Request), now)
        except WireError as error:
            response = _Response(Reply("invalid", detail=str(error)), [])
        if response.reply.status != "ok":
            self._counts["refused_requests"] += 1
        return [pack(response.reply), *response.batches]

    def expire(self, now: float) -> None:
        """Close the snapshot if nobody reads it, or if it has been open for too long."""
        if self._snapshot and self._snapshot.has_expired(now):
            self.close_snapshot()

    def close_snapshot(self) -> None:
        # The snapshot is let go first, so that a source that fails is not asked again.
        snapshot = self._snapshot
        self._snapshot = None
        if snapshot:
            snapshot.close()

    def _respond(self, request: Request, now: float) -> _Response:
        if request.epoch != self._header().epoch:
            return _GONE
        if isinstance(request, ReplayRequest):
            return self._replay(request)
        return self._snapshot_piece(request, now)

    def _replay(self, request: ReplayRequest) -> _Response:
        payloads = self._history.since(request.seq)
        if not payloads:
            return _GONE
        self._counts["replays"] += 1
        return _Response(Reply("ok", request.seq), payloads)

    def _snapshot_piece(self, request: SnapshotRequest, now: float) -> _Response:
        if request.piece == 0:
            snapshot = self._snapshot_for_new_reader(now)
            if snapshot is None:
                return _BUSY
            self._counts["snapshots"] += 1
        elif request.seq is None:
            raise WireError("seq is required after piece 0")
        else:
            snapshot = self._snapshot
            if snapshot is None or snapshot.seq != request.seq:
                return _GONE
        payloads = snapshot.piece(request.piece, now)
        self._counts["snapshot_pieces"] += 1
        return _Response(Reply("ok", snapshot.seq, request.piece), payloads)

    def _snapshot_for_new_reader(self, now: float) -> _SharedSnapshot | None:
        """The open snapshot or a new one. None if a new one would interrupt another reader."""
        snapshot = self._snapshot
        if snapshot:
            # A snapshot is of use only while the batches after it can still be replayed.
            is_usable = snapshot.seq + 1 >= self._history.first_seq
            if snapshot.is_being_read(now):
                return snapshot if is_usable else None
            if is_usable and snapshot.is_recent(now):
                return snapshot
            self.close_snapshot()
        last_seq = self._history.next_seq - 1
        self._snapshot = _SharedSnapshot(self._source, self._header(), last_seq, now)
        return self._snapshot
