"""How many slots a shard has. It grows in its budget, which idle shards count against too."""

import math
from array import array
from concurrent.futures import Future

from .._config.sizes import format_size
from .._ledger.changes import priority_in
from .._ledger.states import PRIORITY_MASK, STAMP_SHIFT, TICKS_PER_SECOND
from .._runtime.rpc import RemoteError
from .._runtime.stats import log
from .._runtime.tasks import ask
from .._runtime.waiting import Condition, Task, Wait
from .._scheduler.tier import TierParts
from .budget import NOTES_LINKS, DiskBudget
from .format import ENTRY_BYTES
from .idle import IdleShards
from .links import Links
from .neighbours import SURVEY_SECONDS, Neighbours
from .readback import SCAN_SECONDS, call
from .records import WORTH
from .upkeep import Upkeep

UNBOUNDED = (1 << 31) - 2
# Until it tries again to grow.
FULL_SECONDS = 5.0
_CROWDED_SECONDS = 1.0
_LOOK_SECONDS = 3.0  # Between looks at other fingerprints' shards.
_GROWTH_BYTES = 256 << 20
_ROWS_AT_ONCE = 64
_CLEARED_AT_ONCE = 1 << 16


class Space:
    """`DiskLifecycle` owns it, in the scheduler's process. Only `run` retires or revives slots."""

    def __init__(
        self,
        core: TierParts,
        drives: int,
        budget: DiskBudget,
        unmaps: bool,
        links: Links,
        neighbours: Neighbours,
        upkeep: Upkeep,
        changed: Condition,
    ) -> None:
        self.unmaps = unmaps
        self.is_open = False  # Whether the engine has a shard, and has read it.
        self.writing = 0  # Blocks that have a slot, and whose write is not over.
        self.revivals = 0  # How often it got its first slots after it had refused blocks.
        self._core = core
        self._budget = budget
        self._upkeep = upkeep
        self._changed = changed
        self._neighbours = neighbours
        self._idle = IdleShards(core, neighbours, unmaps)
        self._slots = core.ledger.disk.slots
        self._drives = drives
        self._links = links
        self._most = budget.slots * self._drives
        self._work = Condition()
        self._wants_more = False
        self._fixed_until = self._full_until = self._refuses_until = 0.0
        self._scrubs: list[Future[None]] = []  # The first may be under way, and one may be next.

    @property
    def takes_writes(self) -> bool:
        return self.is_open and self._core.tasks.now() >= self._refuses_until

    @property
    def is_short(self) -> bool:
        """Whether the drive has had no room for the last attempt to grow or to write."""
        return not self.is_open or self._core.tasks.now() < self._full_until

    def room(self) -> int:
        """The blocks that can be written now. None is evicted while the files can still grow."""
        if self._scrubs:
            return 0
        if self._slots.size >= self._most or self._core.tasks.now() < self._fixed_until:
            return UNBOUNDED
        if (free := self._slots.size - self._slots.used) <= self._step // 2:
            self._wants_more = True
            self._work.notify()
        return free

    def note_full(self, problem: str, in_write: bool = False) -> None:
        self._fixed_until = self._full_until = self._core.tasks.now() + FULL_SECONDS
        self._refuses_until = self._fixed_until if in_write else self._refuses_until
        message = f"the disk tier stays at {self._slots.size} blocks for now: {problem}"
        self._core.stats.fault("disk_full", message)

    def scrub(self) -> Future[None]:
        """Done when no free slot or link holds anything, even after a loss of power."""
        self._scrubs += [Future()] * (len(self._scrubs) < 2)  # One under way can be past its slots.
        self._work.notify()
        return self._scrubs[-1]

    def open(self) -> Task[None]:
        """The shard has been read. Bring it within its budget."""
        budget = self._budget
        links = self._links.slots
        full = budget.slots * self._drives
        ranks = len(self._core.workers.leaders)
        # The entries of a larger shard's slots stay where they are.
        entries = max(self._slots.top - full, 0) * (ranks * ENTRY_BYTES + WORTH.itemsize)
        self._most = max(full - math.ceil(entries / budget.slot_cost), 0)
        self._core.ledger.disk.raised.full_size = self._most
        yield from self._discard(self._slots.retired[:])
        has_long_chains = links.top > links.limit + full * NOTES_LINKS + self._drives
        if self._slots.top > full or has_long_chains:
            yield from self._shrink()
        while has_long_chains and links.used > links.limit:  # The rest is being loaded.
            yield Wait(seconds=_CROWDED_SECONDS)
            yield from self._shrink()
        if has_long_chains:
            first = self._core.workers.leaders[:1]
            for entries_moved in self._links.move_down():
                yield from call(first if entries_moved else (), "write_links", entries_moved)
            yield from ask(first, "cut_links", seconds=SCAN_SECONDS)
        self._wants_more = self._slots.size == self._slots.used
        self._upkeep.spare = self._own_spare()
        self.is_open = True

    def run(self) -> Task[None]:
        next_look = 0.0
        while True:
            if self._scrubs:
                yield from self._clear_freed()
            elif self._slots.size > self._most:
                yield from self._shrink()
                yield Wait(seconds=_CROWDED_SECONDS)  # The rest is being loaded.
            elif self._wants_more and self._slots.size < self._most:
                yield from self._grow()
            else:
                yield from self._share_budget(0, with_own=True)
                if (now := self._core.tasks.now()) >= next_look:
                    leaders = self._core.workers.leaders
                    next_look = now + _LOOK_SECONDS
                    yield from call(leaders, "make_room", self._left_for_others(0), now)
                if not self._scrubs and not (self._wants_more and self._slots.size < self._most):
                    yield self._work.wait(SURVEY_SECONDS)
            self._upkeep.spare = self._own_spare()

    @property
    def _step(self) -> int:
        step = min(_GROWTH_BYTES // self._core.workers.slot_bytes, self._budget.slots // 8)
        return max(step, 2) * self._drives

    def _own_spare(self) -> int:
        unused = self._budget.slots * self._drives - self._most
        return self._budget.left_over((self._slots.size + unused) / self._drives) * self._drives

    def _spare_slots(self) -> int:
        """What the live writers' budgets have left, once the idle shards are counted."""
        spare = self._own_spare() + self._neighbours.spare - sum(self._neighbours.idle.values())
        return spare // self._budget.slot_cost

    def _left_for_others(self, growth: int) -> int:
        """The bytes on each drive that other fingerprints' idle shards may keep."""
        cost = self._budget.slot_cost
        spare = min(self._own_spare() // cost, self._spare_slots()) - growth
        return max(spare, 0) * cost // self._drives

    def _grow(self) -> Task[None]:
        count = min(self._step, self._most - self._slots.size)
        yield from self._share_budget(count, with_own=False)
        if self._neighbours.idle:
            count = min(count, self._spare_slots())
        if count <= 0:
            self._fixed_until = self._core.tasks.now() + _CROWDED_SECONDS
        while count > 0 and (problem := (yield from self._allocate(count))):
            if not (yield from self._idle.free(count, with_own=False)):
                self.note_full(problem)
                break
        self._wants_more = False
        self._changed.notify()

    def _allocate(self, count: int) -> Task[str | None]:
        """Gives the problem if the drive is full."""
        core = self._core
        slots = self._slots.to_revive(count)
        try:
            terms = slots.tobytes(), self._left_for_others(count), core.tasks.now()
            yield from call(core.workers.leaders, "grow", *terms)
        except RemoteError as error:
            if error.kind != "full":
                raise
            yield from self._discard(slots if self.unmaps else array("i"))
            return str(error)
        self.revivals += bool(self._fixed_until and not self._slots.size)
        self._slots.revive(count)
        self._fixed_until = self._full_until = 0.0
        return None

    def _share_budget(self, wanted: int, with_own: bool) -> Task[None]:
        """Evict until `wanted` more slots would fit. Other engines may be doing the same, so it
        goes in steps, and measures again after each."""
        while self._neighbours.idle and (lack := wanted - self._spare_slots()) > 0:
            count = min(lack, 8 * self._step)
            slots = self._slots
            has_free = with_own and self.unmaps and slots.size > slots.used
            if not has_free and not (yield from self._idle.free(count, with_own)):
                return
            if with_own and self.unmaps:
                yield from self._discard(slots.retire(count))
            if self._scrubs:
                return

    def _shrink(self) -> Task[None]:
        core = self._core
        disk = self._core.ledger.disk
        count = 0
        latest = 0
        priority = 0
        links = self._links.slots
        while self._slots.used > self._most or links.used > links.limit:
            if not (row := disk.next_to_go()[0]):
                break
            key = core.ledger.states.eviction_key[row]
            latest = max(latest, key)
            priority = max(priority, priority_in(key & PRIORITY_MASK))
            count += disk.evict(row)
            if not count % _ROWS_AT_ONCE:
                yield Wait(seconds=0)
        yield from self._discard(self._slots.retire(max(self._slots.size - self._most, 0)))
        if count:
            log.warning(
                "kvtier: the shard was larger than disk_size, so its %d least valuable blocks (%s)"
                " went, and %d stay. None had a priority above %d or was used in the last %.0f s",
                count,
                format_size(count * core.workers.slot_bytes),
                self._slots.used,
                priority,
                max(core.tasks.now() - (latest >> STAMP_SHIFT) / TICKS_PER_SECOND, 0),
            )

    def _clear_freed(self) -> Task[None]:
        links = self._links.slots
        while self.writing:  # Until a write lands, its slots and links hold older bytes.
            yield Wait(seconds=0.005)
        while slots := self._slots.take_dirty(_CLEARED_AT_ONCE):
            self._slots.retired += slots
            yield from self._discard(slots)
        while freed := links.take_dirty(_CLEARED_AT_ONCE):
            yield from self._discard(array("i"), freed)
            links.give_clean(freed)
        yield from ask(self._core.workers.leaders, "sync", seconds=SCAN_SECONDS)
        self._scrubs.pop(0).set_result(None)
        self._changed.notify()

    def _discard(self, slots: "array[int]", links: "array[int] | None" = None) -> Task[None]:
        if slots or links:
            numbers = slots.tobytes(), links.tobytes() if links else b""
            yield from ask(self._core.workers.leaders, "discard", *numbers, seconds=SCAN_SECONDS)
            self._upkeep.note(slots, links or ())
