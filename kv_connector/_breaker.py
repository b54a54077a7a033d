"""Turns kvtier off, and leaves the engine serving, if its own scheduler half ever raises."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from ..tiering._runtime.messages import Step, refused_load
from ._scheduler import SchedulerHalf

T = TypeVar("T")


class Breaker:
    def __init__(self, half: SchedulerHalf) -> None:
        self.half = half
        self.tripped = False
        self.promised: list[str] = []  # Requests that vLLM now expects a load for.
        self._step = 0

    def run(self, fallback: T, hook: Callable[..., T], *args: object) -> T:
        if not self.tripped:
            try:
                return hook(*args)
            except Exception as error:
                self.tripped = True
                with self.half.cache.tasks.lock:
                    self.half.cache.tasks.stats.fault("internal", f"off until a restart: {error!r}")
                    with contextlib.suppress(Exception):
                        self.half.give_up()
        return fallback

    def plan_step(self, scheduled: dict[str, int]) -> Step:
        self._step += 1
        step = self.run(None, self.half.plan_step, self._step, scheduled)
        promised, self.promised = self.promised, []
        if step is None:  # Or those requests would wait for ever.
            loads = [refused_load(request, "kvtier is off") for request in promised]
            return Step(self._step, [], [], [], [], loads)
        return step
