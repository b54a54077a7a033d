"""A worker's view of the other shards of its fingerprint, and its cuts to those that are idle."""

import contextlib
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._keys import KEY_BYTES
from .._ledger.origins import Erasure
from .._runtime.stats import log
from .files import DiskStore, read_table
from .folders import Folder, folders, turn_at
from .format import Table, link_bytes
from .journal import Head
from .records import RECORD, Restored, are_links, pack_batch
from .scan import Found
from .scrub import keep_only, survivors
from .shard import Shard, ShardPlan, open_store

_CHANGES_AT_ONCE = 512


class Seen(NamedTuple):
    """Another shard, as the first rank sees it."""

    shard: int
    has_writer: bool
    spare: int  # The bytes of its writer's budget that are not in use.
    is_readable: bool
    needs_scan: bool
    has_news: bool


class _View:
    """One other shard's open files, and how far the scheduler has followed them."""

    def __init__(self, plan: ShardPlan, number: int) -> None:
        self.shard = Shard(plan)
        self.folders = plan.folders(number)
        self._started = plan.started
        self._state = self._look()
        with ExitStack() as failure:
            failure.callback(self.shard.release)
            self.shard.view(number, 0)
            failure.pop_all()
        if self._was_reset():  # Only after opening, since a reset is noted before files are made.
            self.shard.release()
        self.seen: Head | None = None  # None until it has been scanned.
        self.written = 0.0  # When the index was, as of that scan.
        self.had_writer = False
        self.last_slot = 0  # The highest that it has had, since its end can be cut off.

    def is_current(self) -> bool:
        return self._state == self._look()

    def _look(self) -> list[int]:
        paths = (f.path / name for f in self.folders for name in ("data", "chain", "worth"))
        return [self._was_reset(), *map(_inode, paths)]

    def _was_reset(self) -> bool:
        """A reset can stand for new weights, which an engine that was already running lacks."""
        times = (folder.notes().get("reset_at") for folder in self.folders)
        return any(isinstance(time, float) and time >= self._started for time in times)


def _parents_first(links: Table) -> list[int]:
    """The journal's own order will not do, since a link may have been written again meanwhile."""
    positions = {row[:KEY_BYTES].tobytes(): at for at, row in enumerate(links)}
    order: dict[int, None] = {}
    for last in range(len(links)):
        chain = dict[int, None]()
        at = last
        while at >= 0 and at not in order and at not in chain:
            chain[at] = None
            at = positions.get(links[at, KEY_BYTES : 2 * KEY_BYTES].tobytes(), -1)
        order.update(dict.fromkeys(reversed(chain)))
    return list(order)


def _inode(path: Path) -> int:
    try:
        return path.lstat().st_ino
    except FileNotFoundError:
        return 0


