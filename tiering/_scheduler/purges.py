"""An engine's part in purges: it obeys each once, passes it on, and answers for it.

A purge comes by a call, or from a board. The engine then *leads* it in each of its other places
that does not have it yet (`_board/leading.py`). A purge is *overdue* when it has failed for a
reason that may pass. The engine then tries again until it succeeds.

A *job* is one attempt at some purges. A *catch-up* is a job for purges that are old, that the
engine has missed, or that have failed.
"""

import math
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from .._board.following import Follower
from .._board.leading import LEAST_ERASE_SECONDS, Leader, erasure_for, once_each
from .._board.notes import Purge
from .._board.roll_call import POLL_SECONDS
from .._config.words import plural
from .._ledger.origins import Erasure, Origins
from .._runtime.receipts import Receipt, need_retry, problems_in
from .._runtime.retries import Backoff
from .._runtime.rpc import RemoteError
from .._runtime.runtime import Runtime
from .._runtime.stats import log
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Condition, Deadline, Task, Wait
from .eraser import Eraser

# Whoever gave an older purge than this has stopped waiting, so it needs no counts of its own.
_AWAITED_SECONDS = 600.0
_CATCH_UP_SECONDS = 60.0
_CATCH_UP_ERASE_SECONDS = 3600.0  # A large place takes as long at each try.
_FIRST_PAUSE = 30.0
_LONGEST_PAUSE = 600.0
# How long an engine that only reads a place waits for a writer to post a purge there.
_RELAY_SECONDS = 2 * POLL_SECONDS + 1
_POLL_PAUSE = 0.25
_JOBS_KEPT = 256
_MIRROR_SECONDS = 10.0


class _Job(NamedTuple):
    purges: Sequence[Purge]
    deadline: Deadline
    # The board that brought the purge, if one did. Its leader waits for all of the job's receipts.
    heard_on: Follower | None = None
    # A catch-up also leads where the purge is posted but not done, as its leader may have failed.
    is_catch_up: bool = False


