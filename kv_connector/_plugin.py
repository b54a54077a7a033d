"""The entry point that every vLLM process loads. Only an engine that uses kvtier imports more."""

import functools
from typing import Any

CONNECTOR_NAME = "KVTierConnector"


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if CONNECTOR_NAME not in KVConnectorFactory._registry:
        KVConnectorFactory.register_connector(CONNECTOR_NAME, "kvtier.kv_connector", CONNECTOR_NAME)
    _meet_workers()


@functools.cache
def _meet_workers() -> None:
    """No method of a connector is called in a worker before the weights load."""
    from vllm.v1.worker.worker_base import WorkerBase

    initialise = WorkerBase.__init__

    @functools.wraps(initialise)
    def initialise_and_watch(worker: Any, *args: Any, **kwargs: Any) -> None:
        initialise(worker, *args, **kwargs)
        if transfer := _find(worker.vllm_config.kv_transfer_config):
            from ..tiering._registry import parse_settings
            from ._vllm.loading import watch_loading

            watch_loading(worker, parse_settings(transfer.kv_connector_extra_config))

    WorkerBase.__init__ = initialise_and_watch  # type: ignore[method-assign, assignment]


def _find(transfer: Any) -> Any:
    """kvtier's part of an engine's `KVTransferConfig`, or None."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if transfer is None or transfer.kv_connector == CONNECTOR_NAME:
        return transfer
    if transfer.kv_connector_module_path:
        bases = KVConnectorFactory.get_connector_class(transfer).__mro__
        if any(base.__name__ == CONNECTOR_NAME for base in bases):
            return transfer
    if transfer.kv_connector == "MultiConnector":
        children = transfer.kv_connector_extra_config.get("connectors", ())
        return next(filter(None, (_find(type(transfer)(**child)) for child in children)), None)
    return None
