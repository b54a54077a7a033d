"""Background work in the scheduler's process, which goes on whether or not the engine steps.

A task is a generator. It holds the manager's lock while it runs, and yields when it has to wait.
"""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import msgspec

from .rpc import Connection, RemoteError
from .runtime import Runtime
from .stats import Stats

T = TypeVar("T")
_LONGEST_SLEEP = 5.0
_FIRST_PAUSE = 1.0
_LONGEST_PAUSE = 60.0


class Wait(NamedTuple):
    """Wait until all the futures are done or the time is up. With no futures, it is a sleep."""

    futures: Sequence[Future[Any]] = ()
    seconds: float = math.inf


Task = Generator[Wait, None, T]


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


class Signal:
    """Wakes a task that waits for work. Ringing costs next to nothing while the task is busy."""

    def __init__(self) -> None:
        self._waiter: Future[None] | None = None

    def wait(self, seconds: float = math.inf) -> Wait:
        self._waiter = Future()
        return Wait((self._waiter,), seconds)

    def ring(self) -> None:
        if waiter := self._waiter:
            self._waiter = None
            waiter.set_result(None)


class TaskLoop:
    """Runs the manager's tasks, on a thread of its own in the scheduler's process."""

    def __init__(self, runtime: Runtime, lock: AbstractContextManager[Any], stats: Stats) -> None:
        self._runtime = runtime
        self._stats = stats
        self._lock = lock
        self.after_work: list[Callable[[], None]] = []
        self._waiting: dict[Task[None], tuple[Sequence[Future[Any]], float]] = {}
        self.wake = runtime.repeat("tasks", self._tick)

    def start(self, task: Task[None]) -> None:
        """Run a task up to its first wait. The caller holds the lock."""
        self._advance(task)
        if task in self._waiting and self._waiting[task][1] < math.inf:
            self.wake()

    def keep_running(self, make: Callable[[], Task[None]]) -> None:
        """Start a long-lived task, and a new one after a pause each time that it raises."""

        def run() -> Task[None]:
            pause = _FIRST_PAUSE
            while True:
                task = make()
                try:
                    return (yield from task)
                except Exception as error:
                    self._failed(task, error)
                yield Wait(seconds=pause)
                pause = min(2 * pause, _LONGEST_PAUSE)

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

    def notify(self) -> None:
        """Tell the readers of the ledger that it may have changed."""
        for notify in self.after_work:
            notify()

    def _tick(self) -> float:
        with self._lock:
            now = self._runtime.now()
            for task, (futures, deadline) in list(self._waiting.items()):
                if now >= deadline or (futures and all(future.done() for future in futures)):
                    del self._waiting[task]
                    self._advance(task)
            self.notify()
            soonest = min((deadline for _, deadline in self._waiting.values()), default=math.inf)
        # Never zero, or a long job would take the lock again before the scheduler could.
        return min(max(soonest - self._runtime.now(), 0.0005), _LONGEST_SLEEP)

    def _advance(self, task: Task[None]) -> None:
        try:
            wait = next(task)
        except StopIteration:
            return
        except Exception as error:
            # Background work may cost hits, but it must not end the engine or the other tasks.
            self._failed(task, error)
            return
        self._waiting[task] = (wait.futures, self._runtime.now() + wait.seconds)
        for future in wait.futures:
            future.add_done_callback(lambda _: self.wake())

    def _failed(self, task: Task[None], error: Exception) -> None:
        name = getattr(task, "__qualname__", "")
        self._stats.fault("internal", f"the background task {name} failed: {error!r}")
