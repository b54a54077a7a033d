"""The part of `kvtier store gc` that keeps the limits on age which a place's board has."""

from ..tiering._board.board import Board
from ..tiering._contract.stored import StoredData
from ..tiering._ledger.origins import Erasure
from ..tiering._runtime.receipts import Receipt
from ..tiering._runtime.rpc import RemoteError
from ..tiering._runtime.tasks import TaskLoop
from ..tiering._runtime.waiting import NEVER, Task
from ._tasks import CommandTasks


def erase_expired(data: StoredData) -> list[Receipt]:
    with CommandTasks.start() as loop:
        return loop.run(_sweep(data.boards(loop.runtime), loop.tasks))


def _sweep(boards: list[Board], tasks: TaskLoop) -> Task[list[Receipt]]:
    """Erase the blocks that are past the limits on age which these boards have.

    A limit on any of the boards holds for all, since a shard can span several folders.
    """
    receipts = []
    before: dict[str, float] = {}  # By fingerprint.
    for board in boards:
        try:
            limits = yield from board.limits()
        except RemoteError as error:
            receipts.append(board.failure(error))
            continue
        for limit in limits:
            time = limit.expired_before(tasks.now())
            before[limit.fingerprint] = max(before.get(limit.fingerprint, 0.0), time)
    for fingerprint, time in before.items():
        for board in boards:
            receipts += yield from board.erase(
                Erasure(before=time, fingerprint=fingerprint), (), NEVER
            )
    return receipts
