"""Reading and writing one rank's records. It keeps no state but open files, and is thread-safe."""

import contextlib
import errno
import fcntl
import os
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from .._worker.sharing import SharedFiles
from .format import ENTRY_BYTES, ChainEntry, Entry, Format, link_bytes

Buffers = npt.NDArray[np.uint8]
_LONGEST_RUN = 256
WRITE_BYTES = 16 << 20  # In one call. A longer write would hold up the reads behind it.
_SCAN_ENTRIES = 4096
_NOTE = struct.Struct("<4Q")


class Write(NamedTuple):
    generation: int
    buffers: list[int]
    slots: list[int]
    keys: list[bytes]
    stamps: list[int]
    chain: list[ChainEntry]


class Volume(NamedTuple):
    """The descriptors of one folder's files."""

    data: int
    index: int  # type: ignore[assignment]
    chain: int


def use_direct_io(descriptor: int, wanted: bool = True) -> bool:
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_DIRECT
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | (os.O_DIRECT if wanted else 0))
    except OSError:
        return False
    return wanted


class DiskStore:
    """One rank's open files, which a worker's or an actor's threads read and write at once.

    Slots and links count from 1, and are dealt out to the volumes in turn.
    """

    def __init__(self, volumes: Sequence[Volume], format: Format, generation: int = 0) -> None:
        self.volumes = volumes
        self.format = format
        self.generation = generation
        # Closed only when no I/O refers to the store, or a late write could land in another file.
        for volume in volumes:
            for descriptor in volume:
                weakref.finalize(self, os.close, descriptor)

    def share(self) -> SharedFiles:
        descriptors = [descriptor for volume in self.volumes for descriptor in volume]
        return SharedFiles(descriptors, _NOTE.pack(*self.format, self.generation), self)

    @staticmethod
    def from_shared(files: SharedFiles) -> "DiskStore | None":
        """In another process. It takes over the descriptors."""
        *format, generation = _NOTE.unpack_from(files.note)
        opened = files.descriptors
        volumes = [Volume(*opened[at : at + 3]) for at in range(0, len(opened), 3)]
        return DiskStore(volumes, Format(*format), generation) if generation else None

    def write(self, arena: Buffers, job: Write) -> None:
        """A kill at any point leaves each slot with its old record, no record, or the new one."""
        if job.generation != self.generation:
            raise OSError(errno.ESTALE, "the disk store has been opened anew")
        size = link_bytes(self.format.width)
        for volume, place, run in self._runs([entry.link for entry in job.chain]):
            links = [self.format.pack_link(job.chain[i]) for i in run]
            _write(volume.chain, [b"".join(links)], place * size)
        for volume, place, run in self._runs(job.slots, WRITE_BYTES // self.format.slot_bytes):
            payloads = [arena[job.buffers[i]] for i in run]
            entries = [
                self.format.pack_entry(
                    Entry(job.keys[i], self.format.checksum(payload), job.stamps[i])
                )
                for i, payload in zip(run, payloads, strict=True)
            ]
            _write(volume.index, [bytes(ENTRY_BYTES * len(run))], place * ENTRY_BYTES)
            _write(volume.data, payloads, place * self.format.slot_bytes)
            _write(volume.index, [b"".join(entries)], place * ENTRY_BYTES)
        if not all(os.fstat(file).st_nlink for volume in self.volumes for file in volume):
            raise OSError(errno.ENOENT, "the disk store's files have been deleted")

    def read(self, buffers: Buffers, slots: Sequence[int], keys: Sequence[bytes]) -> list[int]:
        """Read record i into buffer i. Returns each i that does not hold its key's bytes."""
        damaged = []
        for volume, place, run in self._runs(slots):
            payloads = [buffers[i] for i in run]
            size = _move(os.preadv, volume.data, payloads, place * self.format.slot_bytes)
            raw = os.pread(volume.index, ENTRY_BYTES * len(run), place * ENTRY_BYTES)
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

    def erase(self, slots: Sequence[int]) -> None:
        for volume, place, run in self._runs(slots):
            _write(volume.index, [bytes(ENTRY_BYTES * len(run))], place * ENTRY_BYTES)

    def sync(self) -> None:
        for volume in self.volumes:
            for descriptor in volume:
                os.fdatasync(descriptor)

    def entries(self) -> Iterator[tuple[int, Entry | None]]:
        """Each slot that claims to hold a record, with None if its entry is damaged."""
        for number, volume in enumerate(self.volumes):
            whole = os.fstat(volume.data).st_size // self.format.slot_bytes
            for place, raw in _table(volume.index, ENTRY_BYTES):
                if place < whole:
                    yield place * len(self.volumes) + number + 1, self.format.unpack_entry(raw)

    def links(self) -> Iterator[ChainEntry]:
        for number, volume in enumerate(self.volumes):
            for place, raw in _table(volume.chain, link_bytes(self.format.width)):
                if entry := self.format.unpack_link(place * len(self.volumes) + number + 1, raw):
                    yield entry

    def _runs(
        self, slots: Sequence[int], most: int = _LONGEST_RUN
    ) -> Iterator[tuple[Volume, int, list[int]]]:
        """Positions in `slots` that lie side by side in one file, and where they start."""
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


def _table(descriptor: int, size: int) -> Iterator[tuple[int, bytes]]:
    blank, first = bytes(size), 0
    while piece := os.pread(descriptor, size * _SCAN_ENTRIES, first * size):
        for at in range(len(piece) // size):
            if (raw := piece[at * size : (at + 1) * size]) != blank:
                yield first + at, raw
        first += _SCAN_ENTRIES


def _write(descriptor: int, buffers: Sequence[Any], offset: int) -> None:
    if _move(os.pwritev, descriptor, buffers, offset) != sum(map(len, buffers)):
        raise OSError(errno.ENOSPC, "a write to the disk store was cut short")


def _move(call: Callable[..., int], descriptor: int, buffers: Sequence[Any], offset: int) -> int:
    try:
        return call(descriptor, buffers, offset)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    # Some filesystems accept the direct I/O flag, and refuse only the I/O.
    with contextlib.suppress(OSError):
        use_direct_io(descriptor, False)
    return call(descriptor, buffers, offset)
