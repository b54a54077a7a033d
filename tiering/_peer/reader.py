"""The peers' half in a worker. Its actor fetches the blocks, and lends through it."""

import math
import operator

from .._config.budget import Staging
from .._runtime.messages import Read
from .._runtime.rpc import Address, Connection, Handlers, RemoteError
from .._worker.worker import WorkerParts

STAGING = Staging(lanes=4, lane_bytes=16 << 20, divisor=8)
# A peer has this long for its part of a load, and the time that the bytes take at this rate.
PEER_SECONDS, PEER_BYTES_A_SECOND = 2.0, 100e6


class PeerReader:
    """A worker's connection to its actor. The loader's threads read through it."""

    stall_seconds = math.inf

    def __init__(self, worker: WorkerParts) -> None:
        self._worker = worker
        self._actor: Connection | None = None
        self._rank = 0
        worker.handlers.add(operator.call, connect_actor=self._connect_actor)
        worker.add_reader("peer", self)

    def seconds_for(self, size: int) -> float:
        return PEER_SECONDS + size / PEER_BYTES_A_SECOND

    def read(self, piece: Read, first: int, seconds: float) -> list[bytes]:
        """It waits until the actor has answered or died, however long that takes, because a late
        answer would write into buffers that another load was using."""
        if self._actor is None:
            raise RemoteError("this rank has no actor")
        reply = self._actor.call(
            "fetch", piece.origin.actors[self._rank], piece.keys, first, seconds
        )
        self._worker.runtime.result(reply)
        return []

    def _connect_actor(self, address: Address, rank: int) -> None:
        call = self._worker.call_scheduler
        handlers = Handlers(
            lend=lambda keys: call("lend", keys),
            give_back=lambda lease, damaged: call("give_back", lease, damaged),
        )
        # An earlier connection is left open: only its closing by itself proves its actor dead.
        self._actor, self._rank = self._worker.runtime.connect(address, handlers), rank
