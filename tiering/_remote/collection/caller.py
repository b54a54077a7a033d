"""An engine's calls to its collector. It has that process only while there is work for one."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..._ledger.origins import Erasure
from ..._runtime.receipts import Receipt
from ..._runtime.retries import Backoff
from ..._runtime.rpc import Connection, RemoteError
from ..._runtime.runtime import Runtime
from ..._runtime.stats import Stats
from ..._runtime.tasks import TaskLoop
from ..._runtime.typed_calls import Stub
from ..._runtime.waiting import Condition, Deadline, Task, Wait
from . import collector
from .collector import Collector, Turn
from .election import LEASE_SECONDS, LOOK_SECONDS, Election, Role

_BUSY_PAUSE = 1.0
_IDLE_PAUSE = 5.0
_FIRST_RETRY_PAUSE = 1.0
_LONGEST_RETRY_PAUSE = 30.0
_STRIKES = 4  # After this many failed turns in a row, another engine gets a chance.
_ABSTAINING_SECONDS = LEASE_SECONDS + 2 * LOOK_SECONDS


class WriterTerms(NamedTuple):
    """What is fixed about a writing engine when it starts."""

    url: str
    remote_size: int  # The engine's own setting. The bucket's size may differ.


class CollectorCaller:
    """Has the collector take turns while the engine holds the lease, and is the board's `Sweeper`.

    The manager's lock guards it.
    """

    takeover_seconds = LEASE_SECONDS + LOOK_SECONDS

    def __init__(
        self,
        terms: WriterTerms,
        election: Election,
        runtime: Runtime,
        tasks: TaskLoop,
        stats: Stats,
    ) -> None:
        self._terms = terms
        self._election = election
        self._runtime = runtime
        self._tasks = tasks
        self._stats = stats
        self._process: Connection | None = None
        self._users = 0  # How many tasks need the process.
        self._has_reports = False
        self._is_closed = False
        self._changed = Condition()
        election.role_changed.listen(self._changed.notify)
        runtime.on_close(self._close)
        tasks.keep_running(self._run)

    def hurry(self) -> None:
        """Stand for collector and collect soon, as this engine needs room now or shortly."""
        self._election.stand()
        self._has_reports = True
        self._changed.notify()

    def listen(self, listener: Callable[[], None]) -> None:
        self._election.role_changed.listen(listener)

    def is_left_to_another(self) -> bool:
        self._election.stand()
        return self._election.role is Role.FOLLOWER

    def erased_before(self, fingerprint: str) -> float:
        return self._election.news.swept.get(fingerprint, 0.0)

    def sweep(self, erasure: Erasure, deadline: Deadline) -> Task[list[Receipt]]:
        url = self._terms.url
        try:
            with self._calling() as calls:
                with contextlib.suppress(RemoteError):  # The headers have all that is needed.
                    yield from calls.ask(Collector.catch_up)
                sweeping = calls.send(Collector.expire, erasure.fingerprint, erasure.before)
                (count,) = yield from sweeping.results(deadline.seconds_left)
        except (RemoteError, OSError) as error:
            if self._is_closed:  # The sweep was cut short, which is neither progress nor a fault.
                yield Wait()
            return [Receipt(url, 0, "object", str(error))]
        if self._election.role is Role.HOLDER:
            self._election.news.swept[erasure.fingerprint] = erasure.before
            self._election.hurry()
        return [Receipt(url, count, "object", None)]

    def _run(self) -> Task[None]:
        while True:
            yield from self._changed.until(self._is_holder)
            self._users += 1  # The process has the catalog, so it stays between turns.
            try:
                yield from self._take_turns()
            finally:
                self._release()

    def _is_holder(self) -> bool:
        return self._election.role is Role.HOLDER and not self._is_closed

    def _take_turns(self) -> Task[None]:
        backoff = Backoff(_FIRST_RETRY_PAUSE, _LONGEST_RETRY_PAUSE)
        failures = 0
        while self._is_holder():
            self._has_reports = False
            try:
                with self._calling() as calls:
                    turn = yield from calls.ask_one(Collector.take_turn)
            except (RemoteError, OSError) as error:
                problems = [str(error)]
            else:
                problems = turn.problems
                self._publish(turn)
            if problems and not self._is_closed:
                self._stats.fault("remote", f"in the bucket's collector: {'; '.join(problems)}")
                failures += 1
                if failures >= _STRIKES:
                    self._election.abstain(_ABSTAINING_SECONDS)
                # The retry is timed, because nothing tells this process that the server is back.
                yield Wait(seconds=backoff.take())
                continue
            backoff.reset()
            failures = 0
            if not turn.has_more_work:
                # The claims are polled, because the other writers cannot tell this process.
                pause = self._tasks.deadline(_BUSY_PAUSE if turn.has_seen_claims else _IDLE_PAUSE)
                yield from self._changed.until(self._is_turn_wanted, pause)

    def _is_turn_wanted(self) -> bool:
        return self._has_reports or not self._is_holder()

    def _publish(self, turn: Turn) -> None:
        if turn.evicted:
            self._stats.count("remote_collections")
        if self._is_holder():
            self._election.news.size = turn.size
            self._election.news.held = turn.held
            self._election.add_evicted(turn.evicted)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[Stub[Collector]]:
        """The collector, which is started if need be. One that has stalled or gone is ended."""
        if self._is_closed:
            raise RemoteError("the engine is shutting down", "gone")
        if self._process is None:
            url, size = self._terms
            arguments = url, self._runtime.name, str(size)
            self._process = self._runtime.start_process(collector.serve, *arguments)
        process = self._process
        self._users += 1
        try:
            yield Stub(Collector, [process])
        except RemoteError as error:
            if error.kind in ("gone", "stalled") and process is self._process:
                self._end_process()
            raise
        finally:
            self._release()

    def _release(self) -> None:
        self._users -= 1
        if not self._users:
            self._end_process()

    def _close(self) -> None:
        """Unlike the other methods, this runs without the lock."""
        self._is_closed = True
        self._end_process()

    def _end_process(self) -> None:
        process = self._process
        self._process = None
        if process:
            process.close()
