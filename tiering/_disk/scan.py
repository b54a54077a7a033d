"""Reads a shard's index and chains back, in a worker. It makes no Python object for a block."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .._keys import KEY_BYTES
from .files import DiskStore
from .folding import Fold, folded
from .format import (
    ENTRY_BYTES,
    ENTRY_FIELDS,
    ChainEntry,
    Table,
    extras_room,
    fields_of,
    link_bytes,
    link_fields,
)

Numbers = npt.NDArray[np.int64]
Digests = npt.NDArray[np.uint64]

RECORD = np.dtype([("link", "<i8"), ("slot", "<i8"), ("stamp", "<i8"), ("digest", "<u8")])
"""Where a block is. The slot is 0 for an ancestor whose bytes are not here."""

# Each of these takes about a millisecond, for which no other thread gets the interpreter.
_SCANNED_AT_ONCE, _JOINED_AT_ONCE = 2048, 1 << 16
_BATCH_BLOCKS = 1024
_MULTIPLIERS = np.random.default_rng(0).integers(0, 1 << 63, KEY_BYTES // 4, np.uint64) << 1 | 1


class Found(NamedTuple):
    records: int
    damaged: int
    last_slot: int
    last_link: int


class Restored(NamedTuple):
    """Some blocks, each after its parent."""

    links: bytes  # Their `link_fields`.
    records: bytes  # A `RECORD` for each.
    extras: dict[int, bytes]  # By position.


def digests(keys: Table) -> Digests:
    """64 bits for each key, and 0 for none. A clash can only cost blocks, as the scheduler links
    them by their whole keys, and a read checks the key."""
    mixed: Digests = np.ascontiguousarray(keys).view("<u4").astype(np.uint64) @ _MULTIPLIERS
    return mixed


class Scan:
    """What a shard held when it was opened. A worker's disk thread owns it."""

    def __init__(self, store: DiskStore, folds: Sequence[Fold]) -> None:
        self._store, self._folds = store, folds
        self._link_bytes = link_bytes(store.format.width)
        self._fields = link_fields(store.format.width)
        self._folded: dict[bytes, ChainEntry] = {}
        self._sent = 0
        places = [
            min(_size(data) // store.format.slot_bytes, _size(index) // ENTRY_BYTES)
            for data, index, _ in store.volumes
        ]
        self._links = [_size(volume.chain) // self._link_bytes for volume in store.volumes]
        self._held = np.zeros(max(places, default=0) * len(places) + 1, np.uint64)  # By slot.
        self._stamps, damaged = np.zeros(len(self._held), np.int64), 0
        for slots, table in _pieces([v.index for v in store.volumes], places, ENTRY_BYTES):
            sealed = store.format.are_sealed(table)
            damaged += int(table[~sealed].any(1).sum())
            entries = fields_of(table[sealed], ENTRY_FIELDS)
            self._held[slots[sealed]] = digests(entries["key"])
            self._stamps[slots[sealed]] = np.maximum(entries["stamp"], 0)
        slots, last_link = np.flatnonzero(self._held), max(self._links, default=0) * len(places)
        self.found = Found(len(slots), damaged, int(slots.max(initial=0)), last_link)

    def confirm(self, records: bytes) -> bytes:
        theirs = np.frombuffer(records, RECORD)
        ours = self._held[np.where(theirs["slot"] < len(self._held), theirs["slot"], 0)]
        return bytes(ours == theirs["digest"])

    def next_batch(self) -> Restored | None:
        links, slots, stamps = (part[self._sent :][:_BATCH_BLOCKS] for part in self._order)
        if not len(links):
            return None
        self._sent += len(links)
        table = self._read_links(links.astype(np.int64))
        heads, records = fields_of(table, self._fields), np.zeros(len(links), RECORD)
        records["link"], records["slot"], records["stamp"] = links, slots, stamps
        records["digest"] = digests(heads["key"])
        # Another engine may have written to the shard since the scan.
        sound = self._are_links(table) & ((self._held[slots] == records["digest"]) | (slots == 0))
        extras, kept = {}, np.flatnonzero(sound)
        for at in np.flatnonzero(heads["extra_bytes"][kept]).tolist():
            if entry := self._store.format.unpack_link(0, table[kept[at]].tobytes()):
                extras[at] = entry.extras
        fields = table[kept, : self._fields.itemsize]
        return Restored(fields.tobytes(), records[kept].tobytes(), extras)

    @cached_property
    def _order(self) -> tuple[npt.NDArray[np.int32], npt.NDArray[np.int32], Numbers]:
        """The links, slots and stamps of the blocks to restore, with the latest chains first.

        It leaves out a record whose chain is broken: it could be served, but never announced.
        """
        parents, slots = self._join()
        stamps = np.where(slots > 0, self._stamps[slots], -1)
        latest, depths, rooted = _walk_up(parents, stamps.copy())
        links = np.flatnonzero(rooted & (latest >= 0))
        links = links[np.lexsort((depths[links], -latest[links]))]
        stamps = np.where(slots > 0, stamps, latest)
        return links.astype(np.int32), slots[links], stamps[links]

    def _join(self) -> tuple[npt.NDArray[np.int32], npt.NDArray[np.int32]]:
        """Each link's parent and slot. Link 0 is the root, and the last stands for a lost one.

        Checksums are left to `next_batch`. What descends from a damaged link then has no parent.
        """
        lost = self.found.last_link + 1
        own, above = np.zeros(lost + 1, np.uint64), np.zeros(lost + 1, np.uint64)
        released = False
        chains = [volume.chain for volume in self._store.volumes]
        for links, table in _pieces(chains, self._links, self._link_bytes):
            heads = fields_of(table, self._fields)
            own[links], above[links] = digests(heads["key"]), digests(heads["parent"])
            for fold in self._folds:
                in_group = heads["key"][:, -1] == fold.group
                released |= bool((heads["token_bytes"][in_group] == fold.token_bytes).any())
        by_digest = np.argsort(own, kind="stable").astype(np.int32)
        own = own[by_digest]

        def link_of(wanted: Digests) -> npt.NDArray[np.int32]:
            # The search is quicker when what it looks for is sorted too.
            order, at = np.argsort(wanted), np.empty(len(wanted), np.int32)
            at[order] = np.minimum(np.searchsorted(own, wanted[order]), lost)
            return np.where(own[at] == wanted, by_digest[at], np.int32(lost))

        if released:
            entries = {entry.key: tuple(entry) for entry in self._store.links()}
            self._folded = {entry.key: entry for entry in folded(entries, self._folds)}
            parents = (entry.parent or bytes(KEY_BYTES) for entry in self._folded.values())
            above[link_of(digests(_keys(self._folded)))] = digests(_keys(parents))
        held, slots = np.flatnonzero(self._held), np.zeros(lost + 1, np.int32)
        held = held[np.argsort(self._stamps[held], kind="stable")]  # Of two copies, the later wins.
        slots[link_of(self._held[held])] = held
        above_links = link_of(above)
        above_links[lost] = lost
        return above_links, slots

    def _are_links(self, table: Table) -> npt.NDArray[np.bool_]:
        heads, width = fields_of(table, self._fields), self._store.format.width
        fit = (heads["token_bytes"] <= 4 * width) & (heads["extra_bytes"] <= extras_room(width))
        return np.logical_and(fit, self._store.format.are_sealed(table))

    def _read_links(self, links: Numbers) -> Table:
        store, size = self._store, self._link_bytes
        places, volumes = np.divmod(links - 1, len(store.volumes))
        order, table = np.lexsort((places, volumes)), np.empty((len(links), size), np.uint8)
        gaps = np.flatnonzero(np.diff((volumes << 40 | places)[order]) != 1) + 1
        runs = []
        for start, end in pairwise([0, *gaps.tolist(), len(order)]):
            chain, place = store.volumes[volumes[order[start]]].chain, int(places[order[start]])
            length = (end - start) * size
            runs.append(os.pread(chain, length, place * size).ljust(length, b"\0"))
        table[order] = np.frombuffer(b"".join(runs), np.uint8).reshape(-1, size)
        for row in table if self._folded else ():
            if entry := self._folded.get(row[:KEY_BYTES].tobytes()):
                row[:] = np.frombuffer(store.format.pack_link(entry), np.uint8)
        return table


def _size(descriptor: int) -> int:
    return os.fstat(descriptor).st_size


def _keys(keys: Iterable[bytes]) -> Table:
    return np.frombuffer(b"".join(keys), np.uint8).reshape(-1, KEY_BYTES)


def _pieces(files: list[int], counts: list[int], size: int) -> Iterator[tuple[Numbers, Table]]:
    """The first entries of each volume's file, with their slots or links."""
    for volume, (descriptor, count) in enumerate(zip(files, counts, strict=True)):
        for first in range(0, count, _SCANNED_AT_ONCE):
            raw = os.pread(descriptor, min(_SCANNED_AT_ONCE, count - first) * size, first * size)
            table = np.frombuffer(raw, np.uint8, len(raw) // size * size).reshape(-1, size)
            yield np.arange(first, first + len(table)) * len(files) + volume + 1, table


def _walk_up(
    parents: npt.NDArray[np.int32], stamps: Numbers
) -> tuple[Numbers, npt.NDArray[np.int32], npt.NDArray[np.bool_]]:
    """Each link's latest stamp among its descendants, its depth, and whether it has a root.

    Each round doubles how far up `parents` points, so even a million tokens take few rounds.
    """
    lost, depths = len(parents) - 1, np.ones(len(parents), np.int32)
    for _ in range(lost.bit_length() + 1):  # Links that form a circle never reach an end.
        if not len(links := np.flatnonzero((parents != 0) & (parents != lost))):
            break
        above = parents[links]
        for at in range(0, len(links), _JOINED_AT_ONCE):
            piece = slice(at, at + _JOINED_AT_ONCE)
            np.maximum.at(stamps, above[piece], stamps[links[piece]])
        depths[links] += depths[above]
        parents[links] = parents[above]
    rooted = parents == 0
    rooted[0] = False
    return stamps, depths, rooted
