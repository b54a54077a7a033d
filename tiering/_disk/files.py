"""Reads and writes one rank's records. It keeps no state but open files, and is thread-safe.

A shard has one *volume*, or set of files, on each drive. Slots and links count from 1 and are dealt
out to the volumes in turn. In this module, a *place* is the index of a slot or link within its own
file, and a *run* is a series of slots or links that lie side by side in one file.
"""

import contextlib
import errno
import os
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from .._runtime import syscalls
from .._worker.sharing import SharedFiles
from .filesystem import FULL, DiskFull, blank, use_direct_io
from .format import ENTRY_BYTES, ChainEntry, Entry, Format, Table, link_bytes

Buffers = npt.NDArray[np.uint8]
Numbers = npt.NDArray[np.int64]
_LONGEST_RUN = 256
WRITE_BYTES = 16 << 20  # In one call. A longer write would hold up the reads behind it.
_SCANNED_AT_ONCE = 2048  # About a millisecond, for which no other thread gets the interpreter.
_HEADER = struct.Struct("<4Q")  # For another process: the fields of `Format`, and the generation.
_PLACE_BITS = 40  # A file's number and a place in it are sorted as one integer.


class Write(NamedTuple):
    """One batch of blocks to write. All lists but `chain` have an item for each block."""

    generation: int
    buffers: list[int]  # In the arena.
    slots: list[int]
    keys: list[bytes]
    stamps: list[int]  # Each block's last use.
    chain: list[ChainEntry]  # The links that the blocks need, and that may not be on disk yet.
    born: Sequence[int] = ()  # When each block's chain was computed. If empty, zeros are written.


class WriteError(NamedTuple):
    message: str
    is_full: bool = False

    @staticmethod
    def of(error: BaseException) -> "WriteError":
        return WriteError(str(error), getattr(error, "kind", "") == "full")


class Volume(NamedTuple):
    """The descriptors of one folder's files."""

    data: int
    index: int  # type: ignore[assignment]
    chain: int


class Span(NamedTuple):
    """Slots or links that lie side by side in one file."""

    file: int
    place: int  # The first one's index in that file.
    length: int


def spans(numbers: npt.NDArray[np.integer], files: int) -> Iterator[Span]:
    """Group slots or links that are dealt out to this many files, by file and then by place."""
    if not len(numbers):
        return
    places, volumes = np.divmod(numbers.astype(np.int64) - 1, files)
    order = np.sort(volumes << _PLACE_BITS | places)
    gaps = (np.flatnonzero(np.diff(order) != 1) + 1).tolist()
    for start, end in pairwise([0, *gaps, len(order)]):
        file, place = divmod(int(order[start]), 1 << _PLACE_BITS)
        yield Span(file, place, end - start)


def read_table(files: Sequence[int], numbers: Numbers, size: int) -> Table:
    """Read the entries with these numbers from a table that is dealt out to `files`.

    Each entry has `size` bytes. An entry past the end of its file reads as zeros.
    """
    places, volumes = np.divmod(numbers - 1, len(files))
    runs = (
        syscalls.pread(files[file], count * size, place * size).ljust(count * size, b"\0")
        for file, place, count in spans(numbers, len(files))
    )
    table = np.empty((len(numbers), size), np.uint8)
    table[np.lexsort((places, volumes))] = np.frombuffer(b"".join(runs), np.uint8).reshape(-1, size)
    return table


