"""Finds or makes the ledger's rows for a batch of stored blocks.

A store can have millions of blocks, so the work is done on arrays. Python code runs only once for
each *run*: a stretch of new blocks in which each is the child of the one before. A *position* is a
block's index in the batch. A *head* is a block's link without its extras (`format.link_fields`).
"""

from collections.abc import Collection, Iterator
from itertools import compress
from typing import NamedTuple, cast

import numpy as np
import numpy.typing as npt

from .._keys import KEY_BYTES, MOST_GROUPS
from .._ledger.extras import are_sound
from .._ledger.ledger import Ledger
from .._ledger.shape import Shape
from .._ledger.states import QUEUE_MASK, STAMP_SHIFT
from .._ledger.table import Rows
from .format import HASH_BYTES, NO_PARENT, TOKEN_BYTES, link_fields
from .links import Links
from .records import RECORD, Restored

_Heads = npt.NDArray[np.void]
_Mask = npt.NDArray[np.bool_]

# Other engines' blocks may fill this much of the ledger's table. The rest is for the engine's own.
_TABLE_SHARE_OF_OTHERS = 0.75


def enter_own_blocks(
    ledger: Ledger, batch: Restored, refused: Collection[bytes], links: Links
) -> Rows:
    """A row for each block of the engine's own shard, or 0 if it cannot be used.

    The shard must have each block's whole chain, and must have it once. So a block's parent needs
    a link there, and the block must have none yet. The caller must hold the rows that are new.
    """
    blocks = ledger.blocks
    entering = _Entering(ledger, batch, refused, most_rows=blocks.size)
    for run in entering.runs(entering.is_sound):
        parent = entering.parent_of(run)
        if parent is None:
            continue
        if parent.row and parent.position is None and not links.has(parent.row):
            continue
        # The ledger may know the block already, from a request or from another engine's shard.
        row = entering.rows.item(run.start)
        if row and (links.has(row) or blocks.parent[row] != parent.row):
            continue
        entering.accept(run, parent)
    return entering.make_rows()


def enter_others_blocks(ledger: Ledger, batch: Restored, refused: Collection[bytes]) -> Rows:
    """A row for each block of another engine's shard, or 0 if it cannot be used.

    A block that the ledger knows needs only its key, and a new one needs a parent that the ledger
    knows. A block may come twice. The caller must hold the rows that are new.
    """
    entering = _Entering(ledger, batch, refused, ledger.blocks.size * _TABLE_SHARE_OF_OTHERS)
    entering.accept_known()
    for run in entering.runs(entering.is_sound & ~entering.is_known):
        parent = entering.parent_of(run)
        if parent is not None:
            entering.accept(run, parent)
    rows = entering.make_rows()
    return np.where(rows > 0, rows, rows[entering.first_positions()])


class _Parent(NamedTuple):
    """What a run descends from."""

    row: int | None  # 0 if the run begins a chain, and None if the row is yet to be made.
    position: int | None  # None if the parent is not in the batch.
    depth: int
    root_row: int  # The row of the chain's first block, or 0 if that is yet to be made.
    root_position: int  # Where that block is in the batch, if its row is yet to be made.


