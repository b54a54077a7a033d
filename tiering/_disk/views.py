"""A worker's view of the other shards of its fingerprint, and its cuts to those that are idle."""

import contextlib
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from .._keys import KEY_BYTES
from .._ledger.origins import Erasure
from .._runtime import syscalls
from .._runtime.stats import log
from .._runtime.typed_calls import served
from .files import DiskStore, Numbers, read_table
from .folders import Folder, folders
from .format import ENTRY_BYTES, Table, link_bytes
from .journal import Changes, Head
from .records import RECORD, Restored, are_links, pack_batch
from .scan import Found
from .scrub import keep_only, survivors
from .shard import CALL_SECONDS, SCAN_SECONDS, Shard, ShardPlan, open_store
from .turns import BRIEF_SECONDS, PATIENT_SECONDS, patience_for, turn_at

_CHANGES_AT_ONCE = 512


class Kept(NamedTuple):
    """What an erasure leaves in a shard: `scan.Survivors`, in a form that a message can carry."""

    digests: bytes
    covered: int


class Seen(NamedTuple):
    """Another shard, as the first rank sees it."""

    shard: int
    has_writer: bool
    spare: int  # The bytes of its writer's budget that are not in use.
    is_readable: bool  # False if the shard has been reset since this engine started.
    needs_scan: bool  # Its whole index must be read, since the journal cannot tell what changed.
    has_news: bool  # Its journal lists changes that `Views.news` has yet to read.


class _View:
    """One other shard's open files, and how far the scheduler has followed them."""

    def __init__(self, plan: ShardPlan, number: int) -> None:
        self.shard = Shard(plan)
        self.folders = plan.folders(number)
        self._started = plan.started
        self._state = self._identify_files()
        with ExitStack() as failure:
            failure.callback(self.shard.release)
            self.shard.view(number, 0)
            failure.pop_all()
        # A writer puts a reset's time in the marker before it makes new files. Checking the marker
        # after the files are open therefore catches every file that was made after a reset.
        if self._was_reset():
            self.shard.release()
        self.seen: Head | None = None  # How far its journal has been read. None calls for a scan.
        self.surveyed = Head()  # Its journal's head at the last survey.
        self.had_writer = False
        self.last_slot = 0  # The highest slot ever seen, since the shard's end can be cut off.

    def has_writer(self) -> bool:
        return self.folders[0].has_writer()

    def is_current(self) -> bool:
        """Whether the files that are open are still the shard's."""
        return self._state == self._identify_files()

    def _identify_files(self) -> list[int]:
        paths = (f.path / name for f in self.folders for name in ("data", "chain", "worth"))
        return [self._was_reset(), *map(_inode, paths)]

    def _was_reset(self) -> bool:
        """Whether the shard has been reset since this engine started.

        A reset can stand for new weights, which an engine that was already running lacks.
        """
        times = (folder.marker().get("reset_at") for folder in self.folders)
        return any(isinstance(time, float) and time >= self._started for time in times)


def _look_at(shard: int, view: _View, has_writer: bool) -> Seen:
    """Read a shard's journal head for a survey, update the view, and give the shard's state."""
    head = view.folders[0].journal.head()
    view.surveyed = head
    # A writer that was killed has left its last changes out of the journal.
    has_gone = view.had_writer and not has_writer
    view.had_writer = has_writer
    if has_gone or (view.seen and view.seen.epoch != head.epoch):
        view.seen = None
    return Seen(
        shard=shard,
        has_writer=has_writer,
        spare=head.spare if has_writer else 0,
        is_readable=view.shard.store is not None,
        needs_scan=view.seen is None,
        has_news=view.seen is not None and view.seen.total != head.total,
    )


def _occupied(store: DiskStore, slots: npt.NDArray[np.integer]) -> Changes:
    """The given slots that have an entry in the index.

    Freeing any other slot is no news to a reader, and too much news makes it scan the whole shard.
    """
    indexes = [volume.index for volume in store.volumes]
    entries = read_table(indexes, slots.astype(np.int64), ENTRY_BYTES)
    return slots[entries.any(axis=1)].astype(np.int32)


def _cut_before(folder: Folder, store: DiskStore, slot: int) -> None:
    """Keep only an idle shard's slots before this one, and tell its readers."""
    with folder.journal.changing(_occupied(store, np.arange(slot, store.slots + 1))):
        store.cut_before(slot)


