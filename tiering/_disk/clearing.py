"""Clears the slots and links of the engine's own shard that no block has any more."""

from array import array
from collections import deque
from concurrent.futures import Future

from .._ledger.slots import Slots
from .._runtime.typed_calls import Stub
from .._runtime.waiting import Condition, Task
from .shard import Shard
from .side_files import JournalWriter

_CLEARED_AT_ONCE = 1 << 16
# A scrub that is under way may be past a slot that was freed just now. One more after it will do.
_MOST_SCRUBS = 2


class Clearer:
    """Has the workers unmap or overwrite free slots and links, and keeps the queue of scrubs.

    A *scrub* clears every free slot and link, and syncs the files. `Space.run` carries them out.
    """

    def __init__(
        self, slots: Slots, link_slots: Slots, leaders: Stub[Shard], journal: JournalWriter
    ) -> None:
        self._slots = slots
        self._link_slots = link_slots
        self._leaders = leaders
        self._journal = journal
        self._scrubs: deque[Future[None]] = deque()
        self._writing = 0
        self._writes_ended = Condition()

    @property
    def has_scrubs(self) -> bool:
        return bool(self._scrubs)

    def begin_writes(self, blocks: int) -> None:
        """Hold scrubs back until `end_writes` has been called for these blocks.

        A slot or link that is taken for a write is not free, so a scrub would skip it. But it holds
        an earlier block's bytes until the write has landed.
        """
        self._writing += blocks

    def end_writes(self, blocks: int) -> None:
        self._writing -= blocks
        self._writes_ended.notify()

    def queue_scrub(self) -> Future[None]:
        """A future for the end of a scrub that has not begun yet."""
        if len(self._scrubs) < _MOST_SCRUBS:
            self._scrubs.append(Future())
        return self._scrubs[-1]

    def scrub(self) -> Task[None]:
        """Carry out the first queued scrub.

        The slots that it clears are *retired*: not used again until they get disk space anew.
        """
        yield from self._writes_ended.until(lambda: not self._writing)
        while slots := self._slots.take_dirty(_CLEARED_AT_ONCE):
            self._slots.retire_taken(slots)
            yield from self.clear_slots(slots)
        while links := self._link_slots.take_dirty(_CLEARED_AT_ONCE):
            yield from self._leaders.ask(Shard.discard, b"", links.tobytes())
            self._journal.note_changed((), links)
            self._link_slots.give_clean(links)
        yield from self._leaders.ask(Shard.sync)
        self._scrubs.popleft().set_result(None)

    def clear_slots(self, slots: "array[int]") -> Task[None]:
        if slots:
            yield from self._leaders.ask(Shard.discard, slots.tobytes(), b"")
            self._journal.note_changed(slots)
