"""Names for the kernel and the network namespace that this process runs in."""

import functools
import os
import socket
from pathlib import Path


@functools.cache
def boot_id() -> str:
    """A name that is equal for just those processes that run on one kernel."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def this_machine() -> str:
    """A name that is equal for processes that can reach each other's abstract sockets.

    Those reach only within a network namespace. The name begins with the host's.
    """
    return f"{socket.gethostname()} {boot_id()} {os.stat('/proc/thread-self/ns/net').st_ino}"
