"""An engine's place in its pool: it keeps the directory told, and asks it who holds what."""

import secrets
from concurrent.futures import Future
from functools import partial
from typing import Any, NamedTuple

from .._ray.supervisor import ACTOR_SECONDS, Flushers, Staff
from .._runtime.rpc import Connection, RemoteError
from .._runtime.stats import log
from .._runtime.tasks import Signal, Stalled, Task, TaskLoop, Wait, ask
from .._scheduler.workers import Workers
from .directory import BEAT_SECONDS, SHARDS
from .listing import Listing

_GATHER_SECONDS = 0.02
_ROWS_AT_A_TIME = 2048
_UPDATES_A_SECOND = 200  # Of all members to one shard, which must have time left for lookups.
_FROZEN_SECONDS = 60.0  # It allows for a new shard's start on a busy node.


class Seat(NamedTuple):
    """It lasts for as long as the engine's actors do."""

    member: int
    helper: Connection
    actors: list[str]
    members: list[int]  # As each shard counts them, or 0 while it is not answering.
    news: list[Signal]


class Membership:
    def __init__(
        self, realm: str, listing: Listing, tasks: TaskLoop, workers: Workers, flushers: Flushers
    ) -> None:
        """`realm` is equal for just those engines that may serve each other."""
        self.seat: Seat | None = None
        self._realm, self._listing = realm, listing
        self._tasks, self._workers, self._flushers = tasks, workers, flushers
        self.left = False
        changed = Signal()
        tasks.after_work.append(lambda: changed.ring() if listing.feed.rows else None)
        tasks.keep_running(partial(self._follow_ledger, changed))
        tasks.keep_running(self._stay)

    @property
    def peers(self) -> int:
        """Each chain is spread over all shards, so there are none while any shard is away."""
        return max(min(self.seat.members) - 1, 0) if self.seat else 0

    def leave(self) -> None:
        self.seat, self.left = None, True

    def _follow_ledger(self, changed: Signal) -> Task[None]:
        listing = self._listing
        while True:
            if not listing.feed.rows:
                yield changed.wait()
                yield Wait(seconds=_GATHER_SECONDS)
            listing.catch_up(_ROWS_AT_A_TIME)
            for signal in self.seat.news if self.seat else ():
                signal.ring()
            yield Wait(seconds=0)

    def _stay(self) -> Task[None]:
        while not self.left:
            if staff := self._flushers.staff():
                try:
                    yield from self._sit(staff)
                except RemoteError as error:
                    self._tasks.stats.fault("pool", f"out of the pool for now: {error}")
                self.seat = None
            yield Wait(seconds=BEAT_SECONDS if staff else 0.2)

    def _sit(self, staff: Staff) -> Task[None]:
        workers, addresses = self._workers.all, {}
        for rank in staff.names:
            addresses[rank] = yield from self._call_actor(staff, rank)
        for rank, worker in enumerate(workers):
            terms = addresses[worker.leader], rank
            yield from ask([worker.link], "meet_actor", *terms, seconds=ACTOR_SECONDS)
        if self.left:
            return
        actors = [staff.names[worker.leader] for worker in workers]
        news = [Signal() for _ in range(SHARDS)]
        self.seat = seat = Seat(secrets.randbits(63), staff.helper, actors, [0] * SHARDS, news)
        for shard in range(SHARDS):
            self._tasks.keep_running(partial(self._keep_told, seat, shard))
        while self.seat and self._flushers.staff() == staff:
            for rank in staff.names:
                yield from self._call_actor(staff, rank)
            yield Wait(seconds=BEAT_SECONDS)

    def _call_actor(self, staff: Staff, rank: int) -> Task[Any]:
        """Gives its address. A frozen one is killed, which frees the lanes that wait for it."""
        worker = self._workers.all[rank]
        realm = f"{self._realm} {worker.info.copy_of}"
        try:
            (address,) = yield from ask(
                [staff.helper], "open_transport", rank, realm, seconds=ACTOR_SECONDS
            )
        except Stalled:
            worker.link.call("end_flushers")
            raise
        return address

    def _keep_told(self, seat: Seat, shard: int) -> Task[None]:
        known = False
        while self.seat is seat:
            try:
                count = yield from self._tell(seat, shard, known)
            except RemoteError as error:
                if self.seat is seat:
                    message = f"shard {shard} of the pool's directory is lost: {error}"
                    self._tasks.stats.fault("pool", message.splitlines()[0][:200])
                seat.members[shard], known = 0, False
                yield Wait(seconds=BEAT_SECONDS / 4)
                continue
            joined = all(seat.members)
            seat.members[shard], known = count, count > 0
            if not joined and all(seat.members):
                log.info("kvtier: in the pool, with %d other engines", self.peers)
            yield Wait(seconds=(pause := min(count / _UPDATES_A_SECOND, BEAT_SECONDS)))
            if known and not self._listing.news[shard]:
                yield seat.news[shard].wait(BEAT_SECONDS - pause)

    def _tell(self, seat: Seat, shard: int, known: bool) -> Task[int]:
        if not known:
            name = f"directory-{self._realm}-{shard}"
            yield from ask([seat.helper], "open_shard", shard, name, seconds=_FROZEN_SECONDS)
            if self.seat is not seat:  # The news now belongs to another seat.
                return 0
        news = self._listing.changes(shard) if known else self._listing.everything(shard)
        actors = None if known else seat.actors
        reply: Future[int] = seat.helper.call("tell", shard, seat.member, actors, *news)
        yield Wait([reply], BEAT_SECONDS)
        if not reply.done():
            seat.members[shard] = 0
            yield Wait([reply], _FROZEN_SECONDS)
        if not reply.done():
            seat.helper.call("end_shard", shard)
            raise Stalled(f"it has not answered in {_FROZEN_SECONDS:g} s")
        return reply.result()
