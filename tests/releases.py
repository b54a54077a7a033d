"""The other environments that `make test` builds."""

from pathlib import Path

_BUILD = Path(__file__).parents[1] / "build"

PYTHON_0_34 = _BUILD / "vllm-0.34" / "bin" / "python"
PYTHON_WITH_DYNAMO = _BUILD / "dynamo" / "bin" / "python"
