"""Brings what a disk holds back into the ledger, a batch at a time."""

from array import array
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import compress, pairwise

import numpy as np
import numpy.typing as npt

from .._keys import KEY_BYTES, MOST_GROUPS
from .._ledger.extras import are_sound
from .._ledger.ledger import Ledger
from .._ledger.shape import Shape
from .._ledger.states import QUEUE_MASK, STAMP_SHIFT
from .._ledger.table import Rows
from .format import link_fields
from .links import Links
from .records import RECORD, Restored
from .scan import Found

_RELEASED_AT_ONCE = 1024


class Restorer:
    """One reading-back of the disk. `DiskLifecycle`'s task owns it, in the scheduler's process.

    Until `close`, every slot and link that the files could hold counts as taken.
    """

    def __init__(self, ledger: Ledger, links: Links, found: Found, unmaps: bool) -> None:
        """With `unmaps`, the slots that are left empty are retired."""
        self.count = 0
        self._unmaps = unmaps
        self._ledger = ledger
        self._links = links
        ledger.disk.slots.start_over(found.last_slot)
        ledger.disk.slots.limit = found.last_slot
        links.slots.start_over(found.last_link)
        self._used_slots = np.zeros(found.last_slot + 1, bool)
        self._used_links = np.zeros(found.last_link + 1, bool)
        self._ancestors = array("i")  # Kept until the end, as a later batch may descend from them.
        self._closing = self._close()

    def add(self, batch: Restored, confirmed: Sequence[bytes], refused: Collection[bytes]) -> None:
        """`confirmed` has each other rank's answer for the batch."""
        ledger = self._ledger
        records = np.frombuffer(batch.records, RECORD)
        rows = enter_blocks(ledger, batch, refused, self._links.has)
        entered = rows > 0
        held = records["slot"] > 0
        for answer in confirmed:
            held &= np.frombuffer(answer, bool)
        held = ledger.origins.admit(rows * held, records["born"])
        ledger.recall(rows[held], records["worth"][held], records["until"][held])
        self._links.adopt(rows[entered], records["link"][entered])
        ledger.disk.adopt(rows[held], records["slot"][held])
        self._used_links[records["link"][entered]] = self._used_slots[records["slot"][held]] = True
        np.asarray(ledger.blocks.ref_count)[ancestors := rows[entered & ~held]] += 1
        self._ancestors.extend(ancestors.tolist())
        self.count += int(held.sum())

    def close(self) -> Iterator[None]:
        """It yields between short steps. A second caller goes on where the first has stopped."""
        for _ in self._closing:
            yield

    def _close(self) -> Iterator[None]:
        while rows := self._ancestors[-_RELEASED_AT_ONCE:]:
            del self._ancestors[-_RELEASED_AT_ONCE:]
            for row in rows:
                self._links.detach(row)
            self._ledger.blocks.release(rows)
            if self._ancestors:
                yield
        yield from self._links.slots.give_unless(self._used_links)
        yield from self._ledger.disk.slots.give_unless(self._used_slots, retire=self._unmaps)


def enter_blocks(
    ledger: Ledger,
    batch: Restored,
    refused: Collection[bytes],
    has_link: Callable[[int], bool] | None = None,
) -> Rows:
    """A row for each sound block, or 0. The caller must hold those that are new.

    With `has_link`, each block's parent must have a link in this shard, and the block none yet.
    """
    blocks = ledger.blocks
    heads = np.frombuffer(batch.links, link_fields(ledger.shape.width))
    keys, above = (heads[name].view(f"V{KEY_BYTES}")[:, 0] for name in ("key", "parent"))
    rows = blocks.find_many(names := keys.tolist())
    fits = _fit(ledger.shape, heads, batch.extras)
    fits[[at for at, extras in batch.extras.items() if extras in refused]] = False
    # Other engines' blocks never take the rows that this one needs for its own.
    fits &= blocks.used + len(keys) < blocks.size * (1 if has_link else 0.75)
    positions = dict(zip(reversed(names), range(len(keys) - 1, -1, -1), strict=True))
    firsts = np.fromiter(map(positions.__getitem__, names), np.int64, len(keys))
    known = rows > 0
    fits = fits & (firsts == np.arange(len(keys)))
    plain = fits & ~known
    follows = np.append(False, plain[1:] & plain[:-1] & (above[1:] == keys[:-1]))[: len(keys)]
    # A row that the batch is yet to add goes by its position, as a number below 0.
    parents = -np.arange(len(keys))
    roots = np.asarray(blocks.root)[rows].astype(np.int64)
    depths = np.asarray(blocks.depth)[rows] * np.int64(not has_link)  # Depth 0 is refused.
    for start, end in pairwise([*np.flatnonzero(~follows).tolist(), len(keys)]):
        if not fits[start] or (known[start] and not has_link):
            continue
        if not any(key := above[start].tobytes()):  # An empty slot's key is zeros too.
            parent = 0
            root = -1 - start
            depth = 0
            rooted = True
        elif (at := positions.get(key, -1)) >= 0:
            parent = int(rows[at]) or -1 - at
            root = roots[at]
            depth = depths[at]
            rooted = depth > 0
        else:
            parent = blocks.find(key)
            root = blocks.root[parent]
            depth = blocks.depth[parent]
            rooted = (has_link or bool)(parent)
        row = int(rows[start])
        if rooted and (not row or (blocks.parent[row] == parent and not (has_link or bool)(row))):
            parents[start] = parent
            roots[start:end] = blocks.root[row] if row else root
            depths[start:end] = np.arange(depth + 1, depth + 1 + end - start)
    rows[depths == 0] = 0
    new = (depths > 0) & ~known
    rows[new] = blocks.add_many(list(compress(names, new.tolist())), heads["tokens"][new])
    parents, roots = (
        np.where(v < 0, rows[np.maximum(-1 - v, 0)], v)[new] for v in (parents, roots)
    )
    blocks.link(rows[new], parents, roots, depths[new])
    _describe(ledger, batch, heads, rows * new)
    return rows if has_link else np.where(rows, rows, rows[firsts])


