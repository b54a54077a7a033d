"""Has the workers check their weights: before blocks leave the engine, and after each reset."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from enum import Enum

import numpy as np

from .._ledger.vouching import NEVER
from .._runtime.messages import Weighing
from .._runtime.rpc import RemoteError
from .._runtime.tasks import Signal, Task, Wait, ask, in_steps
from .core import Core
from .request import RequestState

WAIT_SECONDS = 5.0
"""The longest that a request, or a reset, waits for a check."""
# A pause of this many times a check's length follows it. That is at most `_LONGEST_PAUSE`, unless
# checks are so slow that they would then take over a tenth of the time.
_PAUSE_FACTOR = 50
_LEAST_FACTOR = 10
_SHORTEST_PAUSE = 0.01
_LONGEST_PAUSE = 10.0
_RETRY_SECONDS = 1.0
_CALL_SECONDS = 120.0
_ROWS_AT_ONCE = 4096


class Verdict(Enum):
    KNOWN = "the tiers hold KV of the present weights"
    PENDING = "a check is under way"
    UNKNOWN = "the check has failed or is late, so nothing may be loaded"


class _Doubt:
    """The weights may have changed. No check that began before a request asked can end it."""

    asked_at: float | None = None


class WeightChecks:
    """The manager owns it, and its lock guards it."""

    def __init__(self, core: Core, on_change: Callable[[str], None]) -> None:
        """`on_change` is told the name of a tensor that has changed."""
        self._core = core
        self._on_change = on_change
        self._is_on = core.engine.checks_weights and core.workers.host.slots > 0
        # Weights can be changed between the start and the first request.
        self._doubt = _Doubt() if self._is_on else None
        self._changes = [0] * len(core.workers.connections)
        self._hurried = 0
        self._unfinished = 0  # Checks that found some weights asleep or on the move.
        self._work = Signal()
        if self._is_on:
            core.tasks.keep_running(self._run)

    @property
    def is_in_doubt(self) -> bool:
        return self._doubt is not None

    def doubt(self) -> None:
        """Weights are changed before a reset or after it, so the next request asks for a check."""
        if self._is_on:
            self._doubt = _Doubt()

    def before_lookup(self) -> Verdict:
        if not self._doubt:
            return Verdict.KNOWN
        now = self._core.now()
        if self._doubt.asked_at is None:
            self._doubt.asked_at = now
            self._work.ring()
        return Verdict.PENDING if now < self._doubt.asked_at + WAIT_SECONDS else Verdict.UNKNOWN

    def note_computed(self, request: RequestState, ends: Mapping[int, int]) -> None:
        """Call it before a request's rows enter the device. `ends` has each one's last token."""
        if not (self._is_on and self._core.settings.lasting):
            return
        ledger = self._core.ledger
        step = self._core.offloader.written_by
        limit = self.vouchable_tokens(request)
        vouchable = [row for row, end in ends.items() if end <= limit]
        if len(vouchable) < len(ends):
            ledger.note_computed([row for row, end in ends.items() if end > limit], NEVER)
        if vouchable:
            if not ledger.vouching.needs_check:
                self._work.ring()
            ledger.note_computed(vouchable, step)
            ledger.vouching.newest = step

    def vouchable_tokens(self, request: RequestState) -> float:
        """How much of a request's KV a check can vouch for."""
        ledger = self._core.ledger
        if ledger.vouching.has_foreign and not request.is_traced:
            request.is_traced = True
            # What is computed on top of another connector's blocks is no better known than they.
            if request.vouchable_tokens and ledger.has_refused_blocks(request.prompt):
                request.vouchable_tokens = 0
        return request.vouchable_tokens

    @contextlib.contextmanager
    def hurried(self) -> Iterator[None]:
        """Someone waits for blocks to be written, so there is no pause between checks."""
        self._hurried += 1
        self._work.ring()
        try:
            yield
        finally:
            self._hurried -= 1

    def confirm(self, deadline: float, is_patient: bool = True) -> Task[bool]:
        """Wait for a check of all that has been computed so far. False if none came in time.

        Unless it is patient, it also gives up at a check that could not read all the weights.
        """
        vouching = self._core.ledger.vouching
        step = vouching.newest
        unfinished = self._unfinished
        with self.hurried():
            while vouching.checked < step and not vouching.is_over:
                has_failed = self._unfinished > unfinished
                if self._core.now() >= deadline or (has_failed and not is_patient):
                    return False
                yield Wait(seconds=0.002)
        return True

    def _is_asked(self) -> bool:
        return self._doubt is not None and self._doubt.asked_at is not None

    def _run(self) -> Task[None]:
        core = self._core
        vouching = self._core.ledger.vouching
        due = 0.0
        while True:
            if not self._is_asked() and not vouching.needs_check:
                yield self._work.wait()
            elif core.now() < due and not self._hurried and not self._is_awaited():
                yield self._work.wait(due - core.now())
            else:
                pause = yield from self._check()
                due = core.now() + pause
                yield Wait(seconds=0.002)

    def _is_awaited(self) -> bool:
        return self._is_asked() and self.before_lookup() is Verdict.PENDING

    def _check(self) -> Task[float]:
        """Gives the pause that is due before the next."""
        core = self._core
        step = core.offloader.written_by
        doubt = self._doubt if self._is_asked() else None
        workers = core.workers.connections
        try:
            answers: list[Weighing] = yield from ask(
                workers, "check_weights", seconds=_CALL_SECONDS, returns=Weighing
            )
        except RemoteError as error:
            core.stats.fault("weights_check", f"the weights could not be checked: {error}")
            yield from self._tell_sinks(core.ledger.vouching.checked)
            yield Wait(seconds=_RETRY_SECONDS)
            return 0.0
        self._note_changes(answers)
        if not all(answer.is_complete for answer in answers):
            self._unfinished += 1
            return _RETRY_SECONDS
        if doubt is self._doubt:
            self._doubt = None
        yield from self._tell_sinks(step)
        seconds = max(answer.seconds for answer in answers)
        pause = min(_PAUSE_FACTOR * seconds, _LONGEST_PAUSE)
        return max(pause, _LEAST_FACTOR * seconds, _SHORTEST_PAUSE)

    def _note_changes(self, answers: list[Weighing]) -> None:
        pairs = zip(answers, self._changes, strict=True)
        changed = [answer.tensor for answer, known in pairs if answer.changes != known]
        self._changes = [answer.changes for answer in answers]
        if changed:
            self._core.ledger.vouching.is_over = True
            self._on_change(changed[0])

    def _tell_sinks(self, step: int) -> Task[None]:
        """Vouch for the blocks up to this step, and wake whatever waits for that."""
        core = self._core
        vouching = self._core.ledger.vouching
        before = vouching.checked
        if not vouching.is_over:
            vouching.checked = step
        for notice in core.after_check:
            notice()
        if core.settings.pool and vouching.checked > before:
            yield from in_steps(self._offer_to_peers(before))

    def _offer_to_peers(self, after: int) -> Iterator[None]:
        ledger = self._core.ledger
        computed_in = ledger.vouching.computed_in
        for rows in ledger.blocks.where_in_pieces(computed_in, -1, _ROWS_AT_ONCE):
            ledger.states.changed(rows[np.asarray(computed_in)[rows] > after].tolist())
            yield
