"""A worker's hold on its own shard: claiming it, growing it in budget, and giving space back."""

import contextlib
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._runtime.memfd import memfd_create
from .budget import DiskBudget
from .files import DiskStore, Numbers, Volume, Write, spans
from .filesystem import FULL, DiskFull, allocate, use_direct_io
from .folders import FILES, Folder, explain_cold_start, folders, make_root, turn_at
from .folding import Fold
from .format import ENTRY_BYTES, ChainEntry, Format, link_bytes
from .journal import journal_bytes
from .leftovers import Leftovers
from .records import RECORD, WORTH, Restored, read_records
from .scan import Found, Scan, give_back_memory


class ShardPlan(NamedTuple):
    roots: list[str]
    fingerprint: str
    rank: int
    notes: dict[str, Any]  # The marker's contents: model, facts, slot_bytes and width.
    budget: DiskBudget
    folds: Sequence[Fold] = ()
    unmaps: bool = True  # Whether the filesystems can give back the space of single slots.
    started: float = 0.0  # When the engine did.

    def folders(self, shard: int) -> list[Folder]:
        return [Folder(Path(root), self.fingerprint, shard, self.rank) for root in self.roots]

    @property
    def format(self) -> Format:
        return Format.of(self.fingerprint, self.rank, self.notes["slot_bytes"], self.notes["width"])


def open_file(path: Path, flags: int = os.O_RDONLY) -> int:
    """A missing file reads as an empty one, so that slots keep their numbers on every rank."""
    try:
        return os.open(path, flags | os.O_NOFOLLOW, 0o600)
    except FileNotFoundError:
        if flags & os.O_CREAT:
            raise
        return memfd_create("kvtier-missing")


def open_store(
    found: Sequence[Folder], format: Format, generation: int = 0, flags: int = os.O_RDONLY
) -> DiskStore:
    with ExitStack() as failure:
        files = []
        for path in (folder.path / name for folder in found for name in FILES):
            files.append(open_file(path, flags))
            failure.callback(os.close, files[-1])
        failure.pop_all()
    volumes = [Volume(*files[at : at + len(FILES)]) for at in range(0, len(files), len(FILES))]
    for volume in volumes:
        use_direct_io(volume.data)
    return DiskStore(volumes, format, generation)


