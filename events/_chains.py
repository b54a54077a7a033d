"""The blocks that one engine holds for one cache group, as a forest of chains."""

from array import array
from collections.abc import Iterable
from functools import cache

from ._prompt import ROOT, chain_keys
from ._types import TIERS, Stored, Tier

_NO_PARENT = -1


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

    def __len__(self) -> int:
        """The number of blocks, including links."""
        return len(self._by_hash)

    def count(self, tiers: int) -> int:
        return len(self._tiers) - self._tiers.translate(only(tiers)).count(0)

    def walk(self, keys: Iterable[int]) -> bytearray:
        """The tiers of each block of a prompt, for as far as its chain is known."""
        found, tiers = bytearray(), self._tiers
        for slot in map(self._by_key.get, keys):
            if slot is None:
                break
            found.append(tiers[slot])
        return found

    def store(self, event: Stored) -> int:
        """Returns how many blocks were skipped because their parent is unknown."""
        parent, key = _NO_PARENT, ROOT
        if event.parent_block_hash is not None:
            if event.parent_block_hash not in self._by_hash:
                return len(event.block_hashes)
            parent = self._by_hash[event.parent_block_hash]
            key = self._keys[parent]
        keys = chain_keys(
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

    def set_tiers(self, hashes: Iterable[int], tiers: int) -> int:
        """Returns how many blocks were skipped because they are unknown."""
        unknown = 0
        for block_hash in hashes:
            slot = self._by_hash.get(block_hash)
            if slot is None:
                unknown += 1
                continue
            self._tiers[slot] = tiers
            if not tiers:
                self._prune(slot)
        return unknown

    def clear(self, tiers: int) -> None:
        before, self._tiers = self._tiers, self._tiers.translate(only(~tiers))
        # Existing links are not pruned, because a link's descendant may come in a later batch.
        emptied = [slot for slot, held in enumerate(before) if held and not held & ~tiers]
        for slot in [slot for slot in emptied if not self._children[slot]]:
            self._prune(slot)

    def _add(self, block_hash: int, key: int, parent: int) -> int:
        if self._free:
            slot = self._free.pop()
            self._hashes[slot], self._keys[slot], self._parents[slot] = block_hash, key, parent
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
