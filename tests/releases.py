"""The installed release of vLLM, and the other environments that `make test` builds."""

from importlib import metadata
from pathlib import Path

from packaging.version import Version

_BUILD = Path(__file__).parents[1] / "build"

PYTHON_0_34 = _BUILD / "vllm-0.34" / "bin" / "python"
PYTHON_WITH_DYNAMO = _BUILD / "dynamo" / "bin" / "python"


def is_at_least(release):
    return Version(metadata.version("vllm")).release >= Version(release).release
