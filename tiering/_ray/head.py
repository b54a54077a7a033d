"""The surroundings of a private Ray head: on loopback, silent, and leaving nothing behind."""

import contextlib
import fcntl
import os
import shutil
import site
import sys
import tempfile
from pathlib import Path
from typing import Any

_PREFIX = "kvtier-ray-"
_MARKER = "kvtier.lock"
# Ray makes sockets up to 70 characters below its folder, and a socket's path ends at 107.
_LONGEST_TEMP = 14
_OBJECT_STORE_BYTES = 80 << 20


def make_home() -> Path:
    """Make the head's *home*, a temporary folder, and set this process up to use it.

    Call it before importing Ray.
    """
    temp = tempfile.gettempdir()
    parent = Path(temp if len(os.fsencode(temp)) <= _LONGEST_TEMP else "/tmp")
    _remove_abandoned_homes(parent)
    home = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    _lock_until_exit(home)
    # Without this file a head asks cloud metadata services about the machine.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    _set_environment(home)
    # Where its extras seem to be missing, Ray starts agents that collect and serve no metrics.
    sys.modules["ray.dashboard.optional_deps"] = None  # type: ignore[assignment]
    return home


def head_options(home: Path) -> dict[str, Any]:
    """The arguments with which `ray.init` starts the smallest head that will do."""
    return {
        "address": "local",
        "num_cpus": 0,
        "num_gpus": 0,
        "include_dashboard": False,
        "object_store_memory": _OBJECT_STORE_BYTES,
        "_temp_dir": str(home / "r"),  # Ray opens its own folder to every user.
    }


def _remove_abandoned_homes(parent: Path) -> None:
    """Remove this user's homes whose lock files are free, since their drivers were killed."""
    for home in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), open(home / _MARKER) as marker:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if home.lstat().st_uid == os.getuid():
                shutil.rmtree(home)


def _lock_until_exit(home: Path) -> None:
    """Create the home's lock file, and hold its lock for as long as this process lives.

    The file gets its name only once it is locked. Otherwise another driver could find it unlocked,
    and remove the home as abandoned.
    """
    unnamed = home / "new"
    descriptor = os.open(unnamed, os.O_CREAT | os.O_RDWR, 0o600)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    unnamed.rename(home / _MARKER)


def _set_environment(home: Path) -> None:
    # Ray's processes must still find the packages under the user's real home.
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ["HOME"] = str(home)
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Ray then listens only on loopback.
    # Ray runs actors at a low priority, where a busy engine would starve its own flushers.
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
    os.environ.pop("RAY_ADDRESS", None)
