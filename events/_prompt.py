"""Keys that name a block by its content and all before it, so that no engine's hash is needed.

They are Python's own hashes, which is several times quicker than packing tokens for a hash
library. They never leave the process, and a collision can only misroute a request.
"""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import NamedTuple

from ._types import ExtraKey

ROOT = 0


class Media(NamedTuple):
    """An image or other item: vLLM's identifier for it, and where its placeholder tokens are."""

    identifier: str
    offset: int
    length: int


def chain_keys(
    parent: int,
    tokens: Sequence[int],
    block_size: int,
    lookahead: Iterable[Sequence[int]] | None,
    extra_keys: Iterable[Sequence[ExtraKey]] | None,
) -> list[int]:
    """One key for each whole block that has its lookahead."""
    if len(tokens) < block_size:
        return []
    blocks = zip(
        zip(*[iter(tokens)] * block_size, strict=False),
        repeat(()) if lookahead is None else map(tuple, lookahead),
        repeat(()) if extra_keys is None else map(tuple, extra_keys),
        strict=False,
    )
    return [parent := hash((parent, block)) for block in blocks]


class Prompt:
    """A prompt and its keys, computed once for each block size. It lasts for one `match` call."""

    def __init__(
        self, tokens: Sequence[int], adapter: str | None, salt: str | None, media: Iterable[Media]
    ) -> None:
        self.tokens = tokens
        self._adapter = adapter
        self._salt = salt
        self._media = sorted(media, key=lambda item: item.offset)
        self._keys: dict[tuple[int, int], list[int]] = {}

    def keys(self, block_size: int, lookahead: int) -> list[int]:
        if (keys := self._keys.get((block_size, lookahead))) is None:
            ends = range(block_size, len(self.tokens) - lookahead + 1, block_size)
            ahead = (self.tokens[end : end + lookahead] for end in ends) if lookahead else None
            extra = self._extra_keys(len(ends), block_size, lookahead)
            keys = chain_keys(ROOT, self.tokens, block_size, ahead, extra)
            self._keys[block_size, lookahead] = keys
        return keys

    def _extra_keys(self, blocks: int, size: int, lookahead: int) -> list[list[ExtraKey]] | None:
        if not (blocks and (self._adapter or self._salt or self._media)):
            return None
        extra: list[list[ExtraKey]] = [
            [("adapter", self._adapter)] if self._adapter else [] for _ in range(blocks)
        ]
        for identifier, offset, length in self._media:
            # An item counts for every block whose tokens or lookahead it overlaps.
            first = max(offset - lookahead, 0) // size
            for index in range(first, min((offset + length - 1) // size + 1, blocks)):
                extra[index].append(("media", identifier, offset - index * size))
        if self._salt:
            digest = hashlib.sha256(self._salt.encode(errors="surrogatepass")).hexdigest()
            extra[0].append(("salt", digest))
        return extra
