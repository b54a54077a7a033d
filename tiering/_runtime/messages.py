"""What the scheduler asks of the workers, and what they answer: numbers and keys, never KV.

A `block` is vLLM's, on the device. A `buffer` is the room for one block in a worker's arena.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from .interpreter import Interpreter
from .rpc import Address

CopyPath = Literal["kernel", "dma", "cpu", "plain"]
"""How a worker copies. `kernel` is `dma`, with a Triton kernel that loads small pages."""

ARENA = ""
"""The source of the part of a load that is in host memory already."""
NOWHERE = -1
"""Stands in for the device block of a read that is made only to time a source."""


class Weighing(NamedTuple):
    """A worker's answer to a check of its weights."""

    changes: int  # How many it has found since it started, so that a lost answer loses none.
    tensor: str  # For the log: where it found the last change, such as a tensor's name.
    is_complete: bool  # False while the weights are asleep or being rewritten.
    seconds: float  # The least that it has ever taken to read all the weights.


class WorkerInfo(NamedTuple):
    """What a worker tells the scheduler at start-up."""

    address: Address
    arena_address: Address
    slot_bytes: int
    machine: str  # Equal for workers that can share memory.
    ray_node: str | None
    copy_of: str = ""  # Equal for workers that hold the same bytes.
    python: Interpreter | None = None  # For the rank's Ray actor.


class LaneBudget(NamedTuple):
    """One source's staging buffers. Workers that share an arena each have this many lanes."""

    first: int  # The number of the source's first buffer in the arena.
    lanes: int
    lane_buffers: int

    def seconds_for(self, blocks: int, pace: float, ahead: int = 0) -> float:
        """The time to read so many blocks, behind `ahead` others, at a `Transfer.pace`.

        The lanes share the work, but one lane alone reads each `lane_buffers` blocks.
        """
        return pace * max((blocks + ahead) / self.lanes, min(blocks, self.lane_buffers))


class HostBudget(NamedTuple):
    """How an arena is divided. The staging buffers come first, and then the host tier's slots."""

    slots: int
    staging: int
    lanes: dict[str, LaneBudget]
    piece_blocks: int = 1  # The most blocks in one copy between the device and the arena.

    def buffer(self, slot: int) -> int:
        """The arena buffer of a host slot. Slots count from 1."""
        return self.staging + slot - 1


class WorkerPlan(NamedTuple):
    """What the scheduler tells a worker at start-up."""

    host: HostBudget
    machine_bytes: int  # Of all this engine's arenas on the worker's machine.
    leader: Address | None  # The worker whose arena and files this one shares.
    replica: int  # Its number among those that share them. The leader is 0.
    copy_path: str
    made_bytes: int = 0  # The part of `machine_bytes` that exists once this worker has its arena.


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


class TimeLimit(NamedTuple):
    """How long reading may take, before it is better to compute the tokens."""

    seconds: float
    least_seconds: float  # A read that is this short is always allowed.
    keeps_prefix: bool  # Whether vLLM can use the start of a load that ends early.

    def allows(self, seconds: float, share: float = 1.0) -> bool:
        """Whether reading the last `share` of the blocks may take so many more seconds."""
        # Unless vLLM can keep the blocks before them, giving these up loses the whole load.
        worth = self.seconds * share if self.keeps_prefix else self.seconds
        return seconds <= max(worth, self.least_seconds)


class Read(NamedTuple):
    """One source's part of a load: its `Segment`, with the device blocks that it goes to.

    `Segment`, in `_interfaces.py`, explains `origin` and `places`.
    """

    source: str
    origin: Any
    groups: list[int]
    blocks: list[int]
    keys: list[bytes]
    places: list[int]
    limit: TimeLimit | None = None

    def piece(self, span: slice) -> "Read":
        groups = self.groups[span]
        blocks = self.blocks[span]
        keys = self.keys[span]
        return Read(self.source, self.origin, groups, blocks, keys, self.places[span])


class Load(NamedTuple):
    """All that one request is to get on the device."""

    request: str
    direct: Moves = Moves([], [], [])  # Blocks that are in the arena already.
    reads: Sequence[Read] = ()
    refusal: str | None = None  # The load must fail, and only a worker can tell vLLM so.

    @property
    def blocks(self) -> list[int]:
        return self.direct.blocks + [block for read in self.reads for block in read.blocks]


class Step(NamedTuple):
    """What a worker must do around one of the engine's steps. Stores are named by number."""

    number: int
    stores: list[Store]
    # Stores that this step waits for, but that were sent earlier by a direct call. The step repeats
    # them, because it may reach the worker before that call does.
    overtaken: list[Store]
    before_compute: list[int]  # Stores of blocks that this step's forward pass overwrites.
    before_loads: list[int]  # Stores of blocks that this step's loads overwrite.
    loads: list[Load]


class Failure(NamedTuple):
    """Why a part of a load did not arrive.

    Two kinds are no fault: `missing` blocks have been evicted at the source, and `slow` ones would
    have come after their `TimeLimit`.
    """

    kind: Literal["damaged", "missing", "slow", "unreadable", "device", "stopped"]
    source: str = ""
    detail: str = ""
    keys: Sequence[bytes] = ()


class Transfer(NamedTuple):
    """How one source's part of a load went."""

    source: str
    blocks: int  # How many arrived, from the first on.
    seconds: float
    pace: float | None = None  # The seconds that a lane has lately needed to read one block.


class LoadResult(NamedTuple):
    request: str
    failures: Sequence[Failure] = ()
    transfers: Sequence[Transfer] = ()
