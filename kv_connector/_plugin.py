"""Registers kvtier in every vLLM process. Only an engine that uses kvtier imports more."""

import functools
import os
from typing import Any

from ._flag import CONNECTOR_NAME, walk

CHECK_VARIABLE = "KVTIER_CHECK"
_OFF = ("", "0", "false", "no", "off")


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if CONNECTOR_NAME not in KVConnectorFactory._registry:
        KVConnectorFactory.register_connector(CONNECTOR_NAME, "kvtier.kv_connector", CONNECTOR_NAME)
    _meet_workers()


def requested_check() -> str | None:
    """Return the value of `KVTIER_CHECK`, unless it plainly says that the engine may serve."""
    value = os.environ.get(CHECK_VARIABLE, "").strip()
    return None if value.lower() in _OFF else value


def find_kvtier(transfer: Any) -> Any:
    """Return the `KVTransferConfig` of kvtier's connector within an engine's, or None."""
    if transfer is None:
        return None
    if _is_kvtier(transfer):
        return transfer
    _, *inner_flags = walk(vars(transfer))
    for flag in inner_flags:
        inner = type(transfer)(**flag)
        if _is_kvtier(inner):
            return inner
    return None


def _is_kvtier(transfer: Any) -> bool:
    """Whether a `KVTransferConfig` names kvtier's connector, or a subclass of it."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if transfer.kv_connector == CONNECTOR_NAME:
        return True
    if not transfer.kv_connector_module_path:
        return False
    bases = KVConnectorFactory.get_connector_class(transfer).__mro__
    return any(base.__name__ == CONNECTOR_NAME for base in bases)


@functools.cache
def _meet_workers() -> None:
    """Hook each new worker, because vLLM calls no connector there before the weights load."""
    from vllm.v1.worker.worker_base import WorkerBase

    initialise = WorkerBase.__init__

    @functools.wraps(initialise)
    def initialise_and_watch(worker: Any, *args: Any, **kwargs: Any) -> None:
        initialise(worker, *args, **kwargs)
        if transfer := find_kvtier(worker.vllm_config.kv_transfer_config):
            from ..tiering._build import parse_settings
            from ._vllm.loading import watch_loading

            watch_loading(worker, parse_settings(transfer.kv_connector_extra_config))

    WorkerBase.__init__ = initialise_and_watch  # type: ignore[method-assign, assignment]
