"""A pool as a `Place`. Its board is in the key-value store of Ray's head."""

from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import Future
from typing import Any

from .._board.place import Place
from .._ledger.origins import Erasure
from .._runtime.receipts import Receipt
from .._runtime.rpc import RemoteError, refused_call
from .actors import Actors


class PoolPlace(Place):
    """A pool's board, in the process that drives Ray for one engine."""

    def __init__(self, store: Callable[[], Any]) -> None:
        """`store` gives Ray's module `internal_kv`, once Ray has been joined."""
        self._store = store
        self._namespace = ""

    def choose_pool(self, namespace: str) -> None:
        self._namespace = namespace

    def read(self, path: str) -> bytes | None:
        content: bytes | None = self._store()._internal_kv_get(path, namespace=self._namespace)
        return content

    def write(self, path: str, content: bytes) -> None:
        self._store()._internal_kv_put(path, content, namespace=self._namespace)

    def names(self, folder: str, after: str) -> Iterable[str]:
        paths = self._store()._internal_kv_list(f"{folder}/", namespace=self._namespace)
        return (path.decode().removeprefix(f"{folder}/") for path in paths)

    def remove(self, paths: Sequence[str]) -> None:
        for path in paths:
            self._store()._internal_kv_del(path, namespace=self._namespace)

    def erase(self, erasure: Erasure, confirmed: Collection[str]) -> Iterable[Receipt]:
        """Only its engines hold blocks. What is left in Ray's object store cannot be decrypted."""
        return ()

    def count(self, erasure: Erasure) -> Iterable[Receipt]:
        return ()


class ThroughDriver:
    """A `Connection` to the `PoolPlace`, through whichever driver the engine has now."""

    def __init__(self, actors: Actors, namespace: str) -> None:
        self._actors = actors
        self._namespace = namespace

    def call(self, method: str, *args: Any) -> Future[Any]:
        actor_set = self._actors.actor_set()
        if actor_set is None:
            return refused_call(RemoteError("this engine is not in the pool now", "missing"))
        # Calls arrive in order, so a new driver knows the pool before it is asked anything.
        actor_set.driver.call("choose_pool", self._namespace)
        return actor_set.driver.call(method, *args)

    def close(self) -> None:
        """The driver ends with the engine."""
