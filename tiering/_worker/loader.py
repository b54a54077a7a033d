"""A worker's loads: from the arena straight to the device, and from disk through staging lanes."""

import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from .._disk.files import DiskStore
from .._disk.shard import Shard
from .._peer.reader import Fetcher
from .._runtime.messages import Fetches, Load, LoadResult, Moves, Reads
from .._runtime.rpc import RemoteError
from .._runtime.runtime import Runtime
from .lanes import Lane, Lanes
from .stores import Fences
from .streams import Device, Event, Stream

HOST_LANES = 2
"""Loads from the arena that copy at once: one can get past a long one, or one that has to wait."""
_QUEUED_PIECES = 4  # Enough to keep the link busy while a thread waits for the interpreter.
STALL_SECONDS = 5.0
"""A load is given up when no disk read of the worker has come back for this long."""
LONGEST_SECONDS = 60.0
PEER_SECONDS, PEER_BYTES_A_SECOND = 2.0, 100e6
"""A peer has this long for its part of a load, and the time that the bytes take at this rate."""


def read_records(
    shard: Shard,
    generation: int,
    lanes: Lanes,
    first: int,
    slots: Sequence[int],
    keys: Sequence[bytes],
) -> list[bytes]:
    """Read into staging, and give the keys of damaged records. Raises `OSError`."""
    store: DiskStore | None = shard.store
    if store is None or store.generation != generation:
        return list(keys)
    damaged = store.read(lanes.arena.buffers[first : first + len(slots)], slots, keys)
    if damaged and shard.writable:
        store.erase([slots[i] for i in damaged])  # Or the next start would announce it again.
    return [keys[i] for i in damaged]


@dataclass(slots=True, eq=False)
class _Progress:
    result: LoadResult
    blocks: list[int]
    fences: Fences
    started: float
    parts: int
    lock: threading.Lock = field(default_factory=threading.Lock)
    outcome: LoadResult | None = None  # Once it is set, no more copies are queued.
    copying: int = 0  # Its parts that may have copies on a stream.
    unread: int = 0  # Its parts that wait for the disk.
    fetching: int = 0  # Its parts that wait for a peer.
    fetch_by: float = 0.0

    def busy(self) -> bool:
        """Whether a copy can still touch its blocks. vLLM frees them once the load is reported."""
        busy = False
        busy |= self.copying > 0  # fence: report after load
        busy |= self.fences.being_stored(self.blocks)  # fence: report after store
        return busy


