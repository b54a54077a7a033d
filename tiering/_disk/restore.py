"""Brings what a disk holds back into the ledger, a batch at a time."""

from array import array
from collections.abc import Collection, Iterator, Sequence
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .._keys import KEY_BYTES, MOST_GROUPS
from .._ledger.extras import are_sound
from .._ledger.ledger import Ledger
from .format import link_fields
from .links import Links
from .scan import RECORD, Found, Restored

_RELEASED_AT_ONCE = 1024


class _Entered(NamedTuple):
    """For each block of a batch: its row or 0, and whether the ledger had that row already."""

    rows: npt.NDArray[np.int64]
    known: npt.NDArray[np.bool_]


class Restorer:
    """One reading-back of the disk. `DiskLifecycle`'s task owns it, in the scheduler's process.

    Until `close`, every slot and link that the files could hold counts as taken.
    """

    def __init__(self, ledger: Ledger, links: Links, found: Found) -> None:
        self.count = 0
        self._ledger, self._links, self._now = ledger, links, ledger.states.stamp()
        self._fields = link_fields(ledger.shape.width)
        ledger.disk.slots.start_over(found.last_slot)
        links.slots.start_over(found.last_link)
        self._used_slots = np.zeros(found.last_slot + 1, bool)
        self._used_links = np.zeros(found.last_link + 1, bool)
        self._ancestors = array("i")  # Kept until the end, as a later batch may descend from them.
        self._closing = self._close()

    def roots_with_extras(self, batch: Restored) -> set[bytes]:
        parents = np.frombuffer(batch.links, self._fields)["parent"]
        roots = np.flatnonzero(~parents.any(1)).tolist()
        return {batch.extras[at] for at in roots if at in batch.extras}

    def add(self, batch: Restored, confirmed: Sequence[bytes], refused: Collection[bytes]) -> None:
        """`confirmed` has each other rank's answer for the batch."""
        ledger, records = self._ledger, np.frombuffer(batch.records, RECORD)
        rows, known = self._enter(batch, refused)
        new, entered, held = (rows > 0) & ~known, rows > 0, (rows > 0) & (records["slot"] > 0)
        ledger.introduce_stored(rows[new], np.minimum(records["stamp"][new], self._now))
        shared: dict[bytes, bytes] = {}  # So that an adapter's blocks share one object.
        for at, extras in batch.extras.items():
            if new[at]:
                ledger.blocks.contents.extras[int(rows[at])] = shared.setdefault(extras, extras)
        for answer in confirmed:
            held &= np.frombuffer(answer, bool)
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
        yield from self._ledger.disk.slots.give_unless(self._used_slots)

    def _enter(self, batch: Restored, refused: Collection[bytes]) -> _Entered:
        """Find or add a row for each sound block."""
        blocks, heads = self._ledger.blocks, np.frombuffer(batch.links, self._fields)
        keys, above = (heads[name].view(f"V{KEY_BYTES}")[:, 0] for name in ("key", "parent"))
        rows, fits = blocks.find_many(names := keys.tolist()), self._fit(heads, batch.extras)
        fits &= blocks.used + len(keys) < blocks.size
        known, plain = rows > 0, fits & (rows == 0)
        follows = plain[1:] & plain[:-1] & (above[1:] == keys[:-1])
        starts = [0, *(np.flatnonzero(~follows) + 1).tolist(), len(keys)] if len(keys) else []
        # A parent in this batch goes by its position, and any other by its row. Depth 0 is refused.
        positions = dict(zip(names, range(len(keys)), strict=True))
        inside, outside = np.arange(len(keys)) - 1, np.zeros(len(keys), np.int64)
        depths = np.zeros(len(keys), np.int64)
        for start, end in pairwise(starts):
            inside[start] = at = positions.get(key := above[start].tobytes(), -1)
            if at >= 0:
                parent, depth, rooted = rows[at] or -1, depths[at], depths[at] > 0
            elif any(key):
                outside[start] = parent = blocks.find(key)
                depth, rooted = blocks.depth[parent], self._links.has(parent)
            else:
                parent, depth, rooted = 0, 0, batch.extras.get(start, b"") not in refused
            row = rows[start]
            agrees = not row or (blocks.parent[row] == parent and not self._links.has(row))
            if rooted and fits[start] and agrees:
                depths[start:end] = np.arange(depth + 1, depth + 1 + end - start)
        new = (depths > 0) & ~known
        rows[depths == 0] = 0
        rows[new] = blocks.add_many(list(compress(names, new.tolist())), heads["tokens"][new])
        blocks.link(rows[new], np.where(inside < 0, outside, rows[inside])[new], depths[new])
        for leaf in rows[new & (heads["token_bytes"] == 0)].tolist():
            blocks.leaves.setdefault(blocks.parent[leaf], []).append(leaf)
        return _Entered(rows, known)

    def _fit(self, heads: npt.NDArray[np.void], extras: dict[int, bytes]) -> npt.NDArray[np.bool_]:
        """A valid checksum shows who wrote an entry, and not that it makes sense."""
        shape = self._ledger.shape
        whole, has_leaves = np.full(MOST_GROUPS, -1), np.zeros(MOST_GROUPS, bool)
        for number, chain in enumerate(shape.chains):
            whole[number] = 4 * (chain.group.block_size + shape.lookahead)
            has_leaves[number] = chain.leaves > 0
        groups, is_root = heads["key"][:, -1], ~heads["parent"].any(1)
        leaf = has_leaves[groups] & ~is_root & (heads["token_bytes"] + heads["extra_bytes"] == 0)
        fits: npt.NDArray[np.bool_] = leaf | (heads["token_bytes"] == whole[groups])
        fits &= is_root | (heads["parent"][:, 32:] == heads["key"][:, 32:]).all(1)
        unsound = {each for each in set(extras.values()) if not are_sound(each)}
        fits[[at for at, each in extras.items() if each in unsound]] = False
        return fits
