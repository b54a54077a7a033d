"""Has an idle engine take empty steps, since vLLM publishes its events only in a step."""

import math
from collections.abc import Callable
from typing import Protocol

from ..tiering._runtime import Runtime

LOOK_SECONDS = 0.2
BURST_SECONDS = 10.0
# A router asks for what it has missed only once it hears a live batch. So a new engine sends one
# now and then, but not for ever: vLLM's workers poll for a while after each step.
BEAT_SECONDS = 2.0
NEW_SECONDS = 120.0


class EngineLoop(Protocol):
    def may_step(self) -> bool:
        """False while it is paused, asleep or stopping, each of which waits for it to be idle."""

    def wake(self) -> None:
        """Any thread may call it."""


class IdleSteps:
    """A thread of its own starts and ends bursts of steps. The scheduler's thread asks."""

    def __init__(self, runtime: Runtime, has_news: Callable[[], bool]) -> None:
        self._runtime = runtime
        self._has_news = has_news
        self._loop: EngineLoop | None = None
        self._burst_began = self._last_step = self._new_until = -math.inf
        self._owes_beat = False

    def start(self, loop: EngineLoop) -> None:
        """An engine with no loop of its own never calls it, and steps only for requests."""
        self._loop, self._new_until = loop, self._runtime.now() + NEW_SECONDS
        self._runtime.repeat("idle-steps", self._tick)

    def stop(self) -> None:
        self._loop = None

    def wants_step(self) -> bool:
        if not (loop := self._loop) or self._runtime.now() >= self._burst_began + BURST_SECONDS:
            return False
        return (self._owes_beat or self._has_news()) and loop.may_step()

    def step_returned(self) -> bool:
        """Whether this step should publish something, even if there is no news."""
        owed, self._owes_beat, self._last_step = self._owes_beat, False, self._runtime.now()
        return owed

    def _tick(self) -> float:
        now = self._runtime.now()
        if self._burst_began > -math.inf and not self.wants_step():
            lasted = now - self._burst_began
            self._burst_began = -math.inf
            return lasted  # It rests for as long.
        if self._burst_began == -math.inf and now >= self._last_step + LOOK_SECONDS:
            self._owes_beat |= self._last_step + BEAT_SECONDS <= now < self._new_until
            if self._owes_beat or self._has_news():
                self._burst_began = now
        if (loop := self._loop) and self.wants_step():
            loop.wake()
        return LOOK_SECONDS
