"""The vLLM connector. Importing this package does not import vLLM."""

from typing import Any

__all__ = ["purge", "wait_until_stored"]


def wait_until_stored(llm: Any, timeout: float = 600.0) -> bool:
    """Block until what a `vllm.LLM` has cached is safely on disk, and in the remote tier.

    False if `timeout` seconds pass first, if either tier has failed, or if any block cached since
    the last call was dropped on its way there.
    """
    # It calls the workers, since nothing in vLLM calls the scheduler's side of a connector.
    return all(llm.collective_rpc("kvtier_wait_until_stored", args=(timeout,)))


def purge(llm: Any, salt: str, timeout: float = 600.0) -> None:
    """Erase all that a `vllm.LLM` has cached for this `cache_salt`, as `kvtier purge` does.

    The tenant also leaves the idle shards of the engine's fingerprint. Raises `RuntimeError` if
    any of it may be left.
    """
    from ..tiering._ledger import named_tenant

    for problem in llm.collective_rpc("kvtier_purge", args=(named_tenant(salt), timeout)):
        if problem:
            raise RuntimeError(f"kvtier: the purge is not complete: {problem}")


def __getattr__(name: str) -> Any:
    """vLLM fetches the connector from here, so a wrong version is named before an import fails."""
    if name != "KVTierConnector":
        raise AttributeError(name)
    from ..tiering._config import SetupError
    from ._plugin import requested_check
    from ._version import require_vllm

    if requested_check():
        # A check that runs never gets here, but VLLM_PLUGINS can keep vLLM from loading it.
        raise SystemExit(
            "kvtier: KVTIER_CHECK is set, so no engine starts. For the check's report, run"
            " `vllm serve` with kvtier in VLLM_PLUGINS"
        )
    try:
        require_vllm()
    except SetupError as error:
        # vLLM asks while it validates its config, and would bury an error in pydantic's traceback.
        raise SystemExit(str(error)) from None
    from ._connector import KVTierConnector
    from ._vllm.named_media import tag_named_media

    tag_named_media()  # An API server asks for the class as it makes the engine's config.
    return KVTierConnector
