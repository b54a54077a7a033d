"""`ScriptClient`: the manager as a script uses it, with no steps and no device."""

import math
from collections.abc import Callable
from typing import Any

from .._board.notes import Purge
from .._interfaces import DrainTerms, NoHit, Query
from .._ledger.ledger import Prompt
from .._runtime.messages import Load, LoadResult
from .._runtime.receipts import Flushed, Receipt
from .._scheduler.loads import Loading, Tables, plan_load
from .._scheduler.lookup import Hit, find, new_query
from .._scheduler.manager import CacheManager
from .._scheduler.request import RequestState
from .insertion import CopyIn, Insertion


class ScriptClient:
    """A script's lookups, reads and inserts. Any thread may call it, and its methods block."""

    def __init__(self, manager: CacheManager) -> None:
        self._manager = manager
        self._lock = manager.lock
        self._ledger = manager.parts.ledger
        self._tasks = manager.parts.tasks

    @property
    def has_sinks(self) -> bool:
        return bool(self._manager.sinks)

    def open_request(self, prompt: Prompt, options: object, salt: str | None) -> RequestState:
        with self._lock:
            return self._manager.requests.open("", prompt, options, salt)

    def close_request(self, request: RequestState) -> None:
        with self._lock:
            self._manager.requests.close(request)

    def hold(self, request: RequestState, limit: int, is_use: bool = True) -> Hit | None:
        """The longest hit, which is kept until `release`. It waits only for a remote source.

        If `is_use` is false, the lookup does not count as a use, so it does not affect eviction.
        """
        scratch: dict[str, Any] = {}
        while True:
            with self._lock:
                if self._manager.memory_eraser.covers(request):
                    return None
                tracked = self._manager.requests.track(request) if is_use else None
                query = new_query(self._ledger, request.prompt, 0, limit)
                query.scratch = scratch
                found = find(query, self._manager.loads.sources)
                if isinstance(found, Hit):
                    if tracked:
                        self._ledger.backdate(tracked, found.born)
                    return found
            if found is not NoHit.PENDING:
                return None
            self._await_answer(query)

    def release(self, hit: Hit) -> None:
        with self._lock:
            hit.release()
            self._tasks.changed.retest()

    def read(self, name: str, hit: Hit, tables: Tables, run: Callable[[Load], LoadResult]) -> bool:
        """Have `run` carry out a load of the hit. False if it failed."""
        parts = self._manager.parts
        loading = Loading(hit, hit.blocks_by_source(), parts.engine)
        result = run(plan_load(parts.engine.shape, name, hit, hit.end, tables))
        with self._lock:
            loading.report(result, parts.stats)
            loading.count(parts.stats, parts.workers.slot_bytes)
            self._tasks.changed.notify()
        return not loading.miss

    def insert(self, request: RequestState, numbers: range, copy: CopyIn, must_last: bool) -> None:
        """Put these blocks of the request into host memory, and so into the sinks.

        With `must_last`, a block that does not reach the sinks counts as lost.
        """
        Insertion(self._manager, request, copy, must_last).run(numbers)
        self._tasks.wake()

    def flush(self, seconds: float, awaits_allowance: bool = True) -> Flushed:
        """Wait for the writes that are queued, and say what has been lost since the last flush.

        With `awaits_allowance`, it also waits for writes that a daily write limit holds back.
        """
        terms = DrainTerms(self._tasks.deadline(seconds), awaits_allowance=awaits_allowance)
        try:
            return self._manager.run(self._manager.drain.flush(terms), seconds)
        except TimeoutError:
            return Flushed.late(seconds)

    def purge(self, tenant: int, seconds: float) -> list[Receipt]:
        with self._lock:
            purge = Purge.new(tenant, self._tasks.now())
            outcome = self._manager.erasures.purges.obey(purge, seconds)
        try:
            return self._manager.await_outcome(outcome, seconds)
        except TimeoutError:
            return [Receipt("the store", 0, "block", f"it has not ended in {seconds:g} s")]

    def _await_answer(self, query: Query) -> None:
        # The source has a deadline of its own.
        self._manager.parts.runtime.wait(lambda: not query.is_pending(), math.inf)
