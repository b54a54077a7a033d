"""Bookkeeping that no step waits for, which a busy engine leaves to a task."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence

from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Condition, Task, Wait

BUSY_REQUESTS = 32  # In one step. With fewer, the engine's thread has time to spare.
_GATHER_SECONDS = 0.01
_TURN_SECONDS = 0.001
_MOST_WAITING = 512


class DeferredWork:
    """Changes to the ledger that wait their turn, in order. The manager's lock guards it.

    Each change names the device blocks that it is about. Before any of those is overwritten or
    loses its hash, the engine's thread makes all the waiting changes itself.
    """

    def __init__(self, tasks: TaskLoop) -> None:
        self.waiting: deque[Callable[[], None]] = deque()
        self._now = tasks.now
        self._added = Condition()
        self._blocks: set[int] = set()
        self._is_busy = False
        self._error: Exception | None = None
        tasks.keep_running(self._run)

    def note_step(self, requests: int) -> None:
        self._is_busy = requests >= BUSY_REQUESTS

    def add(self, change: Callable[[], None], blocks: Iterable[Collection[int]] = ()) -> None:
        """Make a change that concerns these device blocks, after all the changes that wait.

        It is put off only if the engine is busy and the queue has room.
        """
        self.waiting.append(change)
        if self._is_busy and len(self.waiting) < _MOST_WAITING:
            self._blocks.update(*blocks)
            self._added.notify()
        else:
            self.finish()

    def finish_for(self, *changing: Sequence[int]) -> None:
        """Make all waiting changes now, if any concerns these device blocks, which will change.

        This also raises any error that the background task has met.
        """
        if self._error:
            raise self._error
        if self._blocks and not all(map(self._blocks.isdisjoint, changing)):
            self.finish()

    def finish(self) -> None:
        while self.waiting:
            self.waiting.popleft()()
        self._blocks.clear()

    def discard(self) -> None:
        self.waiting.clear()

    def _run(self) -> Task[None]:
        while not self._error:
            if not self.waiting:
                yield self._added.wait()
                yield Wait(seconds=_GATHER_SECONDS)
            while self.waiting and not self._error:
                self._take_turn()
                if self.waiting:
                    yield Wait(seconds=0)
            self._blocks.clear()
            # A busy engine adds more during this pause, and so never has to wake the task.
            yield Wait(seconds=_GATHER_SECONDS)

    def _take_turn(self) -> None:
        until = self._now() + _TURN_SECONDS
        try:
            while self.waiting and self._now() <= until:
                self.waiting.popleft()()
        except Exception as error:  # The ledger may be half changed, so kvtier must turn off.
            self._error = error
