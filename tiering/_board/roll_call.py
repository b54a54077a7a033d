"""Waits until the engines that write to a place have confirmed a purge, and names the others.

A *member* is an engine that has a note on the place's board. A member has been *called* once a
roll call has begun to wait for it. Nothing is sent to a member: its note is only read.
"""

import contextlib
from collections.abc import Collection
from typing import NamedTuple

import msgspec

from .._runtime.receipts import Receipt
from .._runtime.retries import Backoff
from .._runtime.rpc import RemoteError
from .._runtime.runtime import Runtime
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Deadline, Task, Wait
from .board import Board
from .notes import Member, Purge, key_of_member, runtime_of_member

POLL_SECONDS = 3.0
"""An engine reads each of its boards this often."""
BEAT_SECONDS = 15.0
"""A member writes its note at least this often."""
SILENT_SECONDS = 40.0
"""A purge stops waiting for a member whose note has not changed for this long."""
DOWN_SECONDS = 300.0
"""A member whose note is older than this counts as down, and does not fail a purge."""
# A live member rewrites its note within this time of a new purge, since it polls the board.
_SIGN_OF_LIFE_SECONDS = 2 * POLL_SECONDS + 1
_FORGOTTEN_SECONDS = 86_400.0
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0


class _Awaited(NamedTuple):
    member: Member  # The member's note, as it was last read.
    changed_at: float  # When this content was first read, by the reader's own clock.
    has_changed: bool  # Whether the note has changed since the roll call first read it.


class RollCall:
    """One wait for the members of one board. Its tasks raise `RemoteError`."""

    def __init__(
        self, board: Board, purges: Collection[Purge], runtime: Runtime, tasks: TaskLoop
    ) -> None:
        """The purges must be on the board already."""
        self.board = board
        self.receipts: list[Receipt] = []
        self.confirmed: set[str] = set()  # The members that have answered, by `Runtime.name`.
        self._ids = {purge.id for purge in purges}
        self._runtime = runtime
        self._tasks = tasks
        self._called: set[str] = set()  # The names of notes.
        self._awaited: dict[str, _Awaited] = {}
        # A member that has read any of these versions of the board has heard of the purges.
        self._versions: set[bytes] = set()

    def run(self, deadline: Deadline) -> Task[bool]:
        """Wait for the members that have not been called before. False if there were none."""
        listed = yield from self.board.member_notes()
        own = self._runtime.name
        waiting = [note for note in listed if note not in self._called and not note.endswith(own)]
        self._called.update(waiting)
        has_members = bool(waiting)
        backoff = Backoff(_FIRST_PAUSE, _LONGEST_PAUSE)
        while waiting:
            self._versions.add((yield from self.board.version()))
            looks = (self._look_at(note, deadline) for note in waiting)
            are_settled = yield from self._tasks.gather(looks)
            waiting = [note for note, is_it in zip(waiting, are_settled, strict=True) if not is_it]
            if waiting:
                # The notes are polled, because a member cannot tell this process.
                yield Wait(seconds=min(backoff.take(), deadline.seconds_left))
        return has_members

    def _look_at(self, note: str, deadline: Deadline) -> Task[bool]:
        """Read a member's note. False if the member is still to be waited for."""
        try:
            member = yield from read_unless_gone(self.board, note, self._runtime)
        except msgspec.DecodeError:
            self._name(f"the engine {note}", "its note on the board cannot be read")
            # If the engine is alive, it writes the note again.
            yield from self.board.remove_member(note)
            return True
        if member is None:
            return True
        has_key = key_of_member(note) in {key.name for key in self.board.keys}
        if has_key and self._has_confirmed(member):
            self.confirmed.add(runtime_of_member(note))
            for purge_id in sorted(self._ids & member.receipts.keys()):
                self.receipts += member.receipts[purge_id]
            return True
        awaited = self._watch(note, member)
        now = self._tasks.now()
        age = now - member.beat
        if age > DOWN_SECONDS and not awaited.has_changed:
            # An old note alone proves nothing, as the member's clock may be behind.
            if now > awaited.changed_at + _SIGN_OF_LIFE_SECONDS:
                advice = f"it has been silent for {age / 60:.0f} minutes, and obeys when it is back"
                self.receipts.append(Receipt(member.name, 0, "block", None, advice=advice))
                return True
        elif not has_key:
            problem = "it has another key, or none: give `kvtier purge` the URL and each --key-file"
            self._name(member.name, problem, is_permanent=True)
            return True
        return self._give_up_on(awaited, deadline)

    def _watch(self, note: str, member: Member) -> _Awaited:
        last = self._awaited.get(note)
        if last is None or last.member != member:
            self._awaited[note] = _Awaited(member, self._tasks.now(), has_changed=last is not None)
        return self._awaited[note]

    def _has_confirmed(self, member: Member) -> bool:
        """Whether the member has answered for all of the purges.

        A member that had nothing to do, such as one that has just started, gives no receipts. It
        has confirmed if it has read the board since the purges were posted, and does not list them
        as pending.
        """
        without_receipts = self._ids - member.receipts.keys()
        if not without_receipts:
            return True
        return member.heard in self._versions and without_receipts.isdisjoint(member.pending)

    def _give_up_on(self, awaited: _Awaited, deadline: Deadline) -> bool:
        """Report a member as failed if it has fallen silent or the time is up. True if so."""
        member = awaited.member
        if self._tasks.now() > awaited.changed_at + SILENT_SECONDS:
            self._name(
                member.name,
                "it has not confirmed, and gives no sign of life. If it has been killed, it counts"
                f" as down after {DOWN_SECONDS / 60:.0f} minutes of silence",
            )
            return True
        if deadline.has_passed:
            self._name(member.name, "it has not confirmed in time")
        return deadline.has_passed

    def _name(self, engine: str, problem: str, is_permanent: bool = False) -> None:
        self.receipts.append(Receipt(engine, 0, "block", problem, is_permanent))


def read_unless_gone(board: Board, note: str, runtime: Runtime) -> Task[Member | None]:
    """Read a member's note. None if the member has left, has ended or has been silent for a day.

    In the last two cases, the note is also removed from the board.
    """
    member = yield from board.read_member(note)
    if member is None:
        return None
    is_forgotten = runtime.now() > member.beat + _FORGOTTEN_SECONDS
    if not is_forgotten and not runtime.has_ended(member.machine, runtime_of_member(note)):
        return member
    with contextlib.suppress(RemoteError):
        yield from board.remove_member(note)
    return None
