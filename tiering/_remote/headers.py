"""Reads many objects' headers at once, without blocking its caller."""

import asyncio
import atexit
import concurrent.futures
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, Protocol

from .._runtime.rpc import start_thread
from .._runtime.runtime import Runtime
from .._runtime.waiting import Deadline
from .bucket import Bucket
from .errors import BucketError
from .format import HEADER_BYTES
from .server_store import ServerStore

NO_ANSWER = "the server did not answer in time"
_MOST_THREADS = 32
_CLOSE_SECONDS = 5.0


class RawHeader(NamedTuple):
    content: memoryview | None  # None if there is no such object.
    seconds: float  # How long the request took.


class HeaderReader(Protocol):
    def read(self, path: str, deadline: Deadline) -> Future[RawHeader]:
        """Requests start in order. One whose deadline has passed by then fails unsent."""


def open_header_reader(runtime: Runtime, bucket: Bucket, most: int) -> HeaderReader:
    """A reader that has at most this many requests under way."""
    if isinstance(bucket.store, ServerStore):
        return _OnEventLoop(runtime, bucket.store, most)
    return _OnThreads(runtime, bucket, min(most, _MOST_THREADS))


class _OnThreads:
    """A filesystem has only blocking calls."""

    def __init__(self, runtime: Runtime, bucket: Bucket, threads: int) -> None:
        self._pool = runtime.thread_pool("lookup", threads)
        self._bucket = bucket
        self._now = runtime.now

    def read(self, path: str, deadline: Deadline) -> Future[RawHeader]:
        return self._pool.submit(partial(self._read, path, deadline))

    def _read(self, path: str, deadline: Deadline) -> RawHeader:
        began = _begin(self._now, deadline)
        return RawHeader(self._bucket.read(path, 0, HEADER_BYTES), self._now() - began)


class _OnEventLoop:
    """obstore's async calls, on one thread."""

    def __init__(self, runtime: Runtime, store: ServerStore, most: int) -> None:
        self._store = store
        self._now = runtime.now
        self._turns = asyncio.Semaphore(most)
        self._loop = asyncio.new_event_loop()
        self._is_closed = False
        start_thread("lookup", self._run)
        runtime.on_close(self._close)
        # An answer that reaches an interpreter which is shutting down can abort the process.
        atexit.register(self._finish)

    def read(self, path: str, deadline: Deadline) -> Future[RawHeader]:
        if self._is_closed:
            return Future()
        return asyncio.run_coroutine_threadsafe(self._read(path, deadline), self._loop)

    async def _read(self, path: str, deadline: Deadline) -> RawHeader:
        async with self._turns:
            if self._is_closed:
                raise BucketError(NO_ANSWER)
            began = _begin(self._now, deadline)
            content = await self._store.read_async(path, HEADER_BYTES)
            return RawHeader(content, self._now() - began)

    def _run(self) -> None:
        try:
            self._loop.run_forever()
        finally:
            atexit.unregister(self._finish)
            self._loop.close()

    def _close(self) -> None:
        """The loop ends once the requests under way have. Nothing waits for that."""
        if not self._is_closed:
            self._is_closed = True
            self._ended = asyncio.run_coroutine_threadsafe(self._await_reads(), self._loop)
            self._ended.add_done_callback(
                lambda _: self._loop.call_soon_threadsafe(self._loop.stop)
            )

    def _finish(self) -> None:
        self._close()
        concurrent.futures.wait([self._ended], _CLOSE_SECONDS)

    async def _await_reads(self) -> None:
        if reads := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(reads)


def _begin(now: Callable[[], float], deadline: Deadline) -> float:
    if deadline.has_passed:  # It has waited so long for its turn that nobody wants the answer.
        raise BucketError(NO_ANSWER)
    return now()
