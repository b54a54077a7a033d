"""The peers' half in a worker. Its actor fetches the blocks, and lends through it."""

import operator

from .._config.budget import Staging
from .._interfaces import Reader
from .._runtime.messages import Read
from .._runtime.rpc import Address, Connection, Handlers, RemoteError
from .._worker.worker import WorkerParts

STAGING = Staging(lanes=4, lane_bytes=16 << 20, divisor=8)
# A peer has this long for each piece of a load, and the time that all lanes take at this rate.
PEER_SECONDS = 2.0
PEER_BYTES_A_SECOND = 100e6


class PeerReader(Reader):
    """A worker's connection to its actor. The loader's threads read through it."""

    def __init__(self, worker: WorkerParts) -> None:
        self._worker = worker
        self._actor: Connection | None = None
        self._rank = 0
        piece_bytes = max(STAGING.lane_bytes, worker.arena.buffer_bytes) * STAGING.lanes
        self.stall_seconds = PEER_SECONDS + piece_bytes / PEER_BYTES_A_SECOND
        worker.handlers.add(operator.call, connect_actor=self._connect_actor)
        worker.add_reader("peer", self)

    def read(self, piece: Read, first: int) -> list[bytes]:
        """It waits until the actor has answered or died, however long that takes, because a late
        answer would write into buffers that another load was using."""
        if self._actor is None:
            raise RemoteError("this rank has no actor")
        _, actors = piece.origin
        reply = self._actor.call("fetch", actors[self._rank], piece.keys, first, self.stall_seconds)
        self._worker.runtime.result(reply)
        return []

    def _connect_actor(self, address: Address, rank: int) -> None:
        call = self._worker.call_scheduler
        handlers = Handlers(
            lend=lambda keys: call("lend", keys),
            give_back=lambda lease, damaged: call("give_back", lease, damaged),
        )
        # An earlier connection is left open: only its closing by itself proves its actor dead.
        self._actor = self._worker.runtime.connect(address, handlers)
        self._rank = rank
