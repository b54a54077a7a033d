"""Keeps one Ray actor up for each rank that holds bytes."""

import secrets
from functools import partial
from typing import NamedTuple

from .._disk.files import Write, WriteError
from .._disk.sink import Flushers
from .._peer.actors import ACTOR_SECONDS, Actors, ActorSet
from .._runtime.retries import Backoff
from .._runtime.rpc import Address, Connection, Handlers, RemoteError
from .._runtime.stats import log
from .._runtime.tasks import ask, replies
from .._runtime.waiting import Condition, Task, Wait
from .._scheduler.tier import TierParts
from .launcher import RayLauncher

_START_SECONDS = 120.0
_FIRST_PAUSE = 1.0
_NEW_DRIVER_PAUSE = 4.0  # The pause has grown to this at the third failure in a row.
_LONGEST_PAUSE = 120.0


class _Actor(NamedTuple):
    driver: Connection
    name: str
    direct: Connection | None  # Only an actor on this machine can be reached without Ray.


class Supervisor(Flushers, Actors):
    """Which ranks have an actor now. It is the disk tier's `Flushers` and the peers' `Actors`.

    Its tasks run in the scheduler's process, under the manager's lock.
    """

    def __init__(self, launcher: RayLauncher, flushes: bool) -> None:
        """Without `flushes`, the actors serve only the pool."""
        self._launcher = launcher
        self._flushes = flushes
        self._actors: dict[int, _Actor | None] = {}  # By leading rank. None while it is down.
        self._came_up = Condition()

    def start(self, parts: TierParts) -> None:
        """Start the actors, unless another tier has."""
        if self._actors:
            return
        self._runtime = parts.runtime
        self._workers = parts.workers.all
        self._stats = parts.stats
        parts.runtime.on_close(self._launcher.close)
        leaders = [rank for rank, worker in enumerate(self._workers) if not worker.replica]
        self._actors = dict.fromkeys(leaders)
        for rank in leaders:
            parts.tasks.keep_running(partial(self._keep_up, rank))

    @property
    def actors(self) -> int:
        """How many ranks have an actor that flushes."""
        return len(self._up()) if self._flushes else 0

    def actor_set(self) -> ActorSet | None:
        """The present actors, or None unless every one is up and all have the same driver."""
        up = self._up()
        if not up or len(up) < len(self._actors):
            return None
        driver = up[0].driver
        if any(actor.driver is not driver for actor in up.values()):
            return None
        return ActorSet(driver, {rank: actor.name for rank, actor in up.items()})

    def until_all_up(self) -> Task[ActorSet]:
        yield from self._came_up.until(self.actor_set)
        actor_set = self.actor_set()
        assert actor_set is not None
        return actor_set

    def write(self, rank: int, job: Write) -> Task[tuple[bool, WriteError | None]]:
        """Whether the rank's actor did the write, and the disk's error if there was one.

        An actor whose call fails is killed before this returns, so that it cannot write later.
        """
        actor = self._actors[rank]
        if actor is None or not self._flushes:
            return False, None
        if actor.direct:
            call = actor.direct.call("write", job)
        else:
            call = actor.driver.call("write", rank, job)
        try:
            (error,) = yield from replies([call], "write", ACTOR_SECONDS, WriteError | None)
            return True, error
        except RemoteError as failure:
            self._stats.fault("flusher", f"the flusher actor of rank {rank} failed: {failure}")
        self._actors[rank] = None
        yield from self._end_actors(rank)
        return False, None

    def _up(self) -> dict[int, _Actor]:
        return {rank: actor for rank, actor in self._actors.items() if actor}

    def _keep_up(self, rank: int) -> Task[None]:
        """Start the rank's actor, and another after a pause whenever it fails or ends."""
        backoff = Backoff(_FIRST_PAUSE, _LONGEST_PAUSE)
        while True:
            try:
                actor = yield from self._start_actor(rank)
            except (RemoteError, OSError) as error:
                problem = f"no Ray actor could start: {error}"
                # Ray can refuse every actor of one driver, and a new driver then gets through.
                is_refused = backoff.seconds >= _NEW_DRIVER_PAUSE and not self._up()
                is_stalled = isinstance(error, RemoteError) and error.kind == "stalled"
                if is_refused or is_stalled:
                    self._launcher.stop_driver()
            else:
                problem = "its Ray actor has gone"
                started = self._runtime.now()
                yield from self._use_until_gone(rank, actor)
                # Actors that keep dying at once count as failures, so that the pause still grows.
                if self._runtime.now() - started > backoff.seconds:
                    backoff.reset()
            self._stats.fault("flusher", f"rank {rank} flushes in a thread: {problem}")
            yield from self._end_actors(rank)
            # The retry is timed, because nothing tells this process that Ray works again.
            yield Wait(seconds=backoff.take())

    def _start_actor(self, rank: int) -> Task[_Actor]:
        """Start a new actor for a rank. Raises `RemoteError` or `OSError`."""
        driver = self._launcher.driver()
        name = f"flusher-{secrets.token_hex(8)}"
        info = self._workers[rank].info
        (pid,) = yield from ask([driver], "start_actor", rank, info, name, seconds=_START_SECONDS)
        direct = None
        if self._flushes:
            direct = yield from self._connect_directly(driver, rank)
        log.info("kvtier: the flusher actor of rank %d is up (pid %d)", rank, pid)
        return _Actor(driver, name, direct)

    def _connect_directly(self, driver: Connection, rank: int) -> Task[Connection | None]:
        """A connection to the actor's own socket, or None if the actor is on another machine."""
        (address,) = yield from ask(
            [driver], "open_writes", rank, seconds=_START_SECONDS, returns=Address
        )
        try:
            return self._runtime.connect(address, Handlers())
        except ConnectionRefusedError:
            return None

    def _use_until_gone(self, rank: int, actor: _Actor) -> Task[None]:
        self._actors[rank] = actor
        self._came_up.notify()
        yield Wait([self._workers[rank].connection.call("flushers_gone")])
        self._actors[rank] = None

    def _end_actors(self, rank: int) -> Task[None]:
        """Have the rank's worker kill its actors, and wait for their sockets to close.

        Ray's word that an actor is dead is not enough. A frozen one could thaw, and write new bytes
        under an old key.
        """
        yield Wait([self._workers[rank].connection.call("end_flushers")])
