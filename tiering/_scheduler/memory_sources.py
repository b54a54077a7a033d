"""The two sources that every engine has: host memory, and the device by way of host memory."""

from ...events._chains import only
from .._interfaces import Coverage, NoHit, Patience, Positions, Query, Segment, merge
from .._ledger.ledger import Ledger
from .._ledger.table import GPU, HOST
from .._runtime.messages import Failure
from .core import Core


def held_in(query: Query, ledger: Ledger, tiers: int) -> list[bytes]:
    """The coverage of any of these tiers of the ledger."""
    where = ledger.states.tiers.__getitem__
    table = only(tiers)
    return [bytes(map(where, rows)).translate(table) for rows in query.rows]


class HostSource:
    """Host memory as a `Source`. The manager's lock guards it."""

    name = "cpu"
    route = "host_to_device"
    in_arena = True
    remote = False
    asks_early = False

    def __init__(self, core: Core) -> None:
        self._core = core

    def probe(self, query: Query) -> Coverage | NoHit:
        return held_in(query, self._core.ledger, HOST)

    def prepare_load(self, query: Query, blocks: Positions) -> Segment | NoHit:
        host = self._core.ledger.host
        host.pin(rows := query.rows_of(blocks))
        return Segment(blocks, [], self._core.workers.buffers(host, rows), rows=rows)

    def load_failed(self, segment: Segment, failure: Failure) -> None:
        """Nothing is read, so only the device can fail."""

    def release(self, segment: Segment) -> None:
        self._core.ledger.host.unpin(segment.rows)


class DeviceSource(HostSource):
    """vLLM uses no device block past the end of its own hit. So such blocks are copied to host
    memory, like those that were just evicted, and a later lookup finds them there."""

    name = "gpu"

    def probe(self, query: Query) -> Coverage | NoHit:
        held = held_in(query, self._core.ledger, GPU)
        arriving = self._core.offloader.arriving
        if not arriving:
            return held
        return merge(held, [bytes(map(arriving.__contains__, rows)) for rows in query.rows])

    def prepare_load(self, query: Query, blocks: Positions) -> Segment | NoHit:
        rows = query.rows_of(blocks)
        offloader = self._core.offloader
        if query.patience is Patience.FETCH:
            offloader.stage(rows)
        coming = query.patience is not Patience.NONE and not offloader.arriving.keys().isdisjoint(
            rows
        )
        return NoHit.PENDING if coming else NoHit.NOT_READY
