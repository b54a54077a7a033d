"""Which vLLM kvtier works with."""

from importlib import metadata

from ..tiering._config import SetupError

SUPPORTED = ("0.34", "0.35", "0.36")


def require_vllm() -> str:
    """The installed version of vLLM. Raises `SetupError` unless its release is supported.

    The connector uses internals that change with each release.
    """
    try:
        version = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        version = None
    prefixes = tuple(f"{release}." for release in SUPPORTED)
    if version is None or not version.startswith(prefixes):
        found = f"{version} is installed" if version else "none is installed"
        raise SetupError(
            f"kvtier: vLLM {SUPPORTED[0]} to {SUPPORTED[-1]} is needed, but {found}:"
            f" pip install 'vllm=={SUPPORTED[-1]}.*'"
        )
    return version


def vllm_release() -> str:
    """The installed release, which is one of `SUPPORTED`."""
    return ".".join(require_vllm().split(".")[:2])
