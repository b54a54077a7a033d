"""Runs an engine's kind of task in a command, which has no manager."""

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from ..tiering._runtime.runtime import Runtime
from ..tiering._runtime.stats import Stats
from ..tiering._runtime.tasks import TaskLoop
from ..tiering._runtime.waiting import Task

T = TypeVar("T")


class CommandTasks(NamedTuple):
    runtime: Runtime
    tasks: TaskLoop

    @staticmethod
    @contextlib.contextmanager
    def start() -> Iterator["CommandTasks"]:
        with contextlib.closing(Runtime()) as runtime:
            yield CommandTasks(runtime, TaskLoop(runtime, threading.RLock(), Stats(runtime.now)))

    def run(self, task: Task[T]) -> T:
        """Block until a task has ended. It must have deadlines of its own."""
        return self.tasks.submit(task).result()
