"""What the ledger asks of the workers, and what they answer. Only numbers and keys, never bytes.

A block is numbered three ways: by vLLM's `block` on the device, by `buffer` in the host arena and
by `slot` on disk.
"""

from collections.abc import Iterator
from typing import NamedTuple

from .rpc import Address


class WorkerInfo(NamedTuple):
    """What a worker tells the ledger at start-up."""

    address: Address
    arena_address: Address
    slot_bytes: int
    machine: str  # Equal for workers that can share memory.
    ray_node: str | None
    copy_of: str = ""  # Equal for workers that hold the same bytes.


class Moves(NamedTuple):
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


class Reads(NamedTuple):
    generation: (
        int  # Counts the openings of the disk store, so that a late job finds its files gone.
    )
    groups: list[int]
    blocks: list[int]
    slots: list[int]
    keys: list[bytes]


class Fetches(NamedTuple):
    actors: list[str]  # For each rank, the name of the peer's actor that has its bytes.
    groups: list[int]
    blocks: list[int]
    keys: list[bytes]


STALE = "the peer no longer has these blocks"


class Load(NamedTuple):
    request: str
    host: Moves
    disk: Reads
    refusal: str | None = None  # It must fail, but only a worker can tell vLLM so.
    peer: Fetches | None = None

    @property
    def blocks(self) -> list[int]:
        return self.host.blocks + self.disk.blocks + (self.peer.blocks if self.peer else [])


def refused_load(request: str, reason: str) -> Load:
    return Load(request, Moves([], [], []), Reads(0, [], [], [], []), reason)


class Step(NamedTuple):
    number: int
    stores: list[Store]
    overtaken: list[Store]  # Already sent on the channel, but maybe not there yet.
    before_compute: list[int]  # Stores of blocks that this step's forward pass overwrites.
    before_loads: list[int]  # Stores of blocks that this step's loads overwrite.
    loads: list[Load]


class LoadResult(NamedTuple):
    request: str
    damaged: list[bytes]
    disk_error: str | None = None
    other_error: str | None = None
    stopped: bool = False
    peer_error: str | None = None

    @property
    def failed(self) -> bool:
        errors = self.disk_error or self.peer_error or self.other_error
        return bool(self.damaged or errors or self.stopped)


class ChainEntry(NamedTuple):
    """A block's place in its chain, which lets it be announced after a restart."""

    link: int
    key: bytes
    parent: bytes  # Empty for a first block.
    tokens: bytes
    extras: bytes


class Write(NamedTuple):
    generation: int
    buffers: list[int]
    slots: list[int]
    keys: list[bytes]
    stamps: list[int]
    chain: list[ChainEntry]
