"""Brings what a disk holds back into the ledger, a batch at a time."""

from array import array
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .._keys import KEY_BYTES, MOST_GROUPS
from .._ledger.extras import are_sound
from .._ledger.ledger import Ledger
from .._ledger.states import STAMP_SHIFT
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
        ledger.introduce(rows[new].tolist(), 0)
        stamps = np.minimum(records["stamp"][new], self._now)
        np.asarray(ledger.states.eviction_key)[rows[new]] |= stamps << STAMP_SHIFT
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
        """Find or add a row for each sound block, a run of children at a time."""
        blocks, heads = self._ledger.blocks, np.frombuffer(batch.links, self._fields)
        keys, tokens = heads["key"].view(f"V{KEY_BYTES}")[:, 0].tolist(), heads["tokens"].tolist()
        found = np.array(list(map(blocks.find, keys)), np.int64)
        fits, is_leaf = self._fit(heads, batch.extras), heads["token_bytes"] == 0
        plain = fits & ~is_leaf & (found == 0)
        follows = plain[1:] & plain[:-1] & (heads["parent"][1:] == heads["key"][:-1]).all(1)
        starts = [0, *(np.flatnonzero(~follows) + 1).tolist(), len(keys)] if keys else []
        rows, entered = np.zeros(len(keys), np.int64), set[int]()
        for start, end in pairwise(starts):
            if any(above := heads["parent"][start].tobytes()):
                parent = blocks.find(above)
                rooted = parent in entered or self._links.has(parent)
            else:
                parent, rooted = 0, batch.extras.get(start, b"") not in refused
            if not rooted or not fits[start]:
                continue
            if row := int(found[start]):
                run = [row] if blocks.parent[row] == parent and not self._links.has(row) else []
            elif is_leaf[start]:
                run = list(filter(None, [blocks.add_leaf(parent, keys[start])]))
            else:
                run = blocks.add(parent, keys[start:end], tokens[start:end])
            rows[start : start + len(run)] = run
            entered.update(run)
        return _Entered(rows, found > 0)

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
