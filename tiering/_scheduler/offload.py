"""The ledger's view of the device: which block holds what, and the copies to the host."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from .._ledger.ledger import Ledger
from .._ledger.table import GPU, column
from .._runtime.messages import Load, Moves, Step, Store
from .._runtime.tasks import TaskLoop
from .workers import Workers


@dataclass(slots=True, eq=False)
class Copy:
    job: Store
    rows: list[int]
    started: float
    replies_due: int
    void: bool = False
    settled: Future[None] = field(default_factory=Future)


class _Homes:
    """Rows by device block, and back. vLLM can hold the same prefix in several blocks."""

    def __init__(self, blocks: int) -> None:
        self.row_at = column(blocks, "i")
        self.block_of: dict[int, int] = {}
        self._twins: dict[int, list[int]] = {}

    def add(self, blocks: Sequence[int], rows: Sequence[int]) -> list[int]:
        """Returns the rows that are new to the device."""
        new = []
        for block, row in zip(blocks, rows, strict=True):
            if self.row_at[block]:
                continue
            self.row_at[block] = row
            if row in self.block_of:
                self._twins.setdefault(row, []).append(block)
            else:
                self.block_of[row] = block
                new.append(row)
        return new

    def remove(self, blocks: Sequence[int]) -> dict[int, int]:
        """Returns the rows that have left the device, each with its last block."""
        gone, row_at = {}, self.row_at
        for block in blocks:
            if not (row := row_at[block]):
                continue
            row_at[block] = 0
            if twins := self._twins.get(row):
                twins.append(self.block_of[row])
                twins.remove(block)
                self.block_of[row] = twins.pop()
                if not twins:
                    del self._twins[row]
            else:
                gone[row] = self.block_of.pop(row)
        return gone


class Offloader:
    """Free blocks are never pinned on the device. If one is reused while it is being copied, the
    step that reuses it waits for the copy."""

    def __init__(self, ledger: Ledger, tasks: TaskLoop, workers: Workers, blocks: int) -> None:
        self.arriving: dict[int, Copy] = {}
        self.written_by = 0
        self.enabled = workers.host.slots > 0
        self._ledger, self._tasks, self._workers = ledger, tasks, workers
        self._homes = _Homes(blocks)
        self._numbers = itertools.count(1)
        self._copies: dict[int, Copy] = {}
        self._reading: dict[int, Copy] = {}
        self._lost: list[int] = []

    @property
    def device_blocks(self) -> int:
        return len(self._homes.block_of)

    def arrive(self, blocks: Sequence[int], rows: Sequence[int]) -> list[int]:
        """These blocks hold these rows, complete as of step `written_by`."""
        self._ledger.enter_device(new := self._homes.add(blocks, rows))
        return new

    def lose(self, blocks: Sequence[int]) -> None:
        """These blocks are out of the device's cache, and not to be kept."""
        self._ledger.leave_device(list(self._homes.remove(blocks)))
        self._lost += blocks

    def plan_step(self, number: int, reused: Sequence[int], loads: list[Load]) -> Step:
        """Catch the blocks that this step overwrites, given in the order of their eviction."""
        step = Step(number, [], [], [], [], loads)
        if not reused and not self._lost:
            return step
        loaded = {block for load in loads for block in load.blocks}
        for block in (*self._lost, *reused) if self._reading else ():
            if copy := self._reading.pop(block, None):
                fence = step.before_loads if block in loaded else step.before_compute
                if copy.job.number not in fence:
                    fence.append(copy.job.number)
                    step.overtaken.append(copy.job)
        self._lost.clear()

        sources = self._homes.remove(reused)
        self._tasks.stats.count("evicted_blocks", "gpu", len(sources))
        # vLLM evicts a chain's tail first, and the head is the part to keep.
        wanted = self._wanted(reversed(sources))
        placed = self._ledger.leave_device(list(sources), wanted)
        self._tasks.stats.dropped("host_refused", len(wanted) - len(placed))
        for fence, is_loaded in ((step.before_compute, False), (step.before_loads, True)):
            # In the order of eviction again, which is the order in which a load fills them.
            rows = [row for row in reversed(placed) if (sources[row] in loaded) == is_loaded]
            for copy in self._open_pieces(rows, sources):
                step.stores.append(copy.job)
                fence.append(copy.job.number)
        return step

    def look_ahead(self, blocks: Sequence[int]) -> None:
        """Copy the blocks that the device will evict next, so that no step has to wait for them."""
        rows = [row for block in reversed(blocks) if (row := self._homes.row_at[block])]
        self._ledger.host.expect(set(rows))
        self.stage(rows, force=False)

    def stage(self, rows: Sequence[int], force: bool = True) -> list[int]:
        """Start copying rows that are on the device. Returns those that got a host slot."""
        tiers = self._ledger.states.tiers
        wanted = self._wanted(row for row in rows if tiers[row] & GPU)
        placed = self._ledger.host.reserve(wanted, force)
        for copy in self._open_pieces(placed, self._homes.block_of):
            self._reading.update(dict.fromkeys(copy.job.moves.blocks, copy))
            for link in self._workers.leaders:
                link.call("store", *copy.job)
        return placed

    def stored(self, number: int, error: str | None) -> None:
        """A worker's part of a copy is over."""
        copy, stats = self._copies[number], self._tasks.stats
        if error and not copy.void:
            copy.void = True
            stats.fault("device_copy", f"a copy from the device failed: {error}")
            stats.dropped("copy_failed", len(copy.rows))
        copy.replies_due -= 1
        if copy.replies_due:
            return
        del self._copies[number]
        for row, block in zip(copy.rows, copy.job.moves.blocks, strict=True):
            del self.arriving[row]
            if self._reading.get(block) is copy:
                del self._reading[block]
        if not copy.void:
            self._ledger.host.commit(copy.rows)
            stats.moved("device_to_host", len(copy.rows) * self._workers.slot_bytes, copy.started)
        self._ledger.host.unpin(copy.rows)
        copy.settled.set_result(None)

    def void_copies(self) -> None:
        for copy in self._copies.values():
            copy.void = True

    def reset_device(self) -> None:
        """Blocks are about to be reused, or unmapped, without a word from vLLM."""
        self.void_copies()
        self._homes = _Homes(len(self._homes.row_at))
        self._ledger.host.expect(set())
        self._ledger.clear(GPU)

    def _wanted(self, rows: Iterable[int]) -> list[int]:
        storable, slot = self._ledger.storable, self._ledger.host.slot
        return [row for row in rows if storable[row] and not slot[row]] if self.enabled else []

    def _open_pieces(self, rows: list[int], block_of: Mapping[int, int]) -> list[Copy]:
        most = self._workers.host.piece_blocks
        return [self._open(rows[at : at + most], block_of) for at in range(0, len(rows), most)]

    def _open(self, rows: list[int], block_of: Mapping[int, int]) -> Copy:
        blocks = [block_of[row] for row in rows]
        groups = list(map(self._ledger.blocks.contents.group, rows))
        moves = Moves(groups, blocks, self._workers.buffers(self._ledger.host, rows))
        job = Store(next(self._numbers), self.written_by, moves)
        copy = Copy(job, rows, self._tasks.runtime.now(), len(self._workers.leaders))
        self._copies[job.number] = copy
        self.arriving.update(dict.fromkeys(rows, copy))
        return copy
