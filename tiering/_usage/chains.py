"""A prompt's blocks as this package remembers them: by 64 bits of their hashes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .._keys import KEY_BYTES, SHORT_HASH_AT

Hashes = npt.NDArray[np.uint64]


class Chain(NamedTuple):
    """The first blocks of one request."""

    hashes: Hashes
    tenant: int
    born: int  # When its first block was computed, in seconds since 1970.


def short_hashes(keys: Sequence[bytes]) -> Hashes:
    """The bits that name these blocks in events."""
    octets = np.frombuffer(b"".join(keys), np.uint8).reshape(-1, KEY_BYTES)
    return octets[:, SHORT_HASH_AT : SHORT_HASH_AT + 8].copy().view(">u8").ravel().astype(np.uint64)
