"""Erases blocks from a shard that no engine writes. The caller holds its writer's lock."""

import os
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np

from .._keys import KEY_BYTES
from .._ledger.extras import are_sound, salt_in
from .._ledger.origins import Erasure, tenant_of
from .._runtime import syscalls
from .files import DiskStore, Numbers, table_pieces
from .folders import Folder
from .folding import Fold
from .format import ENTRY_BYTES, Format, link_bytes
from .records import Digests, digests
from .scan import Scan, Survivors
from .shard import open_store


def survivors(store: DiskStore, folds: Sequence[Fold], erasure: Erasure) -> Survivors:
    """The blocks to keep, from the first rank's files, which alone have the chains."""

    def is_erased(extras: bytes) -> bool:
        return not are_sound(extras) or tenant_of(salt_in(extras)) in erasure.tenants

    with open(os.devnull, "rb") as no_worth:
        return Scan(store, folds, no_worth.fileno()).survivors(erasure.before, is_erased)


def keep_only(parts: Sequence[Folder], format: Format, kept: Digests) -> None:
    """Clear all but the kept blocks from one rank's folders, and sync.

    An empty slot is cleared too, as it can hold the bytes of a write that was cut short.
    """
    store = open_store(parts, format, 0, os.O_RDWR)
    kept = np.sort(np.append(kept, np.uint64(0)))

    def digests_in(files: list[int], size: int, last: int) -> Digests:
        """The digest of the key at each slot or link up to `last`, by its number."""
        found = np.zeros(last + 1, np.uint64)
        for numbers, table in table_pieces(files, size):
            found[numbers[numbers <= last]] = digests(table[numbers <= last, :KEY_BYTES])
        return found

    def not_kept(found: Digests) -> Numbers:
        """The numbers, from 1 up, whose digests are not kept or are 0."""
        at = np.minimum(np.searchsorted(kept, found), len(kept) - 1)
        return np.flatnonzero((kept[at] != found) | (found == 0))[1:]

    def last_in(files: list[int], size: int) -> int:
        """The highest number that these files reach into."""
        return max(-(-syscalls.fstat(file).st_size // size) for file in files) * len(files)

    data, indexes, chains = (list(files) for files in zip(*store.volumes, strict=True))
    last = max(last_in(data, format.slot_bytes), last_in(indexes, ENTRY_BYTES))
    size = link_bytes(format.width)
    records = digests_in(indexes, ENTRY_BYTES, last)
    links = digests_in(chains, size, last_in(chains, size))
    cleared_slots = not_kept(records)
    cleared_links = not_kept(links)
    concerns_readers = records[cleared_slots].any() or links[cleared_links].any()
    with ExitStack() as notices:
        for folder in parts if concerns_readers else ():
            notices.enter_context(folder.journal.changing(None))
        store.discard(cleared_slots, cleared_links)
    store.sync_clearing()
