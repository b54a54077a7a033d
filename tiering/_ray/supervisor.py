"""Who does each rank's writing: its Ray actor while one is up, and else a thread of its worker."""

import secrets
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from .._runtime.messages import Write
from .._runtime.rpc import Connection, RemoteError
from .._runtime.stats import log
from .._runtime.tasks import Stalled, Task, TaskLoop, Wait, ask
from .._scheduler.workers import Worker, Workers
from .launcher import RayLink

ACTOR_SECONDS = 10.0
"""An actor that takes longer over one batch is taken for frozen, and killed."""
_HIRING_SECONDS = 120.0
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 120.0


@dataclass(slots=True, eq=False)
class _Post:
    rank: int
    worker: Worker
    actor: Connection | None = None  # The helper through which the rank's actor is reached.
    name: str = ""


class Staff(NamedTuple):
    helper: Connection
    names: dict[int, str]  # Of each leading rank's actor.


class Flushers:
    def __init__(
        self, tasks: TaskLoop, workers: Workers, ray: RayLink | None, in_threads: bool = False
    ) -> None:
        """With `in_threads` the actors are there only for the pool."""
        self._tasks, self._in_threads = tasks, in_threads
        self._posts = [_Post(rank, w) for rank, w in enumerate(workers.all) if not w.seat]
        for post in self._posts:
            if ray:
                tasks.keep_running(partial(self._keep_filled, post, ray))

    @property
    def actors(self) -> int:
        """How many ranks an actor writes for."""
        return 0 if self._in_threads else sum(post.actor is not None for post in self._posts)

    def staff(self) -> Staff | None:
        """None unless every actor is up."""
        helper = self._posts[0].actor
        if helper and all(post.actor is helper for post in self._posts):
            return Staff(helper, {post.rank: post.name for post in self._posts})
        return None

    def write(self, job: Write) -> list[Future[str | None]]:
        """For each rank, its error or None, once nothing can still be writing for this job."""
        outcomes = [Future[str | None]() for _ in self._posts]
        for post, outcome in zip(self._posts, outcomes, strict=True):
            # Only the first rank's chain file is ever read.
            self._tasks.start(
                self._write(post, job._replace(chain=[]) if post.rank else job, outcome)
            )
        return outcomes

    def _write(self, post: _Post, job: Write, outcome: Future[str | None]) -> Task[None]:
        stats, worker = self._tasks.stats, post.worker.link
        if (helper := post.actor) and not self._in_threads:
            try:
                (error,) = yield from ask([helper], "write", post.rank, job, seconds=ACTOR_SECONDS)
                stats.count("flushed_blocks", "ray", 0 if error else len(job.buffers))
                outcome.set_result(error)
                return
            except RemoteError as failure:
                stats.fault("flusher", f"the flusher actor of rank {post.rank} failed: {failure}")
            # Ray's word that an actor is dead is not enough. It could thaw, and write new bytes
            # under an old key.
            post.actor = None
            yield Wait([worker.call("end_flushers")])
        yield Wait([reply := worker.call("write", job)])
        stats.count("flushed_blocks", "thread", 0 if reply.exception() else len(job.buffers))
        outcome.set_result(str(reply.exception()) if reply.exception() else None)

    def _keep_filled(self, post: _Post, ray: RayLink) -> Task[None]:
        pause, worker, info = _FIRST_PAUSE, post.worker.link, post.worker.info
        while True:
            try:
                helper = ray.helper()
                post.name = f"flusher-{secrets.token_hex(8)}"
                terms = post.rank, info, post.name
                (pid,) = yield from ask([helper], "hire", *terms, seconds=_HIRING_SECONDS)
            except (RemoteError, OSError) as error:
                problem = f"no Ray actor could start: {error}"
                if isinstance(error, Stalled):
                    ray.dismiss()
            else:
                log.info("kvtier: the flusher actor of rank %d is up (pid %d)", post.rank, pid)
                post.actor, hired = helper, self._tasks.runtime.now()
                yield Wait([worker.call("flushers_gone")])
                post.actor, problem = None, "its Ray actor has gone"
                pause = _FIRST_PAUSE if self._tasks.runtime.now() - hired > pause else pause
            self._tasks.stats.fault("flusher", f"rank {post.rank} flushes in a thread: {problem}")
            yield Wait([worker.call("end_flushers")])
            yield Wait(seconds=pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
