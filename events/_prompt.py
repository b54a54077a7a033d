"""The keys by which an index finds a prompt's blocks.

A key names a block by its content and all before it, so that no engine's hash is needed. Keys are
Python's own hashes, which are quick. They never leave the process, and a collision can only
misroute a request.
"""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import NamedTuple

from ._types import ExtraKey

ROOT_KEY = 0  # The parent of a prompt's first block.


class Media(NamedTuple):
    """An image or other item: vLLM's identifier for it, and where its placeholder tokens are."""

    identifier: str
    offset: int
    length: int


def chain_keys(
    parent_key: int,
    tokens: Sequence[int],
    block_size: int,
    lookahead_tokens: Iterable[Sequence[int]] | None,
    extra_keys: Iterable[Sequence[ExtraKey]] | None,
) -> list[int]:
    """The key of each whole block of `tokens`, for as far as `lookahead_tokens` has entries."""
    if len(tokens) < block_size:
        return []
    # Zipping one iterator with itself is the quickest way to cut a list into tuples.
    blocks = zip(*[iter(tokens)] * block_size, strict=False)
    lookaheads = repeat(()) if lookahead_tokens is None else map(tuple, lookahead_tokens)
    extras = repeat(()) if extra_keys is None else map(tuple, extra_keys)
    keys = []
    key = parent_key
    for content in zip(blocks, lookaheads, extras, strict=False):
        key = hash((key, content))
        keys.append(key)
    return keys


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
        """The key of each whole block that is followed by at least `lookahead` tokens."""
        if (block_size, lookahead) not in self._keys:
            self._keys[block_size, lookahead] = self._compute_keys(block_size, lookahead)
        return self._keys[block_size, lookahead]

    def _compute_keys(self, block_size: int, lookahead: int) -> list[int]:
        block_ends = range(block_size, len(self.tokens) - lookahead + 1, block_size)
        lookahead_tokens = None
        if lookahead:
            lookahead_tokens = [self.tokens[end : end + lookahead] for end in block_ends]
        extra_keys = self._extra_keys(len(block_ends), block_size, lookahead)
        return chain_keys(ROOT_KEY, self.tokens, block_size, lookahead_tokens, extra_keys)

    def _extra_keys(
        self, blocks: int, block_size: int, lookahead: int
    ) -> list[list[ExtraKey]] | None:
        """Each block's extra keys, in the protocol's order. None if no block has any."""
        if blocks == 0 or not (self._adapter or self._salt or self._media):
            return None
        extra_keys: list[list[ExtraKey]] = [[] for _ in range(blocks)]
        if self._adapter:
            for keys in extra_keys:
                keys.append(("adapter", self._adapter))
        for identifier, offset, length in self._media:
            # An item counts for every block whose tokens or lookahead it overlaps.
            first = max(offset - lookahead, 0) // block_size
            last = min((offset + length - 1) // block_size, blocks - 1)
            for index in range(first, last + 1):
                extra_keys[index].append(("media", identifier, offset - index * block_size))
        if self._salt:
            digest = hashlib.sha256(self._salt.encode(errors="surrogatepass")).hexdigest()
            extra_keys[0].append(("salt", digest))
        return extra_keys
