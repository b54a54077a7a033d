"""Estimates the hits of host and disk tiers of other sizes, from a sample of the blocks.

One block in so many is sampled, by its hash. Each size is then played in miniature, as a *shadow*:
a tier with that much less room, which holds only samples and evicts by the engine's own policy.
Reuse distances alone would give the curve of LRU, which rises far more steeply than the policy's.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .._ledger.ledger import Ledger
from .._ledger.origins import Erasure
from .._ledger.states import QUEUE_MASK, STAMP_SHIFT, TICKS_PER_SECOND, USUAL
from .._ledger.table import DISK, GPU, HOST
from .chains import Chain, Hashes

FACTORS = {"half": 0.5, "2x": 2.0, "4x": 4.0}
TIER_BITS = {"cpu": HOST, "disk": DISK}
PRESENT = "present"
SIZES = (PRESENT, *(f"{tier}_{name}" for tier in TIER_BITS for name in FACTORS))

_SAMPLES = 4096  # The device and the largest shadows together have about this many.
# Those beyond `_SAMPLES` are for running requests, and for new blocks until the next sweep.
_ENTRIES = 2 * _SAMPLES
# Shadows evict only in a `sweep`. There are this many while the smallest shadow fills once.
_SWEEPS_A_TURNOVER = 16
_LEAST_NEW_SAMPLES = 8
_AGES_A_DOUBLING = 4  # Samples of one kind and about one age are valued together.
_AGE_STEPS = 256

_ENTRY = np.dtype(
    [
        ("hash", "u8"),  # 0 if the entry is free, or has been erased.
        ("tenant", "i8"),
        ("born", "u4"),
        ("row", "i8"),  # In the ledger. The row may since have gone to another block.
        ("eviction_key", "i8"),
        ("depth", "i4"),
        ("waiting", "i4"),  # How many requests in the queue have it.
        ("running", "i4"),
        ("shadows", "u1"),  # A bit for each shadow that holds it.
    ]
)
_Indexes = npt.NDArray[np.int64]


class _Shadow(NamedTuple):
    tier: int  # The real tier's bit.
    factor: float


@dataclass(slots=True)
class Claim:
    """The entries that one request keeps from being freed, while it waits or runs."""

    entries: _Indexes
    field: str  # Of `_ENTRY`, in which it is counted.


class OtherSizes:
    """The shadows of one engine. The manager's lock guards it."""

    def __init__(self, ledger: Ledger, device_blocks: int, slots: Mapping[str, int]) -> None:
        """`slots` has the size of each tier in `TIER_BITS`, or 0 if it is off."""
        self._ledger = ledger
        self._slots = {TIER_BITS[tier]: count for tier, count in slots.items() if count}
        factors = (1.0, *FACTORS.values())
        self._shadows = [_Shadow(tier, factor) for tier in self._slots for factor in factors]
        self._masks = self._masks_by_size()
        largest = device_blocks + int(max(factors)) * sum(self._slots.values())
        self._one_in = max(-(-largest // _SAMPLES), 1)
        smallest = min(self._slots.values(), default=0) * min(factors) / self._one_in
        self._new_a_sweep = max(smallest / _SWEEPS_A_TURNOVER, _LEAST_NEW_SAMPLES)
        self._new = 0  # Samples that have been used since the last sweep.
        self._entries = np.zeros(_ENTRIES, _ENTRY)
        self._index_of: dict[int, int] = {}
        self._free = list(range(_ENTRIES))

    def enqueue(self, hashes: Hashes) -> Claim:
        """A request has joined the queue, so every shadow evicts its blocks last."""
        indexes = self._look_up(hashes[self._sampled(hashes)])
        return self._claim(indexes[indexes >= 0], "waiting")

    def hits(self, hashes: Hashes, on_device: int) -> dict[str, int]:
        """For each of `SIZES` whose tier is on, about how many of a prompt's blocks would hit.

        `on_device` is how many of the first blocks hit on the device. They count at every size.
        """
        others = hashes[on_device:]
        indexes = self._look_up(others[self._sampled(others)])
        held = self._entries["shadows"][indexes[: _leading(indexes >= 0)]]
        return {
            size: on_device + self._one_in * _leading(held & mask > 0)
            for size, mask in self._masks.items()
        }

    def start(self, chain: Chain) -> Claim:
        """A request has begun to run, so its blocks are on the device."""
        indexes = self._enter(chain, self._sampled(chain.hashes))
        return self._claim(indexes[indexes >= 0], "running")

    def release(self, claim: Claim) -> None:
        self._entries[claim.field][claim.entries] -= 1

    def finish(self, chain: Chain, keys: Sequence[bytes]) -> None:
        """Put a finished request's sampled blocks in every shadow, as used now.

        `keys` has the ledger's key for each of the chain's blocks, and may be longer.
        """
        positions = self._sampled(chain.hashes)
        indexes = self._enter(chain, positions)
        positions = positions[indexes >= 0]
        indexes = indexes[indexes >= 0]
        rows = [self._ledger.blocks.find(keys[position]) for position in positions.tolist()]
        queues = np.asarray(self._ledger.states.eviction_key)[rows] & QUEUE_MASK
        stamp = int(self._ledger.states.clock() * TICKS_PER_SECOND)
        entries = self._entries
        entries["row"][indexes] = rows
        entries["eviction_key"][indexes] = stamp << STAMP_SHIFT | np.where(rows, queues, USUAL)
        entries["shadows"][indexes] = (1 << len(self._shadows)) - 1
        self._new += len(rows) if self._free else _ENTRIES  # With no free entry, sweep at once.

    @property
    def needs_sweep(self) -> bool:
        return self._new >= self._new_a_sweep

    def sweep(self) -> Iterator[None]:
        """Have each shadow evict what it has no room for. It yields between short steps."""
        self._new = 0
        indexes = np.flatnonzero(self._entries["hash"])
        indexes = indexes[self._best_first(self._entries[indexes])]
        yield
        entries = self._entries[indexes]
        on_device = self._are_on_device(entries)
        rooms = {tier: self._room(tier, entries) for tier in self._slots}
        held = entries["shadows"]
        for number, (tier, factor) in enumerate(self._shadows):
            takes_room = held & 1 << number > 0
            if tier == HOST:  # The disk has copies of the device's blocks, and the host does not.
                takes_room &= ~on_device
            held[takes_room & (takes_room.cumsum() > factor * rooms[tier])] ^= 1 << number
        self._entries["shadows"][indexes] = held
        self._erase(indexes[(held == 0) & ~on_device & (entries["waiting"] == 0)])

    def forget(self, erasure: Erasure) -> None:
        entries = self._entries
        covered = erasure.covers_each(entries["tenant"], entries["born"])
        self._erase(np.flatnonzero(covered & (entries["hash"] > 0)))

    def _masks_by_size(self) -> dict[str, int]:
        """The shadows that serve hits at each size: one of its tier, and the other's real one."""
        bits = {shadow: 1 << number for number, shadow in enumerate(self._shadows)}
        present = sum(bits[_Shadow(tier, 1.0)] for tier in self._slots)
        masks = {PRESENT: present}
        for name, tier in TIER_BITS.items():
            if tier in self._slots:
                others = present - bits[_Shadow(tier, 1.0)]
                for suffix, factor in FACTORS.items():
                    masks[f"{name}_{suffix}"] = others | bits[_Shadow(tier, factor)]
        return masks

    def _sampled(self, hashes: Hashes) -> _Indexes:
        return np.flatnonzero((hashes % np.uint64(self._one_in) == 0) & (hashes > 0))

    def _look_up(self, hashes: Hashes) -> _Indexes:
        """Each sample's entry, or -1."""
        return np.array([self._index_of.get(each, -1) for each in hashes.tolist()], np.int64)

    def _claim(self, indexes: _Indexes, field: str) -> Claim:
        self._entries[field][indexes] += 1
        return Claim(indexes, field)

    def _enter(self, chain: Chain, positions: _Indexes) -> _Indexes:
        """The entries for these blocks of a chain. One is -1 if there is no room for it."""
        hashes = chain.hashes[positions]
        for sample in hashes.tolist():
            if sample not in self._index_of and self._free:
                self._index_of[sample] = self._free.pop()
        indexes = self._look_up(hashes)
        has_room = indexes >= 0
        entered = indexes[has_room]
        self._entries["hash"][entered] = hashes[has_room]
        self._entries["depth"][entered] = positions[has_room]
        self._entries["tenant"][entered] = chain.tenant
        self._entries["born"][entered] = chain.born
        return indexes

    def _erase(self, indexes: _Indexes) -> None:
        """Blank these entries. Those that a request still claims come free at a later call."""
        entries = self._entries
        for sample in entries["hash"][indexes].tolist():
            self._index_of.pop(sample, None)
        for field in ("hash", "tenant", "born", "row", "shadows"):
            entries[field][indexes] = 0
        is_free = (entries["hash"] == 0) & (entries["waiting"] == 0) & (entries["running"] == 0)
        self._free = np.flatnonzero(is_free).tolist()

    def _are_on_device(self, entries: npt.NDArray[np.void]) -> npt.NDArray[np.bool_]:
        return np.asarray(self._are_in(entries, GPU) | (entries["running"] > 0))

    def _are_in(self, entries: npt.NDArray[np.void], tier: int) -> npt.NDArray[np.bool_]:
        """Whether the real tier holds each sample."""
        rows = entries["row"]
        is_same_block = self._ledger.blocks.contents.all_short_hashes()[rows] == entries["hash"]
        return np.asarray(is_same_block & self._ledger.where.are_in(rows, tier))

    def _room(self, tier: int, entries: npt.NDArray[np.void]) -> float:
        """How many samples stand for a full tier of the present size."""
        slots = self._slots[tier]
        used = (self._ledger.host if tier == HOST else self._ledger.disk).slots.used
        if len(self._ledger.shape.groups) == 1 or not used:
            return slots / self._one_in
        # Only one group is sampled, and the real tier shows how much of its room that one gets.
        return max(int(self._are_in(entries, tier).sum()), 1) * slots / used

    def _best_first(self, entries: npt.NDArray[np.void]) -> _Indexes:
        """The positions of these entries, ordered so that the last is the first to be evicted."""
        states = self._ledger.states
        now = states.clock()
        keys = entries["eviction_key"]
        ages = np.maximum(now - (keys >> STAMP_SHIFT) / TICKS_PER_SECOND, 0)
        steps = (_AGES_A_DOUBLING * np.log2(1 + ages)).astype(np.int64)
        classes = (keys & QUEUE_MASK) * _AGE_STEPS + steps
        _, examples, class_of = np.unique(classes, return_index=True, return_inverse=True)
        worths = [states.worth(key, now)[:2] for key in keys[examples].tolist()]
        priorities, values = np.array(worths).reshape(-1, 2)[class_of].T
        values[entries["waiting"] > 0] = np.inf
        return np.asarray(np.lexsort((entries["depth"], ages, -values, -priorities)))


def _leading(flags: npt.NDArray[np.bool_]) -> int:
    """How many flags are set before the first that is not."""
    return len(flags) if flags.all() else int(flags.argmin())
