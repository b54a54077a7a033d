"""Keeps the blocks that requests in the engine's queue are about to use.

Such a block is *awaited*. It is not pinned, but every tier evicts it after all other blocks of its
priority. Of the awaited blocks, those of the last request in the queue go first.
"""

import itertools
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .residency import Residency
from .states import BlockStates
from .table import Blocks, Rows, column

_ORDER_BITS = 31
_LAST_ARRIVAL = (1 << _ORDER_BITS) - 1
_MOST_PRIORITY = (1 << _ORDER_BITS) - 1
# Awaited rows stay in the table even if no tier keeps them, so they may take only a part of it.
# That part is more than all the tiers hold.
_TABLE_DIVISOR = 3
_SEARCHES_AT_ONCE = 4
_NO_ROWS: Rows = np.zeros(0, np.int64)


class Needs(NamedTuple):
    """What a waiting request could use now."""

    rows: Sequence[int]  # No row comes twice.
    next_key: bytes | None  # The key of the prompt's first block that the ledger lacks, if any.


@dataclass(slots=True, eq=False)
class Waiter:
    """A request in the engine's queue."""

    urgency: int  # See `BlockStates.urgency`.
    # It is set only while the request waits. It refers to the request, which refers to its waiter,
    # and such a cycle would keep a finished request until a full garbage collection.
    find_needs: Callable[[], Needs] | None = None
    rows: Rows = field(default_factory=lambda: _NO_ROWS)
    # The waiters whose prompts are to be searched again together with this one's. They have the
    # same `next_key`, or the batch has only this waiter, for whose rows there was no room.
    batch: "OrderedDict[Waiter, None] | None" = None
    next_key: bytes | None = None


_Batch = OrderedDict[Waiter, None]


class Awaited:
    """Which rows the waiting requests need. The ledger owns it.

    A request's prompt is searched when it joins the queue, and again once another request has
    computed more of it. No call does more than a few searches, however long the queue is.
    """

    def __init__(self, blocks: Blocks, states: BlockStates, tiers: Sequence[Residency]) -> None:
        self.waiters = column(blocks.size, "i")  # How many requests await each row.
        self._blocks = blocks
        self._states = states
        self._tiers = tiers
        self._room = blocks.size // _TABLE_DIVISOR  # How many more rows may be awaited.
        self._arrivals = itertools.count()
        self._by_next_key: dict[bytes, _Batch] = {}
        self._due: deque[_Batch] = deque()  # Batches whose prompts have to be searched again.

    def new_waiter(self, priority: int = 0) -> Waiter:
        """Make a waiter, which has yet to `join`.

        As in vLLM's queue, a lower `priority` goes first, and among equals the earlier one does.
        """
        rank = _MOST_PRIORITY + 1 - min(max(priority, -_MOST_PRIORITY), _MOST_PRIORITY)
        earliness = _LAST_ARRIVAL - next(self._arrivals) % _LAST_ARRIVAL
        return Waiter(rank << _ORDER_BITS | earliness)

    def join(self, waiter: Waiter, find_needs: Callable[[], Needs]) -> None:
        """The request has entered the queue, or is back in its old place after a preemption."""
        waiter.find_needs = find_needs
        self._leave_batch(waiter)
        if self._room > 0:
            self._search(waiter)
        else:
            waiter.batch = OrderedDict({waiter: None})
            self._due.append(waiter.batch)

    def leave(self, waiter: Waiter) -> None:
        """The request has started or ended. One that is preempted can join again."""
        if waiter.find_needs:
            waiter.find_needs = None
            self._leave_batch(waiter)
            self._set_rows(waiter, ())

    def note_known(self, key: bytes) -> None:
        """The ledger has just added a chain of rows that begins with this key."""
        if batch := self._by_next_key.pop(key, None):
            self._due.append(batch)

    def catch_up(self) -> None:
        """Search a few of the prompts that are due. The engine calls it once a step."""
        for _ in range(_SEARCHES_AT_ONCE):
            if not self._due or self._room <= 0:
                return
            if self._due[0]:
                waiter = next(iter(self._due[0]))
                self._leave_batch(waiter)
                self._search(waiter)
            if not self._due[0]:
                self._due.popleft()

    def _search(self, waiter: Waiter) -> None:
        assert waiter.find_needs is not None
        needs = waiter.find_needs()
        self._set_rows(waiter, needs.rows)
        if needs.next_key is not None:
            waiter.next_key = needs.next_key
            waiter.batch = self._by_next_key.setdefault(needs.next_key, OrderedDict())
            waiter.batch[waiter] = None

    def _leave_batch(self, waiter: Waiter) -> None:
        batch = waiter.batch
        if batch is None:
            return
        del batch[waiter]
        key = waiter.next_key
        if not batch and key is not None and self._by_next_key.get(key) is batch:
            del self._by_next_key[key]
        waiter.batch = None
        waiter.next_key = None

    def _set_rows(self, waiter: Waiter, rows: Sequence[int]) -> None:
        """Replace the rows that a waiter needs.

        The new rows are added before the old are removed. Otherwise a row that is in both would
        briefly have no waiter, and the ledger could free it.
        """
        old = waiter.rows
        if rows or len(old):
            waiter.rows = np.array(rows, np.int64)
            self._add(waiter.rows, waiter.urgency)
            self._remove(old)

    def _add(self, rows: Rows, urgency: int) -> None:
        """Count one more waiter for each row, and raise the row's urgency to at least this one.

        A row's urgency does not fall again until its last waiter has left.
        """
        if not len(rows):
            return
        waiters = np.asarray(self.waiters)
        urgencies = np.asarray(self._states.urgency)
        first = rows[waiters[rows] == 0]
        self._blocks.retain_array(first)
        self._room -= len(first)
        waiters[rows] += 1
        more_urgent = rows[urgencies[rows] < urgency]
        urgencies[more_urgent] = urgency
        self._reorder(more_urgent)

    def _remove(self, rows: Rows) -> None:
        if not len(rows):
            return
        waiters = np.asarray(self.waiters)
        waiters[rows] -= 1
        last = rows[waiters[rows] == 0]
        np.asarray(self._states.urgency)[last] = 0
        self._reorder(last)
        self._room += len(last)
        self._blocks.release_array(last)

    def _reorder(self, rows: Rows) -> None:
        for tier in self._tiers:
            tier.offer_ends(rows)
