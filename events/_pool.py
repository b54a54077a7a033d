"""Hands out engines, by what they hold and how busy they are."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from ._index import PrefixIndex
from ._key_file import KeyFile
from ._messages import KEY_REASONS, Fault, Message, Recovering, Silent, Stopping, Synced
from ._prompt import Media
from ._reader import Endpoints, endpoints_by_name
from ._scoring import Match, choose, score
from ._subscriber import ChangingSubscriber

logger = logging.getLogger(__name__)

_CLOSED = "the engine pool is closed"
_LIMIT = 32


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
    is_alive: bool = False
    is_stopping: bool = False
    key_fault: Fault | None = None
    pause: asyncio.TimerHandle | None = None  # It ends the pause after a failure.

    def takes_requests(self) -> bool:
        return self.is_alive and not self.is_stopping and not self.pause

    def has_free_slot(self) -> bool:
        return self.takes_requests() and self.in_flight < self.limit

    def load(self) -> float:
        return self.in_flight / self.limit


@dataclass(slots=True, eq=False)
class _Waiter:
    """A caller of `acquire`. Its prompt is matched only when a slot is free."""

    lease: asyncio.Future[Lease]
    prompt_tokens: int
    match: Callable[[], dict[str, Match]]
    exclude: Collection[str]
    engine: _Engine | None = None  # The one that it has a slot on, which may have been removed.


class EnginePool(AbstractAsyncContextManager["EnginePool"]):
    """Follows engines' streams, and lends each engine to at most `limit` callers at once.

    `endpoints` and `key_file` are as for `Subscriber`. `limit` is one number, or one for each
    engine's name. With `{}` it starts empty. The pool belongs to the event loop in which it is
    made.
    """

    def __init__(
        self,
        endpoints: Endpoints,
        *,
        limit: int | Mapping[str, int] = _LIMIT,
        silent_after_s: float | None = None,
        key_file: KeyFile | None = None,
    ) -> None:
        by_name = endpoints_by_name(endpoints) if endpoints != {} else {}
        limits = limit if isinstance(limit, Mapping) else dict.fromkeys(by_name, limit)
        if limits.keys() != by_name.keys() or min(limits.values(), default=1) < 1:
            raise ValueError(f"limit must be at least 1 for each of {list(by_name)}, not {limit}")
        loop = asyncio.get_running_loop()
        self.index = PrefixIndex()
        # The engines are kept in the order of their last lease, the oldest first.
        self._engines = {name: _Engine(limits[name]) for name in by_name}
        self._waiters: deque[_Waiter] = deque()
        self._usual_limit = _LIMIT if isinstance(limit, Mapping) else limit
        self._leases = 0
        self._is_closed = False
        self._slot_released = asyncio.Event()
        self._fault_counts: Counter[str] = Counter()
        self._subscriber = ChangingSubscriber(by_name, silent_after_s, key_file)
        self._follow_task = loop.create_task(self._follow())

    @asynccontextmanager
    async def acquire(
        self,
        tokens: Sequence[int],
        *,
        adapter: str | None = None,
        salt: str | None = None,
        media: Iterable[Media] = (),
        exclude: Collection[str] = (),
    ) -> AsyncIterator[Lease]:
        """Hold a slot on the best engine for this prompt, apart from those named in `exclude`.

        Callers wait, first come first served, while every engine is full or silent; bound that
        with `asyncio.timeout`. Raises `PoolClosedError` once the pool is closed.
        """
        if self._is_closed:
            raise PoolClosedError(_CLOSED)
        match = partial(self.index.match, tokens, adapter=adapter, salt=salt, media=media)
        waiter = _Waiter(asyncio.get_running_loop().create_future(), len(tokens), match, exclude)
        self._waiters.append(waiter)
        try:
            self._dispatch()
            yield await waiter.lease
        finally:
            self._leave(waiter)

    def add(self, name: str, endpoint: str, *, limit: int | None = None) -> None:
        """Follow another engine. It gets requests once it has been heard."""
        limit = self._usual_limit if limit is None else limit
        if self._is_closed:
            raise PoolClosedError(_CLOSED)
        if name in self._engines:
            raise ValueError(f"the pool already has an engine named {name!r}")
        if limit < 1:
            raise ValueError(f"limit must be at least 1, not {limit}")
        self._subscriber.add(name, endpoint)
        self._engines[name] = _Engine(limit)

    def remove(self, name: str) -> None:
        """Forget an engine. The requests that it has go on. Raises `KeyError` if it is unknown."""
        if self._is_closed:
            raise PoolClosedError(_CLOSED)
        del self._engines[name]
        self._subscriber.remove(name)
        self.index.forget(name)

    def mark_failed(self, name: str, seconds: float = 5.0) -> None:
        """Give an engine no requests for a while. Its stream can outlive its server."""
        engine = self._engines.get(name)
        if engine is None:  # It has been removed since the caller's request began.
            return
        if engine.pause:
            engine.pause.cancel()
        engine.pause = asyncio.get_running_loop().call_later(seconds, self._end_pause, engine)

    def in_flight(self) -> dict[str, int]:
        """The slots in use on each engine that can get requests."""
        engines = self._engines.items()
        return {name: each.in_flight for name, each in engines if each.takes_requests()}

    def key_faults(self) -> dict[str, Fault]:
        """The engines that get no requests because of a key, each until it is heard again."""
        return {name: each.key_fault for name, each in self._engines.items() if each.key_fault}

    async def close(self) -> None:
        """Refuse new callers, fail the waiting ones, and wait for those that hold a slot."""
        self._refuse_callers()
        self._follow_task.cancel()
        await asyncio.wait([self._follow_task])
        await self._subscriber.close()
        while self._leases:
            self._slot_released.clear()
            await self._slot_released.wait()

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _leave(self, waiter: _Waiter) -> None:
        """Give up a caller's slot, or its place in the queue."""
        # A task can be cancelled after it was given a slot and before it has run again. So only the
        # future knows whether the caller has a slot. Cancelling a finished future does nothing.
        waiter.lease.cancel()
        if waiter.lease.cancelled():
            with suppress(ValueError):
                self._waiters.remove(waiter)
        elif waiter.engine:
            waiter.engine.in_flight -= 1
            self._leases -= 1
            self._slot_released.set()
            self._dispatch()

    def _end_pause(self, engine: _Engine) -> None:
        engine.pause = None
        self._dispatch()

    def _refuse_callers(self) -> None:
        self._is_closed = True
        while self._waiters:
            waiter = self._waiters.popleft()
            if not waiter.lease.done():
                waiter.lease.set_exception(PoolClosedError(_CLOSED))

    async def _follow(self) -> None:
        """Apply the engines' messages until the pool is closed."""
        try:
            while messages := await self._subscriber.get_events():
                for message in messages:
                    self.index.apply(message)
                    self._update_health(message)
                self._dispatch()
        except Exception:
            logger.exception("The engine pool is closing, as it can no longer follow its engines")
            self._refuse_callers()

    def _update_health(self, message: Message) -> None:
        """Record and log what a message says about whether its engine can get requests."""
        event = message.event
        engine = self._engines[message.engine]
        if isinstance(event, Recovering | Synced):
            engine.is_alive = True
            engine.key_fault = None
            if event == Recovering("restart"):
                engine.is_stopping = False
        elif isinstance(event, Stopping):
            engine.is_stopping = True
            logger.info("Engine %s is stopping, and gets no requests", message.engine)
        elif isinstance(event, Silent):
            engine.is_alive = False
            logger.warning("Engine %s is silent, and gets no requests", message.engine)
        elif isinstance(event, Fault) and event.reason in KEY_REASONS:
            if event != engine.key_fault:
                logger.error("Engine %s gets no requests: %s", message.engine, event.detail)
            engine.is_alive = False
            engine.key_fault = event
        elif isinstance(event, Fault):
            # Only the 1st, 2nd, 4th, 8th... fault of each reason is logged.
            self._fault_counts[event.reason] += 1
            if self._fault_counts[event.reason].bit_count() == 1:
                logger.warning("Events of engine %s: %s", message.engine, event.detail)

    def _dispatch(self) -> None:
        """Give free slots to the callers that have waited longest."""
        passed_over = []  # These exclude every engine that has a free slot.
        while self._waiters:
            free = [name for name, engine in self._engines.items() if engine.has_free_slot()]
            if not free:
                break
            waiter = self._waiters.popleft()
            if waiter.lease.done():
                continue
            try:
                candidates = [name for name in free if name not in waiter.exclude]
                if candidates:
                    waiter.lease.set_result(self._lend(waiter, candidates))
                else:
                    passed_over.append(waiter)
            except Exception as error:
                # A bad prompt must fail its own caller, and not the one that freed the slot.
                waiter.lease.set_exception(error)
        self._waiters.extendleft(reversed(passed_over))

    def _lend(self, waiter: _Waiter, candidates: list[str]) -> Lease:
        """Take a slot on the candidate that suits the waiter's prompt best."""
        matches = waiter.match()
        leases = [Lease(name, matches.get(name, Match())) for name in candidates]
        scores = [
            score(lease.match, waiter.prompt_tokens, self._engines[lease.engine].load())
            for lease in leases
        ]
        chosen = leases[choose(scores)]
        # Inserting the engine again moves it to the end of the order.
        engine = self._engines.pop(chosen.engine)
        self._engines[chosen.engine] = engine
        engine.in_flight += 1
        waiter.engine = engine
        self._leases += 1
        return chosen
