"""Verifies a folder's checksums. It takes no lock, so an engine may be writing meanwhile."""

import mmap
import os
import time
from collections.abc import Callable
from itertools import islice

import numpy as np

from ...tiering._disk.folders import Folder
from ...tiering._disk.format import ENTRY_BYTES, Format, link_bytes
from ...tiering._disk.shard import open_for_reading

_BATCH_BYTES = 16 << 20
_SECOND_LOOKS, _PAUSE = 2, 0.05


class Verifier:
    def __init__(self, folder: Folder, format: Format) -> None:
        self.records = 0
        self._format = format
        self._store = open_for_reading([folder], format)
        (self._files,) = self._store.volumes
        # A mapping, because direct I/O needs its buffers on page boundaries.
        memory = mmap.mmap(-1, max(_BATCH_BYTES // format.slot_bytes, 1) * format.slot_bytes)
        self._buffers = np.frombuffer(memory, np.uint8).reshape(-1, format.slot_bytes)

    def damaged_records(self, advance: Callable[[int], None]) -> int:
        suspects, entries = [], self._store.entries()
        while batch := list(islice(entries, len(self._buffers))):
            keys = {slot: entry.key for slot, entry in batch if entry}
            suspects += [slot for slot, entry in batch if not entry] + self._failing(keys)
            self.records += len(batch)
            advance(len(batch) * self._format.slot_bytes)
        return _confirmed(suspects, self._record_is_bad)

    def damaged_links(self) -> int:
        """Links hold blocks' hashes and tokens. A restart drops the blocks below a bad one."""
        count = os.fstat(self._files.chain).st_size // link_bytes(self._format.width)
        return _confirmed(list(filter(self._link_is_bad, range(count))), self._link_is_bad)

    def _failing(self, keys: dict[int, bytes]) -> list[int]:
        slots = list(keys)
        try:
            return [slots[i] for i in self._store.read(self._buffers, slots, list(keys.values()))]
        except OSError:
            return slots  # The second look reads them one at a time.

    def _record_is_bad(self, slot: int) -> bool:
        def raw_entry() -> bytes:
            return os.pread(self._files.index, ENTRY_BYTES, (slot - 1) * ENTRY_BYTES)

        if not any(raw := raw_entry()):
            return False
        entry = self._format.unpack_entry(raw)
        if entry and not self._failing({slot: entry.key}):
            return False
        # A writer blanks the entry before it touches the bytes, and makes room by truncating.
        there = os.fstat(self._files.data).st_size >= slot * self._format.slot_bytes
        return there and raw == raw_entry()

    def _link_is_bad(self, place: int) -> bool:
        size = link_bytes(self._format.width)
        raw = os.pread(self._files.chain, size, place * size)
        return raw != bytes(len(raw)) and not self._format.unpack_link(place + 1, raw)


def _confirmed(suspects: list[int], is_bad: Callable[[int], bool]) -> int:
    """Damage stays. What was caught in the middle of a write does not."""
    for _ in range(_SECOND_LOOKS):
        if suspects:
            time.sleep(_PAUSE)
            suspects = list(filter(is_bad, suspects))
    return len(suspects)