class Loader:
    def __init__(
        self,
        runtime: Runtime,
        device: Device,
        piece_blocks: int,
        host: Lanes,
        lanes: Lanes | None,
        shard: Shard | None,
    ) -> None:
        """The `host` lanes copy from host slots, and need no staging. `lanes` read the disk."""
        self.fetcher: Fetcher | None = None
        self._runtime, self._now = runtime, runtime.now
        self._device, self._piece_blocks = device, piece_blocks
        self._host, self._lanes, self._shard = host, lanes, shard
        self._active: dict[str, _Progress] = {}
        self._last_read = 0.0
        self._reading: dict[int, float] = {}  # When each lane that is at the disk went there.
        self._stopped_through = 0

    def start(self, load: Load, fences: Fences, step: int, refusal: str | None) -> None:
        reads, size = load.disk, self._lanes.buffers if self._lanes else 1
        pieces = range(0, len(reads.slots), size)
        result, parts = LoadResult(load.request, []), len(pieces) + bool(load.host.blocks)
        progress = _Progress(result, load.blocks, fences, self._now(), parts, unread=len(pieces))
        self._active[load.request] = progress
        if refusal or step <= self._stopped_through:
            self._end(progress, other_error=refusal, stopped=True)
            return
        if load.peer:
            self._start_fetches(load.peer, progress)
        for at in pieces:
            assert self._lanes is not None
            piece = Reads(reads.generation, *(part[at : at + size] for part in reads[1:]))  # type: ignore[arg-type]
            self._lanes.pool.submit(partial(self._run, progress, partial(self._read, piece)))
        if load.host.blocks:
            self._host.pool.submit(
                partial(self._run, progress, partial(self._copy_host, load.host))
            )

    def results(self) -> list[LoadResult]:
        """Each load comes back exactly once, when no copy can touch its blocks any more."""
        if not self._active:
            return []
        results, now = [], self._now()
        for progress in list(self._active.values()):
            if progress.fetching:
                if now > progress.fetch_by:
                    self._end(progress, peer_error="it was too slow")
            elif progress.unread and now > self._quiet_since(progress) + STALL_SECONDS:
                self._end(progress, disk_error=f"no read has returned in {STALL_SECONDS:g} s")
            elif now > progress.started + LONGEST_SECONDS:
                self._end(progress, other_error=f"a load took over {LONGEST_SECONDS:g} s")
            if progress.outcome and not progress.busy():
                results.append(progress.outcome)
                del self._active[progress.outcome.request]
        return results

    def stop_all(self, last_step: int) -> None:
        """Fail every load, also of steps up to this one that are yet to come. On return, none
        writes to the device any more. Raises `TimeoutError`."""
        self._stopped_through = max(self._stopped_through, last_step)
        loads = list(self._active.values())
        for progress in loads:
            self._end(progress, stopped=True)
        for progress in loads:
            self._wait_for_copies(progress)  # fence: release after load

    def _wait_for_copies(self, progress: _Progress) -> None:
        if not self._runtime.wait(lambda: not progress.copying, LONGEST_SECONDS):
            raise TimeoutError(f"a copy to the device has not ended in {LONGEST_SECONDS:g} s")

    def _run(self, progress: _Progress, part: Callable[[_Progress], None]) -> None:
        try:
            if not progress.outcome:
                part(progress)
        except OSError as error:
            self._end(progress, disk_error=str(error))
        except Exception as error:
            self._end(progress, other_error=repr(error))
        with progress.lock:
            progress.parts -= 1
            last = not progress.parts
        if last:
            self._end(progress)

    def _read(self, piece: Reads, progress: _Progress) -> None:
        assert self._lanes is not None and self._shard is not None
        with self._lanes.take() as lane:
            first = lane.first
            self._reading[first] = self._now()
            try:
                slots, keys = piece.slots, piece.keys
                bad = read_records(self._shard, piece.generation, self._lanes, first, slots, keys)
            finally:
                self._last_read = self._now()
                del self._reading[first]
            with progress.lock:
                progress.unread -= 1
            # The rest is still read after damage, so that one attempt finds all of it.
            progress.result.damaged.extend(bad)
            if not progress.result.damaged:
                self._copy_staged(piece, lane, progress)

    def _quiet_since(self, progress: _Progress) -> float:
        """Lanes that wait for a busy device are not the disk's fault."""
        oldest = min(list(self._reading.values()), default=math.inf)
        return max(progress.started, self._last_read, oldest)

    def _copy_staged(self, piece: Reads | Fetches, lane: Lane, progress: _Progress) -> None:
        buffers = list(range(lane.first, lane.first + len(piece.keys)))
        self._copy(Moves(piece.groups, piece.blocks, buffers), lane.stream, progress)

    def _copy_host(self, moves: Moves, progress: _Progress) -> None:
        with self._host.take() as lane:
            self._copy(moves, lane.stream, progress)

    def _start_fetches(self, wanted: Fetches, progress: _Progress) -> None:
        assert self.fetcher is not None
        lanes = self.fetcher.lanes
        pieces = range(0, len(wanted.keys), lanes.buffers)
        seconds = PEER_SECONDS + len(wanted.keys) * lanes.arena.buffer_bytes / PEER_BYTES_A_SECOND
        progress.fetching, progress.fetch_by = len(pieces), progress.started + seconds
        progress.parts += len(pieces)
        for at in pieces:
            part = slice(at, at + lanes.buffers)
            piece = Fetches(
                wanted.actors, wanted.groups[part], wanted.blocks[part], wanted.keys[part]
            )
            lanes.pool.submit(partial(self._run, progress, partial(self._fetch, piece)))

    def _fetch(self, piece: Fetches, progress: _Progress) -> None:
        assert self.fetcher is not None
        with self.fetcher.lanes.take() as lane:
            try:
                seconds = max(progress.fetch_by - self._now(), 0.0)
                self.fetcher.fetch(piece.actors, piece.keys, lane.first, seconds)
            except RemoteError as error:
                self._end(progress, peer_error=str(error))
            else:
                self._copy_staged(piece, lane, progress)
        with progress.lock:
            progress.started = self._now()  # The disk is not to blame for a peer's time.
            progress.fetching -= 1

    def _copy(self, moves: Moves, stream: Stream, progress: _Progress) -> None:
        """On return the copies are over, so their buffers can be reused."""
        progress.fences.wait_for_compute()
        with progress.lock:
            progress.copying += 1
        try:
            try:
                self._queue_pieces(moves, stream, progress)
            finally:
                stream.record().synchronize()  # fence: reuse buffers after load
        finally:
            with progress.lock:
                progress.copying -= 1

    def _queue_pieces(self, moves: Moves, stream: Stream, progress: _Progress) -> None:
        """Each piece follows the store of the blocks that it displaces, so both directions of the
        link work at once."""
        queued: deque[Event] = deque()
        for number, piece in enumerate(moves.pieces(self._piece_blocks)):
            if number:
                queued.append(stream.record())
            if len(queued) >= _QUEUED_PIECES:
                queued.popleft().synchronize()
            progress.fences.wait_for_stores(piece.blocks)
            if not progress.outcome:
                self._device.load(piece, stream)

    def _end(self, progress: _Progress, **errors: Any) -> None:
        with progress.lock:
            if not progress.outcome:
                result = progress.result
                progress.outcome = result._replace(damaged=list(result.damaged), **errors)
