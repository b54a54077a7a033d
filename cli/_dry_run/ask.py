"""Puts a question to vLLM in another process, to keep its log and its patches out of this one."""

import os
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import msgspec

from ...kv_connector._version import require_vllm
from ...tiering._config.settings import SetupError
from .messages import Answer, Doubt, Question

_SECONDS = 600
_CACHES = ("VLLM_CACHE_ROOT", "FLASHINFER_WORKSPACE_BASE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")
# vLLM would otherwise report its use, look for an outward address and call NVIDIA's server.
_QUIET = {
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
    try:
        require_vllm()
    except SetupError as error:
        return Answer(stop=Doubt(str(error).removeprefix("kvtier: ")))
    return _run(question)


def _run(question: Question) -> Answer:
    from rich.console import Console

    waiting = Console(stderr=True).status("Asking vLLM, which takes a while to import")
    with waiting, tempfile.TemporaryDirectory(prefix="kvtier-") as folder:
        file = Path(folder, "answer.json")
        try:
            done = subprocess.run(
                [sys.executable, "-P", "-m", str(__package__), file],
                input=msgspec.json.encode(question),
                env=_QUIET | dict(os.environ) | dict.fromkeys(_CACHES, folder),
                capture_output=True,
                timeout=_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return Answer(stop=Doubt(f"vLLM gave no answer in {_SECONDS} s"))
        if file.exists():
            return msgspec.json.decode(file.read_bytes(), type=Answer)
    last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return Answer(stop=Doubt(f"vLLM ended with status {done.returncode}: {last}"))
