"""Keeps a shard's notes up to date: its blocks' worth, its journal and the policy's lessons."""

import contextlib
import zlib
from array import array
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from .._ledger.table import DISK, column
from .._runtime.tasks import in_steps
from .._runtime.threads import ThreadPool
from .._runtime.waiting import Task, Wait
from .._scheduler.tier import TierParts
from .budget import DiskBudget
from .journal import journal_bytes
from .readback import call
from .records import WORTH, pack_worth
from .settings import DiskSettings

_SECONDS = 1.0
_POLICY_SECONDS = 60.0
_ROWS_AT_ONCE = 4096
_LEAST_POLICY_BYTES = 8 << 10
_MOST_POLICY_BYTES = 256 << 20


class Upkeep:
    """What is yet to be saved. `DiskLifecycle` owns it, in the scheduler's process."""

    def __init__(
        self, core: TierParts, settings: DiskSettings, budget: DiskBudget, helper: ThreadPool
    ) -> None:
        self.spare = 0  # The bytes of the budget that the shard does not use.
        self._core = core
        self._helper = helper
        self._changes = array("i")
        self._told_spare = 0
        self._policy_due: float | None = None  # None until a saved policy has been looked for.
        self._has_learned = False
        slots = budget.slots * len(settings.disk_path)
        room = budget.notes_bytes - journal_bytes(slots) - slots * WORTH.itemsize
        self._policy_bytes = max(room, _LEAST_POLICY_BYTES)
        if settings.writes_disk:
            core.ledger.states.unsaved = column(core.ledger.blocks.size, "B")

    def note(self, slots: Iterable[int], links: Iterable[int] = ()) -> None:
        """These have been written or cleared. No link may be noted before its parent."""
        self._changes.extend(-link for link in links)
        self._changes.extend(slots)

    def begin(self) -> Task[None]:
        """A shard has been claimed, and its journal has started anew."""
        core = self._core
        self._changes = array("i")
        self._told_spare = 0
        if self._policy_due is None:
            (packed,) = yield from call(core.workers.leaders[:1], "saved_policy")
            yield Wait([saved := self._helper.submit(partial(_unpack, packed))])
            yield from in_steps(core.ledger.states.policy.load(saved.result()))
            self._policy_due = core.tasks.now() + _POLICY_SECONDS

    def run(self) -> Task[None]:
        while True:
            yield Wait(seconds=_SECONDS)
            yield from self.save(with_policy=self._core.tasks.now() >= (self._policy_due or 0.0))

    def save(self, with_policy: bool) -> Task[None]:
        core = self._core
        states = self._core.ledger.states
        first = self._core.workers.leaders[:1]
        if states.any_unsaved:
            self._has_learned = True
            yield from self._save_worth()
        if self._changes or self.spare != self._told_spare:
            changes, self._changes, self._told_spare = self._changes, array("i"), self.spare
            yield from call(first, "publish", changes.tobytes(), self.spare)
        if with_policy and self._has_learned:
            self._has_learned = False
            self._policy_due = core.tasks.now() + _POLICY_SECONDS
            pack = partial(_pack, states.policy.save(), self._policy_bytes)
            yield Wait([packed := self._helper.submit(pack)])
            yield from call(first if packed.result() else (), "save_policy", packed.result())

    def _save_worth(self) -> Task[None]:
        ledger = self._core.ledger
        states = self._core.ledger.states
        assert states.unsaved is not None
        states.any_unsaved = False
        for rows in ledger.blocks.where_in_pieces(states.unsaved, -1, _ROWS_AT_ONCE):
            np.asarray(states.unsaved)[rows] = False
            if not len(rows := rows[np.asarray(states.tiers)[rows] & DISK != 0]):
                continue
            slots, worth, until = (
                np.asarray(each)[rows]
                for each in (ledger.disk.slot, states.eviction_key, ledger.expires)
            )
            entries = pack_worth(ledger.blocks.contents.key_rows()[rows], worth, until)
            yield from call(self._core.workers.leaders[:1], "save_worth", slots.tobytes(), entries)


def _pack(parts: Sequence[memoryview], room: int) -> bytes:
    """All of the parts if they fit, or else the first, or else nothing."""
    for some in (parts, parts[:1]) if parts else ():
        if len(packed := zlib.compress(b"".join(some), 1)) <= room:
            return packed
    return b""


def _unpack(packed: bytes) -> bytes:
    with contextlib.suppress(zlib.error):
        saved = (reader := zlib.decompressobj()).decompress(packed, _MOST_POLICY_BYTES)
        return saved if reader.eof else b""
    return b""
