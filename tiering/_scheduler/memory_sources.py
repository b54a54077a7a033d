"""The two sources that every engine has: host memory, and the device by way of host memory."""

from .._interfaces import Coverage, NoHit, Patience, Positions, Query, Segment, merge
from .._ledger.ledger import Ledger
from .._ledger.table import GPU, HOST
from .._runtime.messages import Failure
from .offload import Offloader
from .workers import Workers


def held_in(query: Query, ledger: Ledger, tiers: int) -> Coverage:
    """Which of the query's blocks are in any of the tiers whose bits are set in `tiers`."""
    return [ledger.where.coverage(rows, tiers) for rows in query.rows]


class HostSource:
    """Host memory as a `Source`, whose interface explains each member.

    The manager's lock guards it.
    """

    name = "cpu"
    route = "host_to_device"
    in_arena = True
    remote = False
    asks_early = False

    def __init__(self, ledger: Ledger, workers: Workers) -> None:
        self._ledger = ledger
        self._workers = workers

    def probe(self, query: Query) -> Coverage | NoHit:
        return held_in(query, self._ledger, HOST)

    def prepare_load(self, query: Query, blocks: Positions) -> Segment | NoHit:
        host = self._ledger.host
        rows = query.rows_of(blocks)
        host.pin(rows)
        return Segment(blocks, keys=[], places=self._workers.buffers(host, rows), rows=rows)

    def load_failed(self, segment: Segment, failure: Failure) -> None:
        """Keep the blocks. Only the copy to the device can have failed, so they are still sound."""

    def release(self, segment: Segment) -> None:
        self._ledger.host.unpin(segment.rows)


class DeviceSource(HostSource):
    """The device blocks that lie past the end of vLLM's own hit, which vLLM does not use.

    This source never loads anything itself. It has its blocks copied to host memory, where a later
    lookup finds them.
    """

    name = "gpu"

    def __init__(self, ledger: Ledger, workers: Workers, offloader: Offloader) -> None:
        super().__init__(ledger, workers)
        self._offloader = offloader

    def probe(self, query: Query) -> Coverage | NoHit:
        """The blocks on the device, and those that have left it and are still being copied."""
        held = held_in(query, self._ledger, GPU)
        arriving = self._offloader.arriving
        if not arriving:
            return held
        return merge(held, [bytes(map(arriving.__contains__, rows)) for rows in query.rows])

    def prepare_load(self, query: Query, blocks: Positions) -> NoHit:
        """Start the copies to host memory, if the request will wait for them.

        `PENDING` tells the request to wait, as some of its blocks are being copied. `NOT_READY`
        tells it to go on without them.
        """
        if query.patience is Patience.NONE:
            return NoHit.NOT_READY
        rows = query.rows_of(blocks)
        if query.patience is Patience.FETCH:
            self._offloader.copy_to_host(rows)
        if self._offloader.arriving.keys().isdisjoint(rows):
            return NoHit.NOT_READY
        return NoHit.PENDING