class _Entering:
    """One batch on its way into the ledger. Runs are accepted in order, and then get rows."""

    def __init__(
        self, ledger: Ledger, batch: Restored, refused: Collection[bytes], most_rows: float
    ) -> None:
        """Parse the batch. All of it is refused if the ledger could then reach `most_rows` rows."""
        self._ledger = ledger
        self._batch = batch
        self._heads = np.frombuffer(batch.heads, link_fields(ledger.shape.width))
        count = len(self._heads)
        keys = _as_keys(self._heads["key"])
        self._parent_keys = _as_keys(self._heads["parent"])
        self._keys: list[bytes] = keys.tolist()
        # It is filled from the end, so that a key that comes twice keeps its first position.
        self._positions = dict(zip(reversed(self._keys), range(count - 1, -1, -1), strict=True))
        self.rows = ledger.blocks.find_many(self._keys)
        self.is_known = self.rows > 0
        self.is_sound = _make_sense(ledger.shape, self._heads, batch.extras, refused)
        if ledger.blocks.used + count >= most_rows:
            self.is_sound[:] = False
        if len(self._positions) < count:
            self.is_sound &= self.first_positions() == np.arange(count)
        is_new = self.is_sound & ~self.is_known
        self._continues_run = np.zeros(count, bool)
        self._continues_run[1:] = is_new[1:] & is_new[:-1] & (self._parent_keys[1:] == keys[:-1])
        self._depths = np.zeros(count, np.int64)  # It is 0 for a block that is not accepted.
        # A block's parent and root go by their rows, or by position if they have none yet.
        self._parent_rows = np.zeros(count, np.int64)
        self._parent_positions = np.arange(count) - 1
        self._root_rows = np.zeros(count, np.int64)
        self._root_positions = np.zeros(count, np.int64)

    def first_positions(self) -> Rows:
        """For each block, the position at which its key first comes."""
        return np.fromiter(map(self._positions.__getitem__, self._keys), np.int64, len(self._keys))

    def runs(self, is_wanted: _Mask) -> Iterator[slice]:
        """The runs that begin with a wanted block. A known block is a run by itself."""
        starts = np.flatnonzero(~self._continues_run)
        ends = np.append(starts, len(self._keys))[1:]
        wanted = is_wanted[starts]
        return map(slice, starts[wanted].tolist(), ends[wanted].tolist())

    def parent_of(self, run: slice) -> _Parent | None:
        """The run's parent, or None if that is unknown, or is in the batch but not accepted."""
        key = cast(bytes, self._parent_keys.item(run.start))
        # This comes first, as the batch may have an empty slot, whose key is zeros too.
        if key == NO_PARENT:
            return _Parent(0, None, 0, self.rows.item(run.start), run.start)
        at = self._positions.get(key)
        if at is None:
            blocks = self._ledger.blocks
            row = blocks.find(key)
            return _Parent(row, None, blocks.depth[row], blocks.root[row], 0) if row else None
        depth = self._depths.item(at)
        if not depth:
            return None
        root_row = self._root_rows.item(at)
        root_position = self._root_positions.item(at)
        return _Parent(self.rows.item(at) or None, at, depth, root_row, root_position)

    def accept(self, run: slice, parent: _Parent) -> None:
        """Give the run's blocks their place in the parent's chain."""
        start = run.start
        if parent.row is None:
            self._parent_positions[start] = parent.position
        else:
            self._parent_rows[start] = parent.row
        length = run.stop - start
        # With several cache groups most runs are of one block, which numpy sets faster by index.
        if length == 1:
            self._depths[start] = parent.depth + 1
            self._root_rows[start] = parent.root_row
            self._root_positions[start] = parent.root_position
        else:
            self._depths[run] = np.arange(parent.depth + 1, parent.depth + 1 + length)
            self._root_rows[run] = parent.root_row
            self._root_positions[run] = parent.root_position

    def accept_known(self) -> None:
        """Accept each block that has a row, at the place in its chain that the ledger has."""
        blocks = self._ledger.blocks
        self._depths[:] = np.asarray(blocks.depth)[self.rows]
        self._root_rows[:] = np.asarray(blocks.root)[self.rows]

    def make_rows(self) -> Rows:
        """Add the accepted blocks that are new. Gives each accepted block's row, or else 0."""
        blocks = self._ledger.blocks
        is_accepted = self._depths > 0
        is_new = is_accepted & ~self.is_known
        rows = np.where(is_accepted, self.rows, 0)
        new_keys = list(compress(self._keys, is_new.tolist()))
        rows[is_new] = blocks.add_many(new_keys, self._heads["tokens"][is_new])
        parents = np.where(self._parent_rows > 0, self._parent_rows, rows[self._parent_positions])
        parents[self._depths == 1] = 0
        roots = np.where(self._root_rows > 0, self._root_rows, rows[self._root_positions])
        blocks.set_ancestry(rows[is_new], parents[is_new], roots[is_new], self._depths[is_new])
        self._introduce(rows, is_new)
        return rows

    def _introduce(self, rows: Rows, is_new: _Mask) -> None:
        """Give the new rows their first states and extras, and index the leaves and tails."""
        ledger = self._ledger
        blocks = ledger.blocks
        heads = self._heads
        latest = ledger.states.stamp() << STAMP_SHIFT | QUEUE_MASK
        worth = np.frombuffer(self._batch.records, RECORD)["worth"].clip(0, latest)
        ledger.introduce_stored(rows[is_new], worth[is_new])
        # All of an adapter's blocks have equal extras, and one object for them saves memory.
        interned: dict[bytes, bytes] = {}
        for at, extras in self._batch.extras.items():
            if is_new[at]:
                blocks.contents.extras[int(rows[at])] = interned.setdefault(extras, extras)
        for leaf in rows[is_new & (heads["token_bytes"] == 0)].tolist():
            blocks.leaves.setdefault(blocks.parent[leaf], []).append(leaf)
        lengths = _tail_lengths(ledger.shape, heads)
        for at in np.flatnonzero(is_new & (lengths > 0)).tolist():
            row = int(rows[at])
            blocks.tails.add(row, blocks.contents.group(row), blocks.parent[row], int(lengths[at]))
        for root in rows[is_new & ~heads["parent"].any(axis=1)].tolist():
            # The chain starts with the latest time that it could have, and `admit_records` lowers
            # that to the time in its records. A chain that began just after a purge is dated a
            # second ahead, hence the 1.
            ledger.origins.begin(root, ledger.states.clock() + 1)


