"""The bytes of disk format 1. docs/disk-format.md describes it."""

import functools
import struct
from itertools import repeat
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from xxhash import xxh3_64_intdigest

from .._keys import KEY_BYTES

VERSION = 1
ENTRY_BYTES = 64
TOKEN_BYTES = 4
NO_PARENT = bytes(KEY_BYTES)
HASH_BYTES = 32  # A key is a hash of this size, and then the cache group.

_ENTRY = struct.Struct(f"<{KEY_BYTES}sQqI")
_LINK = struct.Struct(f"<{KEY_BYTES}s{KEY_BYTES}sII")
_CHECK_BYTES = 8

Table = npt.NDArray[np.uint8]
"""Index or chain entries as they are on disk, one in each row."""

ENTRY_FIELDS = np.dtype(
    [("key", "u1", KEY_BYTES), ("checksum", "<u8"), ("stamp", "<i8"), ("born", "<u4")]
)


class ChainEntry(NamedTuple):
    """A block's place in its chain, which lets it be announced after a restart."""

    link: int
    key: bytes
    parent: bytes  # Empty for a first block.
    tokens: bytes
    extras: bytes


class Entry(NamedTuple):
    """What the index says of one slot."""

    key: bytes
    checksum: int
    stamp: int  # The block's last use before it was written, in the ledger's ticks.
    born: int = 0  # When its chain was first computed. The first release left it 0.


def extras_room(width: int) -> int:
    """The bytes that a link has for extras, if it has `width` tokens."""
    return 448 + 2 * width


def link_bytes(width: int) -> int:
    return _LINK.size + TOKEN_BYTES * width + extras_room(width) + _CHECK_BYTES


@functools.cache
def link_fields(width: int) -> np.dtype[np.void]:
    """The start of a chain entry. Its extra keys begin where its tokens end."""
    keys = [("key", "u1", KEY_BYTES), ("parent", "u1", KEY_BYTES)]
    sizes = [("token_bytes", "<u4"), ("extra_bytes", "<u4")]
    return np.dtype([*keys, *sizes, ("tokens", f"V{TOKEN_BYTES * width}")])


def fields_of(table: Table, fields: np.dtype[np.void]) -> npt.NDArray[np.void]:
    """A view of the start of each of a table's entries, with these fields."""
    return table[:, : fields.itemsize].view(fields)[:, 0]


class Format(NamedTuple):
    """The sizes of one rank's records, and the seed of their checksums."""

    slot_bytes: int
    width: int
    seed: int

    @staticmethod
    def of(fingerprint: str, rank: int, slot_bytes: int, width: int) -> "Format":
        """A rank's format. Its seed makes a file from another model or rank invalid here."""
        seed = xxh3_64_intdigest(f"{VERSION} {fingerprint} {rank} {slot_bytes} {width}".encode())
        return Format(slot_bytes, width, seed)

    def checksum(self, payload: npt.NDArray[np.uint8]) -> int:
        return xxh3_64_intdigest(payload.data, self.seed)

    def pack_entry(self, entry: Entry) -> bytes:
        return self._seal(_ENTRY.pack(*entry))

    def unpack_entry(self, raw: bytes) -> Entry | None:
        if len(raw) != ENTRY_BYTES or raw != self._seal(raw[:-_CHECK_BYTES]):
            return None
        return Entry(*_ENTRY.unpack_from(raw))

    def pack_link(self, entry: ChainEntry) -> bytes:
        head = _LINK.pack(entry.key, entry.parent, len(entry.tokens), len(entry.extras))
        body = head + entry.tokens + entry.extras
        return self._seal(body.ljust(link_bytes(self.width) - _CHECK_BYTES, b"\0"))

    def unpack_link(self, link: int, raw: bytes) -> ChainEntry | None:
        if len(raw) != link_bytes(self.width) or raw != self._seal(raw[:-_CHECK_BYTES]):
            return None
        key, parent, tokens, extras = _LINK.unpack_from(raw)
        if tokens > TOKEN_BYTES * self.width or extras > extras_room(self.width):
            return None
        middle = _LINK.size + tokens
        parent = b"" if parent == NO_PARENT else parent
        return ChainEntry(
            link, key, parent, raw[_LINK.size : middle], raw[middle : middle + extras]
        )

    def are_sealed(self, table: Table) -> npt.NDArray[np.bool_]:
        """Which of a table's entries end in the right checksum."""
        bodies = table[:, :-_CHECK_BYTES].view(f"V{table.shape[1] - _CHECK_BYTES}")[:, 0].tolist()
        sums = np.fromiter(map(xxh3_64_intdigest, bodies, repeat(self.seed)), "<u8", len(bodies))
        seals = table[:, -_CHECK_BYTES:].view("<u8")[:, 0]
        return np.asarray(sums == seals)

    def _seal(self, body: bytes) -> bytes:
        """An entry's body, followed by its checksum."""
        return body + xxh3_64_intdigest(body, self.seed).to_bytes(_CHECK_BYTES, "little")
