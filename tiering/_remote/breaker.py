"""Sets reads from the bucket, or writes to it, aside while they keep failing."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from .._interfaces import SinkState
from .._runtime.stats import log
from .._runtime.waiting import Task, Wait
from .._scheduler.tier import TierParts

FIRST_PAUSE = 5.0
_LONGEST_PAUSE = 300.0
_PROBE_SECONDS = 5.0
# It takes both, since one hiccup fails all the requests that are under way.
_STRIKES = 5
_FAILING_SECONDS = 1.0


class Breaker:
    """The manager's lock guards it."""

    def __init__(self, core: TierParts, work: str, probe: Callable[[], Future[Any]]) -> None:
        self.state: SinkState = "ready"
        self._core = core
        self._work = work
        self._probe = probe
        self._strikes = 0
        self._since = 0.0
        self._pause = FIRST_PAUSE

    def worked(self) -> None:
        self._strikes = 0
        self._pause = FIRST_PAUSE

    def failed(self, problem: object, is_certain: bool = False) -> None:
        if self.state != "ready":
            return
        stats = self._core.stats
        now = self._core.tasks.now()
        self._since = self._since if self._strikes else now
        self._strikes += 1
        if is_certain or (self._strikes >= _STRIKES and now >= self._since + _FAILING_SECONDS):
            message = f"remote {self._work} are set aside for {self._pause:g} s: {problem}"
            stats.fault("remote_aside", message)
            self.state = "aside"
            self._core.tasks.start(self._try_again())
        else:
            stats.fault("remote", f"a request to the remote tier failed: {problem}")

    def _try_again(self) -> Task[None]:
        while self.state == "aside":
            yield Wait(seconds=self._pause)
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            yield Wait([answer := self._probe()], _PROBE_SECONDS)
            if self.state == "aside" and answer.done() and not answer.exception():
                log.info("kvtier: remote %s are tried again", self._work)
                self.state = "ready"
                self._strikes = 0
