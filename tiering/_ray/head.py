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
    """Make the head's folder, and remove those of killed heads. Call it before importing Ray."""
    temp = tempfile.gettempdir()
    parent = Path(temp if len(os.fsencode(temp)) <= _LONGEST_TEMP else "/tmp")
    for old in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), open(old / _MARKER) as marker:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if old.lstat().st_uid == os.getuid():
                shutil.rmtree(old)
    home = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
    # Locked before it has its name, so that another driver never takes it for abandoned.
    fcntl.flock(os.open(home / "new", os.O_CREAT | os.O_RDWR, 0o600), fcntl.LOCK_EX)
    (home / "new").rename(home / _MARKER)
    # Without this file a head asks cloud metadata services about the machine.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.setdefault("PYTHONUSERBASE", site.getuserbase())
    os.environ.update(HOME=str(home), RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    # Ray runs actors at a low priority, where a busy engine would starve its own flushers.
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
    os.environ.pop("RAY_ADDRESS", None)
    # Where its extras seem to be missing, Ray starts agents that collect and serve no metrics.
    sys.modules["ray.dashboard.optional_deps"] = None  # type: ignore[assignment]
    return home


def head_options(home: Path) -> dict[str, Any]:
    return {
        "address": "local",
        "num_cpus": 0,
        "num_gpus": 0,
        "include_dashboard": False,
        "object_store_memory": _OBJECT_STORE_BYTES,
        "_temp_dir": str(home / "r"),  # Ray opens its own folder to every user.
    }
