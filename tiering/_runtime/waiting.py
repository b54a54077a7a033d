"""The ways in which a task waits: for futures, a deadline, a condition or a semaphore.

Conditions and semaphores are used only with the manager's lock held.
"""

import math
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

_REPLY_SECONDS = 5.0


class Wait(NamedTuple):
    """Wait until all the futures are done or the time is up. With no futures, it is a sleep."""

    futures: Sequence[Future[Any]] = ()
    seconds: float = math.inf


Task = Generator[Wait, None, T]


class Deadline(NamedTuple):
    """The time by which a piece of work must end. Every part of the work is given the same one."""

    now: Callable[[], float]
    at: float

    @staticmethod
    def after(now: Callable[[], float], seconds: float) -> "Deadline":
        return Deadline(now, now() + seconds)

    @property
    def seconds_left(self) -> float:
        return max(self.at - self.now(), 0.0)

    @property
    def has_passed(self) -> bool:
        return self.now() >= self.at

    def within(self, seconds: float) -> "Deadline":
        """This deadline, or an earlier one if it is more than `seconds` away."""
        return Deadline(self.now, min(self.at, self.now() + seconds))


NEVER = Deadline(lambda: 0.0, math.inf)


def with_reply(seconds: float) -> float:
    """How long to wait for another thread or process that was given `seconds` for its work.

    The caller waits longer than that, so that it hears what was done when the time ran out.
    """
    return seconds + _REPLY_SECONDS


class Condition:
    """A change of state that tasks can wait for. Notifying is very cheap if no task waits."""

    def __init__(self) -> None:
        self._next: Future[None] | None = None
        self._tests: dict[Future[None], Callable[[], object]] = {}
        self._listeners: list[Callable[[], None]] = []

    def listen(self, listener: Callable[[], None]) -> None:
        """Call the listener at every `notify` from now on. It must be quick."""
        self._listeners.append(listener)

    def wait(self, seconds: float = math.inf) -> Wait:
        """Wait for the next `notify`."""
        if self._next is None:
            self._next = Future()
        return Wait((self._next,), seconds)

    def until(self, is_true: Callable[[], object], deadline: Deadline = NEVER) -> Task[bool]:
        """Wait until the test passes, and give False if the deadline comes first.

        The test runs at every `notify`, on the notifier's thread, so it must be quick.
        """
        while not is_true():
            if deadline.has_passed:
                return False
            passed: Future[None] = Future()
            self._tests[passed] = is_true
            try:
                yield Wait((passed,), deadline.seconds_left)
            finally:
                self._tests.pop(passed, None)
        return True

    def notify(self) -> None:
        for listener in self._listeners:
            listener()
        waiters = self._next
        if waiters is not None:
            self._next = None
            waiters.set_result(None)
        self.retest()

    def retest(self) -> None:
        """Wake only the tasks that wait in `until`, and whose test now passes."""
        if self._tests:
            for passed, is_true in list(self._tests.items()):
                if _passes(is_true):
                    self._tests.pop(passed, None)
                    passed.set_result(None)


def _passes(is_true: Callable[[], object]) -> bool:
    try:
        return bool(is_true())
    except Exception:  # The waiter runs the test again, so the error is raised in its own task.
        return True


class Semaphore:
    """Lets a number of tasks in at once, in the order in which they came."""

    def __init__(self, count: int = 1) -> None:
        self._free = count
        self._line: deque[Future[None]] = deque()

    def acquire(self, deadline: Deadline = NEVER) -> Task[bool]:
        """Wait for a turn, which the caller must `release`. False if the deadline came first."""
        if self._free:
            self._free -= 1
            return True
        turn: Future[None] = Future()
        self._line.append(turn)
        yield Wait((turn,), deadline.seconds_left)
        if not turn.done():
            self._line.remove(turn)
        return turn.done()

    def release(self) -> None:
        if self._line:
            self._line.popleft().set_result(None)
        else:
            self._free += 1
