"""Following one or many engines, from plain code or from asyncio."""

import asyncio
import math
import threading
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager

from ._key_file import KeyFile
from ._messages import Message
from ._reader import Endpoints, Reader, Wait, endpoints_by_name


class Subscriber(Iterator[Message], AbstractContextManager["Subscriber"]):
    """Yields each engine's events in order and complete, whatever the network loses.

    `endpoints` is one address, several, or a mapping from names to addresses. An engine is silent
    after `silent_after_s`, by default three of its heartbeats. A subscriber has no thread of its
    own and works only while a caller reads, so a slow caller costs no memory. Raises OSError if the
    process may not open four file descriptors for each engine.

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
        self._reader = Reader(endpoints_by_name(endpoints), silent_after_s, key_file)
        self._lock = threading.Lock()

    def get_events(self, timeout: float | None = None) -> list[Message]:
        """Wait for the next messages. The list is empty after `timeout` seconds, or once closed."""
        deadline = _deadline(timeout)
        while True:
            with self._lock:
                result = self._reader.read(deadline)
                if not isinstance(result, Wait):
                    return result
                if result.seconds > 0:
                    self._reader.sockets.wait(result.seconds)

    def counts(self) -> dict[str, int]:
        """How often engines went `silent`, and how often each reason of a notice occurred."""
        return self._reader.counts()

    def close(self) -> None:
        """Close the sockets. Another thread may call this to end a wait for messages."""
        self._reader.is_closing = True
        with self._lock:
            self._reader.close()

    def __next__(self) -> Message:
        unread = self._reader.unread
        if not unread:
            unread.extend(self.get_events())
        if not unread:
            raise StopIteration
        return unread.popleft()

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSubscriber(AsyncIterator[Message], AbstractAsyncContextManager["AsyncSubscriber"]):
    """`Subscriber` for one asyncio event loop. Cancelling a read loses nothing."""

    def __init__(
        self,
        endpoints: Endpoints,
        *,
        silent_after_s: float | None = None,
        key_file: KeyFile | None = None,
    ) -> None:
        self._reader = Reader(endpoints_by_name(endpoints), silent_after_s, key_file)
        self._lock = asyncio.Lock()

    async def get_events(self, timeout: float | None = None) -> list[Message]:
        """Wait for the next messages. The list is empty after `timeout` seconds, or once closed."""
        deadline = _deadline(timeout)
        while True:
            await asyncio.sleep(0)  # A busy stream must not starve other tasks.
            async with self._lock:
                result = self._reader.read(deadline)
                if not isinstance(result, Wait):
                    return result
                if result.seconds > 0:
                    await _wait_until_readable(self._reader.sockets.fileno(), result.seconds)

    def counts(self) -> dict[str, int]:
        """How often engines went `silent`, and how often each reason of a notice occurred."""
        return self._reader.counts()

    async def close(self) -> None:
        """Close the sockets. Another task may call this to end a wait for messages."""
        self._reader.is_closing = True
        async with self._lock:
            self._reader.close()

    async def __anext__(self) -> Message:
        unread = self._reader.unread
        if not unread:
            unread.extend(await self.get_events())
        if not unread:
            raise StopAsyncIteration
        return unread.popleft()

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class ChangingSubscriber(AsyncSubscriber):
    """An `AsyncSubscriber` whose engines come and go. It can have none."""

    def __init__(
        self, by_name: Mapping[str, str], silent_after_s: float | None, key_file: KeyFile | None
    ) -> None:
        self._reader = Reader(by_name, silent_after_s, key_file)
        self._lock = asyncio.Lock()
        # These need no lock, since a read lets other tasks run only while it waits.
        self.add = self._reader.add
        self.remove = self._reader.remove


def _deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


async def _wait_until_readable(descriptor: int, timeout: float) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    timer = loop.call_later(timeout, ready.set)
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        timer.cancel()
        loop.remove_reader(descriptor)
