"""Brings a shard that was written under a larger `disk_size` within the present one."""

from typing import NamedTuple

from .._config.sizes import format_size
from .._ledger.ledger import Ledger
from .._ledger.states import STAMP_SHIFT, TICKS_PER_SECOND
from .._runtime.stats import log
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Task, Wait
from .allotment import Allotment
from .budget import SIDE_FILE_LINKS
from .clearing import Clearer
from .links import Links
from .ranks import Ranks
from .shard import Shard

_EVICTED_AT_ONCE = 64


class Shrinker(NamedTuple):
    """Evicts the least valuable blocks, and gives their space back. `Space` uses it."""

    ledger: Ledger
    tasks: TaskLoop
    shards: Ranks[Shard]
    links: Links
    allotment: Allotment
    clearer: Clearer
    slot_bytes: int

    def fit_restored(self) -> Task[None]:
        """Fit a shard that has just been read to the budget.

        `allotment.full` is the slots that `disk_size` pays for. `allotment.most` is those that are
        left after paying for a larger shard's index. A `top` is the highest number ever used.
        """
        allotment = self.allotment
        slots = self.ledger.disk.slots
        links = self.links.slots
        allotment.charge_for_entries(len(self.shards.leaders))
        self.ledger.disk.raised.set_full_size(allotment.most)
        yield from self.clearer.clear_slots(slots.retired[:])
        # The first release had no `worth`, `journal` or `policy`, and spent their bytes on links.
        # Its shards may keep those links, and one more on each drive for rounding.
        allowed_links = links.limit + allotment.full * SIDE_FILE_LINKS + allotment.drives
        has_long_chains = links.top > allowed_links
        if slots.top > allotment.full or has_long_chains:
            yield from self.shrink()
        if has_long_chains:
            yield from self._shorten_chains()

    def can_go_on(self) -> bool:
        """Whether there is a free slot to retire, or a block to evict that is not being loaded."""
        slots = self.ledger.disk.slots
        return slots.size > slots.used or self._has_victim()

    def shrink(self) -> Task[None]:
        """Evict until the slots and links are within their limits, or no block can be evicted.

        Free slots beyond the allotment are then retired, which gives their disk space back.
        """
        disk = self.ledger.disk
        states = self.ledger.states
        links = self.links.slots
        most = self.allotment.most
        count = 0
        last_use = 0.0
        priority = 0
        while disk.slots.used > most or links.used > links.limit:
            row, _ = disk.next_to_go()
            if not row:
                break
            # The time of a block's last use is in the high bits of its eviction key.
            last_use = max(last_use, (states.eviction_key[row] >> STAMP_SHIFT) / TICKS_PER_SECOND)
            priority = max(priority, states.priority(row))
            disk.evict(row)
            count += 1
            if count % _EVICTED_AT_ONCE == 0:
                yield Wait(seconds=0)
        retired = disk.slots.retire(max(disk.slots.size - most, 0))
        yield from self.clearer.clear_slots(retired)
        if count:
            log.warning(
                "kvtier: the shard was larger than disk_size, so its %d least valuable blocks (%s)"
                " went, and %d stay. None had a priority above %d or was used in the last %.0f s",
                count,
                format_size(count * self.slot_bytes),
                disk.slots.used,
                priority,
                max(self.tasks.now() - last_use, 0),
            )

    def _has_victim(self) -> bool:
        row, _ = self.ledger.disk.next_to_go()
        return row != 0

    def _shorten_chains(self) -> Task[None]:
        """Move the links in use to the start of the chain files, and cut the files' ends off."""
        links = self.links.slots
        while links.used > links.limit:
            yield from self.tasks.changed.until(
                lambda: links.used <= links.limit or self._has_victim()
            )
            yield from self.shrink()
        for moved in self.links.move_down():
            if moved:
                yield from self.shards.first.ask(Shard.write_links, moved)
        yield from self.shards.first.ask(Shard.cut_links)
