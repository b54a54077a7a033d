"""Keeps the limits on age: the engine's own `max_age_s`, and those on its boards.

A *sweep* is one erasure of what has expired, and a *pause* is the time between two sweeps. A sweep
also erases what would expire before the next sweep has ended, so that no block outlives its limit.
Its *lead* is how far it looks past the start of that next sweep.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from .._board.following import Follower
from .._board.notes import AgeLimit
from .._ledger.origins import Erasure
from .._runtime.receipts import Receipt, problems_in
from .._runtime.rpc import RemoteError
from .._runtime.stats import Stats
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Condition, Task, Wait
from .eraser import Eraser, erase_tier
from .tier import ErasureJob

_SWEEPS_AN_AGE = 16
# A sweep takes time too, so its lead is at least this part of a pause.
_LEAST_LEAD = 0.25
_SHORTEST_PAUSE = 0.25
_LONGEST_PAUSE = 600.0
_SWEEP_SECONDS = 3600.0
# The most pauses of lead that allow for another engine to take over a place's sweeps. With more,
# blocks that have a very short limit would be erased far too early.
_TAKEOVER_PAUSES = 2
# `max_age_s` is posted on a board with an `until` that is at least this far ahead. That span is the
# limit's *term*, and is renewed when half of it is left.
_LEAST_TERM_SECONDS = 120.0
_TERMS_AN_AGE = 4
# A limit whose last block has expired stays this long, for engines that were down to hear of it.
_KEPT_SECONDS = 86_400.0


@dataclass(slots=True)
class _Progress:
    """How far the sweeps of one fingerprint in one place have come."""

    since: float  # When the engine learnt that there is a limit to keep there.
    erased_before: float = -math.inf  # No chain that was computed before this time is left.
    began: float = -math.inf  # When this engine's last good sweep began.
    seconds: float = 0.0  # How long the last sweep took.
    running: Future[None] | None = None


class Ageing:
    """Runs the sweeps, and keeps the boards' limits up to date. The manager's lock guards it."""

    def __init__(
        self,
        tasks: TaskLoop,
        stats: Stats,
        fingerprint: str,
        eraser: Eraser,
        followers: Sequence[Follower],
        max_age: float | None,
    ) -> None:
        self._tasks = tasks
        self._stats = stats
        self._eraser = eraser
        self._followers = followers
        self._fingerprint = fingerprint
        self._setting = [AgeLimit(self._fingerprint, max_age, math.inf)] if max_age else []
        self._progress: dict[tuple[str, str], _Progress] = {}  # By place and fingerprint.
        self._news = Condition()
        self._tending: dict[Follower, Future[None]] = {}
        for follower in followers:
            if follower.board.sweeper:
                follower.board.sweeper.listen(self.hear)
        tasks.keep_running(self._run)

    def hear(self) -> None:
        """A board may have a new limit, or a place may need a new sweeper."""
        self._news.notify()

    @property
    def overdue_seconds(self) -> float:
        """How long the oldest block that may still be anywhere has been past its limit."""
        now = self._tasks.now()
        overdue = 0.0
        self._learn_others_progress()
        for (_, fingerprint), progress in self._progress.items():
            for limit in self._limits_of(fingerprint):
                if progress.erased_before < limit.expired_before(now):
                    due_at = max(progress.erased_before + limit.seconds, progress.since)
                    overdue = max(overdue, now - due_at)
        return overdue

    @property
    def is_posting(self) -> bool:
        """Whether an attempt to post this engine's limits is due or under way on some board.

        A board that could not be read yet does not count.
        """
        if not self._limits_of(self._fingerprint):
            return False
        tending = (self._tending.get(each) for each in self._followers if each.done is not None)
        return not all(each and each.done() for each in tending)

    def _limits_of(self, fingerprint: str) -> list[AgeLimit]:
        limits = (limit for follower in self._followers for limit in follower.limits)
        return [limit for limit in (*self._setting, *limits) if limit.fingerprint == fingerprint]

    def _learn_others_progress(self) -> None:
        sweepers = {each.board.name: each.board.sweeper for each in self._followers}
        for (place, fingerprint), progress in self._progress.items():
            if sweeper := sweepers.get(place):
                theirs = sweeper.erased_before(fingerprint)
                progress.erased_before = max(progress.erased_before, theirs)

    def _run(self) -> Task[None]:
        while True:
            self._learn_others_progress()
            limits = [*self._setting, *(limit for each in self._followers for limit in each.limits)]
            news = self._news.wait()
            if not limits:
                yield news
                continue
            next_sweep = self._tasks.deadline(_pause_for(limits, self._tasks.now()))
            for follower in self._followers:
                last = self._tending.get(follower)
                if follower.done is not None and (last is None or last.done()):
                    self._tending[follower] = self._tasks.submit(self._tend(follower))
            yield from self._sweep_own(next_sweep.at)
            for follower in self._followers:
                self._sweep_place(follower, next_sweep.at)
            yield Wait(news.futures, next_sweep.seconds_left)

    def _sweep_own(self, next_sweep: float) -> Task[None]:
        """Sweep what the engine holds itself.

        This waits for the sweep of memory. Those of staging and the tiers go on in the background.
        """
        limits = self._limits_of(self._fingerprint)
        if not limits:
            return
        memory = self._progress_of("memory", self._fingerprint)
        lead = _LEAST_LEAD * _pause_for(limits, self._tasks.now())
        before = _expired_before(limits, next_sweep + lead)
        erasure = Erasure(before=before, fingerprint=self._fingerprint)
        job = ErasureJob(erasure, self._tasks.deadline(_LONGEST_PAUSE), Counter())
        if before > memory.erased_before:
            seconds = max(next_sweep - self._tasks.now(), 0.0) / 2
            if (yield from self._eraser.expire_in_memory(job, seconds)):
                memory.erased_before = before
        # A block that is still in memory may be written again, so the tiers' progress is recorded
        # only up to memory's.
        erasure = erasure._replace(before=memory.erased_before)
        self._start("staging", erasure, partial(self._eraser.blank_staging, job.deadline))
        for tier in self._eraser.tiers:
            self._start(f"the {tier.name} tier", erasure, partial(erase_tier, tier, job))

    def _sweep_place(self, follower: Follower, next_sweep: float) -> None:
        """Sweep a place's stored blocks, of each fingerprint that has a limit."""
        board = follower.board
        if not board.is_erasable:
            return
        for fingerprint in sorted(
            {self._fingerprint, *(each.fingerprint for each in follower.limits)}
        ):
            if limits := self._limits_of(fingerprint):
                progress = self._progress_of(board.name, fingerprint)
                if board.sweeper and board.sweeper.is_left_to_another():
                    continue
                now = self._tasks.now()
                pause = _pause_for(limits, now)
                # The next sweep may have to wait for this one, and then takes as long again.
                lead = max(2 * progress.seconds, _LEAST_LEAD * pause)
                if board.sweeper:  # If this engine dies, another needs time to take over.
                    lead += min(board.sweeper.takeover_seconds, _TAKEOVER_PAUSES * pause)
                # However far ahead a sweep has reached, engines can write old chains after it.
                is_recent = next_sweep <= progress.began + pause
                if is_recent and progress.erased_before >= _expired_before(
                    limits, next_sweep + lead
                ):
                    continue
                # Another fingerprint's shorter limit does not set the pace for this one.
                before = _expired_before(limits, max(now + pause, next_sweep) + lead)
                erasure = Erasure(before=before, fingerprint=fingerprint)
                deadline = self._tasks.deadline(_SWEEP_SECONDS)
                self._start(board.name, erasure, partial(board.erase, erasure, (), deadline))

    def _progress_of(self, place: str, fingerprint: str) -> _Progress:
        return self._progress.setdefault((place, fingerprint), _Progress(self._tasks.now()))

    def _start(
        self, place: str, erasure: Erasure, erase: Callable[[], Task[list[Receipt]]]
    ) -> None:
        """Start a sweep, unless the last one there is still running.

        Nothing waits for a sweep, so a slow or failed place delays only its own next sweep.
        """
        progress = self._progress_of(place, erasure.fingerprint)
        if progress.running and not progress.running.done():
            return
        if progress.running and (error := progress.running.exception()):
            self._stats.fault("internal", f"a sweep of {place} failed: {error!r}")
        is_over = erasure.before <= progress.erased_before and self._is_spent(erasure)
        progress.running = None
        if not is_over:
            progress.running = self._tasks.submit(self._sweep(progress, erasure.before, erase()))

    def _is_spent(self, erasure: Erasure) -> bool:
        """Whether the erasure covers every block that the fingerprint's limits will ever reach."""
        return all(erasure.before >= limit.until for limit in self._limits_of(erasure.fingerprint))

    def _sweep(
        self, progress: _Progress, before: float, erasing: Task[list[Receipt]]
    ) -> Task[None]:
        began = self._tasks.now()
        receipts = yield from erasing
        failed = [each for each in receipts if each.problem is not None]
        if failed:
            message = f"expired blocks could not be erased from {failed[0].place!a}"
            self._stats.fault("erasure", f"{message}: {problems_in(failed)!a}")
        else:
            progress.erased_before = max(progress.erased_before, before)
            progress.began = began
            progress.seconds = self._tasks.now() - began

    def _tend(self, follower: Follower) -> Task[None]:
        """Read a board's limits again, add those of this engine's blocks, and remove spent ones."""
        board = follower.board
        try:
            follower.limits = yield from board.limits()
            if not board.may_write:
                return
            for wanted in self._limits_of(self._fingerprint):
                yield from self._post_if_lacking(follower, wanted)
            if spent := list(filter(partial(self._can_go, follower), follower.limits)):
                yield from board.remove_limits(spent)
        except RemoteError as error:
            if error.kind != "missing":
                self._stats.fault("board", f"the limits of {board.name} cannot be kept: {error}")

    def _post_if_lacking(self, follower: Follower, wanted: AgeLimit) -> Task[None]:
        """Post a limit, unless the board has it for long enough or all its blocks have expired."""
        now = self._tasks.now()
        needed = wanted.until
        if math.isinf(wanted.until):
            term = max(wanted.seconds / _TERMS_AN_AGE, _LEAST_TERM_SECONDS)
            needed = now + term / 2
            wanted = wanted._replace(until=math.ceil(now + term))
        alike = [limit for limit in follower.limits if limit.is_like(wanted)]
        is_spent = wanted.expired_before(now) >= wanted.until
        if not is_spent and all(limit.until < needed for limit in alike):
            yield from follower.board.post_limit(wanted, replaced=alike)
            follower.limits = [*(each for each in follower.limits if each not in alike), wanted]

    def _can_go(self, follower: Follower, limit: AgeLimit) -> bool:
        """Whether a limit may leave the board: all that it covers expired long ago, and is gone."""
        if limit.expired_before(self._tasks.now() - _KEPT_SECONDS) < limit.until:
            return False
        if not follower.board.keeps_blocks:
            return True
        progress = self._progress_of(follower.board.name, limit.fingerprint)
        return progress.erased_before >= limit.until


def _pause_for(limits: Iterable[AgeLimit], now: float) -> float:
    """The time between sweeps, which follows from the shortest of these limits.

    A limit whose last block expired a whole age ago is left out.
    """
    ages = (limit.seconds for limit in limits if now < limit.until + 2 * limit.seconds)
    pause = min(ages, default=math.inf) / _SWEEPS_AN_AGE
    return min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)


def _expired_before(limits: Iterable[AgeLimit], time: float) -> float:
    return max(limit.expired_before(time) for limit in limits)
