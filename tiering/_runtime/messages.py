"""What the scheduler asks of the workers, and what they answer: numbers and keys, never KV.

A `block` is vLLM's, on the device. A `buffer` is the room for one block in a worker's arena.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from .rpc import Address

CopyPath = Literal["kernel", "dma", "cpu", "plain"]
"""How a worker copies. `kernel` is `dma`, with a Triton kernel that loads small pages."""


class WorkerInfo(NamedTuple):
    """What a worker tells the scheduler at start-up."""

    address: Address
    arena_address: Address
    slot_bytes: int
    machine: str  # Equal for workers that can share memory.
    ray_node: str | None
    copy_of: str = ""  # Equal for workers that hold the same bytes.


class LaneBudget(NamedTuple):
    """One source's staging buffers. Workers that share an arena each have `count` lanes."""

    first: int
    lanes: int
    lane_buffers: int


class HostBudget(NamedTuple):
    """How an arena is divided. The staging buffers come first, and then the host tier's slots."""

    slots: int
    staging: int
    lanes: dict[str, LaneBudget]
    piece_blocks: int = 1  # The most blocks in one copy between the device and the arena.

    def buffer(self, slot: int) -> int:
        return self.staging + slot - 1


class WorkerPlan(NamedTuple):
    host: HostBudget
    machine_bytes: int  # Of all this engine's arenas on the worker's machine.
    leader: Address | None  # The worker whose arena and files this one shares.
    replica: int  # Its number among those that share them. The leader is 0.
    copy_path: str


class Moves(NamedTuple):
    """Copies between device blocks and arena buffers."""

    groups: list[int]
    blocks: list[int]
    buffers: list[int]

    def pieces(self, most: int) -> Iterator["Moves"]:
        for at in range(0, len(self.blocks), most):
            yield Moves(*(part[at : at + most] for part in self))


class Store(NamedTuple):
    """Copy from the device to the arena, once step `written_by` has finished writing."""

    number: int
    written_by: int
    moves: Moves


class Read(NamedTuple):
    """A source's `Segment`, with the device blocks that it goes to."""

    source: str
    origin: Any
    groups: list[int]
    blocks: list[int]
    keys: list[bytes]
    places: list[int]

    def pieces(self, most: int) -> Iterator["Read"]:
        for at in range(0, len(self.blocks), most):
            yield Read(self.source, self.origin, *(part[at : at + most] for part in self[2:]))  # type: ignore[arg-type]


class Load(NamedTuple):
    request: str
    direct: Moves = Moves([], [], [])  # Blocks that are in the arena already.
    reads: Sequence[Read] = ()
    refusal: str | None = None  # The load must fail, and only a worker can tell vLLM so.

    @property
    def blocks(self) -> list[int]:
        return self.direct.blocks + [block for read in self.reads for block in read.blocks]


class Step(NamedTuple):
    number: int
    stores: list[Store]
    overtaken: list[Store]  # Stores that were sent on the channel, and may arrive after this step.
    before_compute: list[int]  # Stores of blocks that this step's forward pass overwrites.
    before_loads: list[int]  # Stores of blocks that this step's loads overwrite.
    loads: list[Load]


class Failure(NamedTuple):
    """`missing` blocks have been evicted at the source, which is no fault."""

    kind: Literal["damaged", "missing", "unreadable", "device", "stopped"]
    source: str = ""
    detail: str = ""
    keys: Sequence[bytes] = ()


class LoadResult(NamedTuple):
    request: str
    failures: Sequence[Failure] = ()
