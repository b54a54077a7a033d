"""What the ledger knows of other engines' shards: the row at each of their slots and links.

A *mirror* is this engine's in-memory index of one other shard.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .._ledger.ledger import Ledger
from .._ledger.table import DISK, Rows, column
from .entering import enter_others_blocks
from .files import Numbers
from .records import RECORD, Restored
from .restore import admit_records

SHARD_SHIFT = 32
"""A block's *place* is one number. Its low bits, this many, are the slot. The bits above are 0 for
the engine's own shard, and for another shard are that shard's number plus 1."""
FIRST_SHARED_PLACE = 1 << SHARD_SHIFT

_SCANNED_AT_ONCE = 1 << 16
_CHANGED_AT_ONCE = 512
_MARKED_AT_ONCE = 2048


class ShardRun(NamedTuple):
    """Consecutive items of a list of places that are all in the same shard."""

    shard: int | None  # None for the engine's own.
    slots: list[int]
    span: slice  # Where they are in the list.


def runs_by_shard(places: list[int]) -> Iterator[ShardRun]:
    at = 0
    for high_bits, run in groupby(places, lambda place: place >> SHARD_SHIFT):
        slots = [place % FIRST_SHARED_PLACE for place in run]
        shard = high_bits - 1 if high_bits else None
        yield ShardRun(shard, slots, slice(at, at + len(slots)))
        at += len(slots)


class _Places:
    """An array from a shard's slot numbers, or from its link numbers, to ledger rows.

    Each entry counts as a reference to its row, so the ledger does not reuse the row. 0 is empty.
    """

    def __init__(self) -> None:
        self.rows = np.zeros(1, np.int32)
        self.is_current = np.zeros(1, bool)  # False until the scan under way finds the entry again.

    def reach(self, last: int) -> None:
        """Make room for the numbers up to `last`, and grow by at least a quarter if at all."""
        missing = last + 1 - len(self.rows)
        if missing > 0:
            growth = max(missing, len(self.rows) // 4)
            self.rows = np.pad(self.rows, (0, growth))
            self.is_current = np.pad(self.is_current, (0, growth))

    def pieces(self) -> Iterator[Numbers]:
        for start in range(1, len(self.rows), _SCANNED_AT_ONCE):
            yield np.arange(start, min(start + _SCANNED_AT_ONCE, len(self.rows)))


_Choice = Callable[[_Places, Numbers], npt.NDArray[np.bool_]]


@dataclass(slots=True, eq=False)
class Mirror:
    """What one other shard holds. Its links are kept too, so a new block's ancestors are known."""

    slot_of: npt.NDArray[np.int32]  # By row.
    slots: _Places = field(default_factory=_Places)
    links: _Places = field(default_factory=_Places)
    blocks: int = 0
    is_idle: bool = False  # Whether this engine may evict from it.
    # By slot, while the shard is idle: whether this engine has *trimmed* the slot, which is to give
    # its disk space back to the filesystem.
    trimmed: npt.NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, bool))


