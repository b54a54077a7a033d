"""Asks a Ray cluster's head one question, with this environment's token. Run it as a module.

It has a process of its own, because Ray's client can print, hang or abort.
"""

import os
import subprocess
import sys
from enum import IntEnum

_CALL_SECONDS = 3
_PROCESS_SECONDS = 60.0


class Answer(IntEnum):
    """The process's exit status."""

    ACCEPTED = 0
    UNKNOWN = 1
    TOKEN_REFUSED = 10


def try_head(address: str) -> Answer:
    # Ray would otherwise retry for minutes at an address where something else listens.
    limits = {"RAY_py_gcs_connect_timeout_s": str(_CALL_SECONDS), "RAY_USAGE_STATS_ENABLED": "0"}
    command = [sys.executable, "-P", __file__, address]
    try:
        ended = subprocess.run(
            command, env=os.environ | limits, capture_output=True, timeout=_PROCESS_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Answer.UNKNOWN
    return Answer(ended.returncode) if ended.returncode in list(Answer) else Answer.UNKNOWN


def _ask(address: str) -> Answer:
    from ray._raylet import GcsClient  # type: ignore[attr-defined]
    from ray.exceptions import AuthenticationError

    try:
        GcsClient(address=address).internal_kv_exists(b"kvtier", None, timeout=_CALL_SECONDS)
    except AuthenticationError:
        return Answer.TOKEN_REFUSED
    return Answer.ACCEPTED


if __name__ == "__main__":
    sys.exit(_ask(sys.argv[1]))
