"""Has the workers check their weights: before blocks leave the engine, and after each reset.

A check *vouches for* a block by finding the weights unchanged after the step that computed it. Only
such blocks may go to the disk, the bucket or a peer.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from enum import Enum

from .._ledger.ledger import Ledger
from .._ledger.vouching import NEVER
from .._runtime.messages import Weighing
from .._runtime.rpc import RemoteError
from .._runtime.stats import Stats
from .._runtime.tasks import TaskLoop, ask
from .._runtime.waiting import Condition, Deadline, Task, Wait
from .offload import Offloader
from .request import RequestState
from .workers import Workers

WAIT_SECONDS = 5.0
"""The longest that a request, or a reset, waits for a check."""
# The pause after a check is `_PAUSE_FACTOR` times as long as the check, up to `_LONGEST_PAUSE`. It
# is never under `_LEAST_FACTOR` times as long, so that slow checks take at most about a tenth of
# the time.
_PAUSE_FACTOR = 50
_LEAST_FACTOR = 10
_SHORTEST_PAUSE = 0.01
_LONGEST_PAUSE = 10.0
_HURRIED_PAUSE = 0.002
_RETRY_SECONDS = 1.0
_CALL_SECONDS = 120.0


class Verdict(Enum):
    KNOWN = "the tiers hold KV of the present weights"
    PENDING = "a check is under way"
    UNKNOWN = "the check has failed or is late, so nothing may be loaded"


class _Doubt:
    """The weights may have changed. Only a check that begins after a request asked can end it."""

    asked_at: float | None = None


class WeightChecks:
    """Decides when the weights are checked. Until it is started, all blocks count as vouched for.

    The manager owns it, and its lock guards it.
    """

    def __init__(
        self,
        ledger: Ledger,
        offloader: Offloader,
        workers: Workers,
        tasks: TaskLoop,
        stats: Stats,
        checked: Condition,
        is_lasting: bool,
        on_change: Callable[[str], None],
    ) -> None:
        """`checked` is notified after each check. `on_change` gets the name of a changed tensor."""
        self._ledger = ledger
        self._offloader = offloader
        self._connections = workers.connections
        self._tasks = tasks
        self._stats = stats
        self._checked = checked
        self._is_lasting = is_lasting
        self._on_change = on_change
        self._is_on = False
        self._doubt: _Doubt | None = None
        self._changes = [0] * len(workers.connections)  # How many each worker has reported.
        self._hurrying = 0  # How many callers wait for blocks to be written.
        self._unfinished = 0  # Checks that found some weights asleep or on the move.
        self._has_work = Condition()

    def start(self) -> None:
        self._is_on = True
        self.doubt()  # Weights can be changed between the start and the first request.
        self._tasks.keep_running(self._run)

    @property
    def is_in_doubt(self) -> bool:
        return self._doubt is not None

    def doubt(self) -> None:
        """Have the next lookup ask for a check.

        The check does not start now, because a trainer may change the weights only after a reset.
        """
        if self._is_on:
            self._doubt = _Doubt()

    def before_lookup(self) -> Verdict:
        """Whether a lookup may use the tiers. The first call after `doubt` asks for a check."""
        if not self._doubt:
            return Verdict.KNOWN
        now = self._tasks.now()
        if self._doubt.asked_at is None:
            self._doubt.asked_at = now
            self._has_work.notify()
        return Verdict.PENDING if now < self._doubt.asked_at + WAIT_SECONDS else Verdict.UNKNOWN

    def note_computed(self, request: RequestState, ends: Mapping[int, int]) -> None:
        """Record which step computed a request's rows. Call this before they enter the device.

        `ends` maps each row to the token at which its block ends.
        """
        if not (self._is_on and self._is_lasting):
            return
        ledger = self._ledger
        step = self._offloader.written_by
        limit = self.vouchable_tokens(request)
        vouchable = [row for row, end in ends.items() if end <= limit]
        if len(vouchable) < len(ends):
            ledger.note_computed([row for row, end in ends.items() if end > limit], NEVER)
        if vouchable:
            if not ledger.vouching.needs_check:
                self._has_work.notify()
            ledger.note_computed(vouchable, step)
            ledger.vouching.newest = step

    def vouchable_tokens(self, request: RequestState) -> float:
        """How much of a request's KV a check can vouch for."""
        ledger = self._ledger
        if ledger.vouching.has_foreign and not request.is_traced:
            request.is_traced = True
            # What is computed on top of another connector's blocks is no better known than they.
            if request.vouchable_tokens and ledger.has_refused_blocks(request.prompt):
                request.vouchable_tokens = 0
        return request.vouchable_tokens

    @contextlib.contextmanager
    def hurried(self) -> Iterator[None]:
        """Run checks back to back within this context, for a caller that waits for writes."""
        self._hurrying += 1
        self._has_work.notify()
        try:
            yield
        finally:
            self._hurrying -= 1

    def confirm(self, deadline: Deadline, is_patient: bool = True) -> Task[bool]:
        """Wait for a check of all that has been computed so far. False if none came in time.

        True does not mean that the weights are unchanged: `Vouching.is_over` tells that. Without
        `is_patient`, this also gives up at a check that could not read all the weights.
        """
        vouching = self._ledger.vouching
        step = vouching.newest
        unfinished = self._unfinished

        def is_confirmed() -> bool:
            return vouching.checked >= step or vouching.is_over

        def is_settled() -> bool:
            return is_confirmed() or (not is_patient and self._unfinished > unfinished)

        with self.hurried():
            yield from self._checked.until(is_settled, deadline)
        return is_confirmed()

    def _is_asked(self) -> bool:
        return self._doubt is not None and self._doubt.asked_at is not None

    def _is_awaited(self) -> bool:
        """Whether a request, or a caller that drains, is waiting for the next check."""
        if self._hurrying:
            return True
        return self._is_asked() and self.before_lookup() is Verdict.PENDING

    def _run(self) -> Task[None]:
        due = self._tasks.deadline(0.0)
        while True:
            if not self._is_asked() and not self._ledger.vouching.needs_check:
                yield self._has_work.wait()
            elif not due.has_passed and not self._is_awaited():
                yield self._has_work.wait(due.seconds_left)
            else:
                pause = yield from self._check()
                due = self._tasks.deadline(pause)
                yield Wait(seconds=_HURRIED_PAUSE)

    def _check(self) -> Task[float]:
        """Check once, and give the pause that is due before the next."""
        step = self._offloader.written_by
        doubt = self._doubt if self._is_asked() else None
        try:
            answers: list[Weighing] = yield from ask(
                self._connections, "check_weights", seconds=_CALL_SECONDS, returns=Weighing
            )
        except RemoteError as error:
            self._stats.fault("weights_check", f"the weights could not be checked: {error}")
            self._checked.notify()
            yield Wait(seconds=_RETRY_SECONDS)
            return 0.0
        self._note_changes(answers)
        if not all(answer.is_complete for answer in answers):
            self._unfinished += 1
            self._checked.notify()
            return _RETRY_SECONDS
        # A doubt that arose, or was first asked about, during this check needs another check.
        if doubt is self._doubt:
            self._doubt = None
        self._vouch(step)
        seconds = max(answer.seconds for answer in answers)
        pause = min(_PAUSE_FACTOR * seconds, _LONGEST_PAUSE)
        return max(pause, _LEAST_FACTOR * seconds, _SHORTEST_PAUSE)

    def _note_changes(self, answers: list[Weighing]) -> None:
        pairs = zip(answers, self._changes, strict=True)
        changed = [answer.tensor for answer, known in pairs if answer.changes != known]
        self._changes = [answer.changes for answer in answers]
        if changed:
            self._ledger.vouching.is_over = True
            self._on_change(changed[0])

    def _vouch(self, step: int) -> None:
        """Vouch for the blocks up to this step, and wake whatever waits for that."""
        vouching = self._ledger.vouching
        if not vouching.is_over:
            vouching.checked = step
        self._checked.notify()
