"""The entry point that every vLLM process loads. It names the connector and imports none of it."""

CONNECTOR_NAME = "KVTierConnector"


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if CONNECTOR_NAME not in KVConnectorFactory._registry:
        KVConnectorFactory.register_connector(CONNECTOR_NAME, "kvtier.kv_connector", CONNECTOR_NAME)
