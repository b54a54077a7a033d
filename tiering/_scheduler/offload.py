"""The ledger's view of the device: which block holds what, and the copies to the host.

A step *fences* a copy when it waits for that copy before it overwrites the copy's device blocks.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from .._ledger.ledger import Ledger
from .._ledger.table import GPU
from .._runtime.messages import Load, Moves, Step, Store
from .._runtime.stats import Stats
from .device_blocks import DeviceBlocks, RowTest
from .workers import Workers


@dataclass(slots=True, eq=False)
class Copy:
    """A store under way. A `void` one brings bytes that are not to be kept."""

    job: Store
    rows: list[int]
    replies_due: int
    void: bool = False
    seconds: float = 0.0  # The longest that a worker took.
    settled: Future[None] = field(default_factory=Future)


class DeviceChanges(NamedTuple):
    """What vLLM's block pool has done for a step."""

    reused: Sequence[int]  # Cached blocks that the step overwrites, in the order of their eviction.
    lost: Sequence[int] = ()  # Blocks that lost their hash in any other way.
    next_to_go: Callable[[int], Sequence[int]] = lambda count: ()  # The head of the free queue.


class Offloader:
    """Copies blocks from the device to host memory. The manager's lock guards it.

    Free blocks are never pinned on the device. If one is reused while it is being copied, the step
    that reuses it waits for the copy.
    """

    def __init__(self, ledger: Ledger, workers: Workers, stats: Stats, blocks: int) -> None:
        self.arriving: dict[int, Copy] = {}  # By row: the copy that brings it to host memory.
        self.written_by = 0  # The last step whose output has come back.
        self.enabled = workers.host.slots > 0
        self._ledger = ledger
        self._workers = workers
        self._stats = stats
        self._on_device = DeviceBlocks(blocks)
        self._numbers = itertools.count(1)
        self._copies: dict[int, Copy] = {}
        # By device block: copies that no step has fenced. A block with a tail can have several.
        self._reading: dict[int, list[Copy]] = {}
        # Device blocks that were lost since the last step was planned. vLLM can reuse them without
        # notice, so the next step fences their copies.
        self._lost: list[int] = []

    @property
    def device_blocks(self) -> int:
        """About how many device blocks are cached. It counts rows, and tails can share a block."""
        return min(len(self._on_device.block_of), self._on_device.size)

    def arrive(
        self, blocks: Sequence[int], rows: Sequence[int], as_tails: bool = False
    ) -> list[int]:
        """Each block now holds its row, as of step `written_by`. Returns the rows that are new."""
        new = self._on_device.add(blocks, rows, as_tails)
        self._ledger.enter_device(new)
        return new

    def lose(self, blocks: Sequence[int]) -> None:
        """Forget these device blocks, which have left vLLM's cache and are not to be copied."""
        if blocks:
            self._ledger.leave_device(list(self._on_device.remove(blocks)))
            self._lost += blocks

    def lose_if(self, is_chosen: RowTest) -> list[int]:
        """Lose the device blocks of the chosen rows, and return those blocks."""
        blocks = self._on_device.blocks_where(is_chosen)
        self.lose(blocks)
        return blocks

    def plan_step(self, number: int, changes: DeviceChanges, loads: list[Load]) -> Step:
        """Plan the copies of the blocks that this step overwrites."""
        self.lose(changes.lost)
        step = Step(number, [], [], [], [], loads)
        if not changes.reused and not self._lost:
            return step
        loaded = {block for load in loads for block in load.blocks}
        if self._reading:
            self._fence_copies(step, [*self._lost, *changes.reused], loaded)
        self._lost.clear()
        self._offload(step, changes.reused, loaded)
        return step

    def _fence_copies(self, step: Step, overwritten: list[int], loaded: set[int]) -> None:
        """Make the step wait for the copies under way that read any block which it overwrites."""
        for block in overwritten:
            for copy in self._reading.pop(block, ()):
                fence = step.before_loads if block in loaded else step.before_compute
                if copy.job.number not in fence:
                    fence.append(copy.job.number)
                    step.overtaken.append(copy.job)

    def _offload(self, step: Step, reused: Sequence[int], loaded: set[int]) -> None:
        """Add a store to the step for each evicted block that host memory wants."""
        sources = self._on_device.remove(reused)
        self._stats.count("evicted_blocks", "gpu", len(sources))
        # vLLM evicts a chain's end first, and its start is the part to keep.
        wanted = self._wanted(reversed(sources))
        placed = self._ledger.leave_device(list(sources), wanted)
        self._stats.dropped("host_refused", len(wanted) - len(placed))
        for fence, is_loaded in ((step.before_compute, False), (step.before_loads, True)):
            # They are copied in the order of eviction, which is the order of a load's writes too.
            rows = [row for row in reversed(placed) if (sources[row] in loaded) == is_loaded]
            for copy in self._open_pieces(rows, sources):
                step.stores.append(copy.job)
                fence.append(copy.job.number)

    def rows_in(self, blocks: Sequence[int]) -> list[int]:
        return [row for _, row in self._on_device.contents(blocks)]

    def copy_to_host(
        self, rows: Sequence[int], force: bool = True, most: int | None = None
    ) -> list[int]:
        """Start to copy those of these rows that only the device has, up to `most` of them.

        With `force` they evict blocks that are worth more. Returns those that got a host slot.
        """
        wanted = self._wanted(self._ledger.where.those_in(rows, GPU))
        placed = self._ledger.host.reserve(wanted[:most], force)
        for copy in self._open_pieces(placed, self._on_device.block_of):
            for block in copy.job.moves.blocks:
                self._reading.setdefault(block, []).append(copy)
            for leader in self._workers.leaders:
                leader.call("store", copy.job)
        return placed

    def copies_of(self, rows: Iterable[int]) -> list[Copy]:
        """The copies that are bringing any of these rows to host memory."""
        arriving = self.arriving
        return list(dict.fromkeys(arriving[row] for row in rows if row in arriving))

    def stored(self, number: int, error: str | None, seconds: float) -> None:
        """Take in one worker's answer for a store. The last answer ends the copy."""
        copy = self._copies[number]
        stats = self._stats
        if error and not copy.void:
            copy.void = True
            stats.fault("device_copy", f"a copy from the device failed: {error}")
            stats.dropped("copy_failed", len(copy.rows))
        copy.replies_due -= 1
        copy.seconds = max(copy.seconds, seconds)
        if copy.replies_due:
            return
        del self._copies[number]
        for row, block in zip(copy.rows, copy.job.moves.blocks, strict=True):
            del self.arriving[row]
            readers = self._reading.get(block, [])
            if copy in readers:
                readers.remove(copy)
                if not readers:
                    del self._reading[block]
        if not copy.void:
            self._ledger.host.commit(copy.rows)
            stats.moved("device_to_host", len(copy.rows) * self._workers.slot_bytes, copy.seconds)
        self._ledger.host.unpin(copy.rows)
        copy.settled.set_result(None)

    def void_copies(self) -> None:
        for copy in self._copies.values():
            copy.void = True

    def reset_device(self) -> None:
        """Forget all device blocks, since vLLM is about to reuse or unmap them without notice."""
        self.void_copies()
        self._on_device = DeviceBlocks(self._on_device.size)
        self._ledger.host.expect(set())
        self._ledger.clear(GPU)

    def _wanted(self, rows: Iterable[int]) -> list[int]:
        """The rows that may be stored, and that have no host slot yet."""
        if not self.enabled:
            return []
        storable = self._ledger.storable
        slot = self._ledger.host.slot
        return [row for row in rows if storable[row] and not slot[row]]

    def _open_pieces(self, rows: list[int], block_of: Mapping[int, int]) -> list[Copy]:
        most = self._workers.host.piece_blocks
        return [self._open(rows[at : at + most], block_of) for at in range(0, len(rows), most)]

    def _open(self, rows: list[int], block_of: Mapping[int, int]) -> Copy:
        """Record a copy of these rows, which have host slots. The caller must send its job."""
        blocks = [block_of[row] for row in rows]
        groups = list(map(self._ledger.blocks.contents.group, rows))
        moves = Moves(groups, blocks, self._workers.buffers(self._ledger.host, rows))
        job = Store(next(self._numbers), self.written_by, moves)
        copy = Copy(job, rows, len(self._workers.leaders))
        self._copies[job.number] = copy
        self.arriving.update(dict.fromkeys(rows, copy))
        return copy
