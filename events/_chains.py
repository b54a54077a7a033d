"""Chains of blocks: the keys of a prompt's blocks, and the blocks that an engine holds.

A key names a block by its content and all before it, so that no engine's hash is needed. Keys are
Python's own hashes, which are quick. They never leave the process, and a collision can only
misroute a request.
"""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import repeat
from typing import NamedTuple

from ._types import TIERS, ExtraKey, Removed, Stored, Tier, Updated

_ROOT_KEY = 0
_NO_PARENT = -1


class Media(NamedTuple):
    """An image or other item: vLLM's identifier for it, and where its placeholder tokens are."""

    identifier: str
    offset: int
    length: int


def _chain_keys(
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
            keys = _chain_keys(_ROOT_KEY, self.tokens, block_size, ahead, extra)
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


def mask(tiers: Iterable[Tier]) -> int:
    return sum(1 << TIERS.index(tier) for tier in set(tiers))


class Chains:
    """One group's blocks, each a slot in parallel columns. The index's thread owns it.

    A block with no tiers is a link, which is kept so that its descendants can be found.
    """

    def __init__(self) -> None:
        self._by_hash: dict[int, int] = {}
        self._by_key: dict[int, int] = {}
        self._hashes: list[int] = []
        self._keys: list[int] = []
        self._parents = array("i")
        self._children = array("i")
        self._tiers = bytearray()
        self._free: list[int] = []

    def count(self, tiers: int) -> int:
        return len(self._tiers) - self._tiers.translate(only(tiers)).count(0)

    def walk(self, keys: Iterable[int]) -> bytearray:
        """The tiers of each block of a prompt, for as far as its chain is known."""
        found = bytearray()
        tiers = self._tiers
        for slot in map(self._by_key.get, keys):
            if slot is None:
                break
            found.append(tiers[slot])
        return found

    def store(self, event: Stored) -> int:
        """Returns how many blocks were skipped because their parent is unknown."""
        parent = _NO_PARENT
        key = _ROOT_KEY
        if event.parent_block_hash is not None:
            if event.parent_block_hash not in self._by_hash:
                return len(event.block_hashes)
            parent = self._by_hash[event.parent_block_hash]
            key = self._keys[parent]
        keys = _chain_keys(
            key, event.token_ids, event.block_size, event.lookahead_token_ids, event.extra_keys
        )
        tiers = mask(event.tiers)
        for block_hash, key in zip(event.block_hashes, keys, strict=True):
            slot = self._by_hash.get(block_hash)
            if slot is None:
                slot = self._add(block_hash, key, parent)
            if tiers:
                self._tiers[slot] = tiers
            # Hashes share a key when an adapter's name is reused. Requests mean the newer one.
            self._by_key[self._keys[slot]] = parent = slot
        return 0

    def update(self, event: Updated | Removed) -> int:
        """Returns how many blocks were skipped because they are unknown."""
        tiers = mask(event.tiers) if isinstance(event, Updated) else 0
        unknown = 0
        for slot in map(self._by_hash.get, event.block_hashes):
            if slot is None:
                unknown += 1
            else:
                self._tiers[slot] = tiers
                self._prune(slot)
        return unknown

    def clear(self, tiers: int) -> None:
        before = self._tiers
        self._tiers = self._tiers.translate(only(~tiers))
        # Existing links are not pruned, because a link's descendant may come in a later batch.
        emptied = [slot for slot, held in enumerate(before) if held and not held & ~tiers]
        for slot in [slot for slot in emptied if not self._children[slot]]:
            self._prune(slot)

    def _add(self, block_hash: int, key: int, parent: int) -> int:
        if self._free:
            slot = self._free.pop()
            self._hashes[slot] = block_hash
            self._keys[slot] = key
            self._parents[slot] = parent
        else:
            slot = len(self._keys)
            self._hashes.append(block_hash)
            self._keys.append(key)
            self._parents.append(parent)
            self._children.append(0)
            self._tiers.append(0)
        self._by_hash[block_hash] = slot
        if parent != _NO_PARENT:
            self._children[parent] += 1
        return slot

    def _prune(self, slot: int) -> None:
        """Forget a link that has no children, and then each ancestor that becomes such a link."""
        while slot != _NO_PARENT and not self._tiers[slot] and not self._children[slot]:
            del self._by_hash[self._hashes[slot]]
            if self._by_key.get(self._keys[slot]) == slot:
                del self._by_key[self._keys[slot]]
            self._free.append(slot)
            slot = self._parents[slot]
            if slot != _NO_PARENT:
                self._children[slot] -= 1


@cache
def only(tiers: int) -> bytes:
    """A table for `bytes.translate` that keeps these tiers of each mask."""
    return bytes(held & tiers for held in range(256))