def table_pieces(files: Sequence[int], size: int) -> Iterator[tuple[Numbers, Table]]:
    """All entries of a table that is dealt out to the files, in pieces, with their numbers."""
    for volume, descriptor in enumerate(files):
        for first in range(0, syscalls.fstat(descriptor).st_size // size, _SCANNED_AT_ONCE):
            raw = syscalls.pread(descriptor, _SCANNED_AT_ONCE * size, first * size)
            table = np.frombuffer(raw, np.uint8, len(raw) // size * size).reshape(-1, size)
            yield np.arange(first, first + len(table)) * len(files) + volume + 1, table


class DiskStore:
    """One rank's open files, which a worker's or an actor's threads read and write at once."""

    def __init__(self, volumes: Sequence[Volume], format: Format, generation: int = 0) -> None:
        self.volumes = volumes
        self.format = format
        self.generation = generation
        # Closed only when no I/O refers to the store, or a late write could land in another file.
        for volume in volumes:
            for descriptor in volume:
                weakref.finalize(self, os.close, descriptor)

    @property
    def slots(self) -> int:
        """The number of slots that the files reach to."""
        return max(self._places(), default=0) * len(self.volumes)

    def share(self) -> SharedFiles:
        descriptors = [descriptor for volume in self.volumes for descriptor in volume]
        return SharedFiles(descriptors, _HEADER.pack(*self.format, self.generation), self)

    @staticmethod
    def from_shared(files: SharedFiles) -> "DiskStore | None":
        """The store that another process has shared, if any. It takes over the descriptors."""
        opened = files.descriptors
        if not opened:
            return None
        *format, generation = _HEADER.unpack_from(files.header)
        each = len(Volume._fields)
        volumes = [Volume(*opened[at : at + each]) for at in range(0, len(opened), each)]
        return DiskStore(volumes, Format(*format), generation)

    def write(self, arena: Buffers, job: Write) -> None:
        """Write a batch. A kill leaves each slot with its old record, none, or the new one."""
        if job.generation != self.generation:
            raise OSError(errno.ESTALE, "the disk store has been opened anew")
        size = link_bytes(self.format.width)
        born = job.born or [0] * len(job.slots)
        for volume, place, run in self._runs([entry.link for entry in job.chain]):
            links = [self.format.pack_link(job.chain[i]) for i in run]
            _write(volume.chain, [b"".join(links)], place * size)
        for volume, place, run in self._runs(job.slots, WRITE_BYTES // self.format.slot_bytes):
            payloads = [arena[job.buffers[i]] for i in run]
            entries = [
                self.format.pack_entry(Entry(job.keys[i], checksum, job.stamps[i], born[i]))
                for i, checksum in zip(run, map(self.format.checksum, payloads), strict=True)
            ]
            _write(volume.index, [bytes(ENTRY_BYTES * len(run))], place * ENTRY_BYTES)
            _write(volume.data, payloads, place * self.format.slot_bytes)
            _write(volume.index, [b"".join(entries)], place * ENTRY_BYTES)
        self._require_files()

    def read(self, buffers: Buffers, slots: Sequence[int], keys: Sequence[bytes]) -> list[int]:
        """Read record i into buffer i. Returns each i that does not hold its key's bytes."""
        damaged = []
        for volume, place, run in self._runs(slots):
            payloads = [buffers[i] for i in run]
            size = _move(syscalls.preadv, volume.data, payloads, place * self.format.slot_bytes)
            raw = syscalls.pread(volume.index, ENTRY_BYTES * len(run), place * ENTRY_BYTES)
            for at, i in enumerate(run):
                entry = self.format.unpack_entry(raw[at * ENTRY_BYTES : (at + 1) * ENTRY_BYTES])
                if not (
                    entry
                    and entry.key == keys[i]
                    and size >= (at + 1) * self.format.slot_bytes
                    and entry.checksum == self.format.checksum(payloads[at])
                ):
                    damaged.append(i)
        return damaged

    def holds(self, slot: int, key: bytes) -> bool:
        """Whether the slot claims to hold this block."""
        slots = np.array([slot])
        raw = read_table([volume.index for volume in self.volumes], slots, ENTRY_BYTES).tobytes()
        entry = self.format.unpack_entry(raw)
        return bool(entry and entry.key == key and self.has_room_for(slots)[0])

    def has_room_for(self, slots: Numbers) -> npt.NDArray[np.bool_]:
        """Which of these slots lie within their data files."""
        places, volumes = np.divmod(slots - 1, len(self.volumes))
        return np.asarray(places < np.array(self._places())[volumes])

    def erase(self, slots: Sequence[int]) -> None:
        """Clear the index entries of these slots, and leave their bytes."""
        for volume, place, run in self._runs(slots):
            _write(volume.index, [bytes(ENTRY_BYTES * len(run))], place * ENTRY_BYTES)

    def discard(self, slots: npt.NDArray[np.integer], links: npt.NDArray[np.integer]) -> None:
        """Unmap or overwrite these slots and links."""
        volumes = self.volumes
        # Entries go first, so that a kill leaves no record damaged.
        _blank_all([volume.index for volume in volumes], slots, ENTRY_BYTES)
        _blank_all([volume.data for volume in volumes], slots, self.format.slot_bytes)
        _blank_all([volume.chain for volume in volumes], links, link_bytes(self.format.width))

    def cut_before(self, slot: int) -> None:
        """Keep only the slots before this one."""
        for number, volume in enumerate(self.volumes):
            kept = -(-(slot - 1 - number) // len(self.volumes))
            for file, size in ((volume.index, ENTRY_BYTES), (volume.data, self.format.slot_bytes)):
                syscalls.ftruncate(file, min(kept * size, syscalls.fstat(file).st_size))

    def sync(self) -> None:
        """Make what was written outlast a loss of power. Raises `OSError` if a file is gone."""
        self.sync_clearing()
        self._require_files()

    def sync_clearing(self) -> None:
        """Make what was cleared outlast a loss of power.

        Unlike `sync`, this accepts a deleted file, since no erased bytes can be left in one.
        """
        for volume in self.volumes:
            for descriptor in volume:
                syscalls.fdatasync(descriptor)

    def _require_files(self) -> None:
        """Raise `OSError` if a file has been deleted, since writes to it would still succeed."""
        if not all(syscalls.fstat(file).st_nlink for volume in self.volumes for file in volume):
            raise OSError(errno.ENOENT, "the disk store's files have been deleted")

    def entries(self) -> Iterator[tuple[int, Entry | None]]:
        """Each slot that claims to hold a record, with None if its entry is damaged."""
        for slots, table in table_pieces([volume.index for volume in self.volumes], ENTRY_BYTES):
            for at in np.flatnonzero(table.any(1) & self.has_room_for(slots)).tolist():
                yield int(slots[at]), self.format.unpack_entry(table[at].tobytes())

    def links(self) -> Iterator[ChainEntry]:
        """Each undamaged link in the chain files."""
        chains = [volume.chain for volume in self.volumes]
        for links, table in table_pieces(chains, link_bytes(self.format.width)):
            yield from filter(None, map(self.format.unpack_link, links.tolist(), map(bytes, table)))

    def _places(self) -> list[int]:
        """How many whole slots each data file has."""
        return [
            syscalls.fstat(volume.data).st_size // self.format.slot_bytes for volume in self.volumes
        ]

    def _runs(
        self, slots: Sequence[int], most: int = _LONGEST_RUN
    ) -> Iterator[tuple[Volume, int, list[int]]]:
        """Split `slots` into runs of at most `most`, so that each run takes one system call.

        Yields each run's volume, its first place, and the indexes of its slots in `slots`.
        """
        count = len(self.volumes)
        order = sorted(((slot - 1) % count, (slot - 1) // count, i) for i, slot in enumerate(slots))
        start = 0
        for end in range(1, len(order) + 1):
            volume, place, _ = order[start]
            length = end - start
            joined = end < len(order) and order[end][:2] == (volume, place + length)
            if not joined or length >= min(most, _LONGEST_RUN):
                yield self.volumes[volume], place, [i for _, _, i in order[start:end]]
                start = end


def _blank_all(files: Sequence[int], numbers: npt.NDArray[np.integer], size: int) -> None:
    for file, place, count in spans(numbers, len(files)):
        blank(files[file], place * size, count * size)


def _write(descriptor: int, buffers: Sequence[Any], offset: int) -> None:
    if _move(syscalls.pwritev, descriptor, buffers, offset) != sum(map(len, buffers)):
        raise DiskFull(errno.ENOSPC, "a write to the disk store was cut short")


def _move(call: Callable[..., int], descriptor: int, buffers: Sequence[Any], offset: int) -> int:
    """Make a vectored read or write, and give the bytes that it moved. Raises `DiskFull`."""
    try:
        return call(descriptor, buffers, offset)
    except OSError as error:
        if error.errno in FULL:
            raise DiskFull(*error.args) from None
        if error.errno != errno.EINVAL:
            raise
    # Some filesystems accept the direct I/O flag, and refuse only the I/O.
    with contextlib.suppress(OSError):
        use_direct_io(descriptor, False)
    return call(descriptor, buffers, offset)
