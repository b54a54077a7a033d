"""A fixed-size memory of recent chains, which outlasts the blocks themselves."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .._keys import KEY_BYTES

ENTRY = np.dtype(
    [
        ("time", "f8"),  # When the last request that used the block finished.
        ("tag", "u4"),  # Tells the block from others that hash to the same entry.
        ("uses", "u1"),  # 0 in an empty entry.
        ("kind", "u1"),
        ("alike", "u1"),  # How many samples of the same request have this kind.
        ("last", "?"),  # Whether the prompt went no further than this sample.
        ("pace", "u1"),  # Of the conversation. See `gaps.py`.
        ("ending", "u1"),  # The bucket of the answer's ending. See `endings.py`.
        ("counted", "?"),  # Whether the answer was counted in that bucket.
    ]
)
Entries = npt.NDArray[np.void]

# Copying whole entries is several times quicker when numpy does not see their fields.
_OPAQUE = np.dtype(f"V{ENTRY.itemsize}")

# A key is read as words of 4 bytes. These two are the last 8 bytes of the block's hash, which are
# the only ones that every hash algorithm fills.
_WORDS_A_KEY = KEY_BYTES // 4
_INDEX_WORD = 6
_TAG_WORD = 7


class Samples(NamedTuple):
    """The sampled blocks of one request."""

    indexes: npt.NDArray[np.int64]  # Of their entries in the history.
    tags: npt.NDArray[np.uint32]
    stride: int  # One block in this many is sampled.


class History:
    """One entry for each sampled block, overwritten by whichever block next hashes to it.

    A chain has many samples, and any that is still here shows that those before it were used too.
    So an old chain fades gradually, and long gaps between uses are still seen now and then.
    """

    def __init__(self, size: int) -> None:
        self.entries = np.zeros(size, ENTRY)
        self._opaque = self.entries.view(_OPAQUE)

    def sample(self, keys: Sequence[bytes], stride: int) -> Samples:
        """Choose one block in every `stride`, starting with the first."""
        joined = b"".join(keys[::stride])
        words = np.frombuffer(joined, "<u4").reshape(-1, _WORDS_A_KEY)
        indexes = words[:, _INDEX_WORD].astype(np.int64) % len(self.entries)
        return Samples(indexes, words[:, _TAG_WORD], stride)

    def read(self, samples: Samples) -> Entries:
        """A copy of the entries at the samples' indexes, which can be other blocks' entries."""
        return self._opaque[samples.indexes].view(ENTRY)

    def write(self, samples: Samples, entries: Entries) -> None:
        self._opaque[samples.indexes] = entries.view(_OPAQUE)
