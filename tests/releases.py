"""The installed release of vLLM, and the other environments that `make test` builds."""

from importlib import metadata
from pathlib import Path

import pytest
from packaging.version import Version

_BUILD = Path(__file__).parents[1] / "build"

PYTHON_0_34 = _BUILD / "vllm-0.34" / "bin" / "python"
PYTHON_WITH_DYNAMO = _BUILD / "dynamo" / "bin" / "python"


def is_at_least(release):
    return Version(metadata.version("vllm")).release >= Version(release).release


def only_on_0_35():
    """A mark for tests that run an earlier release of kvtier. Give them `every_release` too."""
    is_other = is_at_least("0.36") or not is_at_least("0.35")
    return pytest.mark.skipif(is_other, reason="earlier releases of kvtier run on vLLM 0.35")
