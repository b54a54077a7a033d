"""Starts a helper process that ends with the process which started it, however that dies."""

import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .interpreter import this_interpreter
from .rpc import Channel, Handlers, start_thread

# vLLM's CPU platform sets these for its own workers, and no helper has a use for them.
_FOR_VLLM = ("LD_PRELOAD", "OMP_", "GOMP_", "KMP_")


class Helper(NamedTuple):
    process: subprocess.Popen[bytes]
    channel: Channel  # The helper has the other end as its standard input, and ends with it.


def start_helper(module: str, arguments: Sequence[str], env: Mapping[str, str]) -> Helper:
    """Run a module of this same kvtier. Raises `OSError`."""
    env = {name: value for name, value in env.items() if not name.startswith(_FOR_VLLM)}
    env["PYTHONPATH"] = this_interpreter().path
    ours, theirs = socket.socketpair()
    with theirs:
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *arguments],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=env,
                start_new_session=True,
            )
        except OSError:
            ours.close()
            raise
    start_thread("reaper", process.wait)
    return Helper(process, Channel(ours, Handlers()))


def start_server(function: str, arguments: Sequence[str]) -> Channel:
    """Start a process that answers calls, and give the channel to it.

    `function`, written as `module:name`, adds the process's handlers (see `child.py`). Closing the
    channel kills the process, since a frozen one would not exit by itself.
    """
    env = os.environ | {"OPENBLAS_NUM_THREADS": "1"}  # numpy would start a thread for each core.
    process, channel = start_helper(f"{__package__}.child", [function, *arguments], env)
    channel.closed.add_done_callback(lambda _: process.kill())
    return channel
