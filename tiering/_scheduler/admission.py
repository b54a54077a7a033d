"""Loads on the scheduler's side: which may start, and what each holds until it is over."""

from collections.abc import Sequence
from dataclasses import dataclass

from .._runtime.messages import Load, LoadResult
from .lookup import Hit
from .manager import Cache

_STANDSTILL_PASSES = 16  # Well above the empty steps that a pipeline has between full ones.


@dataclass(slots=True, eq=False)
class _Loading:
    hit: Hit
    rows: set[int | bytes]
    started: float
    failed: bool = False


class Admission:
    """A request that loads cannot be preempted, so loads may take only part of the device's pool.
    The first is always let in, since vLLM has checked that it fits."""

    def __init__(self, cache: Cache, most_requests: int) -> None:
        self.offers: dict[str, Hit] = {}  # They last for one pass of the scheduler.
        self.loading: dict[str, _Loading] = {}
        self.parked: dict[str, int] = {}  # The blocks of each request from its load until it runs.
        self.hopeless: set[str] = set()  # vLLM will never find room for their loads.
        self._cache = cache
        self._most_requests = most_requests
        self._planned: list[Load] = []
        self._line_is_stopped = False
        self._idle_passes = 0

    def offer(self, request: str, hit: Hit) -> bool:
        """False if the request has to wait its turn."""
        rows = hit.blocks
        # What another request is loading will be a device hit in a moment.
        shared = any(rows[0] in other.rows for other in self.loading.values())
        if not shared and self.parked:
            # Once one waits, so do those behind it, or small loads could starve a large one.
            self._line_is_stopped |= (
                len(self.parked) >= self._most_requests
                or sum(self.parked.values()) + len(rows) > self._cache.engine.device_blocks // 2
            )
        if shared or self._line_is_stopped:
            self._cache.lookups.release(hit)
            return False
        self.offers[request] = hit
        return True

    def withdraw(self, request: str) -> None:
        """The request is running, has finished, or is being looked up afresh."""
        self.parked.pop(request, None)
        if hit := self.offers.pop(request, None):
            self._cache.lookups.release(hit)

    def start(self, request: str, tokens: int, tables: Sequence[Sequence[int]]) -> None:
        cache, hit = self._cache, self.offers.pop(request)
        rows = set(hit.blocks)
        self.loading[request] = _Loading(hit, rows, cache.tasks.runtime.now())
        self.parked[request] = len(rows)
        self._planned.append(cache.lookups.plan(request, hit, tokens, tables))
        if cache.writer:
            cache.writer.reading += bool(hit.disk.rows)

    def end_pass(self, computing: bool) -> list[Load]:
        # vLLM keeps blocks reserved for a request whose load failed, and counts them against every
        # later load, that request's own too. Only computing gets the queue moving again.
        idle = self.offers and not computing and not self.loading
        self._idle_passes = self._idle_passes + 1 if idle else 0
        self.hopeless = set(self.offers) if self._idle_passes >= _STANDSTILL_PASSES else set()
        for request in list(self.offers):
            self.withdraw(request)
        self._line_is_stopped = False
        planned, self._planned = self._planned, []
        return planned

    def heard(self, result: LoadResult) -> None:
        if loading := self.loading.get(result.request):
            loading.failed |= result.failed
            self._cache.lookups.learn(loading.hit, result)
            if result.peer_error and loading.hit.peer and self._cache.pool:
                self._cache.pool.peers.failed(loading.hit.peer, result.peer_error)

    def finish(self, request: str) -> bool:
        """Every worker has reported the load. True if it brought all that it promised."""
        cache, loading = self._cache, self.loading.pop(request)
        hit, stats, size = loading.hit, cache.tasks.stats, cache.workers.slot_bytes
        cache.lookups.release(hit)
        if cache.writer:
            cache.writer.reading -= bool(hit.disk.rows)
        if loading.failed:  # It stays parked, since vLLM frees its blocks only in a later pass.
            stats.missed("load_failed")
            return False
        stats.moved("host_to_device", len(hit.host.rows) * size, loading.started)
        stats.moved("disk_to_device", len(hit.disk.rows) * size, loading.started)
        stats.hit("cpu", hit.end - hit.start - hit.disk_tokens - hit.peer_tokens)
        stats.hit("disk", hit.disk_tokens)
        if hit.peer:
            stats.moved("peer_to_device", len(hit.peer.keys) * size, loading.started)
            stats.hit("peer", hit.peer_tokens)
        return True
