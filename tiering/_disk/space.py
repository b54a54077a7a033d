"""Grows the engine's shard as blocks come, and shrinks it when the budget is needed elsewhere.

The *budget* is `disk_size`. To *retire* a slot is to give up its disk space, and to *revive* it is
to allocate that space again. A *scrub* clears the bytes of all free slots and links.
"""

from concurrent.futures import Future

from .._ledger.slots import Slots
from .._runtime.rpc import RemoteError
from .._runtime.tasks import TaskLoop
from .._runtime.typed_calls import Stub
from .._runtime.waiting import Condition, Task
from .allotment import Allotment, Lack, Shortage
from .clearing import Clearer
from .idle import IdleShards
from .neighbours import SURVEY_SECONDS
from .shard import Shard
from .shrinking import Shrinker
from .side_files import JournalWriter

UNBOUNDED = (1 << 31) - 2
# Nothing tells when another fingerprint's engine has left, so its shards are looked at this often.
_LOOK_SECONDS = 3.0
_STEPS_FREED_AT_ONCE = 8


class Space:
    """The size of the engine's own shard, in the scheduler's process.

    Once the shard is open, only the task `run` retires or revives its slots.
    """

    def __init__(
        self,
        slots: Slots,
        tasks: TaskLoop,
        leaders: Stub[Shard],
        allotment: Allotment,
        shortage: Shortage,
        clearer: Clearer,
        shrinker: Shrinker,
        idle: IdleShards,
        journal: JournalWriter,
        changed: Condition,
    ) -> None:
        """`changed` is notified when the shard may have more room, and when a scrub has ended."""
        self.is_open = False  # Whether the engine has a shard, and has read it.
        self.revivals = 0  # How often the shard got its first slots after it had refused blocks.
        self.shortage = shortage
        self.clearer = clearer
        self._slots = slots
        self._tasks = tasks
        self._leaders = leaders
        self._allotment = allotment
        self._shrinker = shrinker
        self._idle = idle
        self._journal = journal
        self._changed = changed
        self._work = Condition()
        self._wants_more = False

    @property
    def takes_writes(self) -> bool:
        return self.is_open and self.shortage.present < Lack.WRITES_FAIL

    @property
    def is_short(self) -> bool:
        """Whether the drive has had no room for the last attempt to open, grow or write."""
        return not self.is_open or self.shortage.present >= Lack.FULL

    def room(self) -> int:
        """How many blocks the shard can be offered now.

        While the shard can still grow, that is only its free slots, so that no write evicts a
        block. If few are left, this call also asks `run` to grow it. Once it cannot grow, any
        number may be offered, since writes then evict.
        """
        if self.clearer.has_scrubs:
            return 0
        if self._slots.size >= self._allotment.most or self.shortage.present >= Lack.CROWDED:
            return UNBOUNDED
        free = self._slots.size - self._slots.used
        if free <= self._allotment.step // 2:
            self._wants_more = True
            self._work.notify()
        return free

    def scrub(self) -> Future[None]:
        """A future for when no free slot or link holds anything, even after a loss of power."""
        scrubbed = self.clearer.queue_scrub()
        self._work.notify()
        return scrubbed

    def open(self) -> Task[None]:
        """Bring a shard that has just been read within its budget, and let it take writes."""
        yield from self._shrinker.fit_restored()
        self._wants_more = self._slots.size == self._slots.used
        self._journal.note_spare(self._allotment.own_spare_bytes())
        self.is_open = True

    def close(self) -> None:
        self.is_open = False

    def run(self) -> Task[None]:
        """Scrub, shrink or grow the shard as needed. Otherwise keep idle shards within budget."""
        next_look = 0.0
        while True:
            if self.clearer.has_scrubs:
                yield from self.clearer.scrub()
                self._changed.notify()
            elif self._is_too_large():
                yield from self._shrinker.shrink()
                yield from self._tasks.changed.until(self._can_shrink_or_stop)
            elif self._should_grow():
                yield from self._grow()
            else:
                yield from self._free_budget(0, with_own=True)
                now = self._tasks.now()
                if now >= next_look:
                    next_look = now + _LOOK_SECONDS
                    allowed = self._allotment.left_for_others(0)
                    yield from self._leaders.ask(Shard.make_room, allowed, now)
                if not self.clearer.has_scrubs and not self._should_grow():
                    # Other engines take budget without a word, which only the next survey shows.
                    yield self._work.wait(SURVEY_SECONDS)
            self._journal.note_spare(self._allotment.own_spare_bytes())

    def _is_too_large(self) -> bool:
        return self._slots.size > self._allotment.most

    def _should_grow(self) -> bool:
        return self._wants_more and self._slots.size < self._allotment.most

    def _can_shrink_or_stop(self) -> bool:
        return not self._is_too_large() or self.clearer.has_scrubs or self._shrinker.can_go_on()

    def _grow(self) -> Task[None]:
        """Add a step of slots, at the cost of idle shards' blocks that are worth less."""
        allotment = self._allotment
        count = min(allotment.step, allotment.most - self._slots.size)
        yield from self._free_budget(count, with_own=False)
        if self._idle.exist:
            count = min(count, allotment.spare_slots())
        if count > 0:
            yield from self._add_slots(count)
        else:
            self.shortage.note_crowded()
        self._wants_more = False
        self._changed.notify()

    def _add_slots(self, count: int) -> Task[None]:
        """Add slots that the budget allows. On a full drive, idle shards make way for them."""
        while True:
            problem = yield from self._allocate(count)
            if problem is None:
                return
            has_freed = yield from self._idle.free(count, with_own=False)
            if not has_freed:
                self.shortage.note_full(problem)
                return

    def _allocate(self, count: int) -> Task[str | None]:
        """Have the workers take the space for more slots. Gives the error if a drive is full."""
        slots = self._slots.to_revive(count)
        allowed = self._allotment.left_for_others(count)
        try:
            yield from self._leaders.ask(Shard.grow, slots.tobytes(), allowed, self._tasks.now())
        except RemoteError as error:
            if error.kind != "full":
                raise
            if self._idle.unmaps:  # Some ranks or drives may have got their part.
                yield from self.clearer.clear_slots(slots)
            return str(error)
        if self.shortage.last is not Lack.NONE and not self._slots.size:
            self.revivals += 1
        self._slots.revive(count)
        self.shortage.note_growth()
        return None

    def _free_budget(self, wanted: int, with_own: bool) -> Task[None]:
        """Evict from idle shards until the budget has room for `wanted` more slots.

        With `with_own`, this shard gives up slots too. Other engines may be doing the same, so it
        goes in steps, and measures again after each.
        """
        slots = self._slots
        retires = with_own and self._idle.unmaps
        while self._idle.exist:
            missing = wanted - self._allotment.spare_slots()
            if missing <= 0:
                return
            count = min(missing, _STEPS_FREED_AT_ONCE * self._allotment.step)
            can_retire_free_slots = retires and slots.size > slots.used
            if not can_retire_free_slots:
                has_freed = yield from self._idle.free(count, with_own)
                if not has_freed:
                    return
            if retires:
                yield from self.clearer.clear_slots(slots.retire(count))
            if self.clearer.has_scrubs:
                return
