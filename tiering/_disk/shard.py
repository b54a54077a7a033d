"""A worker's side of a shard: claiming it, growing it within `disk_size`, and giving space back."""

import contextlib
import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._runtime import syscalls
from .._runtime.memfd import memfd_create
from .._runtime.typed_calls import served
from .budget import DiskBudget
from .files import DiskStore, Numbers, Volume, Write, spans
from .filesystem import FULL, DiskFull, allocate, use_direct_io
from .folders import FILES, STAT_BLOCK_BYTES, Folder, explain_cold_start, folders, make_root
from .folding import Fold
from .format import ENTRY_BYTES, ChainEntry, Format, Table, link_bytes
from .journal import journal_bytes
from .reclaim import Reclaimer
from .records import RECORD, WORTH, Records, Restored, read_records
from .scan import Found, Scan, give_back_memory
from .turns import PATIENT_SECONDS, turn_at
from .writers import Writer

CALL_SECONDS = 60.0
SCAN_SECONDS = 1800.0  # For a call whose work grows with the size of a shard.
_CLAIM_BYTES = 1 << 16  # The free space that a new shard's folder and marker need.
_NO_SHARD = -1  # No folder has this number, so its files read as empty.


class ShardPlan(NamedTuple):
    """What a worker needs to know to open any shard of its engine's fingerprint."""

    roots: list[str]
    fingerprint: str
    rank: int
    marker: dict[str, Any]  # The marker's contents: model, facts, slot_bytes and width.
    budget: DiskBudget
    folds: Sequence[Fold] = ()
    unmaps: bool = True  # Whether the filesystems can give back the space of single slots.
    started: float = 0.0  # When the engine started.
    member: str = ""  # The engine's `Runtime.name`.

    def folders(self, shard: int) -> list[Folder]:
        return [Folder(Path(root), self.fingerprint, shard, self.rank) for root in self.roots]

    @property
    def format(self) -> Format:
        return Format.of(
            self.fingerprint, self.rank, self.marker["slot_bytes"], self.marker["width"]
        )


def open_file(path: Path, flags: int = os.O_RDONLY) -> int:
    """Open a file. A missing one reads as empty, so that slots keep their numbers on every rank."""
    try:
        return syscalls.open(path, flags | os.O_NOFOLLOW, 0o600)
    except FileNotFoundError:
        if flags & os.O_CREAT:
            raise
        return memfd_create("kvtier-missing")


