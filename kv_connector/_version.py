"""Which vLLM kvtier works with."""

from importlib import metadata

from ..tiering._config import SetupError

SUPPORTED = ("0.34", "0.35", "0.36")


def require_vllm() -> str:
    """Gives the installed version. The connector uses internals that change with each release."""
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        version = None
    if version is None or not version.startswith(tuple(f"{each}." for each in SUPPORTED)):
        found = f"{version} is installed" if version else "none is installed"
        raise SetupError(
            f"kvtier: vLLM {SUPPORTED[0]} to {SUPPORTED[-1]} is needed, but {found}:"
            f" pip install 'vllm=={SUPPORTED[-1]}.*'"
        )
    return version


def vllm_release() -> str:
    """One of `SUPPORTED`."""
    return ".".join(require_vllm().split(".")[:2])
