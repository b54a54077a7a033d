"""The peers' half in a worker. The rank's actor does the fetching and the sending.

A *segment* is the part of a load that one source serves. A *grant* is this engine's leave for a
peer to fetch some blocks, which stay pinned until the grant is given back.
"""

import operator
from typing import NamedTuple

from .._config.budget import Staging
from .._interfaces import Missing, Reader
from .._runtime.messages import Read
from .._runtime.rpc import Address, Connection, Handlers, RemoteError
from .._worker.worker import WorkerParts

STAGING = Staging(lanes=4, lane_bytes=16 << 20, divisor=8)
# For each piece of a load, a peer has `PEER_SECONDS` plus the time that filling all lanes would
# take at `PEER_BYTES_A_SECOND`.
PEER_SECONDS = 2.0
PEER_BYTES_A_SECOND = 100e6


class Peer(NamedTuple):
    """The engine that a load comes from. It is the `origin` of the load's segment."""

    member: int
    actors: list[str]  # For each rank, the name of the actor that has its bytes.
    load: int = 0  # The number by which the scheduler knows the segment.


class PeerReader(Reader):
    """A worker's connection to its actor. The loader's threads read through it."""

    def __init__(self, worker: WorkerParts) -> None:
        self._worker = worker
        self._actor: Connection | None = None
        self._rank = 0
        bytes_in_all_lanes = max(STAGING.lane_bytes, worker.arena.buffer_bytes) * STAGING.lanes
        self.stall_seconds = PEER_SECONDS + bytes_in_all_lanes / PEER_BYTES_A_SECOND
        worker.handlers.add(operator.call, connect_actor=self._connect_actor)
        worker.add_reader("peer", self)

    def read(self, piece: Read, first: int) -> list[bytes]:
        """Have the actor fetch a piece from the segment's peer, into the buffers from `first` on.

        The result would list damaged blocks, but is always empty, since a failure raises.

        It waits until the actor has answered or died, however long that takes, because a late
        answer would write into buffers that another load was using.
        """
        if self._actor is None:
            raise RemoteError("this rank has no actor")
        runtime = self._worker.runtime
        peer = Peer(*piece.origin)
        owner = peer.actors[self._rank]
        born = runtime.result(
            self._actor.call("fetch", owner, piece.keys, first, self.stall_seconds)
        )
        # The scheduler has to know when the blocks were computed before it caches them. It refuses
        # those that are past a limit on age, or from before a purge.
        verdict = self._worker.call_scheduler("fetched", peer.load, born)
        if not runtime.result(verdict):
            raise Missing(piece.keys)
        return []

    def _connect_actor(self, address: Address, rank: int) -> None:
        """Connect to a new actor, which also serves peers, and so asks the scheduler for grants."""
        call = self._worker.call_scheduler
        handlers = Handlers(
            lend=lambda keys: call("lend", keys),
            give_back=lambda grant, damaged: call("give_back", grant, damaged),
        )
        # The connection to an earlier actor is left open. Reads wait on it, and may end only when
        # the actor closes it by dying, which proves that it writes to their buffers no more.
        self._actor = self._worker.runtime.connect(address, handlers)
        self._rank = rank
