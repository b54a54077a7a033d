"""Following one or many engines, from plain code or from asyncio."""

import asyncio
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack
from operator import attrgetter
from typing import get_args

from ._connection import Connection
from ._curve import Curve
from ._key_file import KeyFile
from ._messages import FaultReason, Message
from ._sockets import Sockets

Endpoints = str | Iterable[str] | Mapping[str, str]

_TICK_S = 0.1  # How late a timer may be, such as the one for silence.
_DUE = attrgetter("due")


def named(endpoints: Endpoints) -> dict[str, str]:
    """Engines' names and endpoints. Without a mapping, an endpoint is its own name."""
    if not isinstance(endpoints, Mapping):
        endpoints = {e: e for e in ([endpoints] if isinstance(endpoints, str) else endpoints)}
    if not endpoints:
        raise ValueError("give at least one events endpoint")
    return dict(endpoints)


class _Base:
    """Everything in a subscriber but the waiting. The reader that holds the lock owns it."""

    def __init__(
        self, endpoints: Endpoints, silent_after_s: float | None, key_file: KeyFile | None
    ) -> None:
        self._closed = False
        self._unread: deque[Message] = deque()  # What iteration has fetched and not yet yielded.
        self._connections: dict[str, Connection] = {}
        self._busy: list[Connection] = []  # Those that had more to do after their last turn.
        self._tick_at = 0.0
        names = named(endpoints)
        self._sockets = Sockets(len(names), Curve.read(key_file, "key_file"))
        with ExitStack() as stack:
            try:
                for name, endpoint in names.items():
                    connection = Connection(self._sockets, name, endpoint, silent_after_s)
                    self._connections[name] = connection
                    stack.callback(connection.close)
            finally:
                # It closes first. A forked child shares it, and must not take sockets out of it.
                stack.callback(self._sockets.close)
            self._cleanup = stack.pop_all()
        # Left to the garbage collector, a monitor could close before its socket and block ZeroMQ.
        weakref.finalize(self, self._cleanup.close).atexit = False

    def counts(self) -> dict[str, int]:
        """How many notices there have been: `silent`, and each reason of the others."""
        names = "join", "restart", "gap", "silent", *get_args(FaultReason)
        counts = [connection.follower.counts for connection in self._connections.values()]
        return {name: sum(each[name] for each in counts) for name in names}

    def _advance(self, deadline: float) -> list[Message] | float:
        """Give engines a turn. Returns the result of the read, or else how long to wait."""
        messages = list(self._unread)
        self._unread.clear()
        if messages or self._closed:
            return messages
        now = time.monotonic()
        turns = self._turns(now)
        self._busy = []
        for connection in turns:
            if connection.step(now):
                self._busy.append(connection)
            messages += connection.follower.messages
            connection.follower.messages.clear()
        # Heartbeats yield nothing, so even a timeout of zero reads on a little to get past them.
        if messages or now >= deadline + (_TICK_S if self._busy else 0):
            return messages
        return 0 if self._busy else min(deadline, self._tick_at) - now

    def _turns(self, now: float) -> Iterable[Connection]:
        """The engines that have something to do, so that quiet ones add nothing to a read."""
        due = []
        if now >= self._tick_at:
            self._tick_at = now + _TICK_S
            due = sorted((c for c in self._connections.values() if c.due <= now), key=_DUE)
        news = [self._connections[name] for name in self._sockets.wait(0)]
        return dict.fromkeys(due + self._busy + news)


class Subscriber(_Base, Iterator[Message], AbstractContextManager["Subscriber"]):
    """Yields each engine's events in order and complete, whatever the network loses.

    `endpoints` is one address, several, or a mapping from names to addresses. An engine is silent
    after `silent_after_s`, by default three of its heartbeats. It has no thread of its own and
    works only while a caller reads, so a slow reader costs no memory. Raises OSError if the process
    may not open four file descriptors for each engine.

    `key_file` is a copy of the engines' `events_key_file`, and with it nothing unencrypted is
    accepted. Raises ValueError if no key can be read from it.
    """

    def __init__(
        self,
        endpoints: Endpoints,
        *,
        silent_after_s: float | None = None,
        key_file: KeyFile | None = None,
    ) -> None:
        super().__init__(endpoints, silent_after_s, key_file)
        self._lock = threading.Lock()

    def get_events(self, timeout: float | None = None) -> list[Message]:
        """Wait for the next messages. Empty after `timeout` seconds, or once closed."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            with self._lock:
                if isinstance(result := self._advance(deadline), list):
                    return result
                if result:
                    self._sockets.wait(result)

    def __next__(self) -> Message:
        if not self._unread:
            self._unread.extend(self.get_events())
        if not self._unread:
            raise StopIteration
        return self._unread.popleft()

    def close(self) -> None:
        """Another thread may call it, to end a reader's wait."""
        self._closed = True
        with self._lock:
            self._cleanup.close()

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSubscriber(
    _Base, AsyncIterator[Message], AbstractAsyncContextManager["AsyncSubscriber"]
):
    """`Subscriber` for one asyncio event loop. Cancelling a read loses nothing."""

    def __init__(
        self,
        endpoints: Endpoints,
        *,
        silent_after_s: float | None = None,
        key_file: KeyFile | None = None,
    ) -> None:
        super().__init__(endpoints, silent_after_s, key_file)
        self._lock = asyncio.Lock()

    async def get_events(self, timeout: float | None = None) -> list[Message]:
        """Wait for the next messages. Empty after `timeout` seconds, or once closed."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            await asyncio.sleep(0)  # A busy stream must not starve other tasks.
            async with self._lock:
                if isinstance(result := self._advance(deadline), list):
                    return result
                if result:
                    await _readable(self._sockets.fileno(), result)

    async def __anext__(self) -> Message:
        if not self._unread:
            self._unread.extend(await self.get_events())
        if not self._unread:
            raise StopAsyncIteration
        return self._unread.popleft()

    async def close(self) -> None:
        """Ends a reader's wait."""
        self._closed = True
        async with self._lock:
            self._cleanup.close()

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def _readable(descriptor: int, timeout: float) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    timer = loop.call_later(timeout, ready.set)
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        timer.cancel()
        loop.remove_reader(descriptor)
