"""A process *has its turn* at a `disk_path` while it holds a lock on that folder.

Only that process takes or tests the locks of the shards there. A test takes a shard's lock for a
moment, which another process could otherwise mistake for an engine.
"""

import contextlib
import errno
import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from .._ledger.origins import Erasure
from .._runtime import syscalls

BRIEF_SECONDS = 2.0
"""How long to wait for a turn, for work that is soon tried again."""
PATIENT_SECONDS = 20.0
"""How long a claim, an erasure of expired blocks or a command waits for a turn."""
PURGE_SECONDS = 60.0
"""How long a purge waits for a turn. Another engine may be purging a large shard."""
_RETRY_SECONDS = 0.005


def patience_for(erasure: Erasure) -> float:
    return PURGE_SECONDS if erasure.is_purge else PATIENT_SECONDS


@contextlib.contextmanager
def turn_at(root: Path, seconds: float) -> Iterator[None]:
    """Take the turn. Raises `TimeoutError` after `seconds`, and names the process that has it."""
    deadline = time.monotonic() + seconds
    while True:
        with ExitStack() as locks:
            # A folder that is missing or forbidden has no shards whose locks could be taken.
            if lock(locks, root, fcntl.LOCK_EX) or not os.access(root, os.R_OK):
                yield
                return
        if time.monotonic() > deadline:
            raise TimeoutError(f"{_holder_of(root)} has kept its lock on {root} for {seconds:g} s")
        # `flock` has no timeout, and nothing else tells when another process lets go.
        time.sleep(_RETRY_SECONDS)


def lock(locks: ExitStack, path: Path, mode: int, flags: int = os.O_RDONLY) -> bool:
    """Lock a file or folder until `locks` closes. False if it is held, missing or forbidden.

    The kernel drops a lock with its process, so none goes stale.
    """
    try:
        descriptor = syscalls.open(path, flags)
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.EACCES, errno.EPERM, errno.EROFS):
            return False
        raise
    locks.callback(os.close, descriptor)
    try:
        syscalls.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _holder_of(root: Path) -> str:
    """Name the process that has the turn, for a message.

    Only its id and name are given, since its command line could show a tenant's salt.
    """
    with contextlib.suppress(OSError):
        status = root.stat()
        file = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}:{status.st_ino}"
        for line in Path("/proc/locks").read_text().splitlines():
            _, kind, _, _, pid, locked, *_ = line.split()
            if kind == "FLOCK" and locked == file:
                name, _, rest = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")
                stopped = ", which is stopped," if rest.startswith(("T", "t")) else ""
                return f"the process {name}){stopped}"
    return "a process in another container or on another machine"
