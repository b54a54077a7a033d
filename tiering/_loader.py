"""A worker's loads: from the arena straight to the device, and from disk through staging lanes."""

import contextlib
import math
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from ._arena import Arena
from ._channel import RemoteError
from ._disk import DiskStore
from ._jobs import Fetches, Load, LoadResult, Moves, Reads
from ._runtime import Runtime
from ._shard import Shard
from ._transfers import Device

if TYPE_CHECKING:
    from ._fetcher import Fetcher

STALL_SECONDS = 5.0
"""A load is given up when no disk read of the worker has come back for this long."""
LONGEST_SECONDS = 60.0
PEER_SECONDS, PEER_BYTES_A_SECOND = 2.0, 100e6
"""A peer has this long for its part of a load, and the time that the bytes take at this rate."""


class Lanes:
    """Threads that read and verify records, each into staging rows of its own."""

    def __init__(self, runtime: Runtime, arena: Arena, first: int, count: int, rows: int) -> None:
        self.rows = rows
        self.arena = arena
        self.pool = runtime.pool("read", count)
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for lane in range(count):
            self._free.put(first + lane * rows)

    @contextlib.contextmanager
    def staging(self) -> Iterator[int]:
        """The first of `rows` rows. On a thread of `pool` there is always a lane free."""
        first = self._free.get_nowait()
        try:
            yield first
        finally:
            self._free.put(first)


def read_records(
    shard: Shard, era: int, lanes: Lanes, first: int, slots: Sequence[int], keys: Sequence[bytes]
) -> list[bytes]:
    """Read into staging, and give the keys of damaged records. Raises `OSError`."""
    store: DiskStore | None = shard.store
    if store is None or store.era != era:
        return list(keys)
    damaged = store.read(lanes.arena.rows[first : first + len(slots)], slots, keys)
    if damaged and shard.writable:
        store.erase([slots[i] for i in damaged])  # Or the next start would announce it again.
    return [keys[i] for i in damaged]


@dataclass(slots=True, eq=False)
class _Progress:
    result: LoadResult
    started: float
    parts: int
    lock: threading.Lock = field(default_factory=threading.Lock)
    over: bool = False  # From here on, nothing more is written to the request's blocks.
    unread: int = 0  # Its parts that wait for the disk.
    fetching: int = 0  # Its parts that wait for a peer.
    fetch_by: float = 0.0


