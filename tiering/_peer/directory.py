"""One partition of a pool's directory: which engines may have which blocks.

A *member* is an engine in the pool. A partition that is lost is rebuilt from what the members tell
it. It knows a block only by a 64-bit digest of its key, so its answers are hints.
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
"""A member calls each partition at least this often."""
_SILENT_SECONDS = 7.0  # A member that has not called for this long is removed.
_TIDY_SECONDS = 0.5
_SWEEP_PAUSE_SECONDS = 0.001
_FIRST_CALL_SECONDS = 60.0  # On a busy node, the first call can come long after the actor starts.
_MOST_HOLDERS = 4
_SWEEP_BLOCKS = 10_000
_PACKED = "<i8"
_UNEVEN_SHARE = 2  # Moving a partition from a node with this many more evens the two out.


class Holder(NamedTuple):
    """A member that has some of the blocks that were asked about."""

    member: int
    actors: list[str]  # For each rank, the name of the actor that has its bytes.
    held: bytes  # For each block that was asked about, 1 or 0.


@dataclass(slots=True)
class _Member:
    """One engine's entry in a `Table`."""

    number: int
    bit: int  # The power of two that stands for it in sets of members.
    actors: list[str]
    heard: float  # When it last called.


def pack(digests: Sequence[int] | np.ndarray) -> bytes:
    return np.asarray(digests, _PACKED).tobytes()


def unpack(raw: bytes) -> list[int]:
    digests: list[int] = np.frombuffer(raw, _PACKED).tolist()
    return digests


def to_take(nodes: Sequence[str], here: str) -> list[int]:
    """The partitions to move to the node `here`, so that the nodes have about equally many.

    `nodes` has the node of each partition.
    """
    nodes = list(nodes)
    taken = list[int]()
    while True:
        most, partition = max((nodes.count(node), n) for n, node in enumerate(nodes))
        if most < nodes.count(here) + _UNEVEN_SHARE:
            return taken
        nodes[partition] = here
        taken.append(partition)


class Table:
    """A partition's members and blocks, with a block's holders as the bits of one integer.

    It is in the `Directory` actor, whose threads use it under that actor's lock.
    """

    def __init__(self) -> None:
        self.blocks: dict[int, int] = {}  # The holders, by digest.
        self.members: dict[int, _Member] = {}
        self._by_bit: dict[int, _Member] = {}
        self._present = 0  # The bits of all members.
        self._removed = 0  # The bits of former members, which blocks may still have.

    def add_member(self, member: int, actors: list[str], now: float) -> None:
        """Enter a member with no blocks. Whatever it held before is forgotten."""
        self.remove_member(member)
        taken = self._present | self._removed
        bit = _lowest_bit(~taken)
        entry = _Member(member, bit, actors, now)
        self.members[member] = entry
        self._by_bit[bit] = entry
        self._present |= bit

    def remove_member(self, member: int) -> None:
        """Stop naming a member as a holder. Its blocks keep its bit until the next `sweep`."""
        if gone := self.members.pop(member, None):
            del self._by_bit[gone.bit]
            self._present ^= gone.bit
            self._removed |= gone.bit

    def update(self, member: int, added: list[int], removed: list[int], now: float) -> None:
        blocks = self.blocks
        bit = self.members[member].bit
        self.members[member].heard = now
        for digest in added:
            holders = blocks.get(digest)
            if holders:
                blocks[digest] = holders | bit
            else:  # Blocks with one holder share its integer object, which saves memory.
                blocks[digest] = bit
        self._clear_bits(removed, bit)

    def find(self, asker: int, digests: list[int]) -> list[Holder]:
        """The few members, other than the asker, whose blocks reach furthest into `digests`.

        The digests must be in the prompt's order.
        """
        masks = [self.blocks.get(digest, 0) for digest in digests]
        unchosen = self._present
        if asker in self.members:
            unchosen ^= self.members[asker].bit
        chosen: list[_Member] = []
        for mask in reversed(masks):
            if new := mask & unchosen:
                unchosen ^= new
                # The XOR makes all partitions prefer the same members for one asker, while
                # different askers prefer different members.
                chosen += sorted(self._holders(new), key=lambda member: member.number ^ asker)
                if len(chosen) >= _MOST_HOLDERS:
                    break
        holders = []
        for member in chosen[:_MOST_HOLDERS]:
            held = bytes(mask & member.bit != 0 for mask in masks)
            holders.append(Holder(member.number, member.actors, held))
        return holders

    def sweep(self) -> Iterator[None]:
        """Clear the bits of removed members for reuse. Other calls may come at each pause."""
        removed = self._removed
        if not removed:
            return
        digests = list(self.blocks)
        for start in range(0, len(digests), _SWEEP_BLOCKS):
            self._clear_bits(digests[start : start + _SWEEP_BLOCKS], removed)
            yield
        self._removed ^= removed

    def _clear_bits(self, digests: list[int], bits: int) -> None:
        blocks = self.blocks
        for digest in digests:
            holders = blocks.get(digest, 0)
            if not holders & bits:
                continue
            if others := holders & ~bits:
                blocks[digest] = others
            else:
                del blocks[digest]

    def _holders(self, mask: int) -> Iterator[_Member]:
        while mask:
            bit = _lowest_bit(mask)
            yield self._by_bit[bit]
            mask ^= bit


def _lowest_bit(mask: int) -> int:
    return mask & -mask


class Directory:
    """The Ray actor for one partition.

    Ray's thread answers calls, and a thread of the actor's own removes silent members. The actor
    ends with the engine that started it, or by itself when its last member has gone.
    """

    def __init__(self, node: str = "") -> None:
        self._node = node
        self._table = Table()
        self._lock = threading.Lock()
        self._called = threading.Event()
        threading.Thread(target=self._tidy, daemon=True).start()

    def node(self) -> str:
        """The Ray node that this partition runs on."""
        return self._node

    def tell(self, member: int, actors: list[str] | None, added: bytes, removed: bytes) -> int:
        """Take a member's added and removed blocks, and return the number of members.

        With `actors`, the member joins afresh. An unknown member gets 0, and must then call again
        with `actors` and all of its blocks.
        """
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
        """Remove silent members, and end the process when none is left."""
        self._called.wait(_FIRST_CALL_SECONDS)
        while True:
            with self._lock:
                for member in list(self._table.members.values()):
                    if time.monotonic() - member.heard > _SILENT_SECONDS:
                        self._table.remove_member(member.number)
                if not self._table.members:
                    os._exit(0)
                for _ in self._table.sweep():
                    self._let_calls_in()
            # The check is timed, because only the clock shows that a member has fallen silent.
            time.sleep(_TIDY_SECONDS)

    def _let_calls_in(self) -> None:
        self._lock.release()
        time.sleep(_SWEEP_PAUSE_SECONDS)
        self._lock.acquire()
