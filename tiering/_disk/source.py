"""Loading from the disk tier: which blocks it has, and where they are."""

from collections.abc import Sequence

import numpy as np

from .._interfaces import Coverage, NoHit, Positions, Query, Segment
from .._ledger.ledger import Ledger
from .._ledger.table import DISK, SHARED
from .._runtime.messages import Failure
from .._runtime.stats import Stats
from .._scheduler.memory_sources import held_in
from .lifecycle import DiskLifecycle
from .mirrors import FIRST_SHARED_PLACE


class DiskSource:
    """The disk as a `Source`, in the scheduler's process. The manager's lock guards it.

    Each of a segment's `places` is a shard and a slot, packed as `mirrors.SHARD_SHIFT` describes.
    Its `origin` is the tier's generation when the load was planned. Only the engine's own slots can
    be pinned, so another engine may evict a block from its shard before it has been read.
    """

    name = "disk"
    route = "disk_to_device"
    in_arena = False
    remote = False
    asks_early = False

    def __init__(
        self, ledger: Ledger, stats: Stats, files: DiskLifecycle, has_device: bool
    ) -> None:
        self._ledger = ledger
        self._stats = stats
        self._files = files
        self._has_device = has_device
        self._loads = 0

    def is_loading(self) -> bool:
        """Whether an engine is loading. A script can hold blocks for ever, so it does not count."""
        return self._loads > 0 and self._has_device

    def probe(self, query: Query) -> Coverage | NoHit:
        if self._files.vacating:
            return NoHit.MISS
        return held_in(query, self._ledger, DISK | SHARED)

    def prepare_load(self, query: Query, blocks: Positions) -> Segment | NoHit:
        rows = query.rows_of(blocks)
        places = self._files.places(rows)
        self._ledger.disk.pin(_in_own_shard(rows, places))
        self._loads += 1
        return Segment(blocks, self._ledger.keys_of(rows), places, self._files.generation, rows)

    def load_failed(self, segment: Segment, failure: Failure) -> None:
        if segment.origin != self._files.generation:
            return
        if failure.kind == "unreadable":
            self._files.set_aside("disk_error", failure.detail)
            return
        keys = set(failure.keys)
        has_failed = np.array([key in keys for key in segment.keys])
        places = np.array(segment.places)[has_failed]
        rows = np.array(segment.rows)[has_failed]
        self._files.neighbours.mirrors.lose(places, rows)
        if failure.kind != "missing" and len(rows):
            message = f"{len(rows)} records on disk are damaged, and will be computed again"
            self._stats.fault("checksum", message, len(rows))
            self._ledger.disk.drop(_in_own_shard(rows.tolist(), places.tolist()))

    def release(self, segment: Segment) -> None:
        self._ledger.disk.unpin(_in_own_shard(segment.rows, segment.places))
        self._loads -= 1


def _in_own_shard(rows: Sequence[int], places: list[int]) -> Sequence[int]:
    """The rows whose places are in the engine's own shard."""
    if max(places, default=0) < FIRST_SHARED_PLACE:
        return rows
    return [row for row, place in zip(rows, places, strict=True) if place < FIRST_SHARED_PLACE]
