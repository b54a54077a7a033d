"""Where an actor runs, and in which Python."""

import shlex
from typing import Any, NamedTuple

from .._runtime.interpreter import Interpreter

# Runs the worker's Python, which is in $0, or else the node's `python3`. The node may lack the
# worker's if the engine runs in a container of its own.
_RUN_PYTHON = 'test -x "$0" && exec "$0" "$@"; exec python3 "$@"'


class Place(NamedTuple):
    """A node, and the Python of a worker there, or None for the node's own.

    The node's own Python may lack kvtier, or have another version of it. The worker's is already
    there, so nothing is copied or installed, however kvtier was installed.
    """

    node: str
    python: Interpreter | None

    def actor_options(self) -> dict[str, Any]:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        options: dict[str, Any] = {
            # With no CPU it takes nothing that could be scheduled, and starts on a full node.
            "num_cpus": 0,
            "scheduling_strategy": NodeAffinitySchedulingStrategy(self.node, soft=False),
        }
        if self.python:
            options["runtime_env"] = {
                "py_executable": shlex.join(["sh", "-c", _RUN_PYTHON, self.python.executable]),
                "env_vars": {"PYTHONPATH": self.python.path},
            }
        return options
