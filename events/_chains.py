"""The blocks that an engine holds in one cache group, as an index mirrors them."""

from array import array
from collections.abc import Iterable
from functools import cache

from ._prompt import ROOT_KEY, chain_keys
from ._types import TIERS, Removed, Stored, Tier, Updated

_NO_PARENT = -1


def tier_mask(tiers: Iterable[Tier]) -> int:
    """A set of tiers as bits, with the device as the lowest."""
    return sum(1 << TIERS.index(tier) for tier in set(tiers))


@cache
def only(mask: int) -> bytes:
    """A table for `bytes.translate` that keeps only the bits of `mask` in each byte."""
    return bytes(byte & mask for byte in range(256))


class Chains:
    """One group's blocks, each a row in parallel columns. The index's thread owns it.

    A block in no tier is a link, which is kept so that its descendants can be found.
    """

    def __init__(self) -> None:
        self._row_by_hash: dict[int, int] = {}
        self._row_by_key: dict[int, int] = {}
        self._hashes: list[int] = []
        self._keys: list[int] = []
        self._parents = array("i")
        self._child_counts = array("i")
        self._masks = bytearray()
        self._free_rows: list[int] = []

    def count(self, mask: int) -> int:
        """How many blocks are in any of these tiers."""
        return len(self._masks) - self._masks.translate(only(mask)).count(0)

    def walk(self, keys: Iterable[int]) -> bytearray:
        """The tier mask of each block of a prompt, for as far as its chain is known."""
        found = bytearray()
        for row in map(self._row_by_key.get, keys):
            if row is None:
                break
            found.append(self._masks[row])
        return found

    def store(self, event: Stored) -> int:
        """Add a chain. Returns how many blocks were skipped because their parent is unknown."""
        if event.parent_block_hash is None:
            parent = _NO_PARENT
            parent_key = ROOT_KEY
        elif event.parent_block_hash in self._row_by_hash:
            parent = self._row_by_hash[event.parent_block_hash]
            parent_key = self._keys[parent]
        else:
            return len(event.block_hashes)
        keys = chain_keys(
            parent_key,
            event.token_ids,
            event.block_size,
            event.lookahead_token_ids,
            event.extra_keys,
        )
        mask = tier_mask(event.tiers)
        for block_hash, key in zip(event.block_hashes, keys, strict=True):
            row = self._row_by_hash.get(block_hash)
            if row is None:
                row = self._add(block_hash, key, parent)
            if mask:
                self._masks[row] = mask
            # Two hashes share a key when an adapter's name is reused. Requests mean the newer one.
            self._row_by_key[self._keys[row]] = row
            parent = row
        return 0

    def update(self, event: Updated | Removed) -> int:
        """Move or remove blocks. Returns how many were skipped because they are unknown."""
        mask = tier_mask(event.tiers) if isinstance(event, Updated) else 0
        unknown = 0
        for row in map(self._row_by_hash.get, event.block_hashes):
            if row is None:
                unknown += 1
            else:
                self._masks[row] = mask
                self._prune(row)
        return unknown

    def clear(self, mask: int) -> None:
        """Take every block out of these tiers."""
        before = self._masks
        self._masks = self._masks.translate(only(~mask))
        # Pruning starts only from blocks that this call empties, and not from existing links,
        # because a link's descendant may come in a later batch.
        emptied = [row for row, held in enumerate(before) if held and not held & ~mask]
        # Those with no children are listed first, because pruning one may free its ancestors too.
        leaves = [row for row in emptied if self._child_counts[row] == 0]
        for row in leaves:
            self._prune(row)

    def _add(self, block_hash: int, key: int, parent: int) -> int:
        """Give a new block a row, in no tier yet."""
        if self._free_rows:
            row = self._free_rows.pop()
            self._hashes[row] = block_hash
            self._keys[row] = key
            self._parents[row] = parent
        else:
            row = len(self._keys)
            self._hashes.append(block_hash)
            self._keys.append(key)
            self._parents.append(parent)
            self._child_counts.append(0)
            self._masks.append(0)
        self._row_by_hash[block_hash] = row
        if parent != _NO_PARENT:
            self._child_counts[parent] += 1
        return row

    def _prune(self, row: int) -> None:
        """Forget a link that has no children, and then each ancestor that becomes such a link."""
        while row != _NO_PARENT and not self._masks[row] and not self._child_counts[row]:
            del self._row_by_hash[self._hashes[row]]
            if self._row_by_key.get(self._keys[row]) == row:
                del self._row_by_key[self._keys[row]]
            self._free_rows.append(row)
            row = self._parents[row]
            if row != _NO_PARENT:
                self._child_counts[row] -= 1
