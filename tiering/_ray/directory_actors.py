"""The directory's actors as the driver process reaches them."""

import operator
from concurrent.futures import Future
from typing import Any

from .._peer.directory import PARTITIONS, Directory
from .._peer.transport import NAMESPACE
from .._runtime.rpc import Handlers
from .._runtime.runtime import Runtime


class DirectoryActors:
    """The driver's handle on each partition. A pool opens them; the channel's thread calls."""

    def __init__(self, joined: Future[Any]) -> None:
        """`joined` gives the Ray module."""
        self._joined = joined
        self._threads = Runtime().thread_pool("directory", PARTITIONS)
        self._actors: dict[int, Any] = {}

    def add_to(self, handlers: Handlers) -> None:
        handlers.add(self._threads.submit, open_partition=self._open, end_partition=self._end)
        handlers.add(
            operator.call,
            tell=lambda partition, *args: self._actors[partition].tell.remote(*args).future(),
            find=lambda partition, *args: self._actors[partition].find.remote(*args).future(),
        )

    def _open(self, partition: int, name: str) -> None:
        ray = self._joined.result()
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        # An engine's node is sure to have kvtier installed, and the head may not.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        actor = ray.remote(Directory).options(
            name=name,
            namespace=NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            scheduling_strategy=here,
        )
        self._actors[partition] = actor.remote()

    def _end(self, partition: int) -> None:
        self._joined.result().kill(self._actors[partition])
