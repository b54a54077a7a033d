"""Puts a script's blocks into the host tier. An engine's blocks come from the device instead."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any, NamedTuple

from .._interfaces import RequestSink
from .._ledger.ledger import TrackedRequest
from .._ledger.table import DISK, HOST
from .core import Core
from .write_behind import WriteBehind

_WRITE_SECONDS = 60.0

CopyIn = Callable[[list[int], list[int]], None]
"""It copies the blocks with these numbers into these arena buffers."""


class Insertion(NamedTuple):
    """One insert, on its caller's thread. It lets go of the lock while it copies or waits."""

    core: Core
    lock: AbstractContextManager[Any]
    wait: Callable[[Callable[[], bool], float], bool]
    writers: Sequence[WriteBehind]
    request_sinks: Sequence[RequestSink]
    copy: CopyIn
    is_erased: Callable[[], bool]

    def run(self, request: TrackedRequest, numbers: range, must_last: bool) -> None:
        """With `must_last`, a block that no sink gets counts as lost."""
        if not (must_last and self.request_sinks):
            self._insert(request, numbers, must_last, None)
            return
        core = self.core
        (sink,) = self.request_sinks
        span = sink.span // core.engine.shape.groups[0].block_size
        step = max(core.ledger.host.slots.limit // 4 // span, 1) * span
        for first in range(numbers.start // span * span, numbers.stop, step):
            piece = range(max(first, numbers.start), min(first + step, numbers.stop))
            self.wait(lambda: sink.pinned <= step, _WRITE_SECONDS)
            self._insert(request, piece, must_last, first)
            with self.lock:
                if piece.stop >= first + span and not self.is_erased():
                    sink.add(request, pin_from=first)

    def _insert(
        self, request: TrackedRequest, numbers: range, must_last: bool, sent: int | None
    ) -> None:
        """With `sent`, only that many of the chain's blocks have been given to a request sink."""
        ledger = self.core.ledger
        host = self.core.ledger.host
        writers, sinks = (self.writers, self.request_sinks) if must_last else ((), ())
        with self.lock:
            if self.is_erased():
                return
            chain = ledger.extend(request, 0, numbers.stop)
            left = dict(zip(chain[numbers.start :], numbers, strict=False))
            self.core.stats.dropped("untracked", len(numbers) - len(left))
            if writers and not sinks:
                tiers = ledger.states.tiers
                left = {row: n for row, n in left.items() if not tiers[row] & (HOST | DISK)}
        while left:
            with self.lock:
                if self.is_erased():
                    return
                left = {row: number for row, number in left.items() if not host.slot[row]}
                batch = list(islice(left, max(host.slots.limit // 4, 1)))
                rows = host.reserve(batch, force=bool(writers or sinks))
            self._copy_in(rows, [left.pop(row) for row in rows])
            if left:  # So that no block is evicted before the writers have got to it.
                self.wait(
                    lambda: not any(w.backlog for w in writers if not w.limited), _WRITE_SECONDS
                )
            is_stuck = len(rows) < len(batch)
            if is_stuck and not ((writers or sinks) and self._make_way(chain[:sent], len(batch))):
                break
        with self.lock:
            self.core.stats.dropped("not_flushed" if writers else "host_refused", len(left))

    def _copy_in(self, rows: list[int], numbers: list[int]) -> None:
        host = self.core.ledger.host
        copied = list[int]()
        try:
            self.copy(numbers, self.core.workers.buffers(host, rows))
            copied = rows
        finally:
            with self.lock:
                host.commit(copied)
                host.unpin(rows)
                for writer in self.writers:
                    writer.add(copied)

    def _make_way(self, chain: list[int], count: int) -> bool:
        """A chain that is longer than the host tier passes through it, and stays in the sinks."""
        self.wait(lambda: not any(writer.writing for writer in self.writers), _WRITE_SECONDS)
        self.wait(lambda: not any(sink.pinned for sink in self.request_sinks), _WRITE_SECONDS)
        with self.lock:
            unwritten = {row for writer in self.writers for row in writer.sink.lacking(chain)}
            tiers = self.core.ledger.states.tiers
            written = [row for row in chain if tiers[row] & HOST and row not in unwritten][-count:]
            self.core.ledger.host.drop(written)
        return bool(written)
