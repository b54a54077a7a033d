"""A fixed-size memory of recent chains, which outlasts the blocks themselves."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .._keys import KEY_BYTES

ENTRY = np.dtype(
    [
        ("time", "f8"),
        ("tag", "u4"),
        ("uses", "u1"),  # 0 in an empty entry.
        ("kind", "u1"),
        ("peers", "u1"),  # Samples of the same request and kind, which tend to share one fate.
        ("last", "?"),  # Whether the prompt went no further than this sample.
    ]
)
Entries = npt.NDArray[np.void]

# Copying whole entries is several times quicker when numpy does not see their fields.
_OPAQUE = np.dtype(f"V{ENTRY.itemsize}")


class Samples(NamedTuple):
    slots: npt.NDArray[np.int64]
    tags: npt.NDArray[np.uint32]


class History:
    """One entry for each sampled block, overwritten by whichever block next hashes to it.

    A chain has many samples and any of them vouches for those before it, so an old chain fades
    gradually, and long gaps between uses are still seen now and then.
    """

    def __init__(self, size: int) -> None:
        self.entries = np.zeros(size, ENTRY)
        self._opaque = self.entries.view(_OPAQUE)

    def sample(self, keys: Sequence[bytes], stride: int) -> Samples:
        joined = b"".join(keys[::stride])
        words = np.frombuffer(joined, "<u4").reshape(-1, KEY_BYTES // 4)
        # Only the last 8 bytes of the hash are sure to be there, whatever the algorithm.
        return Samples(words[:, 6].astype(np.int64) % len(self.entries), words[:, 7])

    def read(self, samples: Samples) -> Entries:
        return self._opaque[samples.slots].view(ENTRY)

    def write(self, samples: Samples, entries: Entries) -> None:
        self._opaque[samples.slots] = entries.view(_OPAQUE)
