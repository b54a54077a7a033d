"""Keeps a shard's side files up to date: `worth`, `journal` and `policy`."""

import zlib
from array import array
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from .._ledger.ledger import Ledger
from .._ledger.table import DISK
from .._runtime.tasks import TaskLoop, in_steps
from .._runtime.threads import ThreadPool
from .._runtime.typed_calls import Stub
from .._runtime.waiting import Task, Wait
from .budget import DiskBudget
from .journal import journal_bytes
from .records import WORTH, pack_worth
from .shard import Shard

_SAVE_SECONDS = 1.0  # Changes are gathered for this long, so that few writes carry them.
_POLICY_SECONDS = 60.0
_ROWS_AT_ONCE = 4096
_LEAST_POLICY_BYTES = 8 << 10
_MOST_POLICY_BYTES = 256 << 20
_FASTEST_COMPRESSION = 1


class JournalWriter:
    """Gathers what other engines have yet to be told of this engine's shard."""

    def __init__(self, first_rank: Stub[Shard]) -> None:
        self._first_rank = first_rank
        self._changes = array("i")
        self._spare = 0
        self._published_spare = 0

    def note_changed(self, slots: Iterable[int], links: Iterable[int] = ()) -> None:
        """Note slots and links that have been written or cleared, each link after its parent."""
        self._changes.extend(-link for link in links)
        self._changes.extend(slots)

    def note_spare(self, spare: int) -> None:
        """Note how many bytes of its budget the shard does not use."""
        self._spare = spare

    def start_over(self) -> None:
        """Match the journal of a shard that has just been claimed, which is empty."""
        self._changes = array("i")
        self._published_spare = 0

    def publish(self) -> Task[None]:
        if not self._changes and self._spare == self._published_spare:
            return
        changes = self._changes.tobytes()
        self._changes = array("i")
        self._published_spare = self._spare
        yield from self._first_rank.ask(Shard.publish, changes, self._spare)


class SideFileWriter:
    """Saves the side files every so often, from the scheduler's process."""

    def __init__(
        self,
        ledger: Ledger,
        tasks: TaskLoop,
        helper: ThreadPool,
        first_rank: Stub[Shard],
        journal: JournalWriter,
        policy_bytes: int,
    ) -> None:
        self._ledger = ledger
        self._tasks = tasks
        self._helper = helper
        self._first_rank = first_rank
        self._journal = journal
        self._policy_bytes = policy_bytes
        self._unsaved = ledger.states.open_worth_feed()
        self._policy_due: float | None = None  # None until a saved policy has been looked for.
        self._has_learned = False  # Whether blocks have been used since the policy was saved.

    def begin(self) -> Task[None]:
        """Start on a shard that has just been claimed. The first time, load any saved policy."""
        self._journal.start_over()
        if self._policy_due is None:
            packed = yield from self._first_rank.ask_one(Shard.saved_policy)
            saved = self._helper.submit(partial(_unpack, packed))
            yield Wait([saved])
            yield from in_steps(self._ledger.states.policy.load(saved.result()))
            self._policy_due = self._tasks.now() + _POLICY_SECONDS

    def run(self) -> Task[None]:
        while True:
            yield Wait(seconds=_SAVE_SECONDS)
            yield from self.save(with_policy=self._tasks.now() >= (self._policy_due or 0.0))

    def save(self, with_policy: bool) -> Task[None]:
        if self._unsaved.has_rows:
            self._has_learned = True
            yield from self._save_worth()
        yield from self._journal.publish()
        if with_policy and self._has_learned:
            yield from self._save_policy()

    def _save_worth(self) -> Task[None]:
        ledger = self._ledger
        for changed in self._unsaved.take_in_pieces(_ROWS_AT_ONCE):
            rows = changed[ledger.where.are_in(changed, DISK)]
            if not len(rows):
                continue
            slots = np.asarray(ledger.disk.slot)[rows]
            entries = pack_worth(
                ledger.blocks.contents.key_rows()[rows],
                np.asarray(ledger.states.eviction_key)[rows],
                np.asarray(ledger.valuation.expires)[rows],
            )
            yield from self._first_rank.ask(Shard.save_worth, slots.tobytes(), entries)

    def _save_policy(self) -> Task[None]:
        self._has_learned = False
        self._policy_due = self._tasks.now() + _POLICY_SECONDS
        parts = self._ledger.states.policy.save()
        packed = self._helper.submit(partial(_pack, parts, self._policy_bytes))
        yield Wait([packed])
        if packed.result():
            yield from self._first_rank.ask(Shard.save_policy, packed.result())


def room_for_policy(budget: DiskBudget, drives: int) -> int:
    """The most bytes for `policy`: what `journal` and `worth` leave of the side files' budget."""
    slots = budget.slots * drives
    room = budget.side_file_bytes - journal_bytes(slots) - slots * WORTH.itemsize
    return max(room, _LEAST_POLICY_BYTES)


def _pack(parts: Sequence[memoryview], room: int) -> bytes:
    """Compress all of a policy's parts if they then fit, or else the first, or else nothing."""
    if not parts:
        return b""
    for some in (parts, parts[:1]):
        packed = zlib.compress(b"".join(some), _FASTEST_COMPRESSION)
        if len(packed) <= room:
            return packed
    return b""


def _unpack(packed: bytes) -> bytes:
    """A saved policy, or nothing if it is damaged, cut short or too large."""
    reader = zlib.decompressobj()
    try:
        saved = reader.decompress(packed, _MOST_POLICY_BYTES)
    except zlib.error:
        return b""
    return saved if reader.eof else b""