class Shard:
    """One rank's files and their locks. Its methods block, so one of a worker's threads owns it."""

    def __init__(self, plan: ShardPlan) -> None:
        self.store: DiskStore | None = None
        self.number: int | None = None  # The last that it claimed or viewed.
        self.claimed: list[Folder] = []
        self._plan = plan
        self._locks = ExitStack()
        self._leftovers = {
            Path(root): Leftovers(Path(root), plan.fingerprint) for root in plan.roots
        }
        self._worth = -1
        self._scan: Scan | None = None

    def claim(self, shard: int, generation: int, wipe: bool, reset_at: float = 0.0) -> bool:
        """Become a shard's writer, unless it is taken. Raises `DiskFull`."""
        self.release()
        notes = self._plan.notes | ({"reset_at": reset_at} if reset_at else {})
        try:
            wanted = self._plan.folders(shard)
            if not all(self._claim(folder, notes) for folder in wanted):
                raise PermissionError
            self.claimed = wanted
            self.number = shard
            if wipe:
                self.wipe()
            self.store = store = open_store(
                wanted, self._plan.format, generation, os.O_RDWR | os.O_CREAT
            )
        except OSError as error:
            self.release()
            if isinstance(error, PermissionError):  # It is another engine's, or another user's.
                return False
            raise DiskFull(*error.args) if error.errno in FULL else error from None
        if not self._plan.unmaps:  # There is no choosing what goes, if the shard is too large.
            store.cut_before(self._plan.budget.slots * len(wanted) + 1)
        for volume in store.volumes:
            self._tidy(volume, store.format.slot_bytes)
        self._open_notes(wanted[0])
        return True

    def view(self, shard: int, generation: int) -> None:
        """Read a shard that another worker writes, or wrote."""
        self.release()
        found = self._plan.folders(shard)
        self.number = shard
        ours = self._plan.notes.get("fingerprint", self._plan.fingerprint)
        for n, folder in enumerate(found):
            locked = folder.lock_for_reading(self._locks)  # Then nobody can adopt it.
            if folder.owner() not in (ours, folder.fingerprint if locked else ours):
                found[n] = folder._replace(shard=-1)  # There is none, so it reads as empty.
        self.store = open_store(found, self._plan.format, generation)
        self._open_worth(found[0], os.O_RDONLY)

    def grow(self, slots: bytes, others: int, now: float = 0.0) -> None:
        """Take the space for these slots. Idle shards of other fingerprints keep up to `others`
        bytes on each drive. Raises `DiskFull`."""
        store = self._opened()
        numbers = np.frombuffer(slots, np.int32)
        budget = self._plan.budget
        size = store.format.slot_bytes
        drives = len(store.volumes)
        for folder, volume in zip(self.claimed, store.volumes, strict=True):
            needed = len(numbers) * budget.slot_cost // drives
            self._leftovers[folder.root].make_room(others, needed, now)
            # An entry left past a truncated file's end would otherwise claim the new zeros.
            entries = os.fstat(volume.data).st_size // size * ENTRY_BYTES
            if os.fstat(volume.index).st_size > entries:
                os.ftruncate(volume.index, entries)
        top = -(-max(store.slots, int(numbers.max(initial=0))) // drives)
        if len(numbers) and top <= budget.slots:
            self._allocate_metadata(store, top)
        for drive, place, count in spans(numbers, drives):
            allocate(store.volumes[drive].data, place * size, count * size)

    def make_room(self, others: int, now: float) -> None:
        """The same for other fingerprints alone, whose engines may have left since it last grew."""
        for leftovers in self._leftovers.values():
            leftovers.make_room(others, 0, now)

    def discard(self, slots: bytes, links: bytes) -> None:
        """Unmap or overwrite what these slots and links hold."""
        self._opened().discard(np.frombuffer(slots, np.int32), np.frombuffer(links, np.int32))

    def write_links(self, chain: list[ChainEntry]) -> None:
        store = self._opened()
        store.write(np.zeros(0, np.uint8), Write(store.generation, [], [], [], [], chain))

    def cut_links(self) -> None:
        """All that are in use have been written within the budget."""
        (store := self._opened()).sync()
        for volume in store.volumes:
            os.ftruncate(volume.chain, min(os.fstat(volume.chain).st_size, self._chain_bytes))
        self.claimed[0].journal.new_epoch()

    def identities(self) -> list[str]:
        return [folder.identity() for folder in self.claimed if folder.is_ours()]

    def save_worth(self, slots: bytes, worth: bytes) -> None:
        """There is a `WORTH` for each slot."""
        numbers = np.frombuffer(slots, np.int32)
        entries = np.frombuffer(worth, WORTH)[np.argsort(numbers)]
        at = 0
        with contextlib.suppress(OSError):  # The blocks are served all the same.
            for _, place, count in spans(numbers, 1) if self.store else ():
                os.pwrite(self._worth, entries[at : at + count].tobytes(), place * WORTH.itemsize)
                at += count

    def publish(self, changes: bytes, spare: int) -> None:
        for folder in self.claimed[:1]:
            with contextlib.suppress(OSError):
                folder.journal.append(np.frombuffer(changes, np.int32), spare)

    def save_policy(self, packed: bytes) -> None:
        for folder in self.claimed[:1] if self.store else ():
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
            with (
                contextlib.suppress(OSError),
                open(open_file(folder.path / "policy", flags), "wb") as file,
            ):
                file.write(packed)

    def saved_policy(self) -> bytes:
        """This shard's, or else another's of this fingerprint."""
        found = [f for f in folders(Path(self._plan.roots[0])) if f.size("policy")]
        for folder in sorted(found, key=lambda each: each.shard != self.number):
            if folder.fingerprint == self._plan.fingerprint:
                with contextlib.suppress(OSError):
                    return (folder.path / "policy").read_bytes()
        return b""

    def wipe(self) -> None:
        self.store = None
        for folder in self.claimed:
            if folder.is_ours():
                folder.empty()

    def sync(self) -> None:
        if self.store:
            self.store.sync()

    def scan(self) -> Found:
        self._scan = Scan(self._opened(), self._plan.folds, self._worth)
        return self._scan.found

    def restore(self) -> Restored | None:
        """The next of the scanned records and their ancestors, or None at the end."""
        return self._scan.next_batch() if self._scan else None

    def records(self, slots: Numbers) -> tuple[Any, Any]:
        return read_records(self._opened(), slots, self._worth)

    def confirm(self, records: bytes) -> bytes:
        """For each of another rank's `Restored.records`, whether this rank has it too."""
        theirs = np.frombuffer(records, RECORD)
        same = np.zeros(len(theirs), bool)
        held = theirs["slot"] > 0
        same[held] = self.records(theirs["slot"][held])[1]["digest"] == theirs["digest"][held]
        return same.tobytes()

    def forget_scan(self) -> None:
        records = self._scan.found.records if self._scan else 0
        self._scan = None
        give_back_memory(records)

    def why_cold(self) -> str | None:
        plan = self._plan
        return explain_cold_start(Path(plan.roots[0]), plan.fingerprint, plan.notes["facts"])

    def release(self) -> None:
        self.store = None
        self.claimed = []
        self.forget_scan()
        self._locks.close()

    @property
    def _chain_bytes(self) -> int:
        return self._plan.budget.links * link_bytes(self._plan.format.width)

    def _opened(self) -> DiskStore:
        if not self.store:
            raise OSError("the disk store is closed")
        return self.store

    def _claim(self, folder: Folder, notes: dict[str, Any]) -> bool:
        make_root(folder.root)
        allowed = self._plan.budget.left_over(0)
        self._leftovers[folder.root].make_room(allowed, 1 << 16, self._plan.started)
        with turn_at(folder.root):
            return folder.claim(self._locks, notes)

    def _tidy(self, volume: Volume, slot_bytes: int) -> None:
        """Drop a slot that was cut in two, and space that a larger budget took for links."""
        data = os.fstat(volume.data)
        chain = os.fstat(volume.chain)
        if part := data.st_size % slot_bytes:
            os.ftruncate(volume.data, data.st_size - part)
        if chain.st_blocks * 512 > self._chain_bytes + chain.st_blksize:
            os.ftruncate(volume.chain, chain.st_size)

    def _open_notes(self, folder: Folder) -> None:
        """Only the first rank has these files. On a full disk, the shard is served without them."""
        self._open_worth(folder, os.O_RDONLY)
        if not folder.rank:
            with contextlib.suppress(OSError):
                self._open_worth(folder, os.O_RDWR | os.O_CREAT)
                folder.journal.new_epoch(journal_bytes(self._plan.budget.slots * len(self.claimed)))

    def _open_worth(self, folder: Folder, flags: int) -> None:
        self._worth = open_file(folder.path / "worth", flags)
        self._locks.callback(os.close, self._worth)

    def _allocate_metadata(self, store: DiskStore, slots: int) -> None:
        """For so many slots a drive. Writes then go on when another program fills the disk."""
        chain = self._chain_bytes * slots // self._plan.budget.slots
        for volume in store.volumes:
            allocate(volume.index, 0, slots * ENTRY_BYTES, keep_size=True)
            if not self._plan.rank:
                allocate(volume.chain, 0, chain, keep_size=True)
