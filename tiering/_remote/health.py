"""Sets reads from the bucket, or writes to it, aside while they keep failing."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from .._interfaces import SinkState
from .._runtime.retries import Backoff, Breaker
from .._runtime.stats import Stats, log
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Condition, Task, Wait

FIRST_PAUSE = 5.0
_LONGEST_PAUSE = 300.0
_PROBE_SECONDS = 5.0
# A number of failures is not enough alone, since one hiccup fails every request that is under way.
_STRIKES = 5
_FAILING_SECONDS = 1.0


class Availability:
    """Whether one kind of request is being sent to the bucket. The manager's lock guards it."""

    def __init__(
        self,
        requests: str,
        probe: Callable[[], Future[Any]],
        changed: Condition,
        tasks: TaskLoop,
        stats: Stats,
    ) -> None:
        """`requests` names the kind in messages. `probe` sends a request that tests the server."""
        self.state: SinkState = "ready"
        self._requests = requests
        self._probe = probe
        self._changed = changed
        self._tasks = tasks
        self._stats = stats
        backoff = Backoff(FIRST_PAUSE, _LONGEST_PAUSE)
        self._breaker = Breaker(tasks.now, backoff, _STRIKES, _FAILING_SECONDS)

    def worked(self) -> None:
        self._breaker.worked()

    def failed(self, problem: object) -> None:
        """Count a failed request, and set the kind aside if there have been too many."""
        if self.state != "ready":
            return
        pause = self._breaker.failed()
        if pause is None:
            self._stats.fault("remote", f"a request to the remote tier failed: {problem}")
        else:
            self._begin_pause(pause, problem)

    def set_aside(self, problem: object) -> None:
        """Stop sending at once, for a problem that needs no second failure to confirm it."""
        if self.state == "ready":
            self._begin_pause(self._breaker.trip(), problem)

    def turn_off(self) -> None:
        self._enter("off")

    def _enter(self, state: SinkState) -> None:
        self.state = state
        self._changed.notify()

    def _begin_pause(self, pause: float, problem: object) -> None:
        message = f"remote {self._requests} are set aside for {pause:g} s: {problem}"
        self._stats.fault("remote_aside", message)
        self._enter("aside")
        self._tasks.start(self._probe_until_answered(pause))

    def _probe_until_answered(self, pause: float) -> Task[None]:
        while True:
            # The retry is timed, because nothing tells this process that the server is back.
            yield Wait(seconds=pause)
            answer = self._probe()
            yield Wait([answer], _PROBE_SECONDS)
            if self.state == "off":
                return
            if answer.done() and not answer.exception():
                log.info("kvtier: remote %s are tried again", self._requests)
                self._enter("ready")
                return
            pause = self._breaker.trip()


class BucketHealth(NamedTuple):
    """The bucket's availability for reads and for writes.

    The two are set aside separately, since a full or throttled bucket can still serve reads.
    """

    reads: Availability
    writes: Availability

    @property
    def state(self) -> SinkState:
        """The state for uploads. An upload needs both kinds, since it first asks what is there."""
        if self.reads.state != "ready":
            return self.reads.state
        return self.writes.state

    def turn_off(self) -> None:
        self.reads.turn_off()
        self.writes.turn_off()
