"""A worker's link to its actor: blocks are asked for over it, and leases pass through."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from .._runtime.rpc import Address, Connection, RemoteError
from .._runtime.runtime import Runtime
from .._worker.lanes import Lanes


class Fetcher:
    def __init__(self, runtime: Runtime, lanes: Lanes) -> None:
        self.lanes = lanes
        self._runtime = runtime
        self._actor: Connection | None = None
        self._rank = 0

    def meet(self, ledger: Connection, address: list[Any], rank: int) -> None:
        # An earlier link is left open: only its closing by itself proves that its actor is dead.
        handlers = {name: partial(ledger.call, name) for name in ("lend", "give_back")}
        self._actor, self._rank = self._runtime.connect(Address(*address), handlers), rank

    def fetch(self, actors: Sequence[str], keys: list[bytes], first: int, seconds: float) -> None:
        """Have verified blocks put in the staging buffers from `first` on. Raises `RemoteError`.

        It returns only when the actor has answered or died, however long that takes, because a
        late answer would write into buffers that another load was using.
        """
        if self._actor is None:
            raise RemoteError("this rank has no actor")
        self._actor.call("fetch", actors[self._rank], keys, first, seconds).result()
