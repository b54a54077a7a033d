"""How many slots the engine's shard may have, by its budget and by what the drive can give.

The *budget* is `disk_size`, divided into slots (`budget.py`).
"""

import math
from enum import IntEnum

from .._ledger.slots import Slots
from .._runtime.stats import Stats
from .._runtime.tasks import TaskLoop
from .budget import DiskBudget
from .format import ENTRY_BYTES
from .neighbours import Neighbours
from .records import WORTH

# Nothing in this process tells when another has freed space, so a shortage ends by the clock.
FULL_SECONDS = 5.0
_CROWDED_SECONDS = 1.0
_GROWTH_BYTES = 256 << 20
_LEAST_STEPS = 8  # A small shard too grows in several steps.
_LEAST_STEP_SLOTS = 2


class Allotment:
    """Works out how much of the budget is left. This fingerprint's idle shards count against it."""

    def __init__(
        self, budget: DiskBudget, drives: int, slot_bytes: int, slots: Slots, neighbours: Neighbours
    ) -> None:
        self.budget = budget
        self.drives = drives
        self.most = self.full  # The slots that this shard may have. See `charge_for_entries`.
        step = min(_GROWTH_BYTES // slot_bytes, budget.slots // _LEAST_STEPS)
        self.step = max(step, _LEAST_STEP_SLOTS) * drives  # The slots that it grows by at once.
        self._slots = slots
        self._neighbours = neighbours

    @property
    def full(self) -> int:
        """The slots that the budget pays for."""
        return self.budget.slots * self.drives

    def charge_for_entries(self, ranks: int) -> None:
        """Lower `most` to pay for the index entries of a shard that once had more slots.

        The index and `worth` files keep an entry for every slot that the shard has ever had.
        """
        beyond = max(self._slots.top - self.full, 0)
        entry_bytes = beyond * (ranks * ENTRY_BYTES + WORTH.itemsize)
        self.most = max(self.full - math.ceil(entry_bytes / self.budget.slot_cost), 0)

    def own_spare_bytes(self) -> int:
        """The bytes of the budget that the engine's own shard does not use."""
        charged = self._slots.size + self.full - self.most
        return self.budget.left_over(charged / self.drives) * self.drives

    def spare_slots(self) -> int:
        """How many more slots the budgets of all of this fingerprint's running writers can pay for.

        The idle shards are paid for first, so the result is negative if they take too much.
        """
        neighbours = self._neighbours
        spare = self.own_spare_bytes() + neighbours.spare - sum(neighbours.idle.values())
        return spare // self.budget.slot_cost

    def left_for_others(self, growth: int) -> int:
        """The bytes on each drive that other fingerprints may keep, after `growth` more slots."""
        cost = self.budget.slot_cost
        spare = min(self.own_spare_bytes() // cost, self.spare_slots()) - growth
        return max(spare, 0) * cost // self.drives


class Lack(IntEnum):
    """Why the shard cannot grow, from mild to grave. Each has the effects of those before it."""

    NONE = 0
    CROWDED = 1  # Idle shards have the rest of the budget, so the shard evicts its own blocks.
    FULL = 2  # The drive has no room, so a drain that has lost blocks fails.
    WRITES_FAIL = 3  # The drive has none even in the shard's own slots, so writes are refused.


class Shortage:
    """The shard's last lack of room, and until when that holds."""

    def __init__(self, slots: Slots, tasks: TaskLoop, stats: Stats) -> None:
        # The latest lack, which is remembered past `_until`, until the shard has grown again.
        self.last = Lack.NONE
        self._until = 0.0
        self._slots = slots
        self._now = tasks.now
        self._stats = stats

    @property
    def present(self) -> Lack:
        return self.last if self._now() < self._until else Lack.NONE

    def note_crowded(self) -> None:
        self._begin(Lack.CROWDED, _CROWDED_SECONDS)

    def note_full(self, problem: str, in_write: bool = False) -> None:
        self._begin(Lack.WRITES_FAIL if in_write else Lack.FULL, FULL_SECONDS)
        message = f"the disk tier stays at {self._slots.size} blocks for now: {problem}"
        self._stats.fault("disk_full", message)

    def note_growth(self) -> None:
        """End the shortage, unless writes fail. Growth is no proof that they would work."""
        if self.present is not Lack.WRITES_FAIL:
            self.last = Lack.NONE

    def _begin(self, lack: Lack, seconds: float) -> None:
        if lack >= self.present:
            self.last = lack
            self._until = self._now() + seconds