def open_store(
    found: Sequence[Folder], format: Format, generation: int = 0, flags: int = os.O_RDONLY
) -> DiskStore:
    """Open one rank's records, given its folder on each drive."""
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
        self.number: int | None = None  # The shard that was last claimed or viewed.
        self.claimed: list[Folder] = []
        self._plan = plan
        self._locks = ExitStack()
        self._reclaimers = {
            Path(root): Reclaimer(Path(root), plan.fingerprint) for root in plan.roots
        }
        self._worth = -1
        self._scan: Scan | None = None

    @served(CALL_SECONDS)
    def claim(self, shard: int, generation: int, wipe: bool, reset_at: float = 0.0) -> bool:
        """Become a shard's writer. False if it is another engine's or user's. Raises `DiskFull`.

        With `wipe`, its records are deleted first. `reset_at` is the time of the engine's last
        reset, or 0, and goes in the marker. Reads and writes must name this `generation`.
        """
        self.release()
        marker = dict(self._plan.marker)
        if reset_at:
            marker["reset_at"] = reset_at
        wanted = self._plan.folders(shard)
        try:
            if not all(self._claim(folder, marker) for folder in wanted):
                self.release()
                return False
            self.claimed = wanted
            self.number = shard
            if wipe:
                self.wipe()
            store = open_store(wanted, self._plan.format, generation, os.O_RDWR | os.O_CREAT)
        except OSError as error:
            self.release()
            if isinstance(error, PermissionError):
                return False
            if error.errno in FULL:
                raise DiskFull(*error.args) from None
            raise
        self.store = store
        if not self._plan.unmaps:  # If the shard is too large, only its end can be given back.
            with wanted[0].journal.changing(None):
                store.cut_before(self._plan.budget.slots * len(wanted) + 1)
        for volume in store.volumes:
            self._tidy(volume, store.format.slot_bytes)
        self._open_side_files(wanted[0])
        return True

    @served(CALL_SECONDS)
    def view(self, shard: int, generation: int) -> None:
        """Open a shard for reading only. Another worker writes it, or wrote it.

        A folder whose records may be of another fingerprint reads as empty.
        """
        self.release()
        found = self._plan.folders(shard)
        self.number = shard
        ours = self._plan.marker.get("fingerprint", self._plan.fingerprint)
        for drive, folder in enumerate(found):
            is_locked = folder.lock_for_reading(self._locks)
            owner = folder.owner()
            # A store of the first release is safe to read only while no other engine can adopt it.
            stays_unadopted = is_locked and owner == folder.fingerprint
            if owner != ours and not stays_unadopted:
                found[drive] = folder._replace(shard=_NO_SHARD)
        self.store = open_store(found, self._plan.format, generation)
        self._open_worth(found[0], os.O_RDONLY)

    @served(CALL_SECONDS)
    def grow(self, slots: bytes, others: int, now: float = 0.0) -> None:
        """Allocate disk space for these slots. Raises `DiskFull`.

        First, other fingerprints' idle shards are cut down to `others` bytes on each drive.
        """
        store = self._opened()
        numbers = np.frombuffer(slots, np.int32)
        budget = self._plan.budget
        size = store.format.slot_bytes
        drives = len(store.volumes)
        for folder, volume in zip(self.claimed, store.volumes, strict=True):
            needed = len(numbers) * budget.slot_cost // drives
            self._reclaimers[folder.root].make_room(others, needed, now)
            # An entry left past a truncated file's end would otherwise claim the new zeros.
            entries = syscalls.fstat(volume.data).st_size // size * ENTRY_BYTES
            if syscalls.fstat(volume.index).st_size > entries:
                syscalls.ftruncate(volume.index, entries)
        top = -(-max(store.slots, int(numbers.max(initial=0))) // drives)
        if len(numbers) and top <= budget.slots:
            self._allocate_metadata(store, top)
        for drive, place, count in spans(numbers, drives):
            allocate(store.volumes[drive].data, place * size, count * size)

    @served(CALL_SECONDS)
    def make_room(self, others: int, now: float) -> None:
        """Cut other fingerprints' idle shards down to `others` bytes on each drive."""
        for reclaimer in self._reclaimers.values():
            reclaimer.make_room(others, 0, now)

    @served(SCAN_SECONDS)
    def discard(self, slots: bytes, links: bytes) -> None:
        """Unmap or overwrite what these slots and links hold."""
        self._opened().discard(np.frombuffer(slots, np.int32), np.frombuffer(links, np.int32))

    @served(CALL_SECONDS)
    def write_links(self, chain: list[ChainEntry]) -> None:
        store = self._opened()
        store.write(np.zeros(0, np.uint8), Write(store.generation, [], [], [], [], chain))

    @served(SCAN_SECONDS)
    def cut_links(self) -> None:
        """Cut the chain files down to the budget. No link beyond it may be in use."""
        store = self._opened()
        store.sync()
        for volume in store.volumes:
            syscalls.ftruncate(
                volume.chain, min(syscalls.fstat(volume.chain).st_size, self._chain_bytes)
            )
        self.claimed[0].journal.new_epoch()

    @served(CALL_SECONDS)
    def has_claim(self) -> bool:
        return any(folder.is_ours() for folder in self.claimed)

    def renew_claim(self) -> None:
        """Show other machines that the shard is in use. Any thread may call it.

        Raises `OSError` if an engine there has taken the shard over.
        """
        for folder in self.claimed:
            Writer(folder.path, self._plan.member).renew()

    @served(CALL_SECONDS)
    def save_worth(self, slots: bytes, worth: bytes) -> None:
        """Write a `WORTH` entry for each of these slots to the side file."""
        if not self.store:
            return
        numbers = np.frombuffer(slots, np.int32)
        entries = np.frombuffer(worth, WORTH)[np.argsort(numbers)]
        at = 0
        with contextlib.suppress(OSError):  # The blocks are served all the same.
            for _, place, count in spans(numbers, 1):
                syscalls.pwrite(
                    self._worth, entries[at : at + count].tobytes(), place * WORTH.itemsize
                )
                at += count

    @served(CALL_SECONDS)
    def publish(self, changes: bytes, spare: int) -> None:
        """Add changes to the journal, with the bytes of the budget that the shard does not use."""
        if self.claimed:
            with contextlib.suppress(OSError):
                self.claimed[0].journal.append(np.frombuffer(changes, np.int32), spare)

    @served(CALL_SECONDS)
    def save_policy(self, packed: bytes) -> None:
        if not self.claimed or not self.store:
            return
        path = self.claimed[0].path / "policy"
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        with contextlib.suppress(OSError), open(open_file(path, flags), "wb") as file:
            file.write(packed)

    @served(CALL_SECONDS)
    def saved_policy(self) -> bytes:
        """The contents of this shard's `policy` file, or else another shard's of this fingerprint.

        The result is empty if none has one.
        """
        found = [f for f in folders(Path(self._plan.roots[0])) if f.size("policy")]
        for folder in sorted(found, key=lambda each: each.shard != self.number):
            if folder.fingerprint == self._plan.fingerprint:
                with contextlib.suppress(OSError):
                    return (folder.path / "policy").read_bytes()
        return b""

    @served(CALL_SECONDS)
    def wipe(self) -> None:
        """Delete the claimed shard's records and side files, and keep its lock."""
        self.store = None
        for folder in self.claimed:
            if folder.is_ours():
                folder.empty()

    @served(SCAN_SECONDS)
    def sync(self) -> None:
        if self.store:
            self.store.sync()
            self.renew_claim()

    @served(SCAN_SECONDS)
    def scan(self) -> Found:
        """Read the index, and prepare the batches that `restore` gives."""
        self._scan = Scan(self._opened(), self._plan.folds, self._worth)
        return self._scan.found

    @served(SCAN_SECONDS)
    def restore(self) -> Restored | None:
        """The next of the scanned records and their ancestors, or None at the end."""
        return self._scan.next_batch() if self._scan else None

    def records(self, slots: Numbers) -> tuple[Table, Records]:
        """The keys and the records that these slots have now."""
        return read_records(self._opened(), slots, self._worth)

    @served(CALL_SECONDS)
    def confirm(self, records: bytes) -> bytes:
        """For each of another rank's `Restored.records`, whether this rank has it too."""
        theirs = np.frombuffer(records, RECORD)
        same = np.zeros(len(theirs), bool)
        held = theirs["slot"] > 0
        _, ours = self.records(theirs["slot"][held])
        same[held] = ours["digest"] == theirs["digest"][held]
        return same.tobytes()

    @served(CALL_SECONDS)
    def forget_scan(self) -> None:
        records = self._scan.found.records if self._scan else 0
        self._scan = None
        give_back_memory(records)

    @served(CALL_SECONDS)
    def why_cold(self) -> str | None:
        """The facts in which the most alike data in the folder differs, if there is any."""
        plan = self._plan
        return explain_cold_start(Path(plan.roots[0]), plan.fingerprint, plan.marker["facts"])

    @served(CALL_SECONDS)
    def release(self) -> None:
        """Close the shard's files, and give up its locks."""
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

    def _claim(self, folder: Folder, marker: dict[str, Any]) -> bool:
        make_root(folder.root)
        allowed = self._plan.budget.left_over(0)
        self._reclaimers[folder.root].make_room(allowed, _CLAIM_BYTES, self._plan.started)
        with turn_at(folder.root, PATIENT_SECONDS):
            return folder.claim(self._locks, marker, self._plan.member)

    def _tidy(self, volume: Volume, slot_bytes: int) -> None:
        """Drop a slot that was cut in two, and space that a larger budget took for links."""
        data = syscalls.fstat(volume.data)
        chain = syscalls.fstat(volume.chain)
        part = data.st_size % slot_bytes
        if part:
            syscalls.ftruncate(volume.data, data.st_size - part)
        if chain.st_blocks * STAT_BLOCK_BYTES > self._chain_bytes + chain.st_blksize:
            syscalls.ftruncate(volume.chain, chain.st_size)

    def _open_side_files(self, folder: Folder) -> None:
        """Open `worth` and `journal`, which only the first rank has. A full disk does without."""
        self._open_worth(folder, os.O_RDONLY)
        if not folder.rank:
            with contextlib.suppress(OSError):
                self._open_worth(folder, os.O_RDWR | os.O_CREAT)
                folder.journal.new_epoch(journal_bytes(self._plan.budget.slots * len(self.claimed)))

    def _open_worth(self, folder: Folder, flags: int) -> None:
        self._worth = open_file(folder.path / "worth", flags)
        self._locks.callback(os.close, self._worth)

    def _allocate_metadata(self, store: DiskStore, slots: int) -> None:
        """Take space for the entries and links of this many slots on each drive.

        Writes then go on when another program fills the disk.
        """
        chain = self._chain_bytes * slots // self._plan.budget.slots
        for volume in store.volumes:
            allocate(volume.index, 0, slots * ENTRY_BYTES, keep_size=True)
            if not self._plan.rank:
                allocate(volume.chain, 0, chain, keep_size=True)


class Claims(NamedTuple):
    """Renews a `Shard`'s claim. It has a thread of its own, since a scan can take minutes."""

    shard: Shard

    @served(CALL_SECONDS)
    def renew_claim(self) -> None:
        self.shard.renew_claim()
