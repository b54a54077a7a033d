"""Reads a shard's index and chains back, in a worker. It makes no Python object for a block.

A block's *worth* is its saved eviction key, which is higher the later the block was used. Its
*digest* is a 64-bit hash of its key (`records.py`).
"""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .._keys import KEY_BYTES
from .._runtime import syscalls
from .files import DiskStore, Numbers, read_table, table_pieces
from .folding import Fold, folded
from .format import ENTRY_BYTES, NO_PARENT, ChainEntry, Table, fields_of, link_bytes, link_fields
from .records import RECORD, Digests, Restored, are_links, digests, pack_batch, read_records

_JOINED_AT_ONCE = 1 << 16  # About a millisecond, for which no other thread gets the interpreter.
_BATCH_BLOCKS = 1024
_LARGE_SCAN = 100_000


class Found(NamedTuple):
    """What a scan has counted in one rank's files."""

    records: int
    damaged: int
    last_slot: int
    last_link: int


class Survivors(NamedTuple):
    """What an erasure leaves in a shard."""

    kept: Digests  # Of the blocks that stay, with their ancestors.
    covered: int  # How many blocks go, apart from those whose chains are broken.


class _Order(NamedTuple):
    """The blocks to restore, in order. Each array has an item for each block."""

    links: npt.NDArray[np.int32]
    slots: npt.NDArray[np.int32]  # 0 for an ancestor that has no record.
    worth: Numbers


class _Ancestry(NamedTuple):
    """What a walk up the chains has found. Each array is indexed by link."""

    highest: Numbers  # The highest value among the link and its descendants.
    depths: npt.NDArray[np.int32]
    is_rooted: npt.NDArray[np.bool_]  # Whether its chain is whole, up to a first block.


def give_back_memory(records: int) -> None:
    """Have glibc give back a large scan's memory, which is nearly as much as the ledger's."""
    if records > _LARGE_SCAN:
        trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        if trim:
            trim(0)


