"""`Board`: reads and writes the notes of one place, for the tasks of an engine or a command."""

import secrets
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

import msgspec

from .._ledger.origins import Erasure
from .._runtime.receipts import Receipt
from .._runtime.rpc import Connection, RemoteError
from .._runtime.typed_calls import Stub
from .._runtime.waiting import Deadline, Task
from . import notes
from .notes import AgeLimit, BoardKey, Member, Purge
from .place import PlaceCalls

# The names of purges sort by when they were posted. A listing of the new ones starts this much
# earlier than asked, since the poster's clock may be behind.
_CLOCK_ERROR_SECONDS = 86_400
_VERSION_BYTES = 8


class Sweeper(Protocol):
    """Keeps the limits on age in a place that is too large for each engine to go through.

    One engine at a time sweeps it for all the others. The manager's lock guards it.
    """

    takeover_seconds: float  # How long the others may take to notice that this engine has died.

    def is_left_to_another(self) -> bool:
        """Whether this engine need not sweep, although the place has a limit on age."""

    def listen(self, listener: Callable[[], None]) -> None:
        """Call the listener whenever the answer of `is_left_to_another` may have changed."""

    def erased_before(self, fingerprint: str) -> float:
        """The time before which some engine's sweep has left no chain of the fingerprint."""

    def sweep(self, erasure: Erasure, deadline: Deadline) -> Task[list[Receipt]]: ...


class Board(NamedTuple):
    """A place and its board. Its tasks raise `RemoteError`, unless they give receipts."""

    name: str  # The place as it is shown to people, such as its URL.
    connection: Connection  # `place.connect` gives one, or it leads to a `place.serve`.
    keys: Sequence[BoardKey] = (BoardKey(),)  # An engine has just one.
    may_write: bool = True
    # Whether the place has blocks while no engine runs. A pool has none.
    keeps_blocks: bool = True
    # Connections to other machines' parts of the place, which have blocks but no notes.
    annexes: Sequence[Connection] = ()
    sweeper: Sweeper | None = None  # Without one, each engine sweeps the place itself.

    @property
    def is_erasable(self) -> bool:
        """Whether the place has stored blocks, and this process may erase them."""
        return self.may_write and self.keeps_blocks

    def version(self) -> Task[bytes]:
        """A value that changes whenever there is a new purge or a new limit."""
        content = yield from self._calls.ask_one(PlaceCalls.read_note, notes.LATEST)
        return content or b""

    def purges(self, since: float = 0.0) -> Task[dict[str, Purge]]:
        """The board's purges that were posted under any of `keys`, by id.

        Those that were posted before `since` may be left out.
        """
        after = notes.time_in_names(since - _CLOCK_ERROR_SECONDS) if since else ""
        names = yield from self._list(notes.PURGES, after)
        found = (key.purge_in(name) for name in names for key in self.keys)
        return {purge.id: purge for purge in found if purge}

    def not_done(self, purges: Collection[Purge]) -> Task[list[Purge]]:
        """The given purges that have not been carried out in the place's stored blocks."""
        if not purges:
            return []
        done = set((yield from self._list(notes.DONE)))
        return [p for p in purges if any(key.done_name_of(p) not in done for key in self.keys)]

    def post(self, purges: Collection[Purge], now: float, seconds: float) -> Task[None]:
        if not self.keys:
            raise RemoteError("it could not be listed, so its keys are not known")
        names = (key.name_of(purge, now) for purge in purges for key in self.keys)
        paths = [f"{notes.PURGES}/{name}" for name in names]
        yield from self._calls.send(PlaceCalls.write_empty_notes, paths).results(seconds)
        yield from self._announce()

    def mark_done(self, purges: Collection[Purge]) -> Task[None]:
        paths = [f"{notes.DONE}/{key.done_name_of(purge)}" for purge in purges for key in self.keys]
        yield from self._calls.ask(PlaceCalls.write_empty_notes, paths)

    def member_notes(self) -> Task[list[str]]:
        """The names of the members' notes, whatever their keys."""
        names = yield from self._list(notes.MEMBERS)
        return list(filter(notes.key_of_member, names))

    def read_member(self, note: str) -> Task[Member | None]:
        """None if the member has left. Raises `msgspec.DecodeError` if the note is damaged."""
        content = yield from self._calls.ask_one(PlaceCalls.read_note, f"{notes.MEMBERS}/{note}")
        return None if content is None else msgspec.msgpack.decode(content, type=Member)

    def write_member(self, note: str, member: Member) -> Task[None]:
        content = msgspec.msgpack.encode(member)
        yield from self._calls.ask(PlaceCalls.write_note, f"{notes.MEMBERS}/{note}", content)

    def remove_member(self, note: str) -> Task[None]:
        yield from self._calls.ask(PlaceCalls.remove_notes, [f"{notes.MEMBERS}/{note}"])

    def limits(self) -> Task[list[AgeLimit]]:
        names = yield from self._list(notes.LIMITS)
        return list(filter(None, map(AgeLimit.of_name, names)))

    def post_limit(self, limit: AgeLimit, replaced: Sequence[AgeLimit]) -> Task[None]:
        """Put a limit on the board, in place of older notes that differ only in `until`.

        Such a renewal is not announced, since an engine that knows of a limit lists the limits
        again by itself.
        """
        yield from self._calls.ask(PlaceCalls.write_note, f"{notes.LIMITS}/{limit.name}", b"")
        if replaced:
            yield from self.remove_limits(replaced)
        else:
            yield from self._announce()

    def remove_limits(self, limits: Sequence[AgeLimit]) -> Task[None]:
        paths = [f"{notes.LIMITS}/{limit.name}" for limit in limits]
        yield from self._calls.ask(PlaceCalls.remove_notes, paths)

    def erase(
        self, erasure: Erasure, confirmed: Collection[str], deadline: Deadline
    ) -> Task[list[Receipt]]:
        """Destroy the place's stored blocks that the erasure covers. See `Place.erase`."""
        if self.sweeper and not erasure.is_purge:
            return self.sweeper.sweep(erasure, deadline)
        replies = self._everywhere.send(PlaceCalls.erase_stored, erasure, sorted(confirmed))
        return self._receipts_from(replies.results(deadline.seconds_left))

    def count_stored(self, erasure: Erasure) -> Task[list[Receipt]]:
        return self._receipts_from(self._everywhere.ask(PlaceCalls.count_stored, erasure))

    def failure(self, problem: object) -> Receipt:
        return Receipt(self.name, 0, "block", str(problem))

    @property
    def _calls(self) -> Stub[PlaceCalls]:
        return Stub(PlaceCalls, [self.connection])

    @property
    def _everywhere(self) -> Stub[PlaceCalls]:
        return Stub(PlaceCalls, [self.connection, *self.annexes])

    def _receipts_from(self, asking: Task[list[list[Receipt]]]) -> Task[list[Receipt]]:
        try:
            by_machine = yield from asking
        except RemoteError as error:
            return [self.failure(error)]
        return [receipt for receipts in by_machine for receipt in receipts]

    def _list(self, folder: str, after: str = "") -> Task[list[str]]:
        return self._calls.ask_one(PlaceCalls.list_notes, folder, after)

    def _announce(self) -> Task[None]:
        version = secrets.token_bytes(_VERSION_BYTES)
        yield from self._calls.ask(PlaceCalls.write_note, notes.LATEST, version)
