"""A pool whose threads start when there is work for them, and end when there has been none."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

from .rpc import start_thread

T = TypeVar("T")

IDLE_SECONDS = 10.0


class _Job(NamedTuple):
    work: Callable[[], Any]
    outcome: Future[Any]

    def run(self) -> None:
        try:
            result = self.work()
        except Exception as error:
            self.outcome.set_exception(error)
        else:
            self.outcome.set_result(result)


class ThreadPool:
    """A thread pool that, unlike the standard one, lets the process end while I/O is stuck.

    Work starts in order. A pool keeps its last thread, so that the work that a step submits finds
    one running, and a pool of one always runs on the same thread.
    """

    def __init__(self, name: str, most: int) -> None:
        self._name = name
        self._most = most
        self._jobs: deque[_Job] = deque()
        self._arrived = threading.Condition(threading.Lock())
        self._threads = 0
        self._idle = 0
        self._is_closed = False

    def submit(self, work: Callable[[], T]) -> Future[T]:
        """Queue the work. After `close` it is dropped, and its future is never done."""
        job = _Job(work, Future())
        with self._arrived:
            if self._is_closed:
                return job.outcome
            if len(self._jobs) >= self._idle and self._threads < self._most:
                self._add_thread()
            self._jobs.append(job)
            self._arrived.notify()
        return job.outcome

    def close(self) -> None:
        """The threads end once they have done the work that was submitted before."""
        with self._arrived:
            self._is_closed = True
            self._arrived.notify_all()

    def _add_thread(self) -> None:
        try:
            start_thread(self._name, self._run)
        except RuntimeError:  # The process is at its limit. The running threads will do the work.
            if not self._threads:
                raise
        else:
            self._threads += 1

    def _run(self) -> None:
        while job := self._next_job():
            job.run()
            del job  # An idle thread must not keep the job's buffers alive.

    def _next_job(self) -> _Job | None:
        """Wait for the next job. Returns None when this thread is to end."""
        with self._arrived:
            self._idle += 1
            while not self._jobs and not self._is_closed:
                is_last = self._threads == 1
                was_woken = self._arrived.wait(None if is_last else IDLE_SECONDS)
                if not was_woken and self._threads > 1:
                    break
            self._idle -= 1
            if self._jobs:
                return self._jobs.popleft()
            self._threads -= 1
            return None
