"""Which vLLM kvtier works with."""

from importlib import metadata

from ..tiering._config import SetupError

SUPPORTED = "0.35"


def require_vllm() -> str:
    """Gives the installed version. The connector uses internals that change with each release."""
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        version = None
    if version is None or not version.startswith(f"{SUPPORTED}."):
        found = f"{version} is installed" if version else "none is installed"
        raise SetupError(
            f"kvtier: vLLM {SUPPORTED} is needed, but {found}: pip install 'vllm=={SUPPORTED}.*'"
        )
    return version
