"""The directory's actors as the helper process reaches them."""

from concurrent.futures import Future
from typing import Any

from .._peer.directory import SHARDS, Directory
from .._peer.transport import NAMESPACE
from .._runtime.rpc import Handlers
from .._runtime.runtime import Runtime


class Shards:
    def __init__(self, joined: Future[Any]) -> None:
        """`joined` gives the Ray module."""
        self._joined = joined
        self._threads = Runtime().thread_pool("directory", SHARDS)
        self._actors: dict[int, Any] = {}

    def handlers(self) -> Handlers:
        return {
            "open_shard": lambda *args: self._threads.submit(lambda: self._open(*args)),
            "end_shard": lambda shard: self._threads.submit(lambda: self._end(shard)),
            "tell": lambda shard, *args: self._actors[shard].tell.remote(*args).future(),
            "find": lambda shard, *args: self._actors[shard].find.remote(*args).future(),
        }

    def _open(self, shard: int, name: str) -> None:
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
        self._actors[shard] = actor.remote()

    def _end(self, shard: int) -> None:
        self._joined.result().kill(self._actors[shard])
