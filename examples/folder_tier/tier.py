"""The tier's half in the scheduler's process, which keeps its promises while an engine runs."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from kvtier.tiering._board.board import Board
from kvtier.tiering._config.budget import LEAST_SLOTS, too_small
from kvtier.tiering._config.settings import SetupError
from kvtier.tiering._config.sizes import format_size
from kvtier.tiering._interfaces import DrainTerms
from kvtier.tiering._ledger.origins import Erasure
from kvtier.tiering._runtime.receipts import Receipt
from kvtier.tiering._runtime.rpc import Connection
from kvtier.tiering._runtime.tasks import ask
from kvtier.tiering._runtime.waiting import Deadline, Task, Wait
from kvtier.tiering._scheduler.engine import Engine
from kvtier.tiering._scheduler.tier import ErasureJob, Tier, TierParts
from kvtier.tiering._scheduler.workers import START_SECONDS, Workers

from .catalog import Catalog, Plan
from .files import CHECKSUM_BYTES, BlockFile, root_of
from .place import FilesPlace
from .sink import FolderSink
from .source import FolderSource


def blocks_in(size: int, slot_sizes: Sequence[int]) -> int:
    """How many blocks fit into `size` bytes. Raises `SetupError` if that is too few."""
    block_bytes = sum(slot_sizes) + len(slot_sizes) * CHECKSUM_BYTES
    if size < LEAST_SLOTS * block_bytes:
        raise too_small("folder_size", size, LEAST_SLOTS * block_bytes)
    return size // block_bytes


class FolderTier(Tier):
    """The manager calls it with the lock held, so all of its I/O is the catalog's or a worker's."""

    name = "folder"

    def __init__(self, url: str, size: int) -> None:
        self._url = url
        self._size = size
        self._ranks: dict[str, Connection] = {}  # One worker for each different part of a block.

    def prepare(self, engine: Engine, workers: Workers) -> Task[None]:
        if len({worker.info.machine for worker in workers.all}) > 1:
            # A purge would report success, and leave the files on the other machines.
            raise SetupError("kvtier: folder_url needs all workers on one machine: leave it out")
        blocks_in(self._size, workers.slot_sizes)
        folder = os.fsencode(root_of(self._url) / engine.identity.fingerprint)
        for worker in workers.all:
            self._ranks.setdefault(worker.info.copy_of, worker.connection)
            rank = list(self._ranks).index(worker.info.copy_of)
            yield from ask([worker.connection], "open_folder", folder, rank, seconds=START_SECONDS)

    def open(self, parts: TierParts) -> None:
        ranks = list(self._ranks.values())
        plan = Plan(root_of(self._url), parts.engine.identity.fingerprint, len(ranks), self._size)
        self._runtime = parts.runtime
        self._catalog = Catalog(parts, plan)
        self.source = FolderSource(parts, self._catalog)
        self.writer = parts.write_behind(FolderSink(parts, self._catalog, ranks))

    @property
    def is_opening(self) -> bool:
        return self._catalog.state == "opening"

    def summary(self) -> str:
        return f"{format_size(self._size)} in {self._url!a}"

    def boards(self) -> list[Board]:
        return [FilesPlace(self._url).board(self._runtime)]

    def drop(self, erase: bool) -> list[Future[Any]]:
        """The tier stays off after a reset too, as other engines could write the blocks again."""
        catalog = self._catalog
        catalog.turn_off()
        if not erase:
            return []
        fingerprint = catalog.plan.fingerprint
        return [catalog.in_turn(catalog.scan(lambda file: file.fingerprint == fingerprint))]

    def invalidate(self, rows: list[int]) -> None:
        """Other engines may still want these blocks, so the folder keeps them."""

    def drain(self, terms: DrainTerms) -> Task[Receipt]:
        assert self.writer is not None
        try:
            # Without a scan, a block whose file has just been deleted would count as written.
            yield from self._scan(lambda file: False, terms.deadline)
        except OSError as error:
            return Receipt(FolderSink.title, 0, "block", f"the folder was not drained: {error}")
        return (yield from self.writer.drain(terms))

    def forget(self, erasure: Erasure) -> Iterator[None]:
        """The tier holds no rows, and its source asks the ledger what has been erased."""
        yield from ()

    def erase(self, job: ErasureJob) -> Task[list[Receipt]]:
        """A scan ends this engine's writes, and takes the covered blocks out of its catalog."""
        try:
            erased = yield from self._scan(
                lambda file: file.is_covered_by(job.erasure), job.deadline
            )
        except OSError as error:
            return [Receipt(self._url, 0, "file", f"the folder was not erased: {error}")]
        return [Receipt(self._url, erased, "file", None)]

    def levels(self) -> dict[str, float]:
        return {
            "held_bytes:folder": self._catalog.used,
            "budget_bytes:folder": self._size,
            "folder_state:off": 0,
            f"folder_state:{self._catalog.state}": 1,
        }

    def _scan(self, is_unwanted: Callable[[BlockFile], bool], deadline: Deadline) -> Task[int]:
        """Give the number of files removed. Raises `OSError`, which includes `TimeoutError`."""
        scanned = self._catalog.in_turn(self._catalog.scan(is_unwanted))
        yield Wait([scanned], deadline.seconds_left)
        if not scanned.done():
            raise TimeoutError("it has not answered in time")
        return scanned.result()