class Purges:
    """Runs an engine's purge jobs, and retries those that fail. The manager's lock guards it."""

    def __init__(
        self,
        runtime: Runtime,
        tasks: TaskLoop,
        origins: Origins,
        eraser: Eraser,
        followers: Sequence[Follower],
        name: str,
    ) -> None:
        """`name` is the engine's, for people."""
        self.running = 0  # How many jobs are under way.
        self.is_serving = False  # Whether the engine may have had a request.
        self._runtime = runtime
        self._tasks = tasks
        self._origins = origins
        self._eraser = eraser
        self._followers = followers
        self._name = name
        self._started = tasks.now()
        self._obeyed: set[str] = set()  # The ids of the purges that a job has had.
        self._cleared: set[str] = set()  # Those for which the engine holds nothing more to erase.
        self._unposted: dict[Purge, None] = {}  # Those that the pool is to get once Ray is up.
        self._outcomes: dict[str, Future[list[Receipt]]] = {}  # Of the latest jobs, by id.
        self._overdue: dict[Purge, float] = {}  # When each first failed.
        self._has_overdue = Condition()
        tasks.keep_running(self._keep_retrying)

    @property
    def overdue_seconds(self) -> float:
        now = self._tasks.now()
        return now - min(self._overdue.values(), default=now)

    def obey(self, purge: Purge, seconds: float) -> Future[list[Receipt]]:
        """Carry out a purge that has come by a call. A board may have brought it already."""
        known = self._outcomes.get(purge.id)
        return known or self._start(_Job([purge], self._tasks.deadline(seconds)))

    def count(self, tenant: int) -> Task[list[Receipt]]:
        """Count a tenant's blocks in memory and in the engine's places, and change nothing."""
        receipts = self._signed((yield from self._eraser.count(tenant)))
        for follower in self._followers:
            receipts += yield from follower.board.count_stored(Erasure(frozenset({tenant})))
        return receipts

    def hear(self, follower: Follower, purges: list[Purge], is_first_look: bool) -> None:
        """Act on the purges that a look at a board has found."""
        tasks = self._tasks
        for purge in purges:
            self._note(purge)
        if is_first_look:
            # Other engines may still be carrying out a recent one.
            recent = [purge for purge in purges if purge.at > tasks.now() - _AWAITED_SECONDS]
            if recent:
                tasks.start(self._clear_remnants(recent))
            # The engine's memory can have nothing from before its start.
            since = self._started if self.is_serving else math.inf
            purges = [purge for purge in purges if purge.at >= since]
        old = []
        for purge in filter(self._is_new, purges):
            is_awaited = purge.at > tasks.now() - _AWAITED_SECONDS
            if is_awaited and not self._was_left_out(follower, purge):
                self._start(_Job([purge], tasks.deadline(_AWAITED_SECONDS), follower))
            else:
                old.append(purge)
        if is_first_look:
            old += self._missed()
            old += self._admitted_too_early(follower)
        if is_first_look and not follower.board.keeps_blocks:
            old += self._unposted
            self._unposted = {}
        if old:
            self._catch_up(list(dict.fromkeys(old)))

    def _is_new(self, purge: Purge) -> bool:
        """Whether the engine has yet to obey a purge that a board has brought.

        It need not if the purge is older than the engine and was already done on one of its boards.
        Such a purge can still reach another of its boards later.
        """
        was_over = any(purge.id in (follower.done or ()) for follower in self._followers)
        return purge.id not in self._obeyed and not (was_over and purge.at < self._started)

    def _was_left_out(self, follower: Follower, purge: Purge) -> bool:
        """Whether the engine may have written the tenant's old blocks to a place after the purge.

        That can happen if the engine counted as down there, so that the leader did not wait for it.
        """
        is_lasting = follower.board.keeps_blocks
        return is_lasting and purge.at >= self._started and follower.may_have_been_left_out(purge)

    def _missed(self) -> list[Purge]:
        """The purges on any board that are not done in some place that this engine writes."""
        known = {key: purge for each in self._followers for key, purge in each.purges.items()}
        missed = []
        for follower in self._followers:
            if follower.done is None or not follower.board.is_erasable:
                continue
            # A later purge of the same tenant has left nothing for an earlier one to erase.
            clean_at = _latest_of_each_tenant([known[key] for key in follower.done])
            for purge in known.values():
                is_done = purge.id in follower.done or purge.at < clean_at.get(purge.tenant, 0)
                if not is_done and purge.id not in self._obeyed:
                    missed.append(purge)
        return missed

    def _admitted_too_early(self, follower: Follower) -> list[Purge]:
        """The purges of blocks that the engine read back from a disk before it read this board."""
        if not follower.purges:
            return []
        tenants = self._origins.purged_but_present()
        purges = (purge for purge in follower.purges.values() if purge.tenant in tenants)
        return [purge for purge in purges if purge.id not in self._obeyed]

    def _note(self, purge: Purge) -> None:
        """Have the ledger refuse the tenant's stored blocks from before the purge."""
        # A clock that is far ahead must not keep the tenant's later blocks from being served.
        at = min(purge.at, math.ceil(self._tasks.now()))
        self._origins.note_purge(purge.tenant, at)

    def _catch_up(self, purges: Sequence[Purge]) -> Future[list[Receipt]]:
        deadline = self._tasks.deadline(_CATCH_UP_SECONDS)
        return self._start(_Job(purges, deadline, is_catch_up=True))

    def _start(self, job: _Job) -> Future[list[Receipt]]:
        for purge in job.purges:
            self._note(purge)
            self._obeyed.add(purge.id)
        for follower in self._followers:
            follower.expect(job.purges)
        outcome = self._tasks.submit(self._run(job))
        self._outcomes |= {purge.id: outcome for purge in job.purges[-_JOBS_KEPT:]}
        self._outcomes = dict(list(self._outcomes.items())[-_JOBS_KEPT:])
        return outcome

    def _run(self, job: _Job) -> Task[list[Receipt]]:
        tasks = self._tasks
        others = [follower for follower in self._followers if follower is not job.heard_on]
        erase_seconds = _CATCH_UP_ERASE_SECONDS if job.is_catch_up else LEAST_ERASE_SECONDS
        leader = Leader(self._runtime, tasks, job.deadline, erase_seconds)
        # The other engines hear of the purge while this one erases.
        passing_on = tasks.submit(tasks.gather(self._pass_on(job, each, leader) for each in others))
        self.running += 1
        is_over = False
        try:
            own = self._signed((yield from self._erase_own(job)))
            is_clean = not need_retry(own)
            if is_clean:
                self._cleared.update(purge.id for purge in job.purges)
            # Another engine that leads in one of these places may be waiting for this one, and
            # this one for it. So these confirmations must not wait for the places' own outcomes.
            for follower in others:
                follower.confirm(job.purges, own, is_clean)
            yield Wait([passing_on])
            unreached = [receipt for receipt in passing_on.result() if receipt]
            led = yield from leader.finish(lambda receipts: need_retry([*own, *receipts]))
            receipts = once_each([*own, *self._signed([*led, *unreached])])
            if job.heard_on:
                job.heard_on.confirm(job.purges, receipts, is_clean)
            is_over = not need_retry(receipts)
        finally:
            self.running -= 1
            self._end(job.purges, is_over)
        _log(job.purges, receipts, self._runtime.name)
        tasks.start(self._clear_remnants(job.purges))
        if is_over and not job.is_catch_up:
            tasks.start(self._finish_for_a_failed_leader(job.purges))
        return receipts

    def _erase_own(self, job: _Job) -> Task[list[Receipt]]:
        origins = self._origins
        purges = [purge for purge in job.purges if purge.id not in self._cleared]
        if not purges:
            return []
        erasure = erasure_for(purges)
        origins.bar(erasure.tenants)
        try:
            return (yield from self._eraser.purge(erasure, job.deadline))
        finally:
            origins.unbar(erasure.tenants)

    def _pass_on(self, job: _Job, follower: Follower, leader: Leader) -> Task[Receipt | None]:
        """Lead in a place if nobody else does. Gives a receipt for a place that cannot be led."""
        board = follower.board
        if not board.may_write:
            return None if job.is_catch_up else (yield from self._await_a_writer(job, follower))
        if job.heard_on and not job.heard_on.board.may_write:
            # Nobody waits for a reader's receipts, so a writer that has heard should lead first.
            yield Wait(seconds=POLL_SECONDS + 1)
        try:
            yield from follower.look()
            missing = [purge for purge in job.purges if purge.id not in follower.purges]
            needed = {*missing, *filter(partial(self._was_left_out, follower), job.purges)}
            if job.is_catch_up:
                needed.update((yield from board.not_done(job.purges)))
            if needed:
                yield from leader.post(board, sorted(needed), missing)
        except RemoteError as error:
            self._fail_in(follower, job, leader, error)
        return None

    def _fail_in(self, follower: Follower, job: _Job, leader: Leader, error: RemoteError) -> None:
        """Tell the leader that a place's board could not be read.

        A pool has no board until the engine has joined Ray. So a catch-up that is not a retry
        keeps its purges for the pool's first look, and does not fail.
        """
        board = follower.board
        awaits_ray = not board.keeps_blocks and follower.done is None
        if not job.is_catch_up:
            leader.fail(board, job.purges, error)
        elif awaits_ray and self._overdue.keys().isdisjoint(job.purges):
            self._unposted |= dict.fromkeys(job.purges)
        else:
            # Without the board, it is not known which of these the place still needs.
            leader.fail(board, (), error)

    def _await_a_writer(self, job: _Job, follower: Follower) -> Task[Receipt | None]:
        """Wait for somebody else to post the purges in a place that this engine only reads.

        The result is None once they are posted, or else a receipt that names the problem.
        """
        deadline = job.deadline.within(_RELAY_SECONDS)
        while True:
            try:
                yield from follower.look()
            except RemoteError as error:
                return follower.board.failure(error)
            if all(purge.id in follower.purges for purge in job.purges):
                return None
            if deadline.has_passed:
                problem = "it is read-only here: give its path or URL to `kvtier purge`"
                return follower.board.failure(problem)._replace(is_permanent=True)
            yield Wait(seconds=_POLL_PAUSE)

    def _signed(self, receipts: list[Receipt]) -> list[Receipt]:
        """Put this engine's name on the receipts that no other engine has given."""
        member = self._runtime.name
        return [
            each if each.member else each._replace(engine=self._name, member=member)
            for each in receipts
        ]

    def _end(self, purges: Collection[Purge], is_over: bool) -> None:
        """Record a job's purges as overdue, or if the job succeeded, as overdue no longer."""
        if not is_over:
            now = self._tasks.now()
            self._overdue = dict.fromkeys(purges, now) | self._overdue
            self._has_overdue.notify()
            return
        # A purge that has succeeded stands in for the same tenant's earlier ones that failed.
        clean_at = _latest_of_each_tenant(purges)
        settled = [each for each in self._overdue if each.at <= clean_at.get(each.tenant, 0)]
        for purge in settled:
            del self._overdue[purge]
        for follower in self._followers:
            follower.withdraw(settled)

    def _keep_retrying(self) -> Task[None]:
        while True:
            yield from self._has_overdue.until(lambda: self._overdue)
            backoff = Backoff(_FIRST_PAUSE, _LONGEST_PAUSE)
            while self._overdue:
                yield Wait(seconds=backoff.take())
                if self._overdue:
                    yield Wait([self._catch_up(list(self._overdue))])

    def _finish_for_a_failed_leader(self, purges: Sequence[Purge]) -> Task[None]:
        """Wait, and then catch up on any of these purges that a board does not show as done.

        Whoever has posted a purge can fail, or be stopped, before the place is erased.
        """
        yield Wait(seconds=_AWAITED_SECONDS)
        unfinished: set[Purge] = set()
        for follower in self._followers:
            board = follower.board
            if board.is_erasable:
                posted = [purge for purge in purges if purge.id in follower.purges]
                try:
                    unfinished.update((yield from board.not_done(posted)))
                except RemoteError:
                    unfinished.update(posted)
        if unfinished:
            self._catch_up(sorted(unfinished))

    def _clear_remnants(self, purges: Sequence[Purge]) -> Task[None]:
        """Clear the tokens that this engine read from other engines' shards during these purges.

        It does so twice, because the other engines usually erase their shards within seconds, but a
        leader waits for them for minutes.
        """
        for seconds in (_MIRROR_SECONDS, _AWAITED_SECONDS):
            yield Wait(seconds=seconds)
            yield from self._eraser.clear_remnants({purge.tenant for purge in purges})


def _latest_of_each_tenant(purges: Collection[Purge]) -> dict[int, int]:
    """When each tenant's last purge was given."""
    return {purge.tenant: purge.at for purge in sorted(purges, key=lambda purge: purge.at)}


def _log(purges: Sequence[Purge], receipts: Sequence[Receipt], member: str) -> None:
    """Log one line for a job. It names neither the salt nor the tenant's number."""
    subject = f"purge {purges[0].id}" if len(purges) == 1 else f"{len(purges)} purges"
    own = [each for each in receipts if each.member == member and each.amount]
    erased = ", ".join(f"{plural(each.amount, each.unit)} from {each.place!a}" for each in own)
    problem = problems_in(receipts)
    if problem:
        log.warning("kvtier: %s erased %s, and is not complete: %a", subject, erased or 0, problem)
    else:
        log.info("kvtier: %s erased %s", subject, erased or "nothing here")
