"""An object's bytes, as docs/remote.md describes them: a header, and a record for each block."""

import os
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from xxhash import xxh3_128

from .names import Key

Bytes = npt.NDArray[np.uint8]

_MAGIC = b"kvtier" + (1).to_bytes(2, "little")
_ABOUT = struct.Struct("<QI116s")
_BORN = 4
_NONCE = 12
_TAG = 16
RECORD_EXTRA = _BORN + _NONCE + _TAG
HEADER_BYTES = len(_MAGIC) + _ABOUT.size + RECORD_EXTRA
HOLE = 0
"""As a record's `born`: the writer did not have this block, which its own hit did not need."""


class Header(NamedTuple):
    block_bytes: int
    blocks: int
    model: str
    born: int  # When the first block of its chain was computed, in seconds since 1970.


def record_start(number: int, block_bytes: int) -> int:
    return HEADER_BYTES + number * (block_bytes + RECORD_EXTRA)


class Codec:
    """Seals and opens the records of one object. None opens under another path or number.

    Each stands alone, since the object can be written again between two reads of it.
    """

    def __init__(self, key: Key, path: str) -> None:
        self._path = path.encode()
        self._cipher = None
        if key.secret:
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM

            # With a key for each object, random nonces never come near to repeating.
            self._cipher = AESGCM(key.derive("object", self._path, 32))

    def pack(self, header: Header, blocks: Sequence[Bytes | None]) -> memoryview:
        size = header.block_bytes
        hole = np.zeros(header.block_bytes, np.uint8)
        packed = np.empty(record_start(len(blocks), size), np.uint8).data
        packed[: len(_MAGIC)] = _MAGIC
        about = _ABOUT.pack(size, len(blocks), header.model.encode(errors="replace"))
        self._seal(-1, header.born, memoryview(about), packed[len(_MAGIC) : HEADER_BYTES])
        for number, block in enumerate(blocks):
            record = packed[record_start(number, size) : record_start(number + 1, size)]
            born, content = (HOLE, hole) if block is None else (header.born, block)
            self._seal(number, born, content.data, record)
        return packed

    def header(self, raw: memoryview) -> Header | None:
        """None if it is damaged, or of another format."""
        about = np.empty(_ABOUT.size, np.uint8)
        born = self.open(-1, raw[len(_MAGIC) : HEADER_BYTES], about)
        if born is None or raw[: len(_MAGIC)] != _MAGIC:
            return None
        block_bytes, blocks, model = _ABOUT.unpack(about.data)
        return Header(block_bytes, blocks, model.rstrip(b"\0").decode(errors="ignore"), born)

    def open(self, number: int, record: memoryview, block: Bytes) -> int | None:
        """Fill `block`, and give its `born`. None if it is damaged, and `block` is then rubbish."""
        if len(record) != len(block) + RECORD_EXTRA:
            return None
        head = record[: _BORN + _NONCE]
        body = record[_BORN + _NONCE :]
        if self._cipher:
            from cryptography.exceptions import InvalidTag

            try:
                self._cipher.decrypt_into(head[_BORN:], body, self._bound(number, head), block.data)
            except InvalidTag:
                return None
        elif self._checksum(number, head, body[:-_TAG]) == body[-_TAG:]:
            block[:] = np.frombuffer(body[:-_TAG], np.uint8)
        else:
            return None
        return int.from_bytes(head[:_BORN], "little")

    def _seal(self, number: int, born: int, content: memoryview, record: memoryview) -> None:
        head = record[: _BORN + _NONCE]
        body = record[_BORN + _NONCE :]
        nonce = os.urandom(_NONCE) if self._cipher else bytes(_NONCE)
        head[:] = born.to_bytes(_BORN, "little") + nonce
        if self._cipher:
            self._cipher.encrypt_into(nonce, content, self._bound(number, head), body)
        else:
            np.frombuffer(body[:-_TAG], np.uint8)[:] = np.frombuffer(content, np.uint8)
            body[-_TAG:] = self._checksum(number, head, content)

    def _bound(self, number: int, head: memoryview) -> bytes:
        return _MAGIC + number.to_bytes(4, "little", signed=True) + bytes(head) + self._path

    def _checksum(self, number: int, head: memoryview, content: Any) -> bytes:
        (state := xxh3_128(self._bound(number, head))).update(content)
        return state.digest()
