"""The work of `kvtier purge`.

The command calls the engines on this machine. It also *leads* the purge in the given places: it
posts the purge on their boards, waits for their engines, and erases their stored blocks.
"""

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from ..tiering._board.board import Board
from ..tiering._board.leading import Leader, once_each
from ..tiering._board.notes import Purge, runtime_of_member
from ..tiering._ledger.origins import Erasure
from ..tiering._registry import stored_at
from ..tiering._runtime.control import reach_engines
from ..tiering._runtime.receipts import Receipt, problems_in
from ..tiering._runtime.rpc import RemoteError
from ..tiering._runtime.waiting import Task
from ._engines import RunningEngine, collect_receipts, describe_all
from ._tasks import CommandTasks


class Outcome(NamedTuple):
    purge_id: str | None  # None for a dry run.
    receipts: list[Receipt]


class Fleet(NamedTuple):
    """What a purge reaches directly. Other engines hear of it from the boards."""

    engines: list[RunningEngine]
    boards: list[Board]
    refusals: list[Receipt]  # For the engines' read-only places that this command cannot open.
    loop: CommandTasks

    @property
    def names(self) -> list[str]:
        return [engine.name for engine in self.engines] + [board.name for board in self.boards]

    def purge(self, tenant: int, seconds: float) -> Outcome:
        runtime, tasks = self.loop
        purge = Purge.new(tenant, runtime.now())
        leader = Leader(runtime, tasks, tasks.deadline(seconds))
        # The purge goes on the boards first, so that the engines need not lead it there too.
        self.loop.run(tasks.gather(leader.post(board, [purge], [purge]) for board in self.boards))
        # Any problem keeps the purge from being marked as done, even one that this command can
        # never overcome. An engine may have the drives or rights that the command lacks.
        led = tasks.submit(leader.finish(is_unfinished=problems_in))
        answers = collect_receipts(self.engines, seconds, "purge", purge)
        runtime.wait_for(led, math.inf)  # The leader keeps to the deadline itself.
        reached = [each for receipts in answers for each in receipts] + led.result()
        # An engine that this command could not call may have confirmed the purge on a board. The
        # receipt that says it was not reached is then dropped.
        confirmed = {receipt.member for receipt in reached}
        unreached = [
            receipts
            for engine, receipts in zip(self.engines, answers, strict=True)
            if engine.problem and engine.seen.member in confirmed
        ]
        excused = {receipt for receipts in unreached for receipt in receipts}
        kept = [receipt for receipt in reached if receipt not in excused]
        return Outcome(purge.id, once_each([*kept, *self.refusals]))

    def dry_run(self, tenant: int, seconds: float) -> Outcome:
        """What a purge would find, apart from what is in the memory of other machines' engines."""
        answers = collect_receipts(self.engines, seconds, "count", tenant)
        counting = (self._count_in(board, tenant) for board in self.boards)
        by_board = self.loop.run(self.loop.tasks.gather(counting))
        # Engines that share a place each count it, and may name it as the command does.
        counted = (each for receipts in (*answers, *by_board) for each in receipts)
        by_place = {(each.where, each.problem): each for each in counted}
        return Outcome(None, [*by_place.values(), *self.refusals])

    def _count_in(self, board: Board, tenant: int) -> Task[list[Receipt]]:
        receipts = yield from board.count_stored(Erasure(frozenset({tenant})))
        called = {engine.seen.member for engine in self.engines if not engine.problem}
        with contextlib.suppress(RemoteError, msgspec.DecodeError):
            for note in (yield from board.member_notes()):
                member = yield from board.read_member(note)
                if member and runtime_of_member(note) not in called:
                    advice = "a purge would reach it too, but a dry run cannot count its blocks"
                    receipts.append(Receipt(member.name, 0, "block", None, advice=advice))
        return receipts


@contextlib.contextmanager
def open_fleet(addresses: Sequence[str], key_files: Sequence[Path]) -> Iterator[Fleet]:
    """Raises `ValueError` or `OSError` for a wrong address, before anything has been erased."""
    for data in stored_at(addresses, key_files):
        for address in set(addresses).intersection(data.addresses):
            data.require_data(address)
    with reach_engines() as seen, CommandTasks.start() as loop:
        engines = describe_all(seen)
        if not engines and not addresses:
            raise ValueError("no engine is running here: give a folder or a URL")
        read_only, refusals = _read_only_places(engines, key_files)
        boards = []
        for data in stored_at([*addresses, *read_only], key_files):
            data.search_below(addresses)
            boards += data.boards(loop.runtime)
        yield Fleet(engines, boards, refusals, loop)


def _read_only_places(
    engines: Sequence[RunningEngine], key_files: Sequence[Path]
) -> tuple[list[str], list[Receipt]]:
    """Sort the places that these engines only read, and so cannot erase themselves.

    Gives the addresses of those that this command can open, and a failed receipt for each other.
    """
    named = dict.fromkeys(os.fsdecode(each) for engine in engines for each in engine.addresses)
    usable = []
    refusals = []
    for address in named:
        try:
            stored_at([address], key_files)
        except (ValueError, OSError) as error:
            refusals.append(Receipt(address, 0, "block", str(error)))
        else:
            usable.append(address)
    return usable, refusals