class Views:
    """A worker's `follow` thread owns it. Lanes may ask for a `store` at any time."""

    def __init__(self, plan: ShardPlan, own: Shard) -> None:
        self._plan = plan
        self._own = own
        self._views: dict[int, _View] = {}
        self._broken: set[int] = set()  # Those that it has warned of.

    def store(self, shard: int) -> DiskStore | None:
        return view.shard.store if (view := self._views.get(shard)) else None

    def survey(self) -> list[Seen]:
        self.watch(shards := self._others())
        if not shards:
            return []
        with turn_at(Path(self._plan.roots[0])):
            return [self._look_at(shard, view) for shard, view in sorted(self._views.items())]

    def watch(self, shards: list[int]) -> list[int]:
        """Keep just these open. Gives the bytes that this rank's folders of each take."""
        for shard, view in list(self._views.items()):
            if shard not in shards or not view.is_current():
                self._views.pop(shard).shard.release()
        for shard in set(shards) - self._views.keys():
            try:
                self._views[shard] = _View(self._plan, shard)
            except OSError as error:
                if shard not in self._broken:
                    log.warning("kvtier: shard %d is neither served nor counted: %s", shard, error)
                self._broken.add(shard)
        return [sum(folder.size() for folder in self._plan.folders(shard)) for shard in shards]

    def scan_other(self, shard: int) -> Found:
        view = self._views[shard]
        view.seen, view.written = view.folders[0].journal.head(), view.folders[0].last_written()
        view.last_slot = max(view.last_slot, (found := view.shard.scan()).last_slot)
        return found

    def restore_other(self, shard: int) -> Restored | None:
        if not (batch := (files := self._views[shard].shard).restore()):
            files.forget_scan()
        return batch

    def confirm_other(self, shard: int, records: bytes) -> bytes:
        if view := self._views.get(shard):
            return view.shard.confirm(records)
        return bytes(len(records) // RECORD.itemsize)

    def news(self, shard: int) -> Restored | None:
        """What is now in the next few places that the journal names."""
        view = self._views[shard]
        if not (seen := view.seen) or not (store := view.shard.store):
            return None
        changes = view.folders[0].journal.since(seen, _CHANGES_AT_ONCE)
        if changes is None or not len(changes):
            view.seen = None if changes is None else seen
            return None
        view.seen = seen._replace(total=seen.total + len(changes))
        size = link_bytes(store.format.width)
        chains = [volume.chain for volume in store.volumes]
        last_link = len(chains) * max(os.fstat(chain).st_size // size for chain in chains)
        links = np.unique(-changes[(changes < 0) & (changes >= -last_link)]).astype(np.int64)
        view.last_slot = max(view.last_slot, store.slots)
        slots = np.unique(changes[(changes > 0) & (changes <= view.last_slot)]).astype(np.int64)
        table = np.zeros((len(links) + len(slots), size), np.uint8)
        table[: len(links)] = read_table(chains, links, size)
        table[~are_links(store, table)] = 0
        order = _parents_first(table[: len(links)])
        links = links[order]
        table[: len(links)] = table[order]
        records = np.zeros(len(table), RECORD)
        keys, records[len(links) :] = view.shard.records(slots)
        records["link"][: len(links)] = links
        table[len(links) :, : keys.shape[1]] = keys
        return pack_batch(store, table, records)

    def trim(self, shard: int, slots: bytes) -> bool:
        """Give back the space of these slots. False if the shard has a writer again."""
        numbers = np.frombuffer(slots, np.int32)
        with self._locked(shard) as found:
            if found:
                store = open_store(found, self._plan.format, 0, os.O_RDWR)
                if self._plan.unmaps:
                    store.discard(numbers, numbers[:0])
                else:
                    store.cut_before(int(numbers.min()))
                found[0].journal.append(numbers)
                if view := self._views.get(shard):
                    view.written = found[0].last_written()
        return bool(found)

    def cut(self, shard: int, count: int) -> bool:
        """The same for its last few slots, or all of it if it has no more."""
        with self._locked(shard) as found:
            store = open_store(found, self._plan.format, 0, os.O_RDWR)
            if (slots := store.slots) > count:
                store.cut_before(slots - count + 1)
                found[0].journal.append(np.arange(slots - count + 1, slots + 1, dtype=np.int32))
            else:
                for folder in filter(Folder.is_ours, found):
                    folder.remove()
        return bool(found)

    def remove(self, shard: int) -> bool:
        with self._locked(shard) as found:
            for folder in filter(Folder.is_ours, found):
                folder.remove()
        return bool(found)

    def remove_idle(self) -> None:
        self.watch([])
        for shard in self._others():
            self.remove(shard)

    def survivors(self, erasure: Erasure) -> dict[int, bytes]:
        """For each idle shard, the digests of the blocks to keep. Only the first rank can tell."""
        found = {}
        for shard in self._others():
            with self._locked(shard) as parts:
                if parts:
                    store = open_store(parts, self._plan.format)
                    found[shard] = survivors(store, self._plan.folds, erasure).tobytes()
        return found

    def keep_only(self, kept: dict[int, bytes]) -> int:
        """Returns the number of records that went."""
        count = 0
        for shard, digests in kept.items():
            with self._locked(shard) as parts:
                if parts:
                    count += keep_only(parts, self._plan.format, np.frombuffer(digests, np.uint64))
        return count

    def _others(self) -> list[int]:
        plan = self._plan
        owners = plan.fingerprint, plan.notes.get("fingerprint")
        ours = (
            folder
            for folder in folders(Path(plan.roots[0]))
            if (folder.fingerprint, folder.rank) == (plan.fingerprint, plan.rank)
        )
        own = self._own.number if self._own.claimed or self._own.store else None
        return [folder.shard for folder in ours if folder.shard != own and folder.owner() in owners]

    def _look_at(self, shard: int, view: _View) -> Seen:
        folder = view.folders[0]
        has_writer = folder.has_writer()
        head = folder.journal.head()
        # A writer that was killed has left out its last changes. The first release tells of none.
        has_gone = view.had_writer and not has_writer
        view.had_writer = has_writer
        silent = "drives" not in folder.notes()
        changed = silent and folder.last_written() != view.written
        if has_gone or changed or (view.seen and view.seen.epoch != head.epoch):
            view.seen = None
        has_news = view.seen is not None and view.seen.total != head.total
        spare = head.spare if has_writer and not silent else 0
        return Seen(shard, has_writer, spare, bool(view.shard.store), view.seen is None, has_news)

    @contextlib.contextmanager
    def _locked(self, shard: int) -> Iterator[list[Folder]]:
        """The shard's folders, or none if it has a writer. An engine that starts meanwhile waits
        for its turn, and does not mistake this for one."""
        found = self._plan.folders(shard)
        with turn_at(found[0].root), ExitStack() as locks:
            idle = all(f.lock_for_writing(locks) for f in filter(Folder.is_ours, found))
            yield found if idle else []
