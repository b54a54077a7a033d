"""One partition of the directory: which members may hold which blocks. Members can rebuild it.

It knows a block only by a 64-bit digest of its key, so its answers are hints.
"""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

PARTITIONS = 4
BEAT_SECONDS = 2.0
_SILENT_SECONDS = 7.0
_FIRST_CALL_SECONDS = 60.0  # On a busy node it can come long after the actor has started.
_MOST_HOLDERS = 4
_SWEEP_BLOCKS = 10_000


class Holder(NamedTuple):
    member: int
    actors: list[str]  # For each rank, the name of the actor that has its bytes.
    held: bytes  # For each block that was asked about, 1 or 0.


@dataclass(slots=True)
class _Member:
    """One engine's entry in a `Table`."""

    number: int
    bit: int
    actors: list[str]
    heard: float


def pack(digests: Sequence[int]) -> bytes:
    return np.array(digests, "<i8").tobytes()


def unpack(raw: bytes) -> list[int]:
    digests: list[int] = np.frombuffer(raw, "<i8").tolist()
    return digests


def to_take(nodes: Sequence[str], here: str) -> list[int]:
    """Given each partition's node, those that should move here to even out the nodes' shares."""
    nodes = list(nodes)
    taken = list[int]()
    while True:
        most, partition = max((nodes.count(node), n) for n, node in enumerate(nodes))
        if most < nodes.count(here) + 2:
            return taken
        nodes[partition] = here
        taken.append(partition)


class Table:
    """A partition's members and blocks, with a block's holders as the bits of one integer.

    It is in the `Directory` actor, whose threads use it under that actor's lock.
    """

    def __init__(self) -> None:
        self.blocks: dict[int, int] = {}
        self.members: dict[int, _Member] = {}
        self._by_bit: dict[int, _Member] = {}
        self._present = self._removed = 0

    def add_member(self, member: int, actors: list[str], now: float) -> None:
        """Whatever the member held before is forgotten."""
        self.remove_member(member)
        taken = self._present | self._removed
        bit = ~taken & (taken + 1)
        self.members[member] = self._by_bit[bit] = _Member(member, bit, actors, now)
        self._present |= bit

    def remove_member(self, member: int) -> None:
        if gone := self.members.pop(member, None):
            del self._by_bit[gone.bit]
            self._present ^= gone.bit
            self._removed |= gone.bit

    def update(self, member: int, added: list[int], removed: list[int], now: float) -> None:
        blocks = self.blocks
        bit = self.members[member].bit
        self.members[member].heard = now
        for digest in added:
            # Blocks with one holder share its integer.
            blocks[digest] = holders | bit if (holders := blocks.get(digest)) else bit
        self._clear_bits(removed, bit)

    def find(self, asker: int, digests: list[int]) -> list[Holder]:
        """The few other members whose blocks reach furthest into `digests`."""
        masks = [self.blocks.get(digest, 0) for digest in digests]
        left = self._present ^ (self.members[asker].bit if asker in self.members else 0)
        chosen: list[_Member] = []
        for mask in reversed(masks):
            if new := mask & left:
                left ^= new
                # Every partition breaks ties alike, and each asker in its own way.
                chosen += sorted(self._holders(new), key=lambda member: member.number ^ asker)
                if len(chosen) >= _MOST_HOLDERS:
                    break
        return [
            Holder(member.number, member.actors, bytes(bool(mask & member.bit) for mask in masks))
            for member in chosen[:_MOST_HOLDERS]
        ]

    def sweep(self) -> Iterator[None]:
        """Clear the bits of removed members for reuse. Other calls may come at each pause."""
        if removed := self._removed:
            digests = list(self.blocks)
            for at in range(0, len(digests), _SWEEP_BLOCKS):
                self._clear_bits(digests[at : at + _SWEEP_BLOCKS], removed)
                yield
            self._removed ^= removed

    def _clear_bits(self, digests: list[int], bits: int) -> None:
        blocks = self.blocks
        for digest in digests:
            if (holders := blocks.get(digest, 0)) & bits:
                if others := holders & ~bits:
                    blocks[digest] = others
                else:
                    del blocks[digest]

    def _holders(self, mask: int) -> Iterator[_Member]:
        while mask:
            yield self._by_bit[bit := mask & -mask]
            mask ^= bit


class Directory:
    """The Ray actor for one partition. Ray's thread answers calls, and its own drops members.

    It ends with the engine that started it, or by itself when its last member has gone.
    """

    def __init__(self, node: str = "") -> None:
        self._node = node
        self._table = Table()
        self._lock = threading.Lock()
        self._called = threading.Event()
        threading.Thread(target=self._tidy, daemon=True).start()

    def node(self) -> str:
        return self._node

    def tell(self, member: int, actors: list[str] | None, added: bytes, removed: bytes) -> int:
        """With `actors` the member starts afresh. Returns the number of members, or 0 to one that
        is not known and has to do so."""
        with self._lock:
            if actors:
                self._table.add_member(member, actors, time.monotonic())
            elif member not in self._table.members:
                return 0
            self._table.update(member, unpack(added), unpack(removed), time.monotonic())
            self._called.set()
            return len(self._table.members)

    def find(self, asker: int, digests: bytes) -> list[Holder]:
        with self._lock:
            return self._table.find(asker, unpack(digests))

    def _tidy(self) -> None:
        self._called.wait(_FIRST_CALL_SECONDS)
        while True:
            with self._lock:
                for member in list(self._table.members.values()):
                    if time.monotonic() - member.heard > _SILENT_SECONDS:
                        self._table.remove_member(member.number)
                if not self._table.members:
                    os._exit(0)
                for _ in self._table.sweep():
                    self._lock.release()
                    time.sleep(0.001)
                    self._lock.acquire()
            time.sleep(0.5)
