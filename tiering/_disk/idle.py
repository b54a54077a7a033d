"""Evicts from the shards that have no writer, as if their blocks were this engine's own."""

from typing import NamedTuple

import numpy as np

from .._runtime.rpc import RemoteError
from .._runtime.tasks import ask
from .._runtime.waiting import Task, Wait
from .._scheduler.tier import TierParts
from .files import Numbers
from .mirrors import Mirror
from .neighbours import Neighbours
from .readback import SCAN_SECONDS

_ROWS_AT_ONCE = 128
_TRIMMED_AT_ONCE = 4096


class IdleShards(NamedTuple):
    """`Space`'s task uses it, in the scheduler's process."""

    core: TierParts
    neighbours: Neighbours
    unmaps: bool

    def free(self, count: int, with_own: bool) -> Task[bool]:
        """Give back the space of up to `count` blocks, or of what is worth nothing.

        With `with_own`, the engine's own blocks go if they are worth less, and leave free slots.
        Without, it stops at the first of those. False if nothing went.
        """
        went = self.unmaps and (yield from self._trim_worthless())
        went = went or (yield from self._cut_end(count))
        if self.unmaps and not went:
            went = yield from self._evict(count, with_own)
            yield from self._trim_worthless()
        yield from self.neighbours.measure()
        return went

    def _evict(self, count: int, with_own: bool) -> Task[bool]:
        ledger = self.core.ledger
        went = 0
        while went < count and self.neighbours.idle:
            rows = []
            before = went
            for _ in range(min(count - went, _ROWS_AT_ONCE)):
                # Room that is made for the engine's shard is still part of the disk tier.
                free = 0 if with_own else went + ledger.disk.slots.size - ledger.disk.slots.used
                row, worth = ledger.idle.next_to_go(free)
                own, own_worth = ledger.disk.next_to_go(free)
                if not row or (own and own_worth < worth and not with_own):
                    break
                if own and own_worth < worth:
                    ledger.disk.evict(own)
                else:
                    rows.append(row)
                    ledger.idle.evict(row)
                went += 1
            for mirror in self.neighbours.mirrors.by_shard.values():
                slots = mirror.slot_of[np.array(rows, np.int64) * mirror.is_idle].astype(np.int64)
                self.neighbours.mirrors.clear_slots(mirror, slots[slots > 0])
            if went == before:
                break
            yield Wait(seconds=0)
        return went > 0

    def _trim_worthless(self) -> Task[bool]:
        mirrors = self.neighbours.mirrors
        went = False
        for shard in list(self.neighbours.idle):
            mirror = mirrors.by_shard.get(shard)
            for slots in mirrors.worthless(mirror) if mirror else ():
                for at in range(0, len(slots), _TRIMMED_AT_ONCE):
                    went |= yield from self._trim(shard, slots[at : at + _TRIMMED_AT_ONCE])
                yield Wait(seconds=0)
            if mirror and not mirror.blocks:
                went |= yield from self._remove(shard)
        return went

    def _cut_end(self, count: int) -> Task[bool]:
        """There is no choosing what goes from a shard that this engine does not read, or where
        space can be given back only at a file's end."""
        for shard in list(self.neighbours.idle):
            if not (mirror := self.neighbours.mirrors.by_shard.get(shard)):
                return (yield from self._on_every_rank("cut", shard, count))
            if not self.unmaps and not mirror.blocks:
                return (yield from self._remove(shard))
            if not self.unmaps:
                last = np.flatnonzero(~mirror.trimmed[1:])[-count:] + 1
                return (yield from self._trim(shard, last))
        return False

    def _trim(self, shard: int, slots: Numbers) -> Task[bool]:
        mirror = self._mirror(shard)
        if not mirror or not len(slots := slots[slots < len(mirror.trimmed)]):
            return False
        self.neighbours.mirrors.clear_slots(mirror, slots)
        mirror.trimmed[slots] = True
        return (yield from self._on_every_rank("trim", shard, slots.astype(np.int32).tobytes()))

    def _remove(self, shard: int) -> Task[bool]:
        was_idle = self.neighbours.idle.pop(shard, None) is not None
        return was_idle and (yield from self._on_every_rank("remove", shard))

    def _mirror(self, shard: int) -> Mirror | None:
        return (
            self.neighbours.mirrors.by_shard.get(shard) if shard in self.neighbours.idle else None
        )

    def _on_every_rank(self, method: str, shard: int, *args: object) -> Task[bool]:
        """False if the shard has a writer again, or a fault."""
        leaders = self.core.workers.leaders
        for some in (leaders[:1], leaders[1:]):  # A writer takes the first rank's lock first.
            try:
                done = all((yield from ask(some, method, shard, *args, seconds=SCAN_SECONDS)))
            except RemoteError as error:
                self.neighbours.note_fault(error)
                done = False
            if not done:
                self.neighbours.idle.pop(shard, None)
                return False
        return True
