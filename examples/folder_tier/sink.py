"""The folder as a `Sink`: it has the workers write the blocks that the manager offers."""

import math
from collections.abc import Sequence

from kvtier.tiering._interfaces import SinkState, WriteLimit
from kvtier.tiering._runtime.rpc import Connection, RemoteError
from kvtier.tiering._runtime.tasks import ask
from kvtier.tiering._runtime.waiting import Condition, Deadline, Task, Wait
from kvtier.tiering._scheduler.tier import TierParts

from .catalog import Catalog
from .files import CHECKSUM_BYTES, Block

_BATCHES_IN_THE_FOLDER = 8  # A full folder is scanned once for each eighth that is written.


class FolderSink:
    """`ranks` has one worker for each different part of a block."""

    title = "the folder tier"
    write_route = "host_to_folder"
    writers = 1
    limit: WriteLimit | None = None

    def __init__(self, parts: TierParts, catalog: Catalog, ranks: Sequence[Connection]) -> None:
        self._ledger = parts.ledger
        self._stats = parts.stats
        self._catalog = catalog
        self._ranks = ranks
        self._block_bytes = parts.workers.slot_bytes + len(ranks) * CHECKSUM_BYTES
        capacity = catalog.plan.size // self._block_bytes
        self._batch_blocks = max(capacity // _BATCHES_IN_THE_FOLDER, 1)
        self._writing: set[int] = set()

    @property
    def state(self) -> SinkState:
        return self._catalog.state

    @property
    def generation(self) -> int:
        return self._catalog.generation

    @property
    def changed(self) -> Condition:
        return self._catalog.changed

    def lacking(self, rows: Sequence[int]) -> list[int]:
        pairs = zip(rows, self._ledger.keys_of(rows), strict=True)
        stored = self._catalog.blocks
        return [row for row, key in pairs if key not in stored and row not in self._writing]

    def room(self, writing: int) -> int:
        if self.state != "ready":
            return 0
        return max(self._batch_blocks - writing, 0)

    def prepare_write(self, rows: list[int]) -> list[int]:
        self._writing.update(rows)
        return rows

    def write(self, rows: list[int], buffers: list[int]) -> Task[bool]:
        """This has no deadline, because the buffers must not be reused while a worker reads."""
        origins = self._ledger.origins
        pairs = zip(rows, self._ledger.keys_of(rows), strict=True)
        blocks = [Block(origins.tenant(row), origins.born(row), key) for row, key in pairs]
        written = self._catalog.in_turn(self._write(blocks, buffers))
        yield Wait([written])
        return written.result()

    def complete_write(self, rows: list[int]) -> None:
        self._writing.difference_update(rows)

    def sync(self, deadline: Deadline) -> Task[None]:
        """The workers have synced each file as they wrote it, so nothing is left to do."""
        yield from ()

    def _write(self, blocks: list[Block], buffers: list[int]) -> Task[bool]:
        catalog = self._catalog
        if self.state != "ready":  # The cache may have been reset while this waited for its turn.
            return False
        size = len(blocks) * self._block_bytes
        try:
            if catalog.used + size > catalog.plan.size:
                yield from catalog.scan(room=self._batch_blocks * self._block_bytes)
            catalog.used += size
            yield from ask(self._ranks, "write_files", blocks, buffers, seconds=math.inf)
        except (OSError, RemoteError) as error:
            # A drain fails while its sink is aside, and the blocks are offered again afterwards.
            catalog.set_aside(f"the folder could not be written: {error}")
            return False
        for block in blocks:
            catalog.blocks[block.key] = block
        self._stats.count("stored_blocks", "folder", len(blocks))
        return True
