"""Following one or many engines, from plain code or from asyncio."""

import asyncio
import math
import threading
import time
import weakref
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack
from typing import get_args

import zmq

from ._connection import Connection
from ._endpoints import Socket
from ._messages import FaultReason, Message

Endpoints = str | Iterable[str] | Mapping[str, str]

_TICK_S = 0.1  # How late a timer may be, such as the one for silence.


def named(endpoints: Endpoints) -> dict[str, str]:
    """Engines' names and endpoints. Without a mapping, an endpoint is its own name."""
    if not isinstance(endpoints, Mapping):
        endpoints = {e: e for e in ([endpoints] if isinstance(endpoints, str) else endpoints)}
    if not endpoints:
        raise ValueError("give at least one events endpoint")
    return dict(endpoints)


class _Base:
    """Everything in a subscriber but the waiting. The reader that holds the lock owns it."""

    def __init__(self, endpoints: Endpoints, silent_after_s: float | None) -> None:
        self._closed = False
        self._unread: deque[Message] = deque()  # What iteration has fetched and not yet yielded.
        self._connections: list[Connection] = []
        with ExitStack() as stack:
            for name, endpoint in named(endpoints).items():
                self._connections.append(Connection(name, endpoint, silent_after_s))
                stack.callback(self._connections[-1].close)
            self._cleanup = stack.pop_all()
        # Left to the garbage collector, a monitor could close before its socket and block ZeroMQ.
        weakref.finalize(self, self._cleanup.close).atexit = False

    def counts(self) -> dict[str, int]:
        """How many notices there have been: `silent`, and each reason of the others."""
        names = "join", "restart", "gap", "silent", *get_args(FaultReason)
        return {name: sum(c.follower.counts[name] for c in self._connections) for name in names}

    def _advance(self, deadline: float) -> list[Message] | float:
        """Give each engine a turn. Returns the result of the read, or else how long to wait."""
        messages = list(self._unread)
        self._unread.clear()
        if messages or self._closed:
            return messages
        now, busy = time.monotonic(), False
        for connection in self._connections:
            busy |= connection.step(now)
            messages += connection.follower.messages
            connection.follower.messages.clear()
        # Heartbeats yield nothing, so even a timeout of zero reads on a little to get past them.
        if messages or now >= deadline + (_TICK_S if busy else 0):
            return messages
        return 0 if busy else min(deadline - now, _TICK_S)

    def _sockets(self) -> list[Socket]:
        return [sock for connection in self._connections for sock in connection.sockets()]


class Subscriber(_Base, Iterator[Message], AbstractContextManager["Subscriber"]):
    """Yields each engine's events in order and complete, whatever the network loses.

    `endpoints` is one address, several, or a mapping from names to addresses. An engine is silent
    after `silent_after_s`, by default three of its heartbeats. It has no thread of its own and
    works only while a caller reads, so a slow reader costs no memory.
    """

    def __init__(self, endpoints: Endpoints, *, silent_after_s: float | None = None) -> None:
        super().__init__(endpoints, silent_after_s)
        self._lock = threading.Lock()

    def get_events(self, timeout: float | None = None) -> list[Message]:
        """Wait for the next messages. Empty after `timeout` seconds, or once closed."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            with self._lock:
                if isinstance(result := self._advance(deadline), list):
                    return result
                polled = [(sock, zmq.POLLIN) for sock in self._sockets()]
                zmq.zmq_poll(polled, math.ceil(result * 1000))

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

    def __init__(self, endpoints: Endpoints, *, silent_after_s: float | None = None) -> None:
        super().__init__(endpoints, silent_after_s)
        self._lock = asyncio.Lock()

    async def get_events(self, timeout: float | None = None) -> list[Message]:
        """Wait for the next messages. Empty after `timeout` seconds, or once closed."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            await asyncio.sleep(0)  # A busy stream must not starve other tasks.
            async with self._lock:
                if isinstance(result := self._advance(deadline), list):
                    return result
                await _readable(self._sockets(), result)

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


async def _readable(sockets: list[Socket], timeout: float) -> None:
    # A ZeroMQ descriptor signals only changes, so what is already there must be asked for first.
    if zmq.zmq_poll([(sock, zmq.POLLIN) for sock in sockets], 0):
        return
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    timer = loop.call_later(timeout, ready.set)
    descriptors = [sock.fileno() for sock in sockets]
    for descriptor in descriptors:
        loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        timer.cancel()
        for descriptor in descriptors:
            loop.remove_reader(descriptor)
