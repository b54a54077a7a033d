"""Encrypts the blocks that pass through Ray's object store.

Ray frees that memory without clearing it, and may spill it to files that others can read. So each
answer to a peer has a key of its own. The key travels in the call's reply, which is too small for
Ray to put in the object store, and is then forgotten.
"""

import secrets
from collections.abc import Sequence

import numpy as np

from .._disk.files import Buffers
from .._runtime.rpc import RemoteError

_KEY_BYTES = 32
_NONCE_BYTES = 12
_TAG_BYTES = 16


class ParcelCipher:
    """Seals the blocks of one answer in turn, or opens them in the same order."""

    def __init__(self, pool_id: str, key: bytes | None = None) -> None:
        """Without `key`, the cipher makes a new encryption key.

        A block opens only with the block key and the `pool_id` that it was sealed with.
        """
        # An engine that is in no pool needs no cryptography.
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        self.key = key or secrets.token_bytes(_KEY_BYTES)
        self._cipher = AESGCM(self.key)
        self._pool_id = pool_id.encode()
        self._count = 0

    def seal(self, keys: Sequence[bytes], buffers: Sequence[Buffers]) -> Buffers:
        """A parcel, with one row for each block."""
        parcel = np.empty((len(buffers), len(buffers[0]) + _TAG_BYTES), np.uint8)
        for key, buffer, row in zip(keys, buffers, parcel, strict=True):
            self._cipher.encrypt_into(self._nonce(), buffer.data, self._pool_id + key, row.data)
        return parcel

    def open(self, key: bytes, row: Buffers, target: Buffers) -> None:
        """Fill `target` from the next row of a parcel. Raises `RemoteError`."""
        from cryptography.exceptions import InvalidTag

        try:
            self._cipher.decrypt_into(self._nonce(), row.data, self._pool_id + key, target.data)
        except (InvalidTag, ValueError):
            raise RemoteError("a block did not match its key and checksum") from None

    def _nonce(self) -> bytes:
        self._count += 1
        return self._count.to_bytes(_NONCE_BYTES)