def _parents_first(links: Table) -> list[int]:
    """The positions of these links, in an order in which each comes after its parent.

    The journal's own order will not do, since a link may have been written again meanwhile.
    """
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


def _read_changed_links(store: DiskStore, changes: Changes) -> tuple[Numbers, Table]:
    """The links among a journal's changes, parents first, and their entries. Bad ones are zeros."""
    size = link_bytes(store.format.width)
    chains = [volume.chain for volume in store.volumes]
    last_link = len(chains) * max(syscalls.fstat(chain).st_size // size for chain in chains)
    links = np.unique(-changes[(changes < 0) & (changes >= -last_link)]).astype(np.int64)
    table = read_table(chains, links, size)
    if len(links):
        table[~are_links(store, table)] = 0
    order = _parents_first(table)
    return links[order], table[order]


def _inode(path: Path) -> int:
    try:
        return syscalls.lstat(path).st_ino
    except FileNotFoundError:
        return 0


class Views:
    """The other shards that a worker has open. Its `follow` thread owns it.

    Lanes may ask for a `store` at any time.
    """

    def __init__(self, plan: ShardPlan, own: Shard) -> None:
        self._plan = plan
        self._own = own
        self._views: dict[int, _View] = {}
        self._broken: set[int] = set()  # The shards that a warning has been logged for.
        self._missed_turns = 0  # By the latest surveys, in a row.

    def store(self, shard: int) -> DiskStore | None:
        view = self._views.get(shard)
        return view.shard.store if view else None

    @served(SCAN_SECONDS)
    def survey(self) -> list[Seen]:
        """Open the other shards of this fingerprint, and say what state each is in.

        The journals' heads are read during this process's turn (`turns.py`). Another process cuts
        an idle shard only during its own turn, and lists the change in the journal before it
        begins. So no cut that a head counts is still under way: it has ended, or its process was
        killed. A writer changes its shard outside its turn, so a shard is scanned again once its
        writer has gone.
        """
        shards = self._others()
        self.watch(shards)
        if not shards:
            return []
        views = sorted(self._views.items())
        try:
            with turn_at(Path(self._plan.roots[0]), BRIEF_SECONDS):
                seen = [_look_at(shard, view, view.has_writer()) for shard, view in views]
        except TimeoutError:
            # A purge can keep its turn for long, so the first timeouts are no fault. Every shard is
            # then reported as having a writer. That keeps this engine from cutting any, and has the
            # idle ones scanned again after the next turn.
            self._missed_turns += 1
            if self._missed_turns * BRIEF_SECONDS > PATIENT_SECONDS:
                raise
            return [_look_at(shard, view, has_writer=True) for shard, view in views]
        self._missed_turns = 0
        return seen

    @served(CALL_SECONDS)
    def watch(self, shards: list[int]) -> list[int]:
        """Keep just these shards open. Gives the bytes that this rank's folders of each take."""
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

    @served(SCAN_SECONDS)
    def scan_other(self, shard: int) -> Found:
        """Read a shard's whole index, for `restore_other` to give in batches.

        `news` will start from the last survey, and so may repeat changes that the scan has seen.
        Starting from the present head could skip a cut that is listed but not yet made.
        """
        view = self._views[shard]
        view.seen = view.surveyed
        found = view.shard.scan()
        view.last_slot = max(view.last_slot, found.last_slot)
        return found

    @served(SCAN_SECONDS)
    def restore_other(self, shard: int) -> Restored | None:
        """The next batch of a shard's scan, or None at the end."""
        scanned = self._views[shard].shard
        batch = scanned.restore()
        if not batch:
            scanned.forget_scan()
        return batch

    @served(CALL_SECONDS)
    def confirm_other(self, shard: int, records: bytes) -> bytes:
        """For each of the first rank's records of a shard, whether this rank has it too."""
        view = self._views.get(shard)
        if view:
            return view.shard.confirm(records)
        return bytes(len(records) // RECORD.itemsize)

    @served(SCAN_SECONDS)
    def news(self, shard: int) -> Restored | None:
        """Read the present contents of the next few slots and links that the journal lists.

        It stops at the head that the last survey read, since a later change may still be under way.
        Gives None at that head. It also gives None if the journal has lost the changes, and the
        next survey then asks for a scan.
        """
        view = self._views[shard]
        store = view.shard.store
        if not view.seen or not store:
            return None
        most = min(view.surveyed.total - view.seen.total, _CHANGES_AT_ONCE)
        changes = view.folders[0].journal.since(view.seen, most)
        if changes is None:
            view.seen = None
            return None
        if not len(changes):
            return None
        view.seen = view.seen._replace(total=view.seen.total + len(changes))
        links, link_table = _read_changed_links(store, changes)
        view.last_slot = max(view.last_slot, store.slots)
        slots = np.unique(changes[(changes > 0) & (changes <= view.last_slot)]).astype(np.int64)
        keys, slot_records = view.shard.records(slots)
        # The batch has the links first. Each slot follows as a block that has only its key.
        table = np.zeros((len(links) + len(slots), link_table.shape[1]), np.uint8)
        table[: len(links)] = link_table
        table[len(links) :, :KEY_BYTES] = keys
        records = np.zeros(len(table), RECORD)
        records["link"][: len(links)] = links
        records[len(links) :] = slot_records
        return pack_batch(store, table, records)

    @served(SCAN_SECONDS)
    def trim(self, shard: int, slots: bytes) -> bool:
        """Give back the space of these slots. False if the shard has a writer again.

        If the filesystem cannot punch holes, all slots from the lowest of these on are cut off.
        """
        numbers = np.frombuffer(slots, np.int32)
        with self._locked(shard) as found:
            if found:
                store = open_store(found, self._plan.format, 0, os.O_RDWR)
                if self._plan.unmaps:
                    with found[0].journal.changing(_occupied(store, numbers)):
                        store.discard(numbers, numbers[:0])
                else:
                    _cut_before(found[0], store, int(numbers.min()))
        return bool(found)

    @served(SCAN_SECONDS)
    def cut(self, shard: int, count: int) -> bool:
        """Give back a shard's last `count` slots, or all of it. False if it has a writer again."""
        with self._locked(shard) as found:
            store = open_store(found, self._plan.format, 0, os.O_RDWR)
            slots = store.slots
            if slots > count:
                _cut_before(found[0], store, slots - count + 1)
            else:
                for folder in filter(Folder.is_ours, found):
                    folder.remove()
        return bool(found)

    @served(SCAN_SECONDS)
    def remove(self, shard: int) -> bool:
        """Delete this rank's folders of a shard. False if it has a writer again."""
        with self._locked(shard) as found:
            for folder in filter(Folder.is_ours, found):
                folder.remove()
        return bool(found)

    @served(CALL_SECONDS)
    def remove_idle(self) -> None:
        self.watch([])
        for shard in self._others():
            self.remove(shard)

    @served(SCAN_SECONDS)
    def survivors(self, erasure: Erasure) -> dict[int, Kept]:
        """For each idle shard, the blocks to keep. Only the first rank can tell."""
        found = {}
        for shard in self._others():
            with self._locked(shard, patience_for(erasure)) as parts:
                if parts:
                    left = survivors(
                        open_store(parts, self._plan.format), self._plan.folds, erasure
                    )
                    found[shard] = Kept(left.kept.tobytes(), left.covered)
        return found

    @served(SCAN_SECONDS)
    def keep_only(self, erasure: Erasure, by_shard: dict[int, Kept]) -> int:
        """Clear all but the `survivors` from idle shards. Gives the number of blocks that went."""
        count = 0
        for shard, kept in by_shard.items():
            with self._locked(shard, patience_for(erasure)) as parts:
                if parts:
                    keep_only(parts, self._plan.format, np.frombuffer(kept.digests, np.uint64))
                    count += kept.covered
        return count

    def _others(self) -> list[int]:
        """The numbers of the shards that this engine may read, apart from its own."""
        plan = self._plan
        owners = plan.fingerprint, plan.marker.get("fingerprint")
        ours = (
            folder
            for folder in folders(Path(plan.roots[0]))
            if (folder.fingerprint, folder.rank) == (plan.fingerprint, plan.rank)
        )
        own = self._own.number if self._own.claimed or self._own.store else None
        return [folder.shard for folder in ours if folder.shard != own and folder.owner() in owners]

    @contextlib.contextmanager
    def _locked(self, shard: int, seconds: float = BRIEF_SECONDS) -> Iterator[list[Folder]]:
        """Lock a shard, and give its folders, or none if it has a writer.

        An engine that starts meanwhile waits for its turn, and so does not take this for a writer.
        """
        found = self._plan.folders(shard)
        with turn_at(found[0].root, seconds), ExitStack() as locks:
            idle = all(f.lock_for_writing(locks) for f in filter(Folder.is_ours, found))
            yield found if idle else []
