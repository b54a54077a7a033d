"""Has the workers write one piece of an object, from blocks that it pins in host memory."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from .._runtime.messages import NOWHERE
from .._runtime.rpc import Connection
from .._runtime.waiting import Task, Wait
from .._scheduler.host_loans import Loan
from .._scheduler.tier import TierParts
from .format import record_start
from .keeper import Keeper
from .layout import Block, Keyed, Layout
from .link import Link
from .worker import WRITE_SECONDS, WRITE_THREADS

_HOST_SHARE = 0.125
_STAGING_ATTEMPTS = 40
_STAGING_SECONDS = 0.05


class Sender:
    """`ranks` has one worker for each different part of a block. The manager's lock guards it."""

    def __init__(
        self,
        core: TierParts,
        link: Link,
        keeper: Keeper,
        layout: Layout,
        ranks: Sequence[Connection],
    ) -> None:
        self.layout = layout
        self.writing = 0
        self._core = core
        self._link = link
        self._keeper = keeper
        self._ranks = ranks
        self._pieces = 0
        self._last_in_line: Future[None] | None = None
        self.account = core.loans.open_account(_HOST_SHARE)

    def send(
        self,
        prompt: Keyed,
        blocks: Sequence[Block],
        path: str,
        born: int,
        may_go_on: Callable[[], bool],
    ) -> Task[bool]:
        """False if a block is no longer cached, or if a rank could not write."""
        core = self._core
        keeper = self._keeper
        yield from self._await_room(len(blocks), may_go_on)
        if not may_go_on():
            return False
        size = record_start(len(blocks), core.workers.slot_bytes)
        self.writing, self._pieces = self.writing + len(blocks), self._pieces + 1
        keeper.start_write(size)
        try:
            if (pinned := (yield from self._pin(prompt, blocks, may_go_on))) is None:
                return False
            rows, loan = pinned
            try:
                return (yield from self._write(rows, loan, path, born, may_go_on))
            finally:
                loan.give_back()
        finally:
            self.writing, self._pieces = self.writing - len(blocks), self._pieces - 1
            keeper.end_write(size)

    def _await_room(self, blocks: int, may_go_on: Callable[[], bool]) -> Task[None]:
        """In a queue, so that the end of a write wakes one task and not hundreds."""
        ahead = self._last_in_line
        mine = Future[None]()
        self._last_in_line = mine
        while may_go_on() and ahead and not ahead.done():
            yield Wait([ahead], 1.0)
        while may_go_on() and not (self._keeper.has_room and self._has_room(blocks)):
            yield Wait([self._keeper.changed], 1.0)
        mine.set_result(None)

    def _has_room(self, blocks: int) -> bool:
        share = self.account.quota
        return not self._pieces or (self._pieces < WRITE_THREADS and self.writing + blocks <= share)

    def _pin(
        self, prompt: Keyed, blocks: Sequence[Block], may_go_on: Callable[[], bool]
    ) -> Task[tuple[list[int], Loan] | None]:
        """Each block's row, with a host slot that is filled or being filled. 0 is a hole."""
        for _ in range(_STAGING_ATTEMPTS):
            rows = yield from self._vouched_rows(prompt, blocks, may_go_on)
            lost = (block for block, row in zip(blocks, rows, strict=True) if not row)
            if not may_go_on() or not all(self._can_be_hole(prompt, block) for block in lost):
                break
            wanted = list(filter(None, rows))
            loan = self.account.borrow(wanted)
            if len(loan.rows) == len(wanted):
                return rows, loan
            loan.give_back()
            self.account.make_way(wanted, lambda row: False)
            yield Wait(seconds=_STAGING_SECONDS)
        return None

    def _vouched_rows(
        self, prompt: Keyed, blocks: Sequence[Block], may_go_on: Callable[[], bool]
    ) -> Task[list[int]]:
        """It waits for a check of the weights if need be. A row is 0 unless it may be sent."""
        vouching = self._core.ledger.vouching
        while True:
            rows = [self._row(prompt, block) for block in blocks]
            if not may_go_on() or not any(map(vouching.is_waiting, rows)):
                return [row if vouching.is_vouched(row) else 0 for row in rows]
            yield self._core.weights_checked.wait(1.0)

    def _row(self, prompt: Keyed, block: Block) -> int:
        """0 unless the block may be stored, and is on the device or in host memory."""
        ledger = self._core.ledger
        group, number = block
        keys = prompt.keys(group)
        stride = ledger.shape.chains[group].stride
        row = ledger.blocks.find(keys[last := (number // stride + 1) * stride - 1])
        if row and number < last:
            row = ledger.blocks.find_leaf(row, keys[number])
        is_here = self._core.loans.can_lend(row)
        return row if is_here and ledger.storable[row] else 0

    def _can_be_hole(self, prompt: Keyed, block: Block) -> bool:
        """vLLM keeps a drafter's window only from the end of the prompt."""
        group = self.layout.shape.groups[block[0]]
        return group.draft and block[1] < group.first_needed(0, prompt.prompt_tokens)

    def _write(
        self, rows: list[int], loan: Loan, path: str, born: int, may_go_on: Callable[[], bool]
    ) -> Task[bool]:
        core = self._core
        writes = self._link.writes
        if len((yield from loan.filled())) < len(loan.rows):
            return False
        places = zip(rows, core.workers.buffers(core.ledger.host, rows), strict=True)
        buffers = [buffer if row else NOWHERE for row, buffer in places]
        began = core.tasks.now()
        for ranks in filter(None, (self._ranks[1:], self._ranks[:1])):
            if not may_go_on():
                return False
            calls = [rank.call("upload", path, born, buffers) for rank in ranks]
            core.stats.count("remote_requests", "write", len(calls))
            yield Wait(calls, WRITE_SECONDS)
            if not all(call.done() for call in calls):
                writes.failed(f"a write has taken over {WRITE_SECONDS:g} s", is_certain=True)
                yield Wait(calls, math.inf)  # A worker may still be reading the buffers.
            if error := next(filter(None, (call.exception() for call in calls)), None):
                writes.failed(error)
                return False
        writes.worked()
        core.stats.moved(
            "host_to_remote", len(rows) * core.workers.slot_bytes, core.tasks.now() - began
        )
        core.stats.count("stored_blocks", "remote", len(rows))
        return True
