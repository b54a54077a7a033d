"""The ledger's table: one row a block, stored by column so that no block costs a Python object."""

import mmap
import struct
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import numpy as np
import numpy.typing as npt

from .._keys import KEY_BYTES, SHORT_HASH_AT
from .tails import TailIndex

GPU = 1
HOST = 2
DISK = 4
SHARED = 8  # In another engine's shard on the same disk. Events call that the disk too.
IDLE = 16  # In such a shard that has no writer, so that this engine may evict it.
ANY_TIER = GPU | HOST | DISK | SHARED
BELOW_DEVICE = (HOST, DISK, SHARED, IDLE)
Rows = npt.NDArray[np.int64]

_DISOWNED_BYTES = 16  # How much of its key an erased row loses.
_MAP_NORESERVE = 0x4000
_SCANNED_AT_ONCE = 1 << 16
_BLANKED_TOKENS = 1 << 20


def _zero_pages(size: int) -> mmap.mmap:
    # Pages cost nothing until written, so columns are sized once and never pause to grow.
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)


def column(length: int, code: Literal["B", "i", "I", "q"]) -> memoryview:
    """Zeroed integers. Single items are faster here than in numpy, which can still view them."""
    return memoryview(_zero_pages(length * struct.calcsize(code))).cast(code)


class Contents:
    """Each row's key and tokens. Only an erasure changes them, so any thread may read its rows."""

    def __init__(self, rows: int, width: int) -> None:
        self.keys = _zero_pages(rows * KEY_BYTES)
        self.tokens = _zero_pages(rows * width * 4)
        self.width = width
        self.extras: dict[int, bytes] = {}

    def key(self, row: int) -> bytes:
        return self.keys[row * KEY_BYTES : (row + 1) * KEY_BYTES]

    def group(self, row: int) -> int:
        return self.keys[(row + 1) * KEY_BYTES - 1]

    def token_bytes(self, row: int) -> bytes:
        return self.tokens[row * self.width * 4 : (row + 1) * self.width * 4]

    def token_rows(self) -> npt.NDArray[np.uint32]:
        return np.frombuffer(self.tokens, "<u4").reshape(-1, self.width)

    def key_rows(self) -> npt.NDArray[np.uint8]:
        return np.frombuffer(self.keys, np.uint8).reshape(-1, KEY_BYTES)

    def short_hashes(self, rows: Sequence[int]) -> list[int]:
        """The low 64 bits of each hash, which name blocks in events."""
        hashes: list[int] = self.all_short_hashes()[list(rows)].tolist()
        return hashes

    def all_short_hashes(self) -> npt.NDArray[np.uint64]:
        """A view with each row's short hash."""
        rows = len(self.keys) // KEY_BYTES
        return np.ndarray((rows,), ">u8", self.keys, SHORT_HASH_AT, (KEY_BYTES,))


