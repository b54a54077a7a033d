"""The engine's side of recovery: recent batches, a shared snapshot, and replies made from them."""

from collections import Counter
from collections.abc import Callable, Iterator

from ._encode import encode
from ._types import EventSource, Header
from ._wire import BATCH_BYTES, ReplayRequest, Reply, Request, WireError, pack, unpack

_ENTRY_BYTES = 128  # What Python adds to each payload that is kept.
_REPLAY_BATCHES = 1024
_PIECE_CACHE_BYTES = 16 << 20
# Snapshots are closed soon, because an open one keeps the cache from reusing memory.
SNAPSHOT_IDLE_S = 5.0
SNAPSHOT_MAX_S = 600.0
_READER_PAUSE_S = 1.0


class History:
    """Numbers the batches, and keeps the latest up to a size. The publisher's thread owns it."""

    def __init__(self, max_bytes: int) -> None:
        self.first = self.next = 0
        self._payloads: dict[int, bytes] = {}
        self._room = self._max_bytes = max_bytes

    def append(self, payload: bytes) -> int:
        self._payloads[self.next] = payload
        self.next += 1
        self._room -= len(payload) + _ENTRY_BYTES
        while self._room < 0 and self._payloads:
            self._room += len(self._payloads.pop(self.first)) + _ENTRY_BYTES
            self.first += 1
        return self.next - 1

    def forget(self) -> None:
        self._payloads, self._room, self.first = {}, self._max_bytes, self.next

    def skip(self) -> None:
        """Leave a gap that only a snapshot can repair."""
        self.next += 1
        self.forget()

    def since(self, seq: int) -> Iterator[bytes]:
        """As many batches from `seq` on as fit one reply."""
        size = 0
        end = seq + _REPLAY_BATCHES
        while seq in self._payloads and seq < end and size < BATCH_BYTES:
            yield self._payloads[seq]
            size = size + len(self._payloads[seq])
            seq = seq + 1


class _SharedSnapshot:
    """The state after batch `seq`, for all readers. The publisher's thread owns it."""

    def __init__(self, source: EventSource, header: Header, seq: int, now: float) -> None:
        self.seq = seq
        self.opened = self.last_read = now
        self.mid_read = False
        self._header = header
        first, next_id = encode(header, [source.created()], 0)
        self._first_ids = [0, next_id]
        self._cache = {0: first}
        self._room = _PIECE_CACHE_BYTES
        self.snapshot = source.snapshot()

    def piece(self, index: int, now: float) -> list[bytes]:
        """Piece 0 is the `created` event, and the source's follow. An empty piece is the end."""
        if index >= len(self._first_ids):
            raise WireError("pieces must be asked for in order")
        payloads = self._cache.get(index, [])
        if not payloads and (events := self.snapshot.piece(index - 1)) is not None:
            payloads, next_id = encode(self._header, events, self._first_ids[index])
            if index + 1 == len(self._first_ids):
                self._first_ids.append(next_id)
            if (size := sum(map(len, payloads))) <= self._room:
                self._room -= size
                self._cache[index] = payloads
        self.last_read = now
        self.mid_read = bool(payloads)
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
        self._open: _SharedSnapshot | None = None

    @property
    def is_open(self) -> bool:
        """Whether it has a snapshot."""
        return self._open is not None

    def answer(self, payload: bytes, now: float) -> list[bytes]:
        """The reply's frames: a map, then batches."""
        try:
            reply, batches = self._dispatch(unpack(payload, Request), now)
        except WireError as error:
            reply = Reply("invalid", detail=str(error))
            batches = []
        if reply.status != "ok":
            self._counts["refused_requests"] += 1
        return [pack(reply), *batches]

    def expire(self, now: float) -> None:
        held = self._open
        if held and (now - held.last_read > SNAPSHOT_IDLE_S or now - held.opened > SNAPSHOT_MAX_S):
            self.close_snapshot()

    def close_snapshot(self) -> None:
        held = self._open
        self._open = None
        if held:
            held.snapshot.close()

    def _dispatch(self, request: Request, now: float) -> tuple[Reply, list[bytes]]:
        if request.epoch != self._header().epoch:
            return Reply("gone"), []
        if isinstance(request, ReplayRequest):
            if not (payloads := list(self._history.since(request.seq))):
                return Reply("gone"), []
            self._counts["replays"] += 1
            return Reply("ok", request.seq), payloads
        if request.piece == 0:
            if not self._share_snapshot(now):
                return Reply("busy"), []
            self._counts["snapshots"] += 1
        elif request.seq is None:
            raise WireError("seq is required after piece 0")
        if self._open is None or (request.piece > 0 and request.seq != self._open.seq):
            return Reply("gone"), []
        payloads = self._open.piece(request.piece, now)
        self._counts["snapshot_pieces"] += 1
        return Reply("ok", self._open.seq, request.piece), payloads

    def _share_snapshot(self, now: float) -> bool:
        """Keep or open a snapshot for a new reader. False if that would interrupt another."""
        if held := self._open:
            in_use = held.mid_read and now - held.last_read < _READER_PAUSE_S
            replayable = held.seq + 1 >= self._history.first
            if replayable and (in_use or now - held.opened < SNAPSHOT_IDLE_S):
                return True
            if in_use:
                return False
            self.close_snapshot()
        self._open = _SharedSnapshot(self._source, self._header(), self._history.next - 1, now)
        return True