def _describe(ledger: Ledger, batch: Restored, heads: npt.NDArray[np.void], new: Rows) -> None:
    """Give the new rows their first states. `new` is 0 for the batch's other blocks."""
    # An adapter's blocks share one object.
    blocks = ledger.blocks
    shared = dict[bytes, bytes]()
    latest = ledger.states.stamp() << STAMP_SHIFT | QUEUE_MASK
    worth = np.frombuffer(batch.records, RECORD)["worth"].clip(0, latest)
    ledger.introduce_stored(new[new > 0], worth[new > 0])
    for at, extras in batch.extras.items():
        if new[at]:
            blocks.contents.extras[int(new[at])] = shared.setdefault(extras, extras)
    for leaf in new[(new > 0) & (heads["token_bytes"] == 0)].tolist():
        blocks.leaves.setdefault(blocks.parent[leaf], []).append(leaf)
    lengths = _tail_lengths(ledger.shape, heads)
    for at in np.flatnonzero((new > 0) & (lengths > 0)):
        row = int(new[at])
        blocks.tails.add(row, blocks.contents.group(row), blocks.parent[row], int(lengths[at]))
    for root in new[(new > 0) & ~heads["parent"].any(1)].tolist():
        ledger.origins.begin(root, ledger.states.clock())


def _tail_lengths(shape: Shape, heads: npt.NDArray[np.void]) -> npt.NDArray[np.int64]:
    """For each entry that is a tail, its tokens without the lookahead. It is 0 for the others."""
    if not shape.match_unit:
        return np.zeros(len(heads), np.int64)
    whole = np.zeros(MOST_GROUPS, np.int64)
    whole[: len(shape.chains)] = [chain.group.block_size for chain in shape.chains]
    length_bytes = heads["token_bytes"].astype(np.int64) - 4 * shape.lookahead
    is_short = (length_bytes > 0) & (length_bytes < 4 * whole[heads["key"][:, -1]])
    return np.where(is_short & (length_bytes % (4 * shape.match_unit) == 0), length_bytes // 4, 0)


def _fit(
    shape: Shape, heads: npt.NDArray[np.void], extras: dict[int, bytes]
) -> npt.NDArray[np.bool_]:
    """A valid checksum shows who wrote an entry, and not that it makes sense."""
    whole = np.full(MOST_GROUPS, -1)
    has_leaves = np.zeros(MOST_GROUPS, bool)
    for number, chain in enumerate(shape.chains):
        whole[number] = 4 * (chain.group.block_size + shape.lookahead)
        has_leaves[number] = chain.leaves > 0
    groups = heads["key"][:, -1]
    is_root = ~heads["parent"].any(1)
    leaf = has_leaves[groups] & ~is_root & (heads["token_bytes"] + heads["extra_bytes"] == 0)
    fits: npt.NDArray[np.bool_] = leaf | (heads["token_bytes"] == whole[groups])
    fits |= _tail_lengths(shape, heads) > 0
    fits &= is_root | (heads["parent"][:, 32:] == heads["key"][:, 32:]).all(1)
    unsound = {each for each in set(extras.values()) if not are_sound(each)}
    fits[[at for at, each in extras.items() if each in unsound]] = False
    return fits
