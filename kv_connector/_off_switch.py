"""Turns kvtier off, and leaves the engine serving, if its own scheduler half ever raises."""

import contextlib
from collections.abc import Callable, Iterable
from typing import TypeVar

from ..tiering._runtime import Load, Step
from ._scheduler import SchedulerHalf

T = TypeVar("T")


class OffSwitch:
    """Guards each of the scheduler half's calls. Once one has raised, it makes no more."""

    def __init__(self, half: SchedulerHalf) -> None:
        self.half = half
        self.tripped = False
        self.promised: list[str] = []  # Requests that vLLM now expects a load for.
        self._step = 0

    def run(self, fallback: T, hook: Callable[..., T], *args: object) -> T:
        """Call `hook(*args)`. Returns `fallback` if it raises, or if an earlier hook has."""
        if not self.tripped:
            try:
                return hook(*args)
            except Exception as error:
                self.tripped = True
                with contextlib.suppress(Exception):
                    self.half.turn_off(repr(error))
        return fallback

    def plan_step(self, scheduled: dict[str, int], preempted: Iterable[str]) -> Step:
        """The next step. Once kvtier is off, the step only fails the loads that were promised."""
        self._step += 1
        step = self.run(None, self.half.plan_step, self._step, scheduled, preempted)
        promised = self.promised
        self.promised = []
        if step is not None:
            return step
        # Without a report of their loads, these requests would wait for ever.
        loads = [Load(request, refusal="kvtier is off") for request in promised]
        return Step(
            self._step, stores=[], overtaken=[], before_compute=[], before_loads=[], loads=loads
        )
