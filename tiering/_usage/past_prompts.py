"""A bounded memory of earlier prompts, which outlasts their blocks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .._ledger.origins import Erasure
from .chains import Chain, Hashes

SAMPLE_TOKENS = 256
_TIMES_THE_TIERS = 8  # The memory covers this many times the tokens that the tiers hold.
_LEAST_ENTRIES = 1 << 16
_MOST_ENTRIES = 1 << 21
# A block can be in any entry of the *set* that its hash picks, and replaces the least recent.
_ENTRIES_A_SET = 8
_SETS_AT_ONCE = 1 << 13

_Indexes = npt.NDArray[np.int64]


class Known(NamedTuple):
    """How much of a prompt earlier requests have had, in blocks."""

    blocks: int
    # If the last known block ends an earlier prompt or is in its answer, this is the length of that
    # prompt. Otherwise it is 0.
    prompt_end: int


class PastPrompts:
    """Remembers some blocks of each request: its first few, its last, and samples in between.

    A block's hash covers all the blocks before it, so finding one shows that the whole prefix was
    seen. The hash also covers the salt, so tenants share no entry.
    """

    def __init__(self, block_size: int, tier_tokens: int) -> None:
        self._stride = max(SAMPLE_TOKENS // block_size, 1)
        wanted = _TIMES_THE_TIERS * tier_tokens // (self._stride * block_size)
        sets = min(max(wanted, _LEAST_ENTRIES), _MOST_ENTRIES) // _ENTRIES_A_SET
        shape = sets, _ENTRIES_A_SET
        self._hashes = np.zeros(shape, np.uint64)
        self._tenants = np.zeros(shape, np.int64)
        self._born = np.zeros(shape, np.uint32)
        self._written = np.zeros(shape, np.int64)  # The number of the last write, or 0 if empty.
        self._is_end = np.zeros(shape, bool)  # The block ends a prompt, or is of its answer.
        self._writes = 0

    def known(self, hashes: Hashes) -> Known:
        sets, entries, is_found = self._find(hashes)
        found = np.flatnonzero(is_found)
        if not len(found):
            return Known(0, 0)
        are_ends = self._is_end[sets[found], entries[found]]
        if not are_ends[-1]:
            return Known(int(found[-1]) + 1, 0)
        in_the_middle = np.flatnonzero(~are_ends)
        first_end = found[in_the_middle[-1] + 1 if len(in_the_middle) else 0]
        return Known(int(found[-1]) + 1, int(first_end) + 1)

    def remember(self, chain: Chain, prompt_blocks: int) -> None:
        """Remember a request's blocks. The first `prompt_blocks` are the prompt's."""
        count = len(chain.hashes)
        if not count:
            return
        sets, entries, is_found = self._find(chain.hashes)
        lengths = np.arange(1, count + 1)
        is_end = lengths >= prompt_blocks
        is_sample = (lengths % self._stride == 0) | (lengths & (lengths - 1) == 0)
        # An entry that is found is written too, since it may no longer be an end.
        chosen = is_found | is_sample | (lengths == prompt_blocks) | (lengths == count)
        sets = sets[chosen]
        places = sets, np.where(is_found[chosen], entries[chosen], self._written[sets].argmin(1))
        self._writes += 1
        self._hashes[places] = chain.hashes[chosen]
        self._tenants[places] = chain.tenant
        self._born[places] = chain.born
        self._written[places] = self._writes
        self._is_end[places] = is_end[chosen]

    def forget(self, erasure: Erasure) -> Iterator[None]:
        """Overwrite what the erasure covers. It yields between short steps."""
        columns = self._hashes, self._tenants, self._born, self._written, self._is_end
        for start in range(0, len(self._hashes) if self._writes else 0, _SETS_AT_ONCE):
            piece = slice(start, start + _SETS_AT_ONCE)
            covered = erasure.covers_each(self._tenants[piece], self._born[piece])
            covered &= self._written[piece] > 0
            for column in columns:
                column[piece][covered] = 0
            yield

    def _find(self, hashes: Hashes) -> tuple[_Indexes, _Indexes, npt.NDArray[np.bool_]]:
        """Each block's set, its entry in that set, and whether it has one at all."""
        sets = (hashes % np.uint64(len(self._hashes))).astype(np.int64)
        matches = (self._hashes[sets] == hashes[:, None]) & (self._written[sets] > 0)
        return sets, matches.argmax(1), np.asarray(matches.any(1))
