"""Evicts from the shards that have no writer, as if their blocks were this engine's own.

To *trim* a slot is to give its disk space back to the filesystem. A slot is *worthless* if it
serves no block, or has a block that the engine's own shard has too.
"""

from collections.abc import Callable
from typing import Concatenate, NamedTuple, ParamSpec

import numpy as np

from .._ledger.ledger import Ledger
from .._runtime.rpc import RemoteError
from .._runtime.waiting import Task, Wait
from .files import Numbers
from .neighbours import Neighbours
from .ranks import Ranks
from .views import Views

Args = ParamSpec("Args")

_ROWS_AT_ONCE = 128
_TRIMMED_AT_ONCE = 4096


class IdleShards(NamedTuple):
    """Frees the space of this fingerprint's idle shards. `Space` uses it."""

    ledger: Ledger
    views: Ranks[Views]
    neighbours: Neighbours
    unmaps: bool  # Whether the filesystems can give back the space of single slots.

    @property
    def exist(self) -> bool:
        return bool(self.neighbours.idle)

    def free(self, count: int, with_own: bool) -> Task[bool]:
        """Free the space of the worthless slots, or else of up to `count` blocks.

        The least valuable blocks go first. When the next to go is in the engine's own shard, it is
        evicted if `with_own` is set, which leaves a free slot there. Otherwise eviction stops.
        Returns False if nothing was freed.
        """
        has_freed = False
        if self.unmaps:
            has_freed = yield from self._trim_worthless()
        if not has_freed:
            has_freed = yield from self._cut_end(count)
        if self.unmaps and not has_freed:
            has_freed = yield from self._evict(count, with_own)
            yield from self._trim_worthless()
        yield from self.neighbours.measure()
        return has_freed

    def _evict(self, count: int, with_own: bool) -> Task[bool]:
        """Evict in the ledger, which leaves the blocks' slots worthless. False if nothing went."""
        ledger = self.ledger
        evicted = 0
        while evicted < count and self.exist:
            idle_rows = []
            before = evicted
            for _ in range(min(count - evicted, _ROWS_AT_ONCE)):
                # The empty slots that count as part of the tier for `priority_share`.
                free = 0
                if not with_own:  # Room that is made for the engine's shard is part of the tier.
                    free = evicted + ledger.disk.slots.size - ledger.disk.slots.used
                idle_row, idle_worth = ledger.idle.next_to_go(free)
                own_row, own_worth = ledger.disk.next_to_go(free)
                own_goes_first = own_row != 0 and own_worth < idle_worth
                if not idle_row or (own_goes_first and not with_own):
                    break
                if own_goes_first:
                    ledger.disk.evict(own_row)
                else:
                    idle_rows.append(idle_row)
                    ledger.idle.evict(idle_row)
                evicted += 1
            self.neighbours.mirrors.forget(np.array(idle_rows, np.int64), only_idle=True)
            if evicted == before:
                break
            yield Wait(seconds=0)
        return evicted > 0

    def _trim_worthless(self) -> Task[bool]:
        """Give back the slots that serve no block, and remove the shards that have none left."""
        mirrors = self.neighbours.mirrors
        has_freed = False
        for shard in list(self.neighbours.idle):
            mirror = mirrors.by_shard.get(shard)
            if not mirror:
                continue
            for slots in mirrors.worthless(mirror):
                for at in range(0, len(slots), _TRIMMED_AT_ONCE):
                    has_freed |= yield from self._trim(shard, slots[at : at + _TRIMMED_AT_ONCE])
                yield Wait(seconds=0)
            if not mirror.blocks:
                has_freed |= yield from self._remove(shard)
        return has_freed

    def _cut_end(self, count: int) -> Task[bool]:
        """Cut `count` slots off the end of an idle shard whose blocks cannot be evicted by worth.

        That is a shard which this engine does not read, or any shard if the filesystem cannot punch
        holes.
        """
        for shard in list(self.neighbours.idle):
            mirror = self.neighbours.mirrors.by_shard.get(shard)
            if not mirror:
                return (yield from self._on_every_rank(Views.cut, shard, count))
            if self.unmaps:
                continue
            if not mirror.blocks:
                return (yield from self._remove(shard))
            untrimmed = np.flatnonzero(~mirror.trimmed[1:]) + 1
            return (yield from self._trim(shard, untrimmed[-count:]))
        return False

    def _trim(self, shard: int, slots: Numbers) -> Task[bool]:
        mirror = self.neighbours.mirrors.by_shard.get(shard)
        if not mirror or shard not in self.neighbours.idle:
            return False
        slots = slots[slots < len(mirror.trimmed)]
        if not len(slots):
            return False
        self.neighbours.mirrors.clear_slots(mirror, slots)
        mirror.trimmed[slots] = True
        return (yield from self._on_every_rank(Views.trim, shard, slots.astype(np.int32).tobytes()))

    def _remove(self, shard: int) -> Task[bool]:
        if shard not in self.neighbours.idle:
            return False
        self.neighbours.leave_alone(shard)
        return (yield from self._on_every_rank(Views.remove, shard))

    def _on_every_rank(
        self,
        change: Callable[Concatenate[Views, int, Args], bool],
        shard: int,
        /,
        *args: Args.args,
        **keywords: Args.kwargs,
    ) -> Task[bool]:
        """Change an idle shard's files. False if it has a writer again, or after a fault."""
        # A writer takes the first rank's lock first, so that rank is the first to know of one.
        for ranks in (self.views.first, self.views.other_leaders):
            try:
                were_idle = yield from ranks.ask(change, shard, *args, **keywords)
            except RemoteError as error:
                self.neighbours.note_fault(error)
                were_idle = [False]
            if not all(were_idle):
                self.neighbours.leave_alone(shard)
                return False
        return True
