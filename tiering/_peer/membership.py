"""Keeps an engine in its pool, and tells the pool's directory what the engine holds."""

import secrets
from abc import ABC, abstractmethod
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from .._runtime.rpc import Connection, RemoteError
from .._runtime.stats import log
from .._runtime.tasks import ask, in_steps
from .._runtime.waiting import Condition, Task, Wait
from .._scheduler.tier import TierParts
from .directory import BEAT_SECONDS, PARTITIONS
from .listing import Listing

ACTOR_SECONDS = 10.0
"""An actor that takes longer over one call is taken for frozen, and killed."""
_GATHER_SECONDS = 0.02
_ROWS_AT_A_TIME = 2048
_UPDATES_A_SECOND = 200  # Of all members to one partition, which must have time left for lookups.
_FROZEN_SECONDS = 60.0  # It allows for a new partition's start on a busy node.


class Session(NamedTuple):
    """An engine's time in the pool, which lasts for as long as its actors do."""

    member: int
    driver: Connection
    actors: list[str]
    members: list[int]  # As each partition counts them, or 0 while it is not answering.
    news: list[Condition]


class ActorSet(NamedTuple):
    driver: Connection
    names: dict[int, str]  # Of each leading rank's actor.


class Actors(ABC):
    """Keeps up the processes that send and fetch blocks for the ranks."""

    @abstractmethod
    def start(self, parts: TierParts) -> None:
        """Start them, unless another tier has."""

    @abstractmethod
    def actor_set(self) -> ActorSet | None:
        """None unless every actor is up."""


class Membership:
    """An engine's link to the directory: tasks in the scheduler's process, under the lock."""

    def __init__(self, core: TierParts, pool_id: str, actors: Actors, lent_bits: int) -> None:
        """`pool_id` is equal for just those engines that may serve each other."""
        self.session: Session | None = None
        self._core = core
        self._pool_id = pool_id
        self._actors = actors
        self._listing = Listing(core.ledger, lent_bits)
        self.left = False
        tasks = core.tasks
        tasks.keep_running(self._follow_ledger)
        tasks.keep_running(self._follow_checks)
        tasks.keep_running(self._stay_joined)

    @property
    def peers(self) -> int:
        """Each chain is spread over all partitions, so this is 0 while any of them is away."""
        return max(min(self.session.members) - 1, 0) if self.session else 0

    def leave(self) -> None:
        self.session = None
        self.left = True

    def _follow_checks(self) -> Task[None]:
        """A block in memory is listed only once a check of the weights has vouched for it."""
        ledger = self._core.ledger
        told = 0  # The last step whose blocks the listing has looked at.
        while True:
            yield from self._core.weights_checked.until(partial(self._is_checked_past, told))
            checked = ledger.vouching.checked
            yield from in_steps(ledger.tell_computed_after(told, _ROWS_AT_A_TIME))
            told = checked

    def _is_checked_past(self, step: int) -> bool:
        return self._core.ledger.vouching.checked > step

    def _follow_ledger(self) -> Task[None]:
        listing = self._listing
        while True:
            if not listing.feed.rows:
                yield from self._core.tasks.changed.until(lambda: listing.feed.rows)
                yield Wait(seconds=_GATHER_SECONDS)
            listing.catch_up(_ROWS_AT_A_TIME)
            for signal in self.session.news if self.session else ():
                signal.notify()
            yield Wait(seconds=0)

    def _stay_joined(self) -> Task[None]:
        while not self.left:
            if actor_set := self._actors.actor_set():
                try:
                    yield from self._join(actor_set)
                except RemoteError as error:
                    self._core.stats.fault("pool", f"out of the pool for now: {error}")
                self.session = None
            yield Wait(seconds=BEAT_SECONDS if actor_set else 0.2)

    def _join(self, actor_set: ActorSet) -> Task[None]:
        workers = self._core.workers.all
        addresses = {}
        for rank in actor_set.names:
            addresses[rank] = yield from self._call_actor(actor_set, rank)
        for rank, worker in enumerate(workers):
            terms = addresses[worker.leader], rank
            yield from ask([worker.connection], "connect_actor", *terms, seconds=ACTOR_SECONDS)
        if self.left:
            return
        actors = [actor_set.names[worker.leader] for worker in workers]
        news = [Condition() for _ in range(PARTITIONS)]
        self.session = session = Session(
            secrets.randbits(63), actor_set.driver, actors, [0] * PARTITIONS, news
        )
        for partition in range(PARTITIONS):
            self._core.tasks.keep_running(partial(self._keep_updated, session, partition))
        while self.session and self._actors.actor_set() == actor_set:
            for rank in actor_set.names:
                yield from self._call_actor(actor_set, rank)
            yield Wait(seconds=BEAT_SECONDS)

    def _call_actor(self, actor_set: ActorSet, rank: int) -> Task[Any]:
        """Gives its address. A frozen one is killed, which frees the lanes that wait for it."""
        worker = self._core.workers.all[rank]
        pool_id = f"{self._pool_id} {worker.info.copy_of}"
        try:
            (address,) = yield from ask(
                [actor_set.driver], "open_transport", rank, pool_id, seconds=ACTOR_SECONDS
            )
        except RemoteError as error:
            if error.kind == "stalled":
                worker.connection.call("end_flushers")
            raise
        return address

    def _keep_updated(self, session: Session, partition: int) -> Task[None]:
        known = False
        while self.session is session:
            try:
                count = yield from self._tell(session, partition, known)
            except RemoteError as error:
                # A partition that has moved, or gone with its engine, is no fault.
                if self.session is session and error.kind != "missing":
                    message = f"partition {partition} of the pool's directory is lost: {error}"
                    self._core.stats.fault("pool", message.splitlines()[0][:200])
                session.members[partition] = 0
                known = False
                yield Wait(seconds=BEAT_SECONDS / 4)  # A node that is taking it goes first.
                continue
            joined = all(session.members)
            session.members[partition] = count
            known = count > 0
            if not joined and all(session.members):
                log.info("kvtier: in the pool, with %d other engines", self.peers)
            yield Wait(seconds=(pause := min(count / _UPDATES_A_SECOND, BEAT_SECONDS)))
            if known and not self._listing.news[partition]:
                yield session.news[partition].wait(BEAT_SECONDS - pause)

    def _tell(self, session: Session, partition: int, known: bool) -> Task[int]:
        if not known:
            name = f"directory-{self._pool_id}"
            yield from ask(
                [session.driver], "open_partition", partition, name, seconds=_FROZEN_SECONDS
            )
            if self.session is not session:  # The news now belongs to another session.
                return 0
        news = self._listing.changes(partition) if known else self._listing.everything(partition)
        actors = None if known else session.actors
        reply: Future[int] = session.driver.call("tell", partition, session.member, actors, *news)
        yield Wait([reply], BEAT_SECONDS)
        if not reply.done():
            session.members[partition] = 0
            yield Wait([reply], _FROZEN_SECONDS)
        if not reply.done():
            session.driver.call("end_partition", partition)
            raise RemoteError(f"it has not answered in {_FROZEN_SECONDS:g} s", "stalled")
        return reply.result()