class Mirrors:
    """The mirrors of all other shards.

    The methods that are generators yield between short steps, so that the caller can let go of the
    manager's lock.
    """

    def __init__(self, ledger: Ledger) -> None:
        self.by_shard: dict[int, Mirror] = {}
        self._ledger = ledger
        # The ledger's `idle` tier only ranks idle shards' blocks for eviction. Its slots stand for
        # no storage, so it gets one for every row and is never full.
        ledger.idle.slots.limit = ledger.blocks.size

    @property
    def blocks(self) -> int:
        return sum(mirror.blocks for mirror in self.by_shard.values())

    def of(self, shard: int) -> Mirror:
        """A shard's mirror, which is made if there is none."""
        if shard not in self.by_shard:
            self.by_shard[shard] = Mirror(np.asarray(column(self._ledger.blocks.size, "i")))
        return self.by_shard[shard]

    def locate(self, rows: Rows) -> Numbers:
        """Each row's place in the first other shard that has it, or 0."""
        places = np.zeros(len(rows), np.int64)
        for shard, mirror in self.by_shard.items():
            slots = mirror.slot_of[rows].astype(np.int64)
            here = slots | ((shard + 1) << SHARD_SHIFT)
            places = np.where((places == 0) & (slots > 0), here, places)
        return places

    def add(
        self,
        mirror: Mirror,
        batch: Restored,
        confirmed: Sequence[bytes],
        refused: Collection[bytes],
    ) -> None:
        """Enter a batch of a shard's links and slots in its mirror and in the ledger.

        `confirmed` has each other rank's answer to which of the batch's records it has too.
        `refused` has the extra keys, such as an adapter's, whose blocks this engine must not serve.
        """
        ledger = self._ledger
        records = np.frombuffer(batch.records, RECORD)
        rows = enter_others_blocks(ledger, batch, refused)
        # Take a reference to the batch's rows for the time of this call. Otherwise a row that moves
        # could be freed between losing its old slot or link and getting its new one.
        ledger.blocks.retain_array(rows)
        is_served = admit_records(ledger, rows, records, confirmed)
        links, positions = np.unique(records["link"], return_index=True)
        self._put_links(mirror, links[links > 0], rows[positions][links > 0])
        has_slot = records["slot"] > 0
        self._put_slots(mirror, records["slot"][has_slot], np.where(is_served, rows, 0)[has_slot])
        ledger.blocks.release(rows[rows > 0].tolist())

    def clear_slots(self, mirror: Mirror, slots: Numbers) -> None:
        self._put_slots(mirror, slots, np.zeros_like(slots))

    def lose(self, places: Numbers, rows: Rows) -> None:
        """Forget that each row is at its place, because a read did not find it there.

        A slot that the mirror has meanwhile given to another row is left alone.
        """
        for shard, mirror in self.by_shard.items():
            here = (places >> SHARD_SHIFT) == shard + 1
            slots = places[here] % FIRST_SHARED_PLACE
            self.clear_slots(mirror, np.unique(slots[mirror.slot_of[rows[here]] == slots]))

    def forget(self, rows: Rows, only_idle: bool = False) -> None:
        """Stop serving these blocks from the other shards, or only from the idle ones."""
        for mirror in self.by_shard.values():
            if mirror.is_idle or not only_idle:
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
        """Forget the slots and links that the erasure under way covers."""
        erasing = self._ledger.origins.are_erasing
        for mirror in list(self.by_shard.values()):
            yield from self._clear(
                mirror, lambda places, at: erasing(places.rows[at].astype(np.int64))
            )

    def drop(self, shard: int) -> Iterator[None]:
        yield from self._clear(self.of(shard), lambda _, at: np.ones(len(at), bool))
        self.by_shard.pop(shard, None)

    def set_idle(self, mirror: Mirror, is_idle: bool) -> Iterator[None]:
        """Let the ledger evict the shard's blocks, or stop it."""
        mirror.is_idle = is_idle
        mirror.trimmed = np.zeros(len(mirror.slots.rows), bool)
        for start in range(0, len(mirror.slots.rows), _MARKED_AT_ONCE):
            self._tell_ledger(np.unique(mirror.slots.rows[start : start + _MARKED_AT_ONCE]))
            yield

    def worthless(self, mirror: Mirror) -> Iterator[Numbers]:
        """Yield, in pieces, the slots of an idle shard whose space can be freed at no loss.

        Such a slot serves no block, or has a block that the engine's own shard has too. Slots that
        are trimmed already are left out.
        """
        for piece in mirror.slots.pieces():
            slots = piece[piece < len(mirror.trimmed)]
            slots = slots[~mirror.trimmed[slots]]
            rows = mirror.slots.rows[slots].astype(np.int64)
            serves_nothing = mirror.slot_of[rows] != slots
            yield slots[serves_nothing | self._ledger.where.are_in(rows, DISK)]

    def _clear(self, mirror: Mirror, choose: _Choice) -> Iterator[None]:
        """Empty the slots, and then the links, for which `choose` is true."""
        for places, put in ((mirror.slots, self._put_slots), (mirror.links, self._put_links)):
            for piece in places.pieces():
                chosen = piece[(places.rows[piece] > 0) & choose(places, piece)]
                for start in range(0, len(chosen), _CHANGED_AT_ONCE):
                    at = chosen[start : start + _CHANGED_AT_ONCE]
                    at = at[choose(places, at)]  # They may have changed during the last pause.
                    put(mirror, at, np.zeros_like(at))
                    yield
                if len(piece) == _SCANNED_AT_ONCE:
                    yield

    def _put_links(self, mirror: Mirror, links: Numbers, rows: Rows) -> None:
        self._ledger.blocks.release(self._swap(mirror.links, links, rows).tolist())

    def _put_slots(self, mirror: Mirror, slots: Numbers, rows: Rows) -> None:
        """Record that these slots hold these rows. A row of 0 empties its slot."""
        old = self._swap(mirror.slots, slots, rows)
        mirror.slot_of[old[mirror.slot_of[old] == slots]] = 0
        mirror.slot_of[rows[rows > 0]] = slots[rows > 0]
        mirror.blocks += int(np.count_nonzero(rows) - np.count_nonzero(old))
        self._tell_ledger(np.union1d(old[old != rows], rows[old != rows]))
        self._ledger.blocks.release(old.tolist())

    def _swap(self, places: _Places, at: Numbers, rows: Rows) -> Rows:
        """Put the rows at the slots or links `at`, and return the old rows.

        The caller must release the old rows.
        """
        places.reach(int(at.max(initial=0)))
        old = places.rows[at].astype(np.int64)
        places.rows[at] = rows
        places.is_current[at] = True
        self._ledger.blocks.retain_array(rows)
        return old

    def _tell_ledger(self, changed: npt.NDArray[np.integer]) -> None:
        """Bring these rows' tiers into line with the mirrors."""
        rows = changed[changed > 0].astype(np.int64)
        is_shared = np.zeros(len(rows), bool)
        is_idle = np.zeros(len(rows), bool)
        for mirror in self.by_shard.values():
            is_here = mirror.slot_of[rows] > 0
            is_shared |= is_here
            if mirror.is_idle:
                is_idle |= is_here
        self._ledger.set_shared(rows, is_shared, is_idle)