class Blocks:
    """A forest of chains, found by key. Row 0 means none. The ledger owns it.

    To *hold* a row is to have a reference to it, from `retain` until `release`. That keeps the row
    in the table, but does not pin the block's bytes in any tier. Each row holds its parent, so a
    row's ancestors are always in the table.
    """

    def __init__(self, capacity: int, expected: int, width: int) -> None:
        """Make room for `capacity` rows of `width` tokens. `expected` rows size the hash index."""
        self.size = capacity + 1
        self.contents = Contents(self.size, width)
        self.parent = column(self.size, "i")
        self.root = column(self.size, "i")  # The first row of each row's chain.
        self.depth = column(self.size, "i")  # It is 1 for a chain's first row.
        self.ref_count = column(self.size, "i")
        # Chained hashing. `_next` also threads the free rows.
        self._buckets = column(1 << expected.bit_length(), "i")
        self._next = column(self.size, "i")
        self._free = 0
        self.leaves: dict[int, list[int]] = {}  # By their link. See `Chain` in `shape.py`.
        self.tails = TailIndex()
        self.top = 0  # The highest row that has ever been used.
        self.used = 0

    def find(self, key: bytes) -> int:
        """The row that has this key, or 0."""
        keys = self.contents.keys
        row = self._buckets[hash(key) % len(self._buckets)]
        while row and keys[row * KEY_BYTES : (row + 1) * KEY_BYTES] != key:
            row = self._next[row]
        return row

    def known(self, keys: Sequence[bytes]) -> list[int]:
        """The rows of the longest known prefix of a chain."""
        if not keys or not self.find(keys[0]):
            return []
        count = bisect_left(range(len(keys)), True, 1, key=lambda i: not self.find(keys[i]))
        return self.chain(self.find(keys[count - 1]))

    def chain(self, row: int) -> list[int]:
        """The row's ancestors, oldest first, and the row."""
        parent = self.parent
        rows = []
        while row:
            rows.append(row)
            row = parent[row]
        rows.reverse()
        return rows

    def add(self, parent: int, keys: Iterable[bytes], tokens: Iterable[bytes]) -> list[int]:
        """Append a chain of unknown keys. The caller must hold the last row that comes back.

        The result is short if the table is full.
        """
        key_bytes = self.contents.keys
        token_bytes = self.contents.tokens
        width = self.contents.width * 4
        buckets = self._buckets
        following = self._next
        parents = self.parent
        depths = self.depth
        ref_count = self.ref_count
        depth = depths[parent]
        spread = len(buckets)
        rows = []
        roots = self.root
        root = self.root[parent]
        for key, block in zip(keys, tokens, strict=True):
            row = self._free
            if row:
                self._free = following[row]
            elif self.top + 1 < self.size:
                row = self.top + 1
                self.top = row
            else:
                break
            key_bytes[row * KEY_BYTES : (row + 1) * KEY_BYTES] = key
            # The padding overwrites the tokens of the block that had this row before. A purge of
            # that block's tenant would not find them here.
            token_bytes[row * width : (row + 1) * width] = block.ljust(width, b"\0")
            bucket = hash(key) % spread
            following[row] = buckets[bucket]
            buckets[bucket] = row
            depth += 1
            depths[row] = depth
            parents[row] = parent
            if not root:
                root = row
            roots[row] = root
            if parent:
                ref_count[parent] += 1
            rows.append(row)
            parent = row
        self.used += len(rows)
        return rows

    def find_many(self, names: list[bytes]) -> Rows:
        """The row of each key, or 0. All the keys' buckets are walked side by side."""
        keys, buckets = self._as_arrays(names)
        rows = np.asarray(self._buckets)[buckets].astype(np.int64)
        stored = np.frombuffer(self.contents.keys, keys.dtype)
        searching = np.flatnonzero(rows)
        while len(searching):
            searching = searching[stored[rows[searching]] != keys[searching]]
            rows[searching] = np.asarray(self._next)[rows[searching]]
            searching = searching[rows[searching] != 0]
        return rows

    def add_many(self, names: list[bytes], tokens: npt.NDArray[np.void]) -> Rows:
        """Make rows for unknown keys, for which there must be room. `set_ancestry` must follow."""
        keys, buckets = self._as_arrays(names)
        reused = list[int]()
        following = self._next
        while self._free and len(reused) < len(keys):
            reused.append(self._free)
            self._free = following[self._free]
        first = self.top + 1
        self.top = self.top + len(keys) - len(reused)
        rows: Rows = np.concatenate([np.array(reused, np.int64), np.arange(first, self.top + 1)])
        np.frombuffer(self.contents.keys, keys.dtype)[rows] = keys
        np.frombuffer(self.contents.tokens, tokens.dtype)[rows] = tokens
        left = rows
        heads = np.asarray(self._buckets)
        while len(left):  # Of the rows that share a bucket, one gets in each time.
            np.asarray(following)[left] = heads[buckets]
            heads[buckets] = left
            lost = heads[buckets] != left
            left = left[lost]
            buckets = buckets[lost]
        self.used += len(rows)
        return rows

    def set_ancestry(self, rows: Rows, parents: Rows, roots: Rows, depths: Rows) -> None:
        """Put the rows from `add_many` in their chains. Each then holds its parent."""
        np.asarray(self.parent)[rows] = parents
        np.asarray(self.depth)[rows] = depths
        np.asarray(self.root)[rows] = roots
        self.retain_array(parents)

    def add_leaf(self, link: int, key: bytes) -> int:
        """Add a leaf of a link. The caller must hold the row, which is 0 if the table is full."""
        added = self.add(link, (key,), (b"",))
        if not added:
            return 0
        self.leaves.setdefault(link, []).append(added[0])
        return added[0]

    def add_tail(self, parent: int, key: bytes, tokens: bytes, length: int) -> int:
        """Add a tail. The caller must hold the row, which is 0 if the table is full."""
        added = self.add(parent, (key,), (tokens,))
        if not added:
            return 0
        self.tails.add(added[0], self.contents.group(added[0]), parent, length)
        return added[0]

    def find_leaf(self, link: int, key: bytes) -> int:
        """The link's own leaf for a block, or else another link's."""
        return self.find(self._copy_key(link, key)) or self.find(key)

    def own_leaf(self, link: int, key: bytes) -> int:
        """The link's own leaf for a block, added if need be.

        Prompts that part just before a link share blocks. Each link then gets its own copy under
        another key, so that it is kept, evicted and announced together with all that it needs.
        """
        row = self.find_leaf(link, key)
        if row and self.parent[row] == link:
            return row
        return self.add_leaf(link, self._copy_key(link, key) if row else key)

    def is_leaf(self, row: int) -> bool:
        return row in self.leaves.get(self.parent[row], ())

    def leaves_of(self, links: Iterable[int]) -> list[int]:
        leaves = self.leaves
        return [leaf for link in links for leaf in leaves.get(link, ())] if leaves else []

    def retain(self, row: int) -> None:
        self.ref_count[row] += 1

    def retain_many(self, rows: Iterable[int]) -> None:
        ref_count = self.ref_count
        for row in rows:
            ref_count[row] += 1

    def retain_array(self, rows: Rows) -> None:
        """Take a reference for each time that a row is named. Zeros are skipped."""
        np.add.at(np.asarray(self.ref_count), rows[rows != 0], np.int32(1))

    def release_array(self, rows: Rows) -> None:
        """Do `release` for many different rows, few of which lose their last reference."""
        ref_count = np.asarray(self.ref_count)
        is_last = ref_count[rows] == 1
        ref_count[rows[~is_last]] -= 1
        self.release(rows[is_last].tolist())

    def release(self, rows: Iterable[int]) -> None:
        """Give up one reference to each row, and free those that have none left."""
        keys = self.contents.keys
        extras = self.contents.extras
        leaves = self.leaves
        buckets = self._buckets
        following = self._next
        ref_count = self.ref_count
        tails = self.tails.lengths
        for row in rows:
            while row:
                left = ref_count[row] - 1
                ref_count[row] = left
                if left:
                    break
                bucket = hash(keys[row * KEY_BYTES : (row + 1) * KEY_BYTES]) % len(buckets)
                before = buckets[bucket]
                if before == row:
                    buckets[bucket] = following[row]
                else:
                    while following[before] != row:
                        before = following[before]
                    following[before] = following[row]
                following[row] = self._free
                self._free = row
                self.used -= 1
                if extras:
                    extras.pop(row, None)
                if tails and row in tails:
                    self.tails.remove(row, self.contents.group(row), self.parent[row])
                if leaves and self.is_leaf(row):
                    link = self.parent[row]
                    leaves[link].remove(row)
                    if not leaves[link]:
                        del leaves[link]
                row = self.parent[row]

    def disown(self, rows: Iterable[int]) -> None:
        """Blank erased rows that are still held, and give them keys that no prompt has.

        The rows keep their short hashes, which events still need to announce their removal.
        """
        contents = self.contents
        buckets = self._buckets
        following = self._next
        for row in rows:
            bucket = hash(contents.key(row)) % len(buckets)
            before = buckets[bucket]
            if before == row:
                buckets[bucket] = following[row]
            else:
                while following[before] != row:
                    before = following[before]
                following[before] = following[row]
            start = row * KEY_BYTES
            contents.keys[start : start + _DISOWNED_BYTES] = row.to_bytes(_DISOWNED_BYTES)
            bucket = hash(contents.key(row)) % len(buckets)
            following[row] = buckets[bucket]
            buckets[bucket] = row
            contents.extras.pop(row, None)
            contents.token_rows()[row] = 0

    def blank_free_rows(self) -> Iterator[None]:
        """Clear the tokens that free rows keep until reuse. It yields between short steps."""
        step = max(_BLANKED_TOKENS // self.contents.width, 1)
        for start in range(1, self.top + 1, step):
            span = slice(start, min(start + step, self.top + 1))
            self.contents.token_rows()[span][np.asarray(self.ref_count)[span] == 0] = 0
            yield

    def _as_arrays(self, keys: list[bytes]) -> tuple[npt.NDArray[np.void], Rows]:
        """The keys, and their buckets."""
        hashes = np.fromiter(map(hash, keys), np.int64, len(keys))
        return np.frombuffer(b"".join(keys), f"V{KEY_BYTES}"), hashes % len(self._buckets)

    def _copy_key(self, link: int, key: bytes) -> bytes:
        """The key of a link's own copy of a leaf. It keeps the leaf's short hash and group."""
        return self.contents.key(link)[:SHORT_HASH_AT] + key[SHORT_HASH_AT:]

    def where(self, values: memoryview, mask: int = -1) -> list[int]:
        """The rows whose entry in a column has any bit of `mask`, which by default is all bits."""
        entries = np.asarray(values)[: self.top + 1]
        rows: list[int] = np.flatnonzero(entries if mask < 0 else entries & mask).tolist()
        return rows

    def where_in_pieces(self, values: memoryview, mask: int, most: int) -> Iterator[Rows]:
        """The rows that `where` gives, in pieces. A row may change while the caller pauses.

        An empty piece is a chance to pause in a long stretch that has no such row.
        """
        for start in range(0, self.top + 1, _SCANNED_AT_ONCE):
            entries = np.asarray(values)[start : min(start + _SCANNED_AT_ONCE, self.top + 1)]
            rows = np.flatnonzero(entries if mask < 0 else entries & mask) + start
            for at in range(0, len(rows) or 1, most):
                yield rows[at : at + most]
