"""Puts a script's blocks into the host tier. An engine's blocks come from the device instead."""

import math
from collections.abc import Callable
from itertools import islice

from .._ledger.ledger import TrackedRequest
from .._ledger.table import HOST
from .._runtime.stats import UNTRACKED, Loss
from .._scheduler.manager import CacheManager
from .._scheduler.request import RequestState

_WRITE_SECONDS = 60.0
_HOST_DIVISOR = 4  # One batch takes at most the host tier divided by this.
_NO_ROOM = Loss("found no room in host memory, on their way to be written", is_overload=True)

CopyIn = Callable[[list[int], list[int]], None]
"""Copies the blocks with these numbers into these arena buffers."""


class Insertion:
    """One insert, on its caller's thread. It lets go of the lock while it copies or waits.

    *Writers* write single blocks behind, as to the disk. *Request sinks* take a request's blocks
    together, as the bucket does.
    """

    def __init__(
        self, manager: CacheManager, request: RequestState, copy: CopyIn, must_last: bool
    ) -> None:
        """With `must_last`, a block that does not reach the sinks counts as lost."""
        self._manager = manager
        self._ledger = manager.parts.ledger
        self._request = request
        self._copy = copy
        self._writers = manager.sinks.writers if must_last else []
        self._request_sinks = manager.sinks.request_sinks if must_last else []
        with manager.lock:
            self._tracked: TrackedRequest = manager.requests.track(request)

    def run(self, numbers: range) -> None:
        """Store the request's blocks with these numbers."""
        if self._request_sinks:
            self._insert_in_pieces(numbers)
        else:
            self._insert(numbers, None)

    def _insert_in_pieces(self, numbers: range) -> None:
        """Insert the blocks in pieces, and hand each piece to the request sinks at once.

        A sequence can be longer than the host tier, so its start may be gone by the time it ends.
        """
        sinks = self._request_sinks
        block_size = self._ledger.shape.groups[0].block_size
        spans = [sink.span // block_size for sink in sinks]
        # Every piece starts where each of the sinks can start an object.
        stride = math.lcm(*spans)
        size = max(self._batch_blocks // stride, 1) * stride
        for first in range(numbers.start // stride * stride, numbers.stop, size):
            piece = range(max(first, numbers.start), min(first + size, numbers.stop))
            # A sink pins each piece's host slots until it has written them, so let it catch up.
            self._wait(lambda: all(sink.pinned <= size for sink in sinks))
            self._insert(piece, first)
            with self._manager.lock:
                for sink, span in zip(sinks, spans, strict=True):
                    if piece.stop >= first + span and not self._is_erased():
                        sink.add(self._tracked, pin_from=first)

    def _insert(self, numbers: range, offered: int | None) -> None:
        """Copy these blocks into host slots, in batches.

        `offered` is how many of the chain's blocks the request sinks have had, or None if there are
        no such sinks.
        """
        stats = self._manager.parts.stats
        host = self._ledger.host
        has_sinks = bool(self._writers or self._request_sinks)
        with self._manager.lock:
            if self._is_erased():
                return
            chain = self._ledger.extend(self._tracked, 0, numbers.stop)
            left = dict(zip(chain[numbers.start :], numbers, strict=False))
            stats.dropped("untracked", len(numbers) - len(left), UNTRACKED)
            # Skip blocks that are stored already, unless a request sink needs them in host memory.
            if self._writers and not self._request_sinks:
                stored = set(self._ledger.where.those_in(left, self._manager.served_bits))
                stored -= self._unwritten(list(left))
                left = {row: number for row, number in left.items() if row not in stored}
        while left:
            count = min(len(left), self._batch_blocks)
            was_safe = self._protect_backlogs(count)
            with self._manager.lock:
                if self._is_erased():
                    return
                if was_safe and not self._is_safe_to_add(count):  # Another insert came between.
                    continue
                left = {row: number for row, number in left.items() if not host.slot[row]}
                batch = list(islice(left, self._batch_blocks))
                rows = host.reserve(batch, force=has_sinks)
            self._copy_in(rows, [left.pop(row) for row in rows])
            is_stuck = len(rows) < len(batch)
            if is_stuck and not (has_sinks and self._make_way(chain[:offered], len(batch))):
                break
        with self._manager.lock:
            if has_sinks:
                stats.dropped("not_flushed", len(left), _NO_ROOM)
            else:
                stats.dropped("host_refused", len(left))

    def _protect_backlogs(self, count: int) -> bool:
        """Wait until `count` new blocks would evict none that a writer has yet to take.

        Returns False if the wait timed out.
        """
        if self._is_safe_to_add(count):
            return True
        with self._manager.lock:
            for writer in self._writers:
                if writer.sink.state == "ready":
                    writer.dispatch()  # By itself, it would first gather more blocks for a while.
        return self._wait(self._writers_have_caught_up)

    def _is_safe_to_add(self, count: int) -> bool:
        """Whether so many new blocks would evict none that a writer has yet to take."""
        slots = self._ledger.host.slots
        return slots.used + count <= slots.limit or self._writers_have_caught_up()

    def _copy_in(self, rows: list[int], numbers: list[int]) -> None:
        host = self._ledger.host
        copied: list[int] = []
        try:
            self._copy(numbers, self._manager.parts.workers.buffers(host, rows))
            copied = rows
        finally:
            with self._manager.lock:
                host.commit(copied)
                host.unpin(rows)
                for writer in self._manager.sinks.writers:
                    writer.add(copied)
                self._manager.parts.tasks.changed.retest()

    def _make_way(self, chain: list[int], count: int) -> bool:
        """Drop the chain's latest written blocks from host memory. False if there were none.

        In this way a chain that is longer than the host tier passes through it to the sinks, and
        the host tier keeps the chain's start, which is the part that can hit.
        """
        self._wait(self._writers_have_caught_up)
        self._wait(lambda: not any(writer.writing for writer in self._writers))
        self._wait(lambda: not any(sink.pinned for sink in self._request_sinks))
        with self._manager.lock:
            unwritten = self._unwritten(chain)
            in_host = self._ledger.where.those_in(chain, HOST)
            written = [row for row in in_host if row not in unwritten][-count:]
            self._ledger.host.drop(written)
        return bool(written)

    @property
    def _batch_blocks(self) -> int:
        return max(self._ledger.host.slots.limit // _HOST_DIVISOR, 1)

    def _unwritten(self, rows: list[int]) -> set[int]:
        return {row for writer in self._writers for row in writer.sink.lacking(rows)}

    def _writers_have_caught_up(self) -> bool:
        """A sink that has failed, or that has a write limit, is not waited for."""
        working = (each for each in self._writers if each.sink.state in ("ready", "opening"))
        return not any(writer.backlog for writer in working if not writer.limited)

    def _is_erased(self) -> bool:
        return self._manager.memory_eraser.covers(self._request)

    def _wait(self, is_true: Callable[[], bool]) -> bool:
        return self._manager.parts.runtime.wait(is_true, _WRITE_SECONDS)
