"""Hands out engines, by what they hold and how busy they are."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ._chains import Media
from ._index import PrefixIndex
from ._key_file import KeyFile
from ._messages import KEY_REASONS, Fault, Message, Recovering, Silent, Synced
from ._reader import Endpoints, endpoints_by_name
from ._scoring import Match, choose, score
from ._subscriber import AsyncSubscriber

logger = logging.getLogger(__name__)


class PoolClosedError(RuntimeError):
    """The pool was closed before the caller got a slot."""


class Lease(NamedTuple):
    """One slot on `engine`, and what that engine held of the prompt when it was chosen."""

    engine: str
    match: Match


@dataclass(slots=True)
class _Engine:
    """The slots of one engine. Only the pool's event loop uses it."""

    limit: int
    in_flight: int = 0
    alive: bool = False
    key_fault: Fault | None = None


class _Waiter(NamedTuple):
    lease: asyncio.Future[Lease]
    prompt_tokens: int
    match: Callable[[], dict[str, Match]]


class EnginePool(AbstractAsyncContextManager["EnginePool"]):
    """Follows engines' streams, and lends each engine to at most `limit` callers at once.

    `endpoints` and `key_file` are as for `Subscriber`. `limit` is one number, or one for each
    engine's name. The pool belongs to the event loop in which it is made.
    """

    def __init__(
        self,
        endpoints: Endpoints,
        *,
        limit: int | Mapping[str, int] = 32,
        silent_after_s: float | None = None,
        key_file: KeyFile | None = None,
    ) -> None:
        names = endpoints_by_name(endpoints)
        limits = limit if isinstance(limit, Mapping) else dict.fromkeys(names, limit)
        if limits.keys() != names.keys() or min(limits.values()) < 1:
            raise ValueError(f"limit must be at least 1 for each of {list(names)}, not {limit}")
        loop = asyncio.get_running_loop()
        self.index = PrefixIndex()
        self._engines = {name: _Engine(limits[name]) for name in names}  # Longest unused first.
        self._waiters: deque[_Waiter] = deque()
        self._closed = False
        self._released = asyncio.Event()
        self._subscriber = AsyncSubscriber(names, silent_after_s=silent_after_s, key_file=key_file)
        self._reader = loop.create_task(self._follow())

    @asynccontextmanager
    async def acquire(
        self,
        tokens: Sequence[int],
        *,
        adapter: str | None = None,
        salt: str | None = None,
        media: Iterable[Media] = (),
    ) -> AsyncIterator[Lease]:
        """Hold a slot on the best engine for this prompt.

        Callers wait, first come first served, while every engine is full or silent; bound that
        with `asyncio.timeout`. Raises `PoolClosedError` once the pool is closed.
        """
        if self._closed:
            raise PoolClosedError("the engine pool is closed")
        match = partial(self.index.match, tokens, adapter=adapter, salt=salt, media=media)
        waiter = _Waiter(asyncio.get_running_loop().create_future(), len(tokens), match)
        self._waiters.append(waiter)
        try:
            self._dispatch()
            yield await waiter.lease
        finally:
            # A task can be cancelled after it was given a slot, and before it has run again.
            waiter.lease.cancel()
            if waiter.lease.cancelled():
                with suppress(ValueError):
                    self._waiters.remove(waiter)
            elif waiter.lease.exception() is None:
                self._engines[waiter.lease.result().engine].in_flight -= 1
                self._released.set()
                self._dispatch()

    def in_flight(self) -> dict[str, int]:
        """Slots in use on each engine that is not silent."""
        return {name: engine.in_flight for name, engine in self._engines.items() if engine.alive}

    def key_faults(self) -> dict[str, Fault]:
        """The engines that get no requests because of a key, each until it is heard again."""
        return {name: each.key_fault for name, each in self._engines.items() if each.key_fault}

    async def close(self) -> None:
        """Refuse new callers, fail the waiting ones, and wait for those that hold a slot."""
        self._refuse()
        self._reader.cancel()
        await asyncio.wait([self._reader])
        await self._subscriber.close()
        while any(engine.in_flight for engine in self._engines.values()):
            self._released.clear()
            await self._released.wait()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _refuse(self) -> None:
        self._closed = True
        while self._waiters:
            if not (lease := self._waiters.popleft().lease).done():
                lease.set_exception(PoolClosedError("the engine pool is closed"))

    async def _follow(self) -> None:
        faults = Counter[str]()
        try:
            while messages := await self._subscriber.get_events():
                for message in messages:
                    self._note(message, faults)
                self._dispatch()
        except Exception:
            logger.exception("The engine pool is closing, as it can no longer follow its engines")
            self._refuse()

    def _note(self, message: Message, faults: Counter[str]) -> None:
        self.index.apply(message)
        event = message.event
        engine = self._engines[message.engine]
        if isinstance(event, Recovering | Synced):
            engine.alive = True
            engine.key_fault = None
        elif isinstance(event, Silent):
            engine.alive = False
            logger.warning("Engine %s is silent, and gets no requests", message.engine)
        elif isinstance(event, Fault) and event.reason in KEY_REASONS:
            if event != engine.key_fault:
                logger.error("Engine %s gets no requests: %s", message.engine, event.detail)
            engine.alive = False
            engine.key_fault = event
        elif isinstance(event, Fault):
            faults[event.reason] += 1
            if faults[event.reason].bit_count() == 1:
                logger.warning("Events of engine %s: %s", message.engine, event.detail)

    def _dispatch(self) -> None:
        while self._waiters:
            free = [name for name, e in self._engines.items() if e.alive and e.in_flight < e.limit]
            if not free:
                return
            waiter = self._waiters.popleft()
            if waiter.lease.done():
                continue
            try:
                waiter.lease.set_result(self._lend(waiter, free))
            except Exception as error:  # A bad prompt fails its caller, not whoever freed the slot.
                waiter.lease.set_exception(error)

    def _lend(self, waiter: _Waiter, free: list[str]) -> Lease:
        matches = waiter.match()
        leases = [Lease(name, matches.get(name, Match())) for name in free]
        loads = {name: engine.in_flight / engine.limit for name, engine in self._engines.items()}
        scores = [score(match, waiter.prompt_tokens, loads[name]) for name, match in leases]
        lease = leases[choose(scores)]
        engine = self._engines[lease.engine] = self._engines.pop(lease.engine)
        engine.in_flight += 1
        return lease
