"""Carries a purge out in shared places, for a command or for an engine that has heard of it.

To *lead* a purge in a place is to post it on the board, wait for the engines there, erase the
stored blocks, and mark it as done.
"""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from .._ledger.origins import Erasure
from .._runtime.receipts import Receipt, need_retry
from .._runtime.rpc import RemoteError
from .._runtime.runtime import Runtime
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Deadline, Task
from .board import Board
from .notes import Purge
from .roll_call import RollCall

_MOST_ROUNDS = 3
LEAST_ERASE_SECONDS = 3.0
"""The stored blocks get this long, even if waiting for an engine has used up the time."""


def erasure_for(purges: Iterable[Purge]) -> Erasure:
    return Erasure(frozenset(purge.tenant for purge in purges))


def once_each(receipts: Iterable[Receipt]) -> list[Receipt]:
    """Leave out repeats. An engine's receipts can come by several boards, and by a call."""
    return list(dict.fromkeys(receipts))


class _Lead(NamedTuple):
    """A place, and only those purges that it still needs.

    Repeating any other purge there would erase what that purge's tenant has stored since.
    """

    board: Board
    purges: Collection[Purge]


class Leader:
    """Leads purges in some places. Call `post` for each place, and then `finish`."""

    def __init__(
        self,
        runtime: Runtime,
        tasks: TaskLoop,
        deadline: Deadline,
        least_erase_seconds: float = LEAST_ERASE_SECONDS,
    ) -> None:
        self._runtime = runtime
        self._tasks = tasks
        self._deadline = deadline
        self._least_erase_seconds = least_erase_seconds
        self._leads: list[_Lead] = []
        self._roll_calls: list[RollCall] = []
        self._failures: list[Receipt] = []

    def post(
        self, board: Board, purges: Collection[Purge], missing: Collection[Purge]
    ) -> Task[None]:
        """Lead these purges in a place. `missing` has those of them that its board lacks."""
        try:
            if missing:
                seconds = max(self._deadline.seconds_left, LEAST_ERASE_SECONDS)
                yield from board.post(missing, self._tasks.now(), seconds)
        except RemoteError as error:
            self.fail(board, purges, error)
        else:
            self._leads.append(_Lead(board, purges))
            self._roll_calls.append(RollCall(board, purges, self._runtime, self._tasks))

    def fail(self, board: Board, purges: Collection[Purge], error: RemoteError) -> None:
        """Note that a place's board cannot be used.

        `finish` reports the failure, and still tries to erase the stored blocks of `purges` there.
        """
        if purges:
            self._leads.append(_Lead(board, purges))
        self._failures.append(board.failure(f"its engines could not be told: {error}"))

    def finish(self, is_unfinished: Callable[[list[Receipt]], object]) -> Task[list[Receipt]]:
        """Give the receipts of the places' engines, and those of their stored blocks.

        The purges are marked as done, unless `is_unfinished` is true of those receipts.
        """
        yield from self._call_members()
        erased: list[Receipt] = []
        for _ in range(_MOST_ROUNDS):
            # An engine that has started meanwhile may have taken over blocks before they were
            # erased. The places are then gone through again, and only the last problems count.
            erased = [each._replace(problem=None) for each in erased if each.amount]
            erased += yield from self._erase()
            if not need_retry(erased) or not (yield from self._call_members()):
                break
        receipts = [receipt for call in self._roll_calls for receipt in call.receipts] + erased
        receipts += self._failures
        if not is_unfinished(receipts):
            yield from self._tasks.gather(map(self._mark_done, self._leads))
        return receipts

    def _call_members(self) -> Task[bool]:
        """Wait for the members that have not been called yet. False if there were none."""

        def call(roll_call: RollCall) -> Task[bool]:
            try:
                return (yield from roll_call.run(self._deadline))
            except RemoteError as error:
                problem = f"its engines' answers could not be read: {error}"
                self._failures.append(roll_call.board.failure(problem))
                return False

        return any((yield from self._tasks.gather(map(call, self._roll_calls))))

    def _erase(self) -> Task[list[Receipt]]:
        confirmed = {self._runtime.name}.union(*(call.confirmed for call in self._roll_calls))
        deadline = self._tasks.deadline(max(self._deadline.seconds_left, self._least_erase_seconds))
        erasing = (
            lead.board.erase(erasure_for(lead.purges), confirmed, deadline) for lead in self._leads
        )
        by_board = yield from self._tasks.gather(erasing)
        return [receipt for receipts in by_board for receipt in receipts]

    def _mark_done(self, lead: _Lead) -> Task[None]:
        try:
            yield from lead.board.mark_done(lead.purges)
        except RemoteError:
            # Nothing of the tenant is left. Without the mark, the next engine only looks again.
            return
