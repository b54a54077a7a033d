"""Puts blocks into a cache, and reads them out, for a caller that waits and has no steps."""

import hashlib
import itertools
import sys
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...events._groups import Group
from .._config.settings import Settings
from .._ledger.ledger import Prompt, TrackedRequest
from .._ledger.shape import Shape
from .._ledger.table import DISK, HOST, make_key
from .._runtime.messages import LoadResult, Moves, Step
from .._runtime.runtime import Runtime
from .._scheduler.lookup import Hit, Patience
from .._scheduler.manager import Cache, Engine, identify
from .._worker.loader import LONGEST_SECONDS
from .._worker.streams import Inline
from .._worker.worker import CacheWorker
from .arrays import Arrays, Layout, Words

_OPEN_SECONDS, _WRITE_SECONDS = 3600.0, 60.0


class Tokens:
    """A growing token sequence, as the ledger reads it."""

    def __init__(self, block_size: int, tokens: Any = ()) -> None:
        self._block_bytes = 4 * block_size
        self._raw = bytearray()
        self._keys: list[bytes] = []
        self.add(tokens)

    @property
    def prompt_tokens(self) -> int:
        return len(self._raw) // 4

    @staticmethod
    def parse(tokens: Any) -> Words:
        ids = np.asarray(tokens.tolist() if hasattr(tokens, "device") else tokens)
        whole = not ids.size or (ids.dtype.kind in "iu" and ids.min() >= 0 and ids.max() < 1 << 31)
        if ids.ndim != 1 or not whole:
            raise ValueError("tokens must be a flat sequence of integers from 0 to 2**31 - 1")
        return ids.astype("<u4")

    def add(self, tokens: Any) -> None:
        self._raw += self.parse(tokens).tobytes()
        for block in self.tokens(0, len(self._keys), len(self._raw) // self._block_bytes):
            parent = self._keys[-1] if self._keys else b""
            self._keys.append(make_key(hashlib.sha256(parent + block).digest(), 0))

    def keys(self, group: int) -> Sequence[bytes]:
        return self._keys

    def tokens(self, group: int, start: int, end: int) -> Iterable[bytes]:
        size = self._block_bytes
        return [bytes(self._raw[i * size : (i + 1) * size]) for i in range(start, end)]

    def extras(self, group: int, start: int, end: int) -> None:
        return None


class ScriptCache:
    """Its methods block, take the ledger's lock themselves, and can be called from any thread."""

    def __init__(self, model: str, layout: Layout, settings: Settings) -> None:
        self.layout = layout
        self.runtime = runtime = Runtime()
        self._arrays = Arrays(layout)
        self._results: dict[str, LoadResult] = {}
        self._steps = itertools.count(1)
        self._stepping = threading.Lock()
        try:
            runtime.on_close(self._arrays.close)
            self._rank = CacheWorker(runtime, self._arrays, layout.block_bytes)
            identity = identify(model, {"store": model, **layout._asdict()})
            shape = Shape([Group("full", layout.block_size)], layout.block_size)
            self.cache = cache = Cache(
                runtime, settings, Engine(identity, shape, 0, [self._rank.info()])
            )
            cache.publish(model, 0, layout.block_size)
            slots = cache.ledger.host.slots
            runtime.wait(lambda: slots.limit == cache.workers.host.slots, _OPEN_SECONDS)
            cache.wait_for_disk(_OPEN_SECONDS)
        except BaseException:
            runtime.close()
            raise

    def find(self, tokens: Prompt, limit: int = sys.maxsize) -> Hit | None:
        with self.cache.tasks.lock:
            found = self.cache.lookups.find(tokens, 0, limit, Patience.NONE)
        return found if isinstance(found, Hit) else None

    def release(self, hit: Hit | None) -> None:
        if hit:
            with self.cache.tasks.lock:
                self.cache.lookups.release(hit)

    def put(
        self, tracked: TrackedRequest, first: int, arrays: list[Words], to_disk: bool = True
    ) -> None:
        """Store the arrays' whole blocks as the tracked's blocks from number `first` on."""
        cache, host = self.cache, self.cache.ledger.host
        writer, tiers = cache.writer if to_disk else None, cache.ledger.states.tiers
        with self._arrays.numbered(arrays) as blocks:
            with cache.tasks.lock:
                chain = cache.ledger.extend(tracked, 0, first + len(blocks))
                cache.tasks.stats.dropped("untracked", len(blocks) - len(chain[first:]))
                there = DISK | HOST if writer else HOST
                left = {
                    r: b
                    for r, b in zip(chain[first:], blocks, strict=False)
                    if not tiers[r] & there
                }
            while left:
                with cache.tasks.lock:
                    left = {row: block for row, block in left.items() if not host.slot[row]}
                    batch = list(itertools.islice(left, max(host.slots.limit // 4, 1)))
                    rows = host.reserve(batch, force=writer is not None)
                self._copy_in(rows, [left.pop(row) for row in rows])
                if writer and left and not writer.limited:
                    # So that no block is evicted before the writer has got to it.
                    self.runtime.wait(lambda: not writer.backlog, _WRITE_SECONDS)
                if len(rows) < len(batch) and not (writer and self._make_way(chain, len(batch))):
                    break
        with cache.tasks.lock:
            cache.tasks.stats.dropped("not_flushed" if writer else "host_refused", len(left))
        cache.tasks.wake()

    def load(self, hit: Hit, arrays: list[Words]) -> bool:
        cache = self.cache
        with self._arrays.numbered(arrays) as blocks:
            request = str(blocks.start)
            with cache.tasks.lock:
                load = cache.lookups.plan(request, hit, hit.end, [blocks])
            with self._stepping:
                self._rank.begin_step(Step(next(self._steps), [], [], [], [], [load]))
            self.runtime.wait(lambda: self._is_over(request), 2 * LONGEST_SECONDS)
        result = self._results.pop(request)
        with cache.tasks.lock:
            cache.lookups.learn(hit, result)
        cache.tasks.wake()
        return not result.failed

    def _is_over(self, request: str) -> bool:
        with self._stepping:
            self._results.update((each.request, each) for each in self._rank.finished_loads())
        return request in self._results

    def _copy_in(self, rows: list[int], blocks: list[int]) -> None:
        cache, host, copied = self.cache, self.cache.ledger.host, False
        try:
            self._arrays.store(Moves([], blocks, cache.workers.buffers(host, rows)), Inline())
            copied = True
        finally:
            with cache.tasks.lock:
                host.commit(rows if copied else ())
                host.unpin(rows)
                if cache.writer and copied:
                    cache.writer.add(rows)

    def _make_way(self, chain: list[int], count: int) -> bool:
        """A chain longer than the host tier goes through it: its later blocks stay on disk."""
        cache, tiers = self.cache, self.cache.ledger.states.tiers
        self.runtime.wait(lambda: not cache.writer or not cache.writer.writing, _WRITE_SECONDS)
        with cache.tasks.lock:
            written = [row for row in chain if tiers[row] == HOST | DISK][-count:]
            cache.ledger.host.drop(written)
        return bool(written)
