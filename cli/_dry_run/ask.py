"""Puts a question to vLLM in another process, to keep its log and its patches out of this one."""

import os
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import msgspec

from ...kv_connector._plugin import CHECK_VARIABLE
from ...kv_connector._version import require_vllm
from ...tiering._config import SetupError
from .messages import Answer, Doubt, Question

_TIMEOUT_SECONDS = 600
# These variables point at a temporary folder, so that a dry run leaves no files.
_CACHE_VARIABLES = (
    "VLLM_CACHE_ROOT",
    "FLASHINFER_WORKSPACE_BASE",
    "TORCHINDUCTOR_CACHE_DIR",
    "TMPDIR",
)
# vLLM would otherwise report its use, look for an outward address and call NVIDIA's server.
QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "FLASHINFER_CUBINS_REPOSITORY": "none",
}


def has_vllm() -> bool:
    try:
        return bool(metadata.version("vllm"))
    except metadata.PackageNotFoundError:
        return False


def ask_vllm(question: Question) -> Answer:
    """Make a dry run. If it cannot be made, the answer has a `Doubt` that says why."""
    try:
        require_vllm()
    except SetupError as error:
        return Answer(stop=Doubt(str(error).removeprefix("kvtier: ")))
    return _run(question)


def _run(question: Question) -> Answer:
    from rich.console import Console

    waiting = Console(stderr=True).status("Asking vLLM, which takes a while to import")
    with waiting, tempfile.TemporaryDirectory(prefix="kvtier-") as folder:
        answer_file = Path(folder, "answer.json")
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-m", str(__package__), answer_file],
                input=msgspec.json.encode(question),
                env=_environment(folder),
                capture_output=True,
                timeout=_TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return Answer(stop=Doubt(f"vLLM gave no answer in {_TIMEOUT_SECONDS} s"))
        if answer_file.exists():
            return msgspec.json.decode(answer_file.read_bytes(), type=Answer)
    last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return Answer(stop=Doubt(f"vLLM ended with status {done.returncode}: {last_line}"))


def _environment(cache_folder: str) -> dict[str, str]:
    variables = QUIET | dict(os.environ) | dict.fromkeys(_CACHE_VARIABLES, cache_folder)
    # The dry run loads kvtier's plugin too, which must not start another check.
    variables.pop(CHECK_VARIABLE, None)
    return variables