class Loader:
    def __init__(
        self, runtime: Runtime, device: Device, lanes: Lanes | None, shard: Shard | None
    ) -> None:
        self.fetcher: Fetcher | None = None
        self._now = runtime.now
        self._device = device
        self._lanes, self._shard = lanes, shard
        self._pool = runtime.pool("load", 1)
        self._active: dict[str, _Progress] = {}
        self._results: deque[LoadResult] = deque()
        self._last_read = 0.0
        self._reading: dict[int, float] = {}  # When each lane that is at the disk went there.
        self._stopped_through = 0

    def start(self, load: Load, step: int, refusal: str | None) -> None:
        """The load stream must already wait for whatever else uses the load's blocks."""
        reads, size = load.disk, self._lanes.rows if self._lanes else 1
        pieces = range(0, len(reads.slots), size)
        progress = _Progress(LoadResult(load.request, []), self._now(), len(pieces) + 1)
        progress.unread = len(pieces)
        self._active[load.request] = progress
        if refusal or step <= self._stopped_through:
            self._end(progress, other_error=refusal, stopped=True)
            return
        if load.peer:
            self._start_fetches(load.peer, progress)
        for at in pieces:
            assert self._lanes is not None
            piece = Reads(reads.era, *(part[at : at + size] for part in reads[1:]))  # type: ignore[arg-type]
            self._lanes.pool.submit(partial(self._run, progress, partial(self._read, piece)))
        self._pool.submit(partial(self._run, progress, partial(self._copy, load.host)))

    def results(self) -> list[LoadResult]:
        """Each load comes back exactly once, when nothing can write to its blocks any more."""
        if not self._active:
            return []
        now = self._now()
        for progress in list(self._active.values()):
            if progress.fetching:
                if now > progress.fetch_by:
                    self._end(progress, peer_error="it was too slow")
            elif progress.unread and now > self._quiet_since(progress) + STALL_SECONDS:
                self._end(progress, disk_error=f"no read has returned in {STALL_SECONDS:g} s")
            elif now > progress.started + LONGEST_SECONDS:
                self._end(progress, other_error=f"a load took over {LONGEST_SECONDS:g} s")
        results = [self._results.popleft() for _ in range(len(self._results))]
        for result in results:
            del self._active[result.request]
        return results

    def stop_all(self, last_step: int) -> None:
        """Fail every load, also of steps up to this one that are yet to come. On return, none
        writes to the device any more."""
        self._stopped_through = max(self._stopped_through, last_step)
        for progress in list(self._active.values()):
            self._end(progress, stopped=True)
        self._device.loads.record().synchronize()  # fence: release after load

    def _run(self, progress: _Progress, part: Callable[[_Progress], None]) -> None:
        try:
            if not progress.over:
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
        with self._lanes.staging() as first:
            self._reading[first] = self._now()
            try:
                slots, keys = piece.slots, piece.keys
                bad = read_records(self._shard, piece.era, self._lanes, first, slots, keys)
            finally:
                self._last_read = self._now()
                del self._reading[first]
            with progress.lock:
                progress.unread -= 1
            # The rest is still read after damage, so that one attempt finds all of it.
            progress.result.damaged.extend(bad)
            if not progress.result.damaged:
                self._copy_staged(piece, first, progress)

    def _quiet_since(self, progress: _Progress) -> float:
        """Lanes that wait for a busy device are not the disk's fault."""
        oldest = min(list(self._reading.values()), default=math.inf)
        return max(progress.started, self._last_read, oldest)

    def _copy_staged(self, piece: Reads | Fetches, first: int, progress: _Progress) -> None:
        rows = list(range(first, first + len(piece.keys)))
        try:
            self._copy(Moves(piece.groups, piece.blocks, rows), progress)
        finally:
            self._device.loads.record().synchronize()  # fence: reuse staging after load

    def _start_fetches(self, wanted: Fetches, progress: _Progress) -> None:
        assert self.fetcher is not None
        lanes = self.fetcher.lanes
        pieces = range(0, len(wanted.keys), lanes.rows)
        seconds = PEER_SECONDS + len(wanted.keys) * lanes.arena.row_bytes / PEER_BYTES_A_SECOND
        progress.fetching, progress.fetch_by = len(pieces), progress.started + seconds
        progress.parts += len(pieces)
        for at in pieces:
            part = slice(at, at + lanes.rows)
            piece = Fetches(
                wanted.actors, wanted.groups[part], wanted.blocks[part], wanted.keys[part]
            )
            lanes.pool.submit(partial(self._run, progress, partial(self._fetch, piece)))

    def _fetch(self, piece: Fetches, progress: _Progress) -> None:
        assert self.fetcher is not None
        with self.fetcher.lanes.staging() as first:
            try:
                seconds = max(progress.fetch_by - self._now(), 0.0)
                self.fetcher.fetch(piece.actors, piece.keys, first, seconds)
            except RemoteError as error:
                self._end(progress, peer_error=str(error))
            else:
                self._copy_staged(piece, first, progress)
        with progress.lock:
            progress.started = self._now()  # The disk is not to blame for a peer's time.
            progress.fetching -= 1

    def _copy(self, moves: Moves, progress: _Progress) -> None:
        with progress.lock:
            if moves.blocks and not progress.over:
                self._device.load(moves)

    def _end(self, progress: _Progress, **errors: Any) -> None:
        with progress.lock:
            if progress.over:
                return
            progress.over = True
        result = progress.result._replace(damaged=list(progress.result.damaged), **errors)
        self._pool.submit(partial(self._report, result))

    def _report(self, result: LoadResult) -> None:
        try:
            self._device.loads.record().synchronize()  # fence: report after load
        except RuntimeError as error:
            result = result._replace(other_error=repr(error))
        self._results.append(result)
