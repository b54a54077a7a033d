"""Background work in the scheduler's process, which goes on whether or not the engine steps.

A task is a generator. It holds the manager's lock while it runs, and yields when it has to wait.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, TypeVar
from weakref import WeakSet

import msgspec

from .retries import Backoff
from .rpc import Connection, RemoteError
from .runtime import Runtime
from .stats import Stats
from .waiting import Condition, Deadline, Task, Wait

T = TypeVar("T")

# The loop always sleeps a little, or a long job would take the lock again before the engine could.
_SHORTEST_SLEEP = 0.0005
_LONGEST_SLEEP = 5.0
_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 60.0


def ask(
    connections: Iterable[Connection], method: str, *args: Any, seconds: float, returns: Any = Any
) -> Task[list[Any]]:
    """Make one call on each connection, and give the results. Raises `RemoteError`."""
    calls = [connection.call(method, *args) for connection in connections]
    return (yield from replies(calls, method, seconds, returns))


def replies(
    calls: Sequence[Future[Any]], method: str, seconds: float, returns: Any = Any
) -> Task[list[Any]]:
    """The results of calls that have been made. Raises `RemoteError`."""
    if calls:
        yield Wait(calls, seconds)
    if not all(call.done() for call in calls):
        raise RemoteError(f"{method} has not returned in {seconds:g} s", "stalled")
    return [msgspec.convert(call.result(), returns) for call in calls]


def in_steps(work: Iterable[None]) -> Task[None]:
    """Let go of the lock each time that the work yields."""
    for _ in work:
        yield Wait(seconds=0)


class TaskLoop:
    """Runs the manager's tasks, on a thread of its own in the scheduler's process."""

    def __init__(self, runtime: Runtime, lock: AbstractContextManager[Any], stats: Stats) -> None:
        self.now = runtime.now
        # It is notified after every turn of the loop, and when a client has changed the ledger.
        self.changed = Condition()
        self._lock = lock
        self._stats = stats
        self._waiting: dict[Task[None], tuple[Sequence[Future[Any]], float]] = {}
        self._watched: WeakSet[Future[Any]] = WeakSet()
        self.wake = runtime.repeat("tasks", self._tick)

    def deadline(self, seconds: float) -> Deadline:
        return Deadline.after(self.now, seconds)

    def start(self, task: Task[None]) -> None:
        """Run a task up to its first wait. The caller holds the lock."""
        self._advance(task)
        if task in self._waiting:
            _, due = self._waiting[task]
            if due < math.inf:
                self.wake()

    def keep_running(self, make: Callable[[], Task[None]]) -> None:
        """Start a long-lived task, and a new one after a pause each time that it raises."""

        def run() -> Task[None]:
            backoff = Backoff(_FIRST_PAUSE, _LONGEST_PAUSE)
            while True:
                task = make()
                try:
                    return (yield from task)
                except Exception as error:
                    self._failed(task, error)
                yield Wait(seconds=backoff.take())

        self.start(run())

    def submit(self, task: Task[T]) -> Future[T]:
        """Start a task from any thread. The future gets its result or its error."""
        outcome: Future[T] = Future()

        def run() -> Task[None]:
            try:
                outcome.set_result((yield from task))
            except Exception as error:
                outcome.set_exception(error)

        with self._lock:
            self.start(run())
        return outcome

    def gather(self, tasks: Iterable[Task[T]]) -> Task[list[T]]:
        """Run tasks side by side. If one raises, so does this, once all have ended."""
        outcomes = [self.submit(task) for task in tasks]
        if outcomes:
            yield Wait(outcomes)
        return [outcome.result() for outcome in outcomes]

    def _tick(self) -> float:
        with self._lock:
            now = self.now()
            for task, (futures, due) in list(self._waiting.items()):
                if now >= due or (futures and all(future.done() for future in futures)):
                    del self._waiting[task]
                    self._advance(task)
            self.changed.notify()
            soonest = min((due for _, due in self._waiting.values()), default=math.inf)
        return min(max(soonest - self.now(), _SHORTEST_SLEEP), _LONGEST_SLEEP)

    def _advance(self, task: Task[None]) -> None:
        try:
            wait = next(task)
        except StopIteration:
            return
        except Exception as error:
            # Background work may cost hits, but it must not end the engine or the other tasks.
            self._failed(task, error)
            return
        self._waiting[task] = (wait.futures, self.now() + wait.seconds)
        for future in wait.futures:
            # A future that is waited for again and again must not pile up callbacks.
            if future.done() or future not in self._watched:
                self._watched.add(future)
                future.add_done_callback(lambda _: self.wake())

    def _failed(self, task: Task[None], error: Exception) -> None:
        name = getattr(task, "__qualname__", "")
        self._stats.fault("internal", f"the background task {name} failed: {error!r}")
