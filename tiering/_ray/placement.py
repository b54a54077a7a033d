"""Where an actor runs, and in which Python."""

import shlex
from typing import Any, NamedTuple

from .._runtime.interpreter import Interpreter

# An engine in a container of its own may have a Python that its node lacks.
_OR_THE_NODES = 'test -x "$0" && exec "$0" "$@"; exec python3 "$@"'


class Place(NamedTuple):
    """A node, and the Python of a worker there, or None for the node's own.

    The node's may lack kvtier, or have another version. Naming what is there already copies and
    installs nothing, however kvtier came.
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
                "py_executable": shlex.join(["sh", "-c", _OR_THE_NODES, self.python.executable]),
                "env_vars": {"PYTHONPATH": self.python.path},
            }
        return options