def _as_keys(key_bytes: npt.NDArray[np.uint8]) -> npt.NDArray[np.void]:
    """Each row of bytes as one value, so that keys compare whole."""
    return key_bytes.view(f"V{KEY_BYTES}")[:, 0]


def _tail_lengths(shape: Shape, heads: _Heads) -> npt.NDArray[np.int64]:
    """For each link that is a tail, its tokens without the lookahead. It is 0 for the others."""
    if not shape.match_unit:
        return np.zeros(len(heads), np.int64)
    link_tokens = np.zeros(MOST_GROUPS, np.int64)
    link_tokens[: len(shape.chains)] = [chain.group.block_size for chain in shape.chains]
    groups = heads["key"][:, -1]
    tokens, odd_bytes = np.divmod(heads["token_bytes"].astype(np.int64), TOKEN_BYTES)
    lengths = tokens - shape.lookahead
    is_short = (lengths > 0) & (lengths < link_tokens[groups])
    is_whole_units = (odd_bytes == 0) & (lengths % shape.match_unit == 0)
    return np.where(is_short & is_whole_units, lengths, 0)


def _make_sense(
    shape: Shape, heads: _Heads, extras: dict[int, bytes], refused: Collection[bytes]
) -> _Mask:
    """Which links are a whole block, a leaf or a tail of this shape, and have acceptable extras.

    Extras must be well formed, and not in `refused`. A valid checksum shows only that a link is as
    it was written, and not that this engine can use it.
    """
    whole_bytes = np.full(MOST_GROUPS, -1)  # No link fits a group that the shape lacks.
    has_leaves = np.zeros(MOST_GROUPS, bool)
    for number, chain in enumerate(shape.chains):
        whole_bytes[number] = TOKEN_BYTES * (chain.group.block_size + shape.lookahead)
        has_leaves[number] = chain.leaves > 0
    groups = heads["key"][:, -1]
    is_root = ~heads["parent"].any(axis=1)
    is_whole = heads["token_bytes"] == whole_bytes[groups]
    is_leaf = has_leaves[groups] & ~is_root & (heads["token_bytes"] + heads["extra_bytes"] == 0)
    is_tail = _tail_lengths(shape, heads) > 0
    in_parents_group = (heads["parent"][:, HASH_BYTES:] == heads["key"][:, HASH_BYTES:]).all(axis=1)
    makes_sense: _Mask = (is_whole | is_leaf | is_tail) & (is_root | in_parents_group)
    bad_extras = {each for each in set(extras.values()) if each in refused or not are_sound(each)}
    makes_sense[[at for at, each in extras.items() if each in bad_extras]] = False
    return makes_sense
