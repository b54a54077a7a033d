"""The vLLM connector. Importing this package does not import vLLM."""

import time
from typing import Any

__all__ = ["purge", "wait_until_stored"]


def wait_until_stored(llm: Any, timeout: float = 600.0) -> bool:
    """Block until what a `vllm.LLM` has cached is safely on disk, and in the remote tier.

    False if `timeout` seconds pass first, if either tier has failed, or if any block cached since
    the last call was left out of either. The engine's log then says why.
    """
    # It calls the workers, since nothing in vLLM calls the scheduler's side of a connector.
    return all(llm.collective_rpc("kvtier_wait_until_stored", args=(timeout,)))


def purge(llm: Any, salt: str, timeout: float = 600.0) -> dict[str, int]:
    """Erase a `cache_salt` from a `vllm.LLM` and from all that it shares, as `kvtier purge` does.

    Returns how much was erased in each place. Raises `RuntimeError` if any of it may be left, and
    `LookupError` if there was none.
    """
    from ..tiering._ledger import named_tenant
    from ..tiering._runtime import Receipt
    from ..tiering._scheduler import Purge, amounts_or_raise, once_each

    order = Purge.new(named_tenant(salt), time.time())
    by_worker = llm.collective_rpc("kvtier_purge", args=(*order, timeout))
    receipts = once_each(Receipt(*fields) for answer in by_worker for fields in answer)
    if not receipts:
        raise RuntimeError("kvtier: the purge is not complete: no worker has answered for it")
    return amounts_or_raise(receipts, salt)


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
