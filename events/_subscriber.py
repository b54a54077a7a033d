"""Following one or many engines, from plain code or from asyncio."""

import asyncio
import math
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Self, get_args

import zmq

from ._endpoints import Socket, connect_address
from ._follower import Follower
from ._link import Link
from ._messages import Fault, FaultReason, Message, Recovering, Silent

Endpoints = str | Iterable[str] | Mapping[str, str]

_TICK_S = 0.1  # How late a timer may be, such as the one for silence.


def named(endpoints: Endpoints) -> dict[str, str]:
    """Engines' names and endpoints. Without a mapping, an endpoint is its own name."""
    if isinstance(endpoints, str):
        return {endpoints: endpoints}
    names = dict(endpoints) if isinstance(endpoints, Mapping) else {e: e for e in endpoints}
    if not names:
        raise ValueError("give at least one events endpoint")
    return names


class _Links:
    """All that the two subscribers share, which is everything but the waiting."""

    def __init__(self, owner: object, endpoints: Endpoints, silent_after_s: float | None) -> None:
        self.counts = Counter(
            dict.fromkeys(("join", "restart", "gap", "silent", *get_args(FaultReason)), 0)
        )
        self.messages: deque[Message] = deque()
        self.closed = False
        self._links = []
        now = time.monotonic()
        with ExitStack() as stack:
            for name, endpoint in named(endpoints).items():
                follower = Follower(name, self._emit, now, silent_after_s)
                self._links.append(Link(connect_address(endpoint), follower, now))
                stack.callback(self._links[-1].close)
            self._cleanup = stack.pop_all()
        # Left to the garbage collector, a monitor could close before its socket and block ZeroMQ.
        weakref.finalize(owner, self.close).atexit = False

    def advance(self, deadline: float) -> float | None:
        """Give each engine a turn. Returns how long to wait for more, or None to stop reading."""
        now = time.monotonic()
        if self.closed or self.messages:
            return None
        busy = sum(link.step(now) for link in self._links)
        # Heartbeats yield nothing, so even a timeout of zero reads on a little to get past them.
        if self.messages or now >= deadline + (_TICK_S if busy else 0):
            return None
        return 0 if busy else min(deadline - now, _TICK_S)

    def take(self) -> list[Message]:
        messages = list(self.messages)
        self.messages.clear()
        return messages

    def sockets(self) -> list[Socket]:
        return [sock for link in self._links for sock in link.sockets()]

    def close(self) -> None:
        self.closed = True
        self._cleanup.close()

    def _emit(self, message: Message) -> None:
        self.messages.append(message)
        if message.id is None:
            if isinstance(message.event, Fault | Recovering):
                self.counts[message.event.reason] += 1
            elif isinstance(message.event, Silent):
                self.counts["silent"] += 1


def _deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


class Subscriber:
    """Yields each engine's events in order and complete, whatever the network loses.

    `endpoints` is one address, several, or a mapping from names to addresses. An engine is silent
    after `silent_after_s`, by default three of its heartbeats. Work is done only while a caller
    reads, so a slow reader costs no memory.
    """

    def __init__(self, endpoints: Endpoints, *, silent_after_s: float | None = None) -> None:
        self._links = _Links(self, endpoints, silent_after_s)
        self._lock = threading.Lock()

    def get_events(self, timeout: float | None = None) -> list[Message]:
        """Wait for the next messages. Empty after `timeout` seconds, or once closed."""
        deadline = _deadline(timeout)
        while True:
            with self._lock:
                if (wait := self._links.advance(deadline)) is None:
                    return self._links.take()
                polled = [(sock, zmq.POLLIN) for sock in self._links.sockets()]
                zmq.zmq_poll(polled, math.ceil(wait * 1000))

    def __iter__(self) -> Iterator[Message]:
        return self

    def __next__(self) -> Message:
        if not self._links.messages:
            self._links.messages.extend(self.get_events())
        if not self._links.messages:
            raise StopIteration
        return self._links.messages.popleft()

    def counts(self) -> dict[str, int]:
        """How many notices there have been: `silent`, and each reason of the others."""
        return dict(self._links.counts)

    def close(self) -> None:
        """Another thread may call it, to end a reader's wait."""
        self._links.closed = True
        with self._lock:
            self._links.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSubscriber:
    """`Subscriber` for asyncio. Cancelling a read loses nothing."""

    def __init__(self, endpoints: Endpoints, *, silent_after_s: float | None = None) -> None:
        self._links = _Links(self, endpoints, silent_after_s)
        self._lock = asyncio.Lock()

    async def get_events(self, timeout: float | None = None) -> list[Message]:
        """Wait for the next messages. Empty after `timeout` seconds, or once closed."""
        deadline = _deadline(timeout)
        while True:
            await asyncio.sleep(0)  # A busy stream must not starve other tasks.
            async with self._lock:
                if (wait := self._links.advance(deadline)) is None:
                    return self._links.take()
                await _readable(self._links.sockets(), wait)

    def __aiter__(self) -> AsyncIterator[Message]:
        return self

    async def __anext__(self) -> Message:
        if not self._links.messages:
            self._links.messages.extend(await self.get_events())
        if not self._links.messages:
            raise StopAsyncIteration
        return self._links.messages.popleft()

    def counts(self) -> dict[str, int]:
        """How many notices there have been: `silent`, and each reason of the others."""
        return dict(self._links.counts)

    async def close(self) -> None:
        """Ends a reader's wait."""
        self._links.closed = True
        async with self._lock:
            self._links.close()

    async def __aenter__(self) -> Self:
        return self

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
