"""Keeps an engine in its pool, and tells the pool's directory what the engine holds."""

import secrets
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from .._runtime.rpc import Connection, RemoteError
from .._runtime.stats import Stats, log
from .._runtime.tasks import TaskLoop, ask
from .._runtime.waiting import Task, Wait
from .._scheduler.workers import WorkerHandle
from .actors import ACTOR_SECONDS, Actors, ActorSet
from .directory import BEAT_SECONDS, PARTITIONS
from .listing import PoolListing

_UPDATES_A_SECOND = 200  # Of all members to one partition, which must have time left for lookups.
_FROZEN_SECONDS = 60.0  # This allows for a new partition's start on a busy node.
_REOPEN_SECONDS = BEAT_SECONDS / 4
_MEMBER_BITS = 63
_LONGEST_MESSAGE = 200


class PoolSession(NamedTuple):
    """An engine's time in the pool, which lasts for as long as its actors do."""

    member: int  # A random number, by which the directory knows the engine.
    driver: Connection
    actors: list[str]  # For each rank, the name of the actor that has its bytes.
    members: list[int]  # Each partition's count of members, or 0 while it is not answering.


class Membership:
    """Joins the pool whenever the actors are up. The manager's lock guards it."""

    def __init__(
        self,
        pool_id: str,
        actors: Actors,
        listing: PoolListing,
        workers: Sequence[WorkerHandle],
        tasks: TaskLoop,
        stats: Stats,
    ) -> None:
        """`pool_id` is the same for exactly those engines that may serve each other."""
        self.session: PoolSession | None = None
        self.has_left = False
        self._pool_id = pool_id
        self._actors = actors
        self._listing = listing
        self._workers = workers
        self._tasks = tasks
        self._stats = stats
        tasks.keep_running(self._stay_joined)

    @property
    def peers(self) -> int:
        """How many other engines there are to load from.

        Each chain is spread over all partitions, so there are none while any partition is away.
        """
        if self.session is None:
            return 0
        return max(min(self.session.members) - 1, 0)

    def leave(self) -> None:
        """Leave for good. The directory forgets the engine once it has been silent for a while."""
        self.session = None
        self.has_left = True

    def _stay_joined(self) -> Task[None]:
        while True:
            actor_set = yield from self._actors.until_all_up()
            if self.has_left:
                return
            try:
                yield from self._connect_workers(actor_set)
                if not self.has_left:
                    yield from self._run_session(actor_set)
            except RemoteError as error:
                self._stats.fault("pool", f"out of the pool for now: {error}")
            self.session = None
            # The retry is timed, because nothing tells this process that Ray works again.
            yield Wait(seconds=BEAT_SECONDS)

    def _connect_workers(self, actor_set: ActorSet) -> Task[None]:
        """Connect each worker to the actor that has its bytes."""
        addresses = {}
        for rank in actor_set.names:
            addresses[rank] = yield from self._open_transport(actor_set, rank)
        for rank, worker in enumerate(self._workers):
            address = addresses[worker.leader]
            yield from ask(
                [worker.connection], "connect_actor", address, rank, seconds=ACTOR_SECONDS
            )

    def _run_session(self, actor_set: ActorSet) -> Task[None]:
        """Be a member until the engine leaves or an actor is lost."""
        actors = [actor_set.names[worker.leader] for worker in self._workers]
        member = secrets.randbits(_MEMBER_BITS)
        session = PoolSession(member, actor_set.driver, actors, [0] * PARTITIONS)
        self.session = session
        for partition in range(PARTITIONS):
            self._tasks.keep_running(partial(self._keep_updated, session, partition))
        # The actors are polled, because only a call that goes unanswered shows one to be frozen.
        while self.session and self._actors.actor_set() == actor_set:
            for rank in actor_set.names:
                yield from self._open_transport(actor_set, rank)
            yield Wait(seconds=BEAT_SECONDS)

    def _open_transport(self, actor_set: ActorSet, rank: int) -> Task[Any]:
        """The address of the transport in a rank's actor. Asking again gives the same one.

        An actor that does not answer is killed, which frees the lanes that wait for it.
        """
        worker = self._workers[rank]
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

    def _keep_updated(self, session: PoolSession, partition: int) -> Task[None]:
        """Keep sending the listing's changes to one partition.

        With no changes, an empty update goes every `BEAT_SECONDS`, to show that the engine lives.
        """
        while self.session is session:
            try:
                count = yield from self._tell(session, partition)
            except RemoteError as error:
                # A partition that has moved, or gone with its engine, is no fault.
                if self.session is session and error.kind != "missing":
                    message = f"partition {partition} of the pool's directory is lost: {error}"
                    self._stats.fault("pool", message.splitlines()[0][:_LONGEST_MESSAGE])
                session.members[partition] = 0
                # The pause lets any node that is taking the partition start it first.
                yield Wait(seconds=_REOPEN_SECONDS)
                continue
            was_joined = all(session.members)
            session.members[partition] = count
            if not was_joined and all(session.members):
                log.info("kvtier: in the pool, with %d other engines", self.peers)
            next_beat = self._tasks.deadline(BEAT_SECONDS)
            yield Wait(seconds=min(count / _UPDATES_A_SECOND, BEAT_SECONDS))
            if count:
                yield from self._listing.until_news(partition, next_beat)

    def _tell(self, session: PoolSession, partition: int) -> Task[int]:
        """Send one update, and give the partition's count of members.

        A count of 0 means that the partition does not know this engine. The next update then finds
        or starts the partition, and tells it everything.
        """
        driver = session.driver
        if session.members[partition]:
            actors = None
            news = self._listing.changes(partition)
        else:
            name = f"directory-{self._pool_id}"
            yield from ask([driver], "open_partition", partition, name, seconds=_FROZEN_SECONDS)
            if self.session is not session:  # The news now belongs to another session.
                return 0
            actors = session.actors
            news = self._listing.everything(partition)
        reply: Future[int] = driver.call(
            "tell", partition, session.member, actors, news.added, news.removed
        )
        yield Wait([reply], BEAT_SECONDS)
        if not reply.done():
            session.members[partition] = 0  # Requests stop waiting for the directory meanwhile.
            yield Wait([reply], _FROZEN_SECONDS)
        if not reply.done():
            driver.call("end_partition", partition)
            raise RemoteError(f"it has not answered in {_FROZEN_SECONDS:g} s", "stalled")
        return reply.result()