class Scan:
    """What a shard held when it was read. One thread owns it. Another engine may be writing."""

    def __init__(self, store: DiskStore, folds: Sequence[Fold], worth_file: int) -> None:
        self._store = store
        self._folds = folds
        self._link_bytes = link_bytes(store.format.width)
        self._chains = [volume.chain for volume in store.volumes]
        self._folded: dict[bytes, ChainEntry] = {}
        self._sent = 0
        damaged = 0
        # These fields of a `RECORD` are kept for each slot.
        names = "digest", "worth", "until", "born"
        self._held = {name: np.zeros(store.slots + 1, RECORD[name]) for name in names}
        for slots, table in table_pieces([volume.index for volume in store.volumes], ENTRY_BYTES):
            slots = slots[table.any(1) & store.has_room_for(slots)]
            slots = slots[slots < len(self._held["digest"])]
            _, records = read_records(store, slots, worth_file)
            damaged += int((records["digest"] == 0).sum())
            for name, values in self._held.items():
                values[slots] = records[name]
        links = max(syscalls.fstat(chain).st_size // self._link_bytes for chain in self._chains)
        count = int(np.count_nonzero(self._held["digest"]))
        last_slot = len(self._held["digest"]) - 1
        self.found = Found(count, damaged, last_slot, links * len(self._chains))

    def next_batch(self) -> Restored | None:
        """The next blocks to restore, or None at the end. Damaged or changed links are left out."""
        batch = slice(self._sent, self._sent + _BATCH_BLOCKS)
        links = self._order.links[batch]
        slots = self._order.slots[batch]
        if not len(links):
            return None
        self._sent += len(links)
        table = self._read_links(links.astype(np.int64))
        records = np.zeros(len(links), RECORD)
        for name in ("until", "born"):
            records[name] = self._held[name][slots]
        records["link"] = links
        records["slot"] = slots
        records["worth"] = self._order.worth[batch]
        records["digest"] = digests(table[:, :KEY_BYTES])
        same = (self._held["digest"][slots] == records["digest"]) | (slots == 0)
        sound = are_links(self._store, table) & same
        return pack_batch(self._store, table[sound], records[sound])

    def survivors(self, before: float, is_erased: Callable[[bytes], bool]) -> Survivors:
        """What an erasure leaves in the shard.

        A block stays if it was computed at or after `before`, and `is_erased` is false for the
        extra keys of its chain's first block. A block that cannot be traced to a first block goes,
        because it could be any tenant's.
        """
        parents, slots = self._join()
        is_whole = _walk_up(parents.copy(), np.zeros(len(parents), np.int64)).is_rooted
        own = np.zeros(len(parents), np.uint64)
        fields = link_fields(self._store.format.width)
        for links, table in table_pieces(self._chains, self._link_bytes):
            heads = fields_of(table, fields)
            sound = are_links(self._store, table)
            for at in np.flatnonzero(sound & (parents[links] == 0) & (heads["extra_bytes"] > 0)):
                entry = self._store.format.unpack_link(0, table[at].tobytes())
                sound[at] = entry is not None and not is_erased(entry.extras)
            own[links] = digests(heads["key"])
            parents[links[~sound]] = len(parents) - 1  # They count as having lost their parent.
        fresh = (slots > 0) & (self._held["born"][slots] >= before)
        ancestry = _walk_up(parents, fresh.astype(np.int64))
        is_kept = ancestry.is_rooted & (ancestry.highest > 0)
        return Survivors(own[is_kept], int(np.count_nonzero(is_whole & (slots > 0) & ~is_kept)))

    @cached_property
    def _order(self) -> _Order:
        """The links, slots and worth of the blocks to restore, with the latest chains first.

        It leaves out a record whose chain is broken: it could be served, but never announced.
        """
        parents, slots = self._join()
        worth = np.where(slots > 0, self._held["worth"][slots], -1)
        latest, depths, rooted = _walk_up(parents, worth.copy())
        links = np.flatnonzero(rooted & (latest >= 0))
        links = links[np.lexsort((depths[links], -latest[links]))]
        worth = np.where(slots > 0, worth, latest)
        return _Order(links.astype(np.int32), slots[links], worth[links])

    def _join(self) -> tuple[npt.NDArray[np.int32], npt.NDArray[np.int32]]:
        """Two arrays indexed by link: the link of its parent, and the slot of its block or 0.

        The parent of a first block is link 0. The arrays' last index is no real link, and stands
        for any parent that is lost. Checksums are not verified here. `next_batch` leaves a damaged
        link out, and the scheduler then refuses its descendants, whose parent it lacks.
        """
        lost = self.found.last_link + 1
        fields = link_fields(self._store.format.width)
        own = np.zeros(lost + 1, np.uint64)
        above = np.zeros(lost + 1, np.uint64)
        has_old_links = False
        for links, table in table_pieces(self._chains, self._link_bytes):
            links = links[links < lost]
            heads = fields_of(table[: len(links)], fields)
            own[links] = digests(heads["key"])
            above[links] = digests(heads["parent"])
            for fold in self._folds:
                in_group = heads["key"][:, -1] == fold.group
                has_old_links |= bool((heads["token_bytes"][in_group] == fold.token_bytes).any())
        by_digest = np.argsort(own, kind="stable").astype(np.int32)
        own = own[by_digest]

        def link_of(wanted: Digests) -> npt.NDArray[np.int32]:
            """The link whose key has each digest, or `lost`."""
            # The search is quicker when what it looks for is sorted too.
            order = np.argsort(wanted)
            at = np.empty(len(wanted), np.int32)
            at[order] = np.minimum(np.searchsorted(own, wanted[order]), lost)
            return np.where(own[at] == wanted, by_digest[at], np.int32(lost))

        if has_old_links:
            entries = {entry.key: tuple(entry) for entry in self._store.links()}
            self._folded = {entry.key: entry for entry in folded(entries, self._folds)}
            parents = (entry.parent or NO_PARENT for entry in self._folded.values())
            above[link_of(digests(_keys(self._folded)))] = digests(_keys(parents))
        held = np.flatnonzero(self._held["digest"])
        slots = np.zeros(lost + 1, np.int32)
        # If two slots hold one block, the one with the later use is assigned last, and so wins.
        held = held[np.argsort(self._held["worth"][held], kind="stable")]
        slots[link_of(self._held["digest"][held])] = held
        above_links = link_of(above)
        above_links[lost] = lost
        return above_links, slots

    def _read_links(self, links: Numbers) -> Table:
        """Read these links from the chain files.

        Links that kvtier's first release wrote are converted to the present form (`folding.py`).
        """
        table = read_table(self._chains, links, self._link_bytes)
        if self._folded:
            for row in table:
                entry = self._folded.get(row[:KEY_BYTES].tobytes())
                if entry:
                    row[:] = np.frombuffer(self._store.format.pack_link(entry), np.uint8)
        return table


def _keys(keys: Iterable[bytes]) -> Table:
    return np.frombuffer(b"".join(keys), np.uint8).reshape(-1, KEY_BYTES)


def _walk_up(parents: npt.NDArray[np.int32], values: Numbers) -> _Ancestry:
    """Carry each link's value up to its ancestors. It overwrites both arguments.

    Each round doubles how far up `parents` points, so even a million tokens take few rounds.
    """
    lost = len(parents) - 1
    depths = np.ones(len(parents), np.int32)
    for _ in range(lost.bit_length() + 1):  # Links that form a circle never reach an end.
        links = np.flatnonzero((parents != 0) & (parents != lost))
        if not len(links):
            break
        above = parents[links]
        for at in range(0, len(links), _JOINED_AT_ONCE):
            piece = slice(at, at + _JOINED_AT_ONCE)
            np.maximum.at(values, above[piece], values[links[piece]])
        depths[links] += depths[above]
        parents[links] = parents[above]
    rooted = parents == 0
    rooted[0] = False
    return _Ancestry(values, depths, rooted)
