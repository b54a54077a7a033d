"""Writes blocks to a sink soon after they fill, from the device or the host. It needs no step.

A *check* is a check that the weights are unchanged, which a block must pass before it is written.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from .._interfaces import DrainTerms, Sink
from .._ledger.ledger import Ledger, TrackedRequest
from .._ledger.table import GPU, HOST
from .._runtime.receipts import Receipt
from .._runtime.stats import Loss, Stats
from .._runtime.tasks import TaskLoop, in_steps
from .._runtime.waiting import Condition, Deadline, Task, Wait
from .backlog import Backlog, Finished
from .host_loans import HostLoans, Loan
from .write_pace import Allowance, BatchSize

_HOST_SHARE = 0.25
_GATHER_SECONDS = 0.01
# Nothing tells of a refilled allowance, or of room that requests have left in host memory.
_RETRY_SECONDS = 1.0
_LEAST_SYNC_SECONDS = 3.0  # This is less than the extra time that a caller allows for a reply.
_QUEUED_AT_ONCE = 1024
_MOST_UNRANKED = 1024
_NO_GENERATION = 0  # A sink's generations start at 1.


@dataclass(slots=True)
class _Counts:
    """Blocks whose writes have ended."""

    written: int = 0
    failed: int = 0
    requeued: int = 0  # The value of `failed` when all cached blocks were last queued again.


class _Remaining:
    """Tells when all the rows that a backlog had at one moment have left it."""

    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self._rows = backlog.snapshot()
        self._left = len(self._rows)

    def is_empty(self) -> bool:
        """A row that has gone is not looked at again, so this is quick however often it runs."""
        while self._left and not self._backlog.has(int(self._rows[self._left - 1])):
            self._left -= 1
        return not self._left


class WriteBehind:
    """Feeds one sink, from a task of the manager. Each block is written, or counted as dropped."""

    def __init__(
        self,
        sink: Sink,
        ledger: Ledger,
        loans: HostLoans,
        tasks: TaskLoop,
        stats: Stats,
        weights_checked: Condition,
        slot_bytes: int,
    ) -> None:
        self.sink = sink
        self.backlog = Backlog(ledger, stats, sink)
        self._ledger = ledger
        self._tasks = tasks
        self._stats = stats
        self._slot_bytes = slot_bytes
        self._account = loans.open_account(_HOST_SHARE)
        self._batch = BatchSize(slot_bytes, sink.writers)
        self._allowance: Allowance | None = None
        if sink.limit:
            self._allowance = Allowance(sink.limit.bytes_a_day / slot_bytes, tasks.now)
        self._counts = _Counts()
        self._failure = Loss(f"could not be written to {sink.title}")
        self._loans: list[Loan] = []  # Of the writes under way.
        # The sink's last generation for which all that is cached has been queued.
        self._queued_for = _NO_GENERATION
        # Finished requests that are to be ranked when a check has let their blocks be queued.
        self._unranked: deque[Finished] = deque(maxlen=_MOST_UNRANKED)
        self._has_new_check = False  # A check has ended that the backlog has yet to hear of.
        weights_checked.listen(self._note_check)
        tasks.keep_running(self._run)

    @property
    def limited(self) -> bool:
        return self._allowance is not None

    @property
    def writing(self) -> int:
        """The blocks of the writes under way."""
        return self._account.held

    @property
    def waiting(self) -> int:
        """The blocks still to be written, also those that wait for a check of the weights."""
        return len(self.backlog) + len(self.backlog.unchecked.rows)

    @property
    def idle(self) -> bool:
        """Whether all queued blocks are written, except new ones that await a weights check."""
        if self.backlog or self.writing or self._has_new_check or self.backlog.unchecked.is_late:
            return False
        return self._queued_for == self.sink.generation

    def add(self, rows: Sequence[int]) -> None:
        self.backlog.add(rows)
        if self.backlog and not self._allowance:
            self.sink.changed.notify()

    def add_finished(self, request: TrackedRequest) -> None:
        """Queue again whatever the sink has evicted or refused of a finished request's blocks."""
        for rows in request.rows:
            self._add_cached(rows + self._ledger.blocks.leaves_of(rows))
        self._add_cached(request.tail_rows)
        if self.backlog.unchecked:
            self._unranked.append(Finished.of(request))
        else:
            self._rank(Finished.of(request))

    def drain(self, terms: DrainTerms) -> Task[Receipt]:
        """Wait until all that is now queued is written, and sync the sink.

        Later blocks are not waited for, or a drain would never end under steady traffic.
        """
        before = replace(self._counts)
        evicted_before = self.backlog.evicted
        if terms.offers_again:
            self._queued_for = _NO_GENERATION
            self.sink.changed.notify()
        is_written = yield from self._await_present_work(terms)
        is_synced = False
        in_time = is_written or not terms.deadline.has_passed
        if in_time and (terms.awaits_recovery or self.sink.state == "ready"):
            is_synced = yield from self._sync(terms.deadline)
        reason = self._obstacle(is_written)
        failed = self._counts.failed - max(before.failed, self._counts.requeued)
        evicted = self.backlog.evicted - evicted_before
        problem = None
        if reason and (unwritten := self.waiting + self.writing):
            problem = f"{unwritten} blocks are not written, as {reason}"
        elif reason:
            problem = f"what was written may be lost, as {reason}"
        elif failed:
            problem = f"{failed} blocks could not be written to {self.sink.title}"
        elif evicted:
            problem = f"{evicted} blocks left memory before they were written to {self.sink.title}"
        elif not is_synced:
            problem = f"{self.sink.title} is not synced, as the time is up"
        written = self._counts.written - before.written
        is_overload = bool(evicted) and is_synced and not (reason or failed or self.limited)
        return Receipt(self.sink.title, written, "block", problem, is_overload=is_overload)

    def _await_present_work(self, terms: DrainTerms) -> Task[bool]:
        """Wait for the rows that are queued, and for their writes. False if that has failed."""

        def until(is_true: Callable[[], object]) -> Task[bool]:
            changed = self._tasks.changed
            yield from changed.until(lambda: is_true() or self._is_hopeless(terms), terms.deadline)
            return bool(is_true())

        # A sink that opens anew has lost blocks, and is offered all that are cached again.
        while (yield from until(lambda: self._queued_for == self.sink.generation)):
            generation = self.sink.generation
            if not (yield from until(_Remaining(self.backlog).is_empty)):
                return False
            if not (yield from until(partial(self._have_ended, list(self._loans)))):
                return False
            if generation == self.sink.generation:
                return True
        return False

    def _have_ended(self, loans: list[Loan]) -> bool:
        return not any(loan is other for loan in loans for other in self._loans)

    def _sync(self, deadline: Deadline) -> Task[bool]:
        """Sync the sink, and return False if that takes too long.

        A late sync is left to finish, since a slow drive is not a failed one.
        """
        synced = self._tasks.submit(self.sink.sync(deadline))
        yield Wait([synced], max(deadline.seconds_left, _LEAST_SYNC_SECONDS))
        if synced.done():
            synced.result()  # This raises the sink's error, if it had one.
        return synced.done()

    def _is_hopeless(self, terms: DrainTerms) -> bool:
        """Whether the sink cannot write now, and a drain on these terms is to give up."""
        if self.sink.state == "off":
            return True
        if self.sink.state == "aside" and not terms.awaits_recovery:
            return True
        return not terms.awaits_allowance and not self.writing and self._allowed() < 1

    def _obstacle(self, is_written: bool) -> str | None:
        """Why a drain has not succeeded, if it has not."""
        if self.sink.state != "ready":
            return f"{self.sink.title} is {self.sink.state}"
        if is_written:
            return None
        if self.sink.limit and self._allowed() < 1:
            return f"{self.sink.limit.setting} is used up"
        return "the time is up"

    def _add_cached(self, rows: Sequence[int]) -> None:
        self.add(self._ledger.where.those_in(self.sink.lacking(rows), GPU | HOST))

    def _rank(self, request: Finished) -> None:
        """Rank a finished request, unless the sink can take the whole backlog at once."""
        if self.limited or len(self.backlog) > self._batch.blocks(self._account.quota):
            self.backlog.rank(request)

    def _note_check(self) -> None:
        if self.backlog.unchecked:
            self._has_new_check = True
            self.sink.changed.notify()

    def _add_checked(self) -> Task[None]:
        finished = len(self._unranked)
        yield from in_steps(self.backlog.add_checked())
        for _ in range(min(finished, len(self._unranked))):
            self._rank(self._unranked.popleft())
            yield Wait(seconds=0)

    def _run(self) -> Task[None]:
        sink = self.sink
        backlog = self.backlog
        while True:
            if sink.state == "ready" and self._queued_for != sink.generation:
                yield from self._queue_all()
                continue
            if self._has_new_check:
                yield from self._add_checked()
                self._has_new_check = backlog.unchecked.is_due
            if sink.state == "off":
                self._stats.dropped(
                    "not_flushed", len(backlog.take(_QUEUED_AT_ONCE)), self._failure
                )
            self.dispatch()
            is_discarding = sink.state == "off" and len(backlog) > 0
            if not (backlog.has_paused or self._has_new_check or is_discarding):
                yield sink.changed.wait(_RETRY_SECONDS if backlog or self.limited else math.inf)
            yield Wait(seconds=_GATHER_SECONDS)
            yield from in_steps(backlog.sweep())

    def _queue_all(self) -> Task[None]:
        """Queue every cached block that the sink lacks, as when the sink has just opened."""
        generation = self.sink.generation
        depth = self._ledger.blocks.depth
        self._counts.requeued = self._counts.failed
        for rows in self._ledger.where.all_in_pieces(GPU | HOST, _QUEUED_AT_ONCE):
            self._add_cached(sorted(rows.tolist(), key=depth.__getitem__))
            yield Wait(seconds=0)
        self._queued_for = generation

    def _allowed(self) -> float:
        return self._allowance.left() if self._allowance else math.inf

    def dispatch(self) -> None:
        """Start as many writes as the host slots, the sink and any write limit allow."""
        quota = self._account.quota
        while self.backlog:
            count = min(
                self._batch.window(quota) - self.writing,
                self.sink.room(self.writing),
                self._allowed(),
                self._batch.blocks(quota),
            )
            rows = self.backlog.take(int(count))
            if not rows or not self._start(self.sink.prepare_write(rows)):
                return

    def _start(self, rows: list[int]) -> bool:
        """Start to write these rows. False if host memory has no room for all of them now."""
        loan = self._account.borrow(rows)
        # No row got a host slot, and no write is under way that would give one back.
        if rows and not self.writing:
            self._account.make_way(rows, lambda row: not self.sink.lacking([row]))
            loan = self._account.borrow(rows)
        stuck = [row for row in rows if not self._ledger.host.slot[row]]
        if stuck:
            self.sink.complete_write(stuck)
            if self._account.lender.can_copy:
                self.backlog.add(stuck, first=True)
            else:
                self._stats.dropped("not_flushed", len(stuck), self._failure)
                self._counts.failed += len(stuck)
        if loan.rows:
            self._loans.append(loan)
            self._tasks.start(self._write(loan))
        return not stuck

    def _write(self, loan: Loan) -> Task[None]:
        """Write a loan's rows, which stay pinned in host memory until no worker reads them."""
        sink = self.sink
        generation = sink.generation
        if self._allowance:
            self._allowance.spend(len(loan.rows))
        rows = yield from loan.filled()
        started = self._tasks.now()
        is_written = False
        if rows and generation == sink.generation:
            is_written = yield from sink.write(rows, loan.buffers(rows))
        self._count(loan.rows, rows if is_written else [], self._tasks.now() - started)
        self._loans = [other for other in self._loans if other is not loan]
        loan.give_back()
        sink.complete_write(loan.rows)
        self.dispatch()
        if self.backlog.has_paused:
            sink.changed.notify()

    def _count(self, tried: list[int], written: list[int], seconds: float) -> None:
        self._counts.written += len(written)
        self._stats.moved(self.sink.write_route, len(written) * self._slot_bytes, seconds)
        self._batch.note(len(written), seconds)
        if len(written) < len(tried):
            # A block that has been erased is no longer storable, and is not lost.
            lost = [row for row in set(tried).difference(written) if self._ledger.storable[row]]
            self._counts.failed += len(lost)
            self._stats.dropped("not_flushed", len(lost), self._failure)
