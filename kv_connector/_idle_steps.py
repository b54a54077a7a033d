"""Has an idle engine take empty steps, since vLLM publishes its events only in a step."""

import math
from collections.abc import Callable
from typing import Protocol

from ..tiering._runtime import Runtime

LOOK_SECONDS = 0.2  # Between looks for news. An engine that has stepped since is not idle.
BURST_SECONDS = 10.0  # The longest that an idle engine is kept stepping without a rest.
# A router asks for what it has missed only once it hears a live batch. So a new engine sends one,
# a *beat*, now and then. It stops later, because vLLM's workers poll for a while after each step.
BEAT_SECONDS = 2.0
NEW_SECONDS = 120.0


class EngineLoop(Protocol):
    def may_step(self) -> bool:
        """False while the engine is paused, asleep or stopping: those wait until it is idle."""

    def wake(self) -> None:
        """Have the loop look for work. Any thread may call it."""


class IdleSteps:
    """Decides when an idle engine steps.

    A thread of its own starts and ends bursts of steps. The scheduler's thread calls `wants_step`.
    """

    def __init__(self, runtime: Runtime, has_news: Callable[[], bool]) -> None:
        self._runtime = runtime
        self._has_news = has_news
        self._loop: EngineLoop | None = None
        self._burst_began: float | None = None  # None between bursts.
        self._last_step = -math.inf
        self._new_until = -math.inf
        self._owes_beat = False

    def start(self, loop: EngineLoop) -> None:
        """Start the thread. An engine with no loop never calls this, and takes no idle steps."""
        self._loop = loop
        self._new_until = self._runtime.now() + NEW_SECONDS
        self._runtime.repeat("idle-steps", self._tick)

    def stop(self) -> None:
        self._loop = None

    def wants_step(self) -> bool:
        """Whether the engine should take a step now, even if it has no request."""
        loop = self._loop
        began = self._burst_began
        if not loop or began is None or self._runtime.now() >= began + BURST_SECONDS:
            return False
        return (self._owes_beat or self._has_news()) and loop.may_step()

    def step_returned(self) -> bool:
        """Returns whether this step should publish something, even if there is no news."""
        owed = self._owes_beat
        self._owes_beat = False
        self._last_step = self._runtime.now()
        return owed

    def _tick(self) -> float:
        """End or start a burst, and wake the engine. Returns the seconds until the next tick."""
        now = self._runtime.now()
        began = self._burst_began
        if began is not None and not self.wants_step():
            self._burst_began = None
            return now - began  # The engine rests for as long as the burst lasted.
        if began is None and now >= self._last_step + LOOK_SECONDS:
            if self._last_step + BEAT_SECONDS <= now < self._new_until:
                self._owes_beat = True
            if self._owes_beat or self._has_news():
                self._burst_began = now
        loop = self._loop
        if loop and self.wants_step():
            loop.wake()
        return LOOK_SECONDS
