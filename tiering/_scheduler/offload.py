"""The ledger's view of the device: which block holds what, and the copies to the host."""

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

    def __init__(
        self, ledger: Ledger, workers: Workers, stats: Stats, blocks: int, step_tokens: int
    ) -> None:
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
        self._lost: list[int] = []
        # Two steps' worth of blocks are copied ahead, if the tiers can spare that many.
        a_step = sum(-(-step_tokens // group.block_size) for group in ledger.shape.groups)
        self._ahead = min(2 * a_step, workers.host.slots // 4, blocks // 4)
        self._evicted = 0  # Since the last look ahead.

    @property
    def device_blocks(self) -> int:
        return min(len(self._on_device.block_of), self._on_device.size)

    def arrive(
        self, blocks: Sequence[int], rows: Sequence[int], as_tails: bool = False
    ) -> list[int]:
        """These blocks hold these rows, complete as of step `written_by`."""
        self._ledger.enter_device(new := self._on_device.add(blocks, rows, as_tails))
        return new

    def lose(self, blocks: Sequence[int]) -> None:
        """These blocks are out of the device's cache, and not to be kept."""
        if blocks:
            self._ledger.leave_device(list(self._on_device.remove(blocks)))
            self._lost += blocks

    def lose_if(self, is_chosen: RowTest) -> list[int]:
        """The same for the blocks of the chosen rows, which it returns."""
        blocks = self._on_device.blocks_where(is_chosen)
        self.lose(blocks)
        return blocks

    def plan_step(self, number: int, changes: DeviceChanges, loads: list[Load]) -> Step:
        """Plan the copies of the blocks that this step overwrites."""
        self.lose(changes.lost)
        reused = changes.reused
        step = Step(number, [], [], [], [], loads)
        if not reused and not self._lost:
            return step
        loaded = {block for load in loads for block in load.blocks}
        for block in (*self._lost, *reused) if self._reading else ():
            for copy in self._reading.pop(block, ()):
                fence = step.before_loads if block in loaded else step.before_compute
                if copy.job.number not in fence:
                    fence.append(copy.job.number)
                    step.overtaken.append(copy.job)
        self._lost.clear()

        sources = self._on_device.remove(reused)
        self._stats.count("evicted_blocks", "gpu", len(sources))
        # vLLM evicts a chain's end first, and its start is the part to keep.
        wanted = self._wanted(reversed(sources))
        placed = self._ledger.leave_device(list(sources), wanted)
        self._stats.dropped("host_refused", len(wanted) - len(placed))
        for fence, is_loaded in ((step.before_compute, False), (step.before_loads, True)):
            # In the order of eviction again, which is the order in which a load fills them.
            rows = [row for row in reversed(placed) if (sources[row] in loaded) == is_loaded]
            for copy in self._open_pieces(rows, sources):
                step.stores.append(copy.job)
                fence.append(copy.job.number)
        return step

    def next_to_copy(self, changes: DeviceChanges) -> Sequence[int]:
        """The head of vLLM's free queue, each time that it has moved far enough."""
        self._evicted += len(changes.reused)
        if not self._ahead or self._evicted <= self._ahead // 2:
            return ()
        self._evicted = 0
        return changes.next_to_go(self._ahead)

    def copy_ahead(self, blocks: Sequence[int]) -> None:
        """Copy the blocks that the device will evict next, so that no step has to wait for them."""
        rows = [row for _, row in reversed(self._on_device.contents(blocks))]
        self._ledger.host.expect(set(rows))
        self.stage(rows, force=False)

    def stage(self, rows: Sequence[int], force: bool = True) -> list[int]:
        """Start copying rows that are on the device. Returns those that got a host slot."""
        tiers = self._ledger.states.tiers
        wanted = self._wanted(row for row in rows if tiers[row] & GPU)
        placed = self._ledger.host.reserve(wanted, force)
        for copy in self._open_pieces(placed, self._on_device.block_of):
            for block in copy.job.moves.blocks:
                self._reading.setdefault(block, []).append(copy)
            for leader in self._workers.leaders:
                leader.call("store", copy.job)
        return placed

    def stored(self, number: int, error: str | None, seconds: float) -> None:
        """A worker's part of a copy is over."""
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
            if copy in (readers := self._reading.get(block, [])):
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
        """Blocks are about to be reused, or unmapped, without a word from vLLM."""
        self.void_copies()
        self._on_device = DeviceBlocks(self._on_device.size)
        self._ledger.host.expect(set())
        self._ledger.clear(GPU)

    def _wanted(self, rows: Iterable[int]) -> list[int]:
        storable = self._ledger.storable
        slot = self._ledger.host.slot
        return [row for row in rows if storable[row] and not slot[row]] if self.enabled else []

    def _open_pieces(self, rows: list[int], block_of: Mapping[int, int]) -> list[Copy]:
        most = self._workers.host.piece_blocks
        return [self._open(rows[at : at + most], block_of) for at in range(0, len(rows), most)]

    def _open(self, rows: list[int], block_of: Mapping[int, int]) -> Copy:
        blocks = [block_of[row] for row in rows]
        groups = list(map(self._ledger.blocks.contents.group, rows))
        moves = Moves(groups, blocks, self._workers.buffers(self._ledger.host, rows))
        job = Store(next(self._numbers), self.written_by, moves)
        copy = Copy(job, rows, len(self._workers.leaders))
        self._copies[job.number] = copy
        self.arriving.update(dict.fromkeys(rows, copy))
        return copy
