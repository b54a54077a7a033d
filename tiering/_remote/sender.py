"""Has the workers write one piece of an object, from blocks that it pins in host memory.

A large object is cut into *pieces*, and each rank writes its own *part* of each piece. A *hole* is
an empty record, for a block that the engine never had and that its own hit did not need.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._ledger.ledger import Ledger
from .._runtime.messages import NOWHERE
from .._runtime.rpc import Connection
from .._runtime.stats import Stats
from .._runtime.waiting import Condition, Task, Wait
from .._scheduler.host_loans import Account, Loan
from .._scheduler.read_back import ReadBack
from .collection.changes import StoredObject
from .format import record_start
from .health import Availability
from .late_writes import LateWrites
from .layout import Block, Keyed
from .worker import WRITE_SECONDS, WRITE_THREADS

HOST_SHARE = 0.125
_PIN_ATTEMPTS = 40
_PIN_RETRY_SECONDS = 0.05
_NO_ROW = 0


class Piece(NamedTuple):
    """One piece of an object that is to be written."""

    path: str  # The path of the piece's parts, without the rank at its end.
    born: int
    tenant: int
    prompt: Keyed
    blocks: Sequence[Block]
    is_wanted: Callable[[], bool]  # The tier's condition is notified when this turns false.
    on_missing: Callable[[], None]  # It is called if one of the blocks is no longer cached.
    on_sent: Callable[[], None]  # It is called when a part may reach the bucket.


class Uploaders(NamedTuple):
    """The workers that write to the bucket."""

    ranks: Sequence[Connection]  # One for each different part of a block, in the parts' order.
    slot_bytes: int  # A block's bytes on all of them together.


class _Pinned(NamedTuple):
    rows: list[int]  # One for each of the piece's blocks. A hole has `_NO_ROW`.
    loan: Loan  # For the blocks that are in memory.
    read_back: Loan  # Empty slots for the blocks that have to be read back from disk.

    def give_back(self) -> None:
        self.loan.give_back()
        self.read_back.give_back()


class Sender:
    """Starts pieces in the order in which they came. The manager's lock guards it."""

    def __init__(
        self,
        uploaders: Uploaders,
        ledger: Ledger,
        account: Account,
        read_back: ReadBack,
        writes: Availability,
        changed: Condition,
        now: Callable[[], float],
        stats: Stats,
    ) -> None:
        """`changed` must also be notified after each check of the weights."""
        self.writing = 0  # How many pieces are under way.
        self.late_writes = LateWrites(now)
        self._uploaders = uploaders
        self._ledger = ledger
        self._account = account
        self._read_back = read_back
        self._writes = writes
        self._changed = changed
        self._now = now
        self._stats = stats
        # This is not a semaphore, because a purge must get its pieces out of the middle of it.
        self._line = deque[object]()

    def describe(self, stem: str, pieces: Sequence[Sequence[Block]]) -> StoredObject:
        """What the bucket will hold once these pieces have been written."""
        ranks, slot_bytes = self._uploaders
        blocks = sum(map(len, pieces))
        framing = sum(record_start(len(piece), 0) for piece in pieces)
        size = blocks * slot_bytes + len(ranks) * framing
        return StoredObject(stem, len(pieces), len(ranks), size)

    def send(self, piece: Piece) -> Task[bool]:
        """Write a piece. False if a block is no longer cached, or if a rank could not write."""
        pinned = yield from self._pin(piece)
        if pinned is None:
            return False
        self.writing += 1
        try:
            return (yield from self._write(piece, pinned))
        finally:
            pinned.give_back()
            self.writing -= 1
            self._changed.notify()

    def _pin(self, piece: Piece) -> Task[_Pinned | None]:
        """Give each block a host slot that is filled or being filled. None if that cannot be."""
        for _ in range(_PIN_ATTEMPTS):
            yield from self._await_turn(piece)
            rows = self._rows_to_send(piece)
            if rows is None:
                return None
            wanted = [row for row in rows if row != _NO_ROW]
            in_memory = list(filter(self._account.lender.can_lend, wanted))
            loan = self._account.borrow(in_memory)
            empty = self._account.reserve([row for row in wanted if row not in in_memory])
            pinned = _Pinned(rows, loan, empty)
            placed = loan.rows + empty.rows
            if len(placed) == len(wanted):
                return pinned
            pinned.give_back()
            # `make_way` frees slots only in the chain of the first row that it is given. A piece
            # can have rows of several chains, so the rows that got no slot go first.
            stuck = [row for row in wanted if row not in placed]
            self._account.make_way(stuck + placed, is_stored=self._read_back.has)
            # The retry is timed, because nothing tells of room that requests leave in host memory.
            yield Wait(seconds=_PIN_RETRY_SECONDS)
        return None

    def _await_turn(self, piece: Piece) -> Task[None]:
        """Wait until the piece is first in line and can start, or is no longer wanted."""
        ticket = object()

        def is_over() -> bool:
            if not piece.is_wanted():
                return True
            return self._line[0] is ticket and self._can_start(piece)

        self._line.append(ticket)
        try:
            yield from self._changed.until(is_over)
        finally:
            self._line.remove(ticket)
        self._changed.notify()

    def _can_start(self, piece: Piece) -> bool:
        """Whether a thread and host memory are free, and no block awaits a weights check."""
        if self.writing >= WRITE_THREADS:
            return False
        if self.writing and len(piece.blocks) > self._account.room:
            return False
        is_waiting = self._ledger.vouching.is_waiting
        return not any(is_waiting(self._row(piece.prompt, block)) for block in piece.blocks)

    def _rows_to_send(self, piece: Piece) -> list[int] | None:
        """A row for each block. None if the piece is not wanted, or lacks a block that it needs."""
        if not piece.is_wanted():
            return None
        rows = []
        for block in piece.blocks:
            row = self._row(piece.prompt, block)
            if row != _NO_ROW and self._ledger.vouching.is_vouched(row):
                rows.append(row)
            elif self._can_be_hole(piece.prompt, block):
                rows.append(_NO_ROW)
            else:
                piece.on_missing()
                return None
        return rows

    def _row(self, prompt: Keyed, block: Block) -> int:
        """A block's row, or `_NO_ROW` unless it is in memory or on disk, and may be stored."""
        ledger = self._ledger
        group, number = block
        keys = prompt.keys(group)
        # Only every `stride`th block is a link of its chain. Those before it are its leaves.
        stride = ledger.shape.chains[group].stride
        link = (number // stride + 1) * stride - 1
        row = ledger.blocks.find(keys[link])
        if row != _NO_ROW and number < link:
            row = ledger.blocks.find_leaf(row, keys[number])
        is_held = self._account.lender.can_lend(row) or self._read_back.has(row)
        return row if is_held and ledger.storable[row] else _NO_ROW

    def _can_be_hole(self, prompt: Keyed, block: Block) -> bool:
        """Whether the block is a draft model's, and lies before the window at the prompt's end.

        That is the only window that vLLM keeps of such a group.
        """
        group, number = block
        layers = self._ledger.shape.groups[group]
        return layers.draft and number < layers.first_needed(0, prompt.prompt_tokens)

    def _write(self, piece: Piece, pinned: _Pinned) -> Task[bool]:
        rows, loan, empty = pinned
        is_read = yield from self._read_back.fill(empty, piece.is_wanted)
        filled = yield from loan.filled()
        if not is_read or len(filled) < len(loan.rows):
            return False
        places = zip(rows, loan.buffers(rows), strict=True)
        buffers = [NOWHERE if row == _NO_ROW else buffer for row, buffer in places]
        began = self._now()
        # The first rank writes last, since a lookup takes its part to stand for all of them.
        first, *others = self._uploaders.ranks
        for ranks in (others, [first]):
            is_written = yield from self._write_parts(ranks, piece, buffers)
            if not is_written:
                return False
        self._writes.worked()
        size = len(rows) * self._uploaders.slot_bytes
        self._stats.moved("host_to_remote", size, self._now() - began)
        self._stats.count("stored_blocks", "remote", len(rows))
        return True

    def _write_parts(
        self, ranks: Sequence[Connection], piece: Piece, buffers: list[int]
    ) -> Task[bool]:
        """Have these ranks write their parts at once. It ends only when none reads the buffers."""
        if not ranks:
            return True
        if not piece.is_wanted():
            return False
        piece.on_sent()
        calls = [r.call("upload", piece.path, piece.born, piece.tenant, buffers) for r in ranks]
        self._stats.count("remote_requests", "write", len(calls))
        yield Wait(calls, WRITE_SECONDS)
        if not all(call.done() for call in calls):
            self._writes.set_aside(f"a write has taken over {WRITE_SECONDS:g} s")
            yield Wait(calls)
        errors = [error for call in calls if (error := call.exception())]
        # Only the kind "failed" rules out that the server still carries the write out.
        if any(getattr(error, "kind", "") != "failed" for error in errors):
            self.late_writes.add(piece.tenant)
        if errors:
            self._writes.failed(errors[0])
        return not errors
