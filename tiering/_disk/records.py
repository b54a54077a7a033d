"""Stored blocks as workers describe them to the scheduler, and the entries of the `worth` file.

In this module, a *record* is the description of a stored block (`RECORD`), and not its KV. A
block's *worth* is its eviction key in the ledger, which the `worth` file keeps across restarts.
"""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .._keys import KEY_BYTES
from .._ledger.states import KIND_MASK, STAMP_SHIFT, TICKS_PER_SECOND, USUAL
from .._policy.base import UNSORTED
from .files import DiskStore, Numbers, read_table
from .format import (
    ENTRY_BYTES,
    ENTRY_FIELDS,
    TOKEN_BYTES,
    Table,
    extras_room,
    fields_of,
    link_fields,
)

Digests = npt.NDArray[np.uint64]
Records = npt.NDArray[np.void]

RECORD = np.dtype(
    [
        ("link", "<i8"),
        ("slot", "<i8"),  # 0 for an ancestor whose bytes are not here.
        ("digest", "<u8"),  # 0 if the slot or the link is empty.
        ("worth", "<i8"),  # The ledger's eviction key.
        ("until", "<u4"),  # When its priority ends, or 0.
        ("born", "<u4"),  # When its chain was computed, in seconds since 1970.
    ]
)
WORTH = np.dtype([("worth", "<i8"), ("until", "<u4"), ("check", "<u4")])

_MULTIPLIERS = np.random.default_rng(0).integers(0, 1 << 63, KEY_BYTES // 4, np.uint64) << 1 | 1
_MIXERS = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)
# It is mixed into each entry's check, and must rise whenever the policy numbers its kinds anew.
_KIND_NUMBERING = 1
_LAST_STAMP = (1 << 63 - STAMP_SHIFT) - 1


class Restored(NamedTuple):
    """A batch of stored blocks, each after its parent.

    A block whose record has the link 0 comes without its link, so its head has only the key.
    """

    heads: bytes  # The `link_fields` of each block's link.
    records: bytes  # A `RECORD` for each.
    extras: dict[int, bytes]  # By the block's index in the batch, for those that have any.


def digests(keys: Table) -> Digests:
    """A digest of 64 bits for each key, which is 0 for a key of zeros.

    A clash can only cost blocks, as the scheduler joins chains by whole keys, and a read checks
    the key.
    """
    mixed: Digests = np.ascontiguousarray(keys).view("<u4").astype(np.uint64) @ _MULTIPLIERS
    return mixed


def pack_worth(keys: Table, worth: Numbers, until: Numbers) -> bytes:
    """The `WORTH` entries for blocks with these keys, eviction keys and ends of priorities."""
    entries = np.zeros(len(keys), WORTH)
    entries["worth"] = worth
    entries["until"] = until
    entries["check"] = _check(keys, entries) ^ np.uint64(_KIND_NUMBERING)
    return entries.tobytes()


def read_records(store: DiskStore, slots: Numbers, worth_file: int) -> tuple[Table, Records]:
    """The keys and the records that these slots have now. An unsound entry gives zeros."""
    table = read_table([volume.index for volume in store.volumes], slots, ENTRY_BYTES)
    sound = store.format.are_sealed(table) & store.has_room_for(slots)
    table[~sound] = 0
    entries = fields_of(table, ENTRY_FIELDS)
    records = np.zeros(len(slots), RECORD)
    stamps = entries["stamp"].clip(0, _LAST_STAMP)
    records["slot"] = slots
    records["digest"] = digests(entries["key"])
    records["worth"] = stamps << STAMP_SHIFT | USUAL
    # The first release did not note when a block was computed, but wrote it soon afterwards.
    written = (stamps // TICKS_PER_SECOND + 1).clip(0, (1 << 32) - 1)
    records["born"] = np.where(entries["born"], entries["born"], written)
    saved = fields_of(read_table([worth_file], slots, WORTH.itemsize), WORTH)
    numbering = saved["check"] ^ _check(entries["key"], saved)
    known = sound & (numbering <= _KIND_NUMBERING) & (saved["worth"] > 0)
    for field in ("worth", "until"):
        records[field][known] = saved[field][known]
    # A kind from an earlier numbering would stand for another kind now.
    outdated = known & (numbering < _KIND_NUMBERING)
    records["worth"][outdated] = records["worth"][outdated] & ~KIND_MASK | UNSORTED
    return entries["key"], records


def are_links(store: DiskStore, table: Table) -> npt.NDArray[np.bool_]:
    """Which entries of a chain file are undamaged links."""
    heads = fields_of(table, link_fields(store.format.width))
    width = store.format.width
    fit = (heads["token_bytes"] <= TOKEN_BYTES * width) & (
        heads["extra_bytes"] <= extras_room(width)
    )
    return np.logical_and(fit, store.format.are_sealed(table))


def pack_batch(store: DiskStore, links: Table, records: Records) -> Restored:
    """The batch for these entries of a chain file, each with its record."""
    fields = link_fields(store.format.width)
    extras = {}
    for at in np.flatnonzero(fields_of(links, fields)["extra_bytes"]).tolist():
        entry = store.format.unpack_link(0, links[at].tobytes())
        if entry:
            extras[at] = entry.extras
    # On an array that is not contiguous, `tobytes` would copy byte by byte.
    heads = np.ascontiguousarray(links[:, : fields.itemsize])
    return Restored(heads.tobytes(), records.tobytes(), extras)


def _check(keys: Table, entries: Records) -> npt.NDArray[np.uint64]:
    """The check that ties each `WORTH` entry to its block, as a slot has many blocks in turn."""
    mixed = np.ascontiguousarray(keys[:, 24:32]).view("<u8")[:, 0] ^ keys[:, -1]
    for field, mixer in zip(("worth", "until"), _MIXERS, strict=True):
        mixed = (mixed ^ entries[field].astype(np.uint64)) * mixer
    return np.asarray(mixed >> np.uint64(32))
