"""Keeps one Ray actor up for each rank that holds bytes."""

import secrets
from functools import partial
from typing import NamedTuple

from .._disk.files import Write, WriteError
from .._disk.sink import Flushers
from .._peer.membership import ACTOR_SECONDS, Actors, ActorSet
from .._runtime.rpc import Address, Connection, Handlers, RemoteError
from .._runtime.stats import log
from .._runtime.tasks import ask, replies
from .._runtime.waiting import Task, Wait
from .._scheduler.tier import TierParts
from .launcher import RayLauncher

_START_SECONDS = 120.0
_FIRST_PAUSE = 1.0
_NEW_DRIVER_PAUSE = 4.0
_LONGEST_PAUSE = 120.0


class _Actor(NamedTuple):
    driver: Connection
    name: str
    direct: Connection | None = None  # Only an actor on this machine can be reached without Ray.


class Supervisor(Flushers, Actors):
    """Which ranks have an actor now. It is the disk tier's `Flushers` and the peers' `Actors`.

    Its tasks run in the scheduler's process, under the manager's lock.
    """

    def __init__(self, launcher: RayLauncher, flushes: bool) -> None:
        self._launcher = launcher
        self._flushes = flushes
        self._actors: dict[int, _Actor | None] = {}  # By rank. None while it is down.

    def start(self, parts: TierParts) -> None:
        """Each tier that uses the actors calls it. Only the first call starts them."""
        if not self._actors:
            self._core = core = parts
            self._runtime = runtime = parts.runtime
            runtime.on_close(self._launcher.close)
            self._actors = {rank: None for rank, w in enumerate(core.workers.all) if not w.replica}
            for rank in self._actors:
                core.tasks.keep_running(partial(self._keep_up, rank))

    @property
    def actors(self) -> int:
        return sum(map(bool, self._actors.values())) if self._flushes else 0

    def actor_set(self) -> ActorSet | None:
        up = {rank: actor for rank, actor in self._actors.items() if actor}
        if len(up) < len(self._actors) or len({id(actor.driver) for actor in up.values()}) != 1:
            return None
        return ActorSet(up[0].driver, {rank: actor.name for rank, actor in up.items()})

    def write(self, rank: int, job: Write) -> Task[tuple[bool, WriteError | None]]:
        if not (actor := self._actors[rank]) or not self._flushes:
            return False, None
        call = (
            actor.direct.call("write", job)
            if actor.direct
            else actor.driver.call("write", rank, job)
        )
        try:
            (error,) = yield from replies([call], "write", ACTOR_SECONDS, WriteError | None)
            return True, error
        except RemoteError as failure:
            self._core.stats.fault("flusher", f"the flusher actor of rank {rank} failed: {failure}")
        self._actors[rank] = None
        yield from self._end_actors(rank)
        return False, None

    def _end_actors(self, rank: int) -> Task[None]:
        """Ray's word that an actor is dead is not enough: a frozen one could thaw, and write new
        bytes under an old key. So the worker kills it, and waits for its socket to close."""
        yield Wait([self._core.workers.all[rank].connection.call("end_flushers")])

    def _connect(self, driver: Connection, rank: int) -> Task[Connection | None]:
        (address,) = yield from ask(
            [driver], "open_writes", rank, seconds=_START_SECONDS, returns=Address
        )
        try:
            return self._runtime.connect(address, Handlers())
        except ConnectionRefusedError:
            return None

    def _keep_up(self, rank: int) -> Task[None]:
        pause = _FIRST_PAUSE
        core = self._core
        worker = self._core.workers.all[rank]
        while True:
            try:
                actor = _Actor(self._launcher.driver(), f"flusher-{secrets.token_hex(8)}")
                terms = rank, worker.info, actor.name
                (pid,) = yield from ask(
                    [actor.driver], "start_actor", *terms, seconds=_START_SECONDS
                )
                if self._flushes:
                    actor = actor._replace(direct=(yield from self._connect(actor.driver, rank)))
            except (RemoteError, OSError) as error:
                problem = f"no Ray actor could start: {error}"
                # Ray can refuse every actor of one driver, and a new driver then gets through.
                is_stuck = pause >= _NEW_DRIVER_PAUSE and not any(self._actors.values())
                if is_stuck or (isinstance(error, RemoteError) and error.kind == "stalled"):
                    self._launcher.stop_driver()
            else:
                log.info("kvtier: the flusher actor of rank %d is up (pid %d)", rank, pid)
                self._actors[rank] = actor
                started = core.tasks.now()
                yield Wait([worker.connection.call("flushers_gone")])
                self._actors[rank] = None
                problem = "its Ray actor has gone"
                pause = _FIRST_PAUSE if core.tasks.now() - started > pause else pause
            core.stats.fault("flusher", f"rank {rank} flushes in a thread: {problem}")
            yield from self._end_actors(rank)
            yield Wait(seconds=pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
