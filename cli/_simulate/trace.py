"""Requests as the simulation sees them: times, lengths and the hashes of blocks."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from xxhash import xxh3_64_intdigest

from ...tiering._keys import KEY_BYTES, SHORT_HASH_AT
from ...tiering._policy.base import Answer
from .clock import Timing

Hashes = npt.NDArray[np.uint64]

_HASH_IN_KEY = slice(SHORT_HASH_AT, SHORT_HASH_AT + 8)


class Request(NamedTuple):
    time: float  # Seconds since the first request.
    input_tokens: int
    output_tokens: int
    hashes: Hashes  # One for each full block, which also covers its prefix.
    duration: float | None = None  # The seconds for which it ran, if the file says.
    finish_reason: str | None = None
    ending: int | None = None  # Stands for the answer's last tokens, in a recorded trace.
    tenant: str | None = None
    answer_hashes: Hashes = np.zeros(0, np.uint64)  # Of the further blocks that its answer fills.

    @property
    def answer(self) -> Answer:
        """The answer as the eviction policy sees it.

        An engine tells answers apart by their last tokens. A recorded trace has `ending` in their
        place. For any other, a hash of `finish_reason` is used.
        """
        if self.ending is not None:
            return Answer(self.output_tokens, self.ending)
        return Answer(self.output_tokens, xxh3_64_intdigest(ascii(self.finish_reason).encode()))

    def keys(self) -> list[bytes]:
        """The ledger's keys, made on demand because they take ten times the hashes' memory.

        Those of the answer's blocks follow the prompt's.
        """
        hashes = np.concatenate([self.hashes, self.answer_hashes])
        keys = np.zeros((len(hashes), KEY_BYTES), np.uint8)
        keys[:, _HASH_IN_KEY] = hashes.view(np.uint8).reshape(-1, 8)
        made: list[bytes] = keys.view(f"V{KEY_BYTES}").ravel().tolist()
        return made


class Trace(NamedTuple):
    requests: list[Request]
    block_size: int
    timing: Timing | None = None  # None if the file has no times.
    tokenizer: str | None = None  # The one that was used, if the file has text.
    skipped: int = 0  # Records of a log that are not among the requests.

    @property
    def input_tokens(self) -> int:
        return sum(request.input_tokens for request in self.requests)

    @property
    def seconds(self) -> float:
        times = [request.time for request in self.requests]
        return max(times) - min(times)

    @property
    def has_durations(self) -> bool:
        return any(request.duration for request in self.requests)

    @property
    def blocks(self) -> int:
        return sum(len(request.hashes) for request in self.requests)

    def distinct_blocks(self) -> int:
        return len(np.unique(np.concatenate([request.hashes for request in self.requests])))


def chain(ids: Iterable[object], digest: int = 0) -> Hashes:
    """Hash ids as an engine hashes blocks: an id after another prefix is another block."""
    hashes = []
    for block_id in ids:
        digest = xxh3_64_intdigest(ascii(block_id).encode(), digest)
        hashes.append(digest)
    return np.array(hashes, np.uint64)
