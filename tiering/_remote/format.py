"""An object's bytes: a header, and a record for each block. See docs/remote-format.md.

A record has a *head* (its `born` and a nonce) and a *body* (its content and a tag).
"""

import importlib
import os
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
from xxhash import xxh3_128

from .names import OWNER_BYTES, Key

Bytes = npt.NDArray[np.uint8]

_MAGIC = b"kvtier" + (1).to_bytes(2, "little")
_HEADER_CONTENT = struct.Struct("<QI116s")  # A block's bytes, the number of blocks, the model.
# The model's field ends with a zero and the owner's mark. In release 0.1.0 it has only the name.
_MODEL_BYTES = 116 - 1 - OWNER_BYTES
_HEADER_NUMBER = -1  # The header is a record too, and the blocks' records count from 0.
_NUMBER_BYTES = 4
_BORN_BYTES = 4
_NONCE_BYTES = 12
_HEAD_BYTES = _BORN_BYTES + _NONCE_BYTES
_TAG_BYTES = 16
_AES_KEY_BYTES = 32
RECORD_EXTRA = _HEAD_BYTES + _TAG_BYTES
"""How much longer a record is than its content."""
HEADER_BYTES = len(_MAGIC) + _HEADER_CONTENT.size + RECORD_EXTRA
HOLE = 0
"""The `born` of a record whose block the writer did not have, and its own hit did not need."""


class ObjectHeader(NamedTuple):
    block_bytes: int
    blocks: int
    model: str
    born: int
    owner: bytes = b""  # The tenant's `Key.owner_mark`, unless release 0.1.0 wrote the object.


def record_start(number: int, block_bytes: int) -> int:
    """Where a block's record starts. That is also the size of a part with `number` blocks."""
    return HEADER_BYTES + number * (block_bytes + RECORD_EXTRA)


def born_in(raw: memoryview) -> int:
    """The `born` in the header at the start of these bytes, or 0. It is read without the key."""
    if len(raw) < HEADER_BYTES or raw[: len(_MAGIC)] != _MAGIC:
        return 0
    return int.from_bytes(raw[len(_MAGIC) : len(_MAGIC) + _BORN_BYTES], "little")


def import_cipher(key: Key) -> None:
    """Import what a key needs at start-up, since the first lookup has no time to spare for it."""
    if key.secret:
        importlib.import_module("cryptography.hazmat.primitives.ciphers.aead")


class Codec:
    """Seals and opens the records of one part. A record opens only under its own path and number.

    Each record can be checked alone, since the part can be written again between two reads of it.
    """

    def __init__(self, key: Key, path: str) -> None:
        self._path = path.encode()
        self._cipher = None
        if key.secret:
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM

            # With a key for each part, random nonces never come near to repeating.
            self._cipher = AESGCM(key.derive("object", self._path, _AES_KEY_BYTES))

    def pack(self, header: ObjectHeader, blocks: Sequence[Bytes | None]) -> memoryview:
        """The bytes of a whole part. A block that is None becomes a hole."""
        size = header.block_bytes
        zeros = np.zeros(size, np.uint8)
        packed = np.empty(record_start(len(blocks), size), np.uint8).data
        packed[: len(_MAGIC)] = _MAGIC
        name = header.model.encode(errors="replace")[:_MODEL_BYTES]
        model = name.ljust(_MODEL_BYTES + 1, b"\0") + header.owner
        content = memoryview(_HEADER_CONTENT.pack(size, len(blocks), model))
        self._seal(_HEADER_NUMBER, header.born, content, packed[len(_MAGIC) : HEADER_BYTES])
        for number, block in enumerate(blocks):
            record = packed[record_start(number, size) : record_start(number + 1, size)]
            if block is None:
                self._seal(number, HOLE, zeros.data, record)
            else:
                self._seal(number, header.born, block.data, record)
        return packed

    def header(self, raw: memoryview) -> ObjectHeader | None:
        """The header at the start of these bytes. None if it is damaged, or of another format."""
        content = np.empty(_HEADER_CONTENT.size, np.uint8)
        born = self.open(_HEADER_NUMBER, raw[len(_MAGIC) : HEADER_BYTES], content)
        if born is None or raw[: len(_MAGIC)] != _MAGIC:
            return None
        block_bytes, blocks, padded_model = _HEADER_CONTENT.unpack(content.data)
        name, _, _ = padded_model.partition(b"\0")
        owner = padded_model[-OWNER_BYTES:]
        if len(name) > _MODEL_BYTES or not any(owner):
            owner = b""
        return ObjectHeader(block_bytes, blocks, name.decode(errors="ignore"), born, owner)

    def open(self, number: int, record: memoryview, block: Bytes) -> int | None:
        """Fill `block` from a record, and give its `born`.

        The result is None if the record is damaged, and `block` may then hold rubbish.
        """
        if len(record) != len(block) + RECORD_EXTRA:
            return None
        head = record[:_HEAD_BYTES]
        body = record[_HEAD_BYTES:]
        if self._cipher:
            from cryptography.exceptions import InvalidTag

            nonce = head[_BORN_BYTES:]
            try:
                self._cipher.decrypt_into(nonce, body, self._associated(number, head), block.data)
            except InvalidTag:
                return None
        else:
            content = body[:-_TAG_BYTES]
            if self._checksum(number, head, content) != body[-_TAG_BYTES:]:
                return None
            block[:] = np.frombuffer(content, np.uint8)
        return int.from_bytes(head[:_BORN_BYTES], "little")

    def _seal(self, number: int, born: int, content: memoryview, record: memoryview) -> None:
        """Fill `record` with the content, which is encrypted if there is a key."""
        head = record[:_HEAD_BYTES]
        body = record[_HEAD_BYTES:]
        nonce = os.urandom(_NONCE_BYTES) if self._cipher else bytes(_NONCE_BYTES)
        head[:] = born.to_bytes(_BORN_BYTES, "little") + nonce
        if self._cipher:
            self._cipher.encrypt_into(nonce, content, self._associated(number, head), body)
        else:
            # numpy lets other threads run while it copies, and a memoryview does not.
            np.frombuffer(body[:-_TAG_BYTES], np.uint8)[:] = np.frombuffer(content, np.uint8)
            body[-_TAG_BYTES:] = self._checksum(number, head, content)

    def _associated(self, number: int, head: memoryview) -> bytes:
        """The associated data: what a record's tag covers besides its content."""
        position = number.to_bytes(_NUMBER_BYTES, "little", signed=True)
        return _MAGIC + position + bytes(head) + self._path

    def _checksum(self, number: int, head: memoryview, content: Any) -> bytes:
        state = xxh3_128(self._associated(number, head))
        state.update(content)
        return state.digest()
