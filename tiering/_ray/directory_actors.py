"""The directory's actors as the driver process reaches, starts and spreads them.

A partition runs beside a flusher of the engine that started it, and Ray ends it with that engine's
driver. So it never keeps up a node whose engines have gone.
"""

import contextlib
import operator
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from .._peer.directory import BEAT_SECONDS, PARTITIONS, Directory, to_take
from .._peer.transport import NAMESPACE
from .._runtime.retries import Backoff
from .._runtime.rpc import Handlers, RemoteError, start_thread
from .._runtime.runtime import Runtime
from .errors import last_lines
from .placement import Place

_ANSWER_SECONDS = 10.0
_LONGEST_PAUSE = 600.0
# Ray gives the cause of an actor's death only in words.
_ENDED_ON_PURPOSE = ("its owner has died", "killed by `ray.kill`", "references to the actor")


class DirectoryActors:
    """The driver's handle on each partition.

    A thread pool opens and ends partitions. The channel's thread passes the engine's calls on.
    """

    def __init__(self, joined: Future[Any], here: Callable[[], Place]) -> None:
        """`joined` gives the Ray module, and `here` the place of the first rank's flusher."""
        self._joined = joined
        self._here = here
        self._actors: dict[int, Any] = {}
        self._dead: dict[int, Any] = {}  # By partition: an actor that Ray has reported dead.
        self._lock = threading.RLock()  # For changes to `_actors` and `_name`.
        self._name: str | None = None  # The directory's. Each partition adds its number.
        self._opened = threading.Event()

    def add_to(self, handlers: Handlers, runtime: Runtime) -> None:
        """Answer the engine's calls to the directory."""
        threads = runtime.thread_pool("directory", PARTITIONS)
        handlers.add(threads.submit, open_partition=self._open, end_partition=self._end)
        handlers.add(operator.call, tell=self._tell, find=self._find)

    def _find(self, partition: int, *args: Any) -> Any:
        return self._actors[partition].find.remote(*args).future()

    def _tell(self, partition: int, *args: Any) -> Future[int]:
        reply: Future[int] = Future()
        actor = self._actors[partition]
        call = actor.tell.remote(*args).future()
        call.add_done_callback(partial(self._note_death, partition, actor))
        call.add_done_callback(partial(_pass_on, reply))
        return reply

    def _note_death(self, partition: int, actor: Any, call: Future[int]) -> None:
        if isinstance(call.exception(), self._joined.result().exceptions.ActorDiedError):
            self._dead[partition] = actor

    def _open(self, partition: int, name: str) -> None:
        """Get a handle on a partition of the directory with this name, and start it if need be."""
        ray = self._joined.result()
        with self._lock:
            if self._name is None:
                self._name = name
                start_thread("spread", self._keep_spread)
                # A move is cheapest now, before the engine has listed anything or met its peers.
                with contextlib.suppress(ValueError, ray.exceptions.RayError):
                    self._take_share()
            self._find_or_start(partition)
        self._opened.set()

    def _end(self, partition: int) -> None:
        self._joined.result().kill(self._actors[partition])

    def _find_or_start(self, partition: int) -> None:
        ray = self._joined.result()
        place = self._here()
        if dead := self._dead.pop(partition, None):
            ray.kill(dead)  # Until then, Ray goes on finding it by its name.
        actor = ray.remote(Directory).options(
            name=f"{self._name}-{partition}",
            namespace=NAMESPACE,
            get_if_exists=True,
            **place.actor_options(),
        )
        # Ray ends an actor when the handle that created it is dropped. So a new handle on the same
        # actor must not replace the one that is kept.
        handle = actor.remote(place.node)
        if handle != self._actors.get(partition):
            self._actors[partition] = handle

    def _keep_spread(self) -> None:
        """Even out the partitions after each `_open`.

        That is often enough: only a new partition or a new engine can leave the nodes uneven.
        """
        ray = self._joined.result()
        backoff = Backoff(BEAT_SECONDS, _LONGEST_PAUSE)
        while self._opened.wait():
            time.sleep(BEAT_SECONDS)  # The other partitions are opened meanwhile.
            self._opened.clear()
            try:
                if self._take_share():
                    # A node that cannot keep what it takes must not keep the directory down.
                    time.sleep(backoff.take())
            except (ValueError, ray.exceptions.RayError):
                # A partition is away or slow. Nothing tells when it is back, so this tries again.
                self._opened.set()

    def _take_share(self) -> bool:
        """Move partitions here from crowded nodes, and tell whether there were any.

        The members refill a partition that has moved, as they do one that was lost.
        """
        ray = self._joined.result()
        actors = [ray.get_actor(f"{self._name}-{n}", NAMESPACE) for n in range(PARTITIONS)]
        nodes = ray.get([actor.node.remote() for actor in actors], timeout=_ANSWER_SECONDS)
        taken = to_take(nodes, self._here().node)
        for partition in taken:
            with self._lock:
                # If another node has just taken it, this ends nothing and finds that node's.
                ray.kill(actors[partition])
                self._find_or_start(partition)
        return bool(taken)


def _pass_on(reply: Future[int], call: Future[int]) -> None:
    """Give `reply` the outcome of `call`.

    If the partition was ended on purpose, the error has the kind "missing", which the engine does
    not count as a fault.
    """
    error = call.exception()
    if not error:
        reply.set_result(call.result())
    elif any(words in str(error) for words in _ENDED_ON_PURPOSE):
        reply.set_exception(RemoteError("it is moving", "missing"))
    else:
        reply.set_exception(RemoteError(last_lines(error, 1)))
