"""An engine's presence on one board: it reads the news there, and shows that it is alive."""

import contextlib
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import msgspec

from .._runtime.receipts import Receipt, need_retry
from .._runtime.rpc import RemoteError
from .._runtime.runtime import Runtime
from .._runtime.stats import Stats
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Condition, Deadline, Semaphore, Task, Wait
from .board import Board
from .notes import AgeLimit, Member, Purge
from .roll_call import BEAT_SECONDS, DOWN_SECONDS, POLL_SECONDS, read_unless_gone

_RECEIPTS_KEPT = 64


class Follower:
    """Follows one board for an engine. The manager's lock guards it."""

    def __init__(
        self, board: Board, name: str, runtime: Runtime, tasks: TaskLoop, stats: Stats
    ) -> None:
        """`name` is the engine's, for people."""
        self.board = board
        self.purges: dict[str, Purge] = {}  # All that the board has, by id.
        self.done: set[str] | None = None  # The ids of those that were done at the first look.
        self.limits: list[AgeLimit] = []
        self.has_begun: Future[None] = Future()  # The first look has ended, well or not.
        self._name = name
        self._runtime = runtime
        self._tasks = tasks
        self._stats = stats
        self._version: bytes | None = None
        self._listed_at = 0.0
        self._looking = Semaphore()
        self._pending: set[str] = set()
        self._receipts: dict[str, list[Receipt]] = {}
        self._changed = Condition()
        self._is_stale = False  # Whether the engine's note lacks something.
        self._has_left = False
        self._noted_at = -math.inf  # When the engine last wrote its note.
        self._back_at = -math.inf  # When it last wrote its note after it had counted as down.
        self._writing = Semaphore()

    def start(self, on_news: Callable[["Follower", list[Purge], bool], None]) -> None:
        """`on_news` gets the purges that a look has found, and whether that look was the first."""
        self._on_news = on_news
        self._tasks.keep_running(self._follow)

    def look(self) -> Task[None]:
        """Read what is new on the board. Raises `RemoteError`."""
        yield from self._looking.acquire()
        try:
            yield from self._look()
        finally:
            self._looking.release()

    def may_have_been_left_out(self, purge: Purge) -> bool:
        """Whether this engine has counted as down at any time since the purge was given.

        If so, the purge's leader may have gone on without waiting for this engine.
        """
        return self.board.may_write and (self._counts_as_down or purge.at <= self._back_at)

    def expect(self, purges: Sequence[Purge]) -> None:
        """List these purges as pending when the engine next writes its note."""
        self._pending.update(purge.id for purge in purges)

    def confirm(self, purges: Sequence[Purge], receipts: list[Receipt], is_over: bool) -> None:
        """Put these receipts in the engine's note, as its answer to each of the purges.

        Without `is_over`, the purges also stay listed as pending, since they will be tried again.
        """
        if is_over:
            self._pending.difference_update(purge.id for purge in purges)
        for purge in purges[-_RECEIPTS_KEPT:]:
            self._receipts[purge.id] = receipts
        self._receipts = dict(list(self._receipts.items())[-_RECEIPTS_KEPT:])
        self._note_change()

    def withdraw(self, purges: Sequence[Purge]) -> None:
        """Stop showing these purges as failed, since a later one has done their work."""
        for purge in purges:
            self._pending.discard(purge.id)
            if need_retry(self._receipts.get(purge.id, ())):
                del self._receipts[purge.id]
            self._note_change()

    def leave(self, deadline: Deadline) -> Task[None]:
        """Take the engine's note off the board, so that no purge waits for it."""
        self._has_left = True
        self._changed.notify()
        if self.board.may_write and (yield from self._writing.acquire(deadline)):
            self._writing.release()
            with contextlib.suppress(RemoteError):
                yield from self.board.remove_member(self._note)

    @property
    def _note(self) -> str:
        return f"{self.board.keys[0].name}-{self._runtime.name}"

    @property
    def _counts_as_down(self) -> bool:
        return self._tasks.now() > self._noted_at + DOWN_SECONDS

    def _note_change(self) -> None:
        self._is_stale = True
        self._changed.notify()

    def _follow(self) -> Task[None]:
        if self.board.may_write and not self.has_begun.done():
            # The engine writes its note before it first looks. So either that look finds a purge,
            # or the purge's leader finds the note and waits for this engine.
            yield from self._write_note()
            self._tasks.keep_running(self._keep_note)
            self._tasks.start(self._remove_dead_members())
        while True:
            next_look = self._tasks.deadline(POLL_SECONDS)
            try:
                yield from self.look()
            except RemoteError as error:
                self._fault("read", error)
            if not self.has_begun.done():
                self.has_begun.set_result(None)
            # The board is polled, because whoever writes to it cannot tell this process.
            yield Wait(seconds=next_look.seconds_left)

    def _look(self) -> Task[None]:
        board = self.board
        began = self._tasks.now()
        version = yield from board.version()
        if version == self._version:
            self._listed_at = began
            return
        listed = yield from board.purges(self._listed_at)
        self.limits = yield from board.limits()
        is_first = self.done is None
        if is_first:
            not_done = yield from board.not_done(listed.values())
            self.done = listed.keys() - {purge.id for purge in not_done}
        new = [purge for purge in listed.values() if purge.id not in self.purges]
        self.purges |= listed
        self._version = version
        self._listed_at = began
        self._on_news(self, new, is_first)
        self._note_change()

    def _keep_note(self) -> Task[None]:
        pause = BEAT_SECONDS
        while not self._has_left:
            due = self._tasks.deadline(pause)
            yield from self._changed.until(lambda: self._is_stale or self._has_left, due)
            is_written = yield from self._write_note()
            pause = BEAT_SECONDS if is_written else POLL_SECONDS

    def _write_note(self) -> Task[bool]:
        yield from self._writing.acquire()
        try:
            if not self._has_left:
                self._is_stale = False
                member = self._as_member()
                yield from self.board.write_member(self._note, member)
                if self._counts_as_down:
                    self._back_at = self._tasks.now()
                self._noted_at = member.beat
        except RemoteError as error:
            self._fault("written", error)
            return False
        finally:
            self._writing.release()
        return True

    def _as_member(self) -> Member:
        return Member(
            name=self._name,
            machine=self._runtime.machine,
            beat=self._tasks.now(),
            heard=self._version,
            pending=sorted(self._pending),
            receipts=self._receipts,
        )

    def _remove_dead_members(self) -> Task[None]:
        """Without this, the notes of killed engines would pile up until the next purge."""
        with contextlib.suppress(RemoteError):
            for note in (yield from self.board.member_notes()):
                if note != self._note:
                    with contextlib.suppress(msgspec.DecodeError):
                        yield from read_unless_gone(self.board, note, self._runtime)

    def _fault(self, verb: str, error: RemoteError) -> None:
        if error.kind != "missing":  # A pool has no board until the engine has joined Ray.
            self._stats.fault("board", f"the board of {self.board.name} cannot be {verb}: {error}")
