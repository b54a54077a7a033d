"""What the ledger knows of other engines' shards: the row at each of their slots and links."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import numpy.typing as npt

from .._ledger.ledger import Ledger
from .._ledger.table import DISK, IDLE, SHARED, Rows, column
from .files import Numbers
from .records import RECORD, Restored
from .restore import enter_blocks

SHARD_SHIFT = 32
"""A block's place is its slot, plus the number of another engine's shard and 1, shifted by this."""

_SCANNED_AT_ONCE = 1 << 16
_CHANGED_AT_ONCE = 512


def runs_by_shard(places: list[int]) -> Iterator[tuple[int | None, list[int], slice]]:
    """Each run's shard, or None for the engine's own, its slots, and where it is in `places`."""
    at = 0
    for shard, run in groupby(places, lambda place: place >> SHARD_SHIFT):
        slots = [place - (shard << SHARD_SHIFT) for place in run]
        yield shard - 1 if shard else None, slots, slice(at, at + len(slots))
        at += len(slots)


class _Places:
    """The row at each of a file's numbered places, which it holds."""

    def __init__(self) -> None:
        self.rows = np.zeros(1, np.int32)
        self.is_current = np.zeros(1, bool)  # False for those that a scan has yet to find again.

    def reach(self, last: int) -> None:
        if (more := last + 1 - len(self.rows)) > 0:
            self.rows, self.is_current = (
                np.pad(each, (0, max(more, len(each) // 4)))
                for each in (self.rows, self.is_current)
            )

    def pieces(self) -> Iterator[Numbers]:
        for start in range(1, len(self.rows), _SCANNED_AT_ONCE):
            yield np.arange(start, min(start + _SCANNED_AT_ONCE, len(self.rows)))


_Choice = Callable[[_Places, Numbers], npt.NDArray[np.bool_]]


@dataclass(slots=True, eq=False)
class Mirror:
    """One shard. Its links are held too, so that a new block's ancestors are always known."""

    slot_of: npt.NDArray[np.int32]  # By row.
    slots: _Places = field(default_factory=_Places)
    links: _Places = field(default_factory=_Places)
    blocks: int = 0
    is_idle: bool = False  # Whether this engine may evict from it.
    # While it is idle: for each slot, whether this engine has given its space back.
    trimmed: npt.NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, bool))


class Mirrors:
    """`Neighbours` owns it, in the scheduler's process. Its generators yield between steps."""

    def __init__(self, ledger: Ledger) -> None:
        self.by_shard: dict[int, Mirror] = {}
        self._ledger = ledger
        ledger.idle.slots.limit = ledger.blocks.size

    @property
    def blocks(self) -> int:
        return sum(mirror.blocks for mirror in self.by_shard.values())

    def of(self, shard: int) -> Mirror:
        if shard not in self.by_shard:
            self.by_shard[shard] = Mirror(np.asarray(column(self._ledger.blocks.size, "i")))
        return self.by_shard[shard]

    def locate(self, rows: Rows) -> Numbers:
        places = np.zeros(len(rows), np.int64)
        for shard, mirror in self.by_shard.items():
            slots = mirror.slot_of[rows].astype(np.int64)
            places = np.where((places == 0) & (slots > 0), slots | shard + 1 << SHARD_SHIFT, places)
        return places

    def add(
        self,
        mirror: Mirror,
        batch: Restored,
        confirmed: Sequence[bytes],
        refused: Collection[bytes],
    ) -> None:
        """`confirmed` has each other rank's answer for the batch."""
        ledger = self._ledger
        records = np.frombuffer(batch.records, RECORD)
        rows = enter_blocks(ledger, batch, refused)
        np.add.at(np.asarray(ledger.blocks.ref_count), found := rows[rows > 0], np.int32(1))
        stored = held = records["slot"] > 0
        for answer in confirmed:
            held = held & np.frombuffer(answer, bool)
        held = ledger.origins.admit(rows * held, records["born"])
        ledger.recall(rows[held], records["worth"][held], records["until"][held])
        links, at = np.unique(records["link"], return_index=True)
        self._put_links(mirror, links[links > 0], rows[at][links > 0])
        self._put_slots(mirror, records["slot"][stored], (rows * held)[stored])
        ledger.blocks.release(found.tolist())

    def clear_slots(self, mirror: Mirror, slots: Numbers) -> None:
        self._put_slots(mirror, slots, np.zeros_like(slots))

    def lose(self, places: Numbers, rows: Rows) -> None:
        """A read has not found these blocks here. Places that have others by now are kept."""
        for shard, mirror in self.by_shard.items():
            here = places >> SHARD_SHIFT == shard + 1
            slots = places[here] & (1 << SHARD_SHIFT) - 1
            self.clear_slots(mirror, np.unique(slots[mirror.slot_of[rows[here]] == slots]))

    def forget(self, rows: Rows) -> None:
        """Stop serving these blocks from any other engine's shard."""
        for mirror in self.by_shard.values():
            slots = mirror.slot_of[rows].astype(np.int64)
            self.clear_slots(mirror, slots[slots > 0])

    def begin_scan(self, mirror: Mirror, last_slot: int, last_link: int) -> None:
        for places, last in ((mirror.slots, last_slot), (mirror.links, last_link)):
            places.reach(last)
            places.is_current[:] = False

    def end_scan(self, mirror: Mirror) -> Iterator[None]:
        """Forget what the scan has not found."""
        yield from self._clear(mirror, lambda places, at: ~places.is_current[at])

    def forget_erased(self) -> Iterator[None]:
        erasing = self._ledger.origins.are_erasing
        for mirror in list(self.by_shard.values()):
            yield from self._clear(
                mirror, lambda places, at: erasing(places.rows[at].astype(np.int64))
            )

    def drop(self, shard: int) -> Iterator[None]:
        yield from self._clear(self.of(shard), lambda _, at: np.ones(len(at), bool))
        self.by_shard.pop(shard, None)

    def set_idle(self, mirror: Mirror, is_idle: bool) -> Iterator[None]:
        mirror.is_idle, mirror.trimmed = is_idle, np.zeros(len(mirror.slots.rows), bool)
        for start in range(0, len(mirror.slots.rows), 4 * _CHANGED_AT_ONCE):
            self._update(np.unique(mirror.slots.rows[start : start + 4 * _CHANGED_AT_ONCE]))
            yield

    def worthless(self, mirror: Mirror) -> Iterator[Numbers]:
        """In pieces, the untrimmed slots that hold nothing, or what the own shard has too."""
        tiers = np.asarray(self._ledger.states.tiers)
        for slots in mirror.slots.pieces():
            slots = slots[slots < len(mirror.trimmed)]
            rows = mirror.slots.rows[slots := slots[~mirror.trimmed[slots]]]
            yield slots[(mirror.slot_of[rows] != slots) | (tiers[rows] & DISK != 0)]

    def _clear(self, mirror: Mirror, choose: _Choice) -> Iterator[None]:
        for places, put in ((mirror.slots, self._put_slots), (mirror.links, self._put_links)):
            for piece in places.pieces():
                chosen = piece[(places.rows[piece] > 0) & choose(places, piece)]
                for start in range(0, len(chosen), _CHANGED_AT_ONCE):
                    at = chosen[start : start + _CHANGED_AT_ONCE]
                    put(mirror, at := at[choose(places, at)], np.zeros_like(at))
                    yield
                if len(piece) == _SCANNED_AT_ONCE:
                    yield

    def _put_links(self, mirror: Mirror, links: Numbers, rows: Rows) -> None:
        self._ledger.blocks.release(self._swap(mirror.links, links, rows).tolist())

    def _put_slots(self, mirror: Mirror, slots: Numbers, rows: Rows) -> None:
        old = self._swap(mirror.slots, slots, rows)
        mirror.slot_of[old[mirror.slot_of[old] == slots]] = 0
        mirror.slot_of[rows[rows > 0]] = slots[rows > 0]
        mirror.blocks += int(np.count_nonzero(rows) - np.count_nonzero(old))
        self._update(np.union1d(old[old != rows], rows[old != rows]))
        self._ledger.blocks.release(old.tolist())

    def _swap(self, places: _Places, at: Numbers, rows: Rows) -> Rows:
        """The caller releases the rows that were there."""
        places.reach(int(at.max(initial=0)))
        old = places.rows[at].astype(np.int64)
        places.rows[at] = rows
        places.is_current[at] = True
        np.add.at(np.asarray(self._ledger.blocks.ref_count), rows[rows > 0], np.int32(1))
        return old

    def _update(self, rows: npt.NDArray[np.integer]) -> None:
        """Bring these rows' tiers into line with the mirrors."""
        ledger = self._ledger
        rows = rows[rows > 0].astype(np.int64)
        shared, idle, tiers = *np.zeros((2, len(rows)), bool), np.asarray(ledger.states.tiers)
        for mirror in self.by_shard.values():
            shared |= (held := mirror.slot_of[rows] > 0)
            idle |= held & mirror.is_idle
        tiers[moved := rows[shared != (tiers[rows] & SHARED != 0)]] ^= SHARED
        ledger.states.changed(moved.tolist())
        was_idle = tiers[rows] & IDLE != 0
        ledger.idle.drop(rows[was_idle & ~idle].tolist())
        if len(new := rows[idle & ~was_idle]):
            ledger.idle.adopt(new, np.array([ledger.idle.slots.take() for _ in new]))
