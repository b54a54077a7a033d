"""Walks a `--kv-transfer-config`. Every vLLM process loads this module, so it imports little."""

from collections.abc import Iterator, Mapping
from typing import Any

CONNECTOR_NAME = "KVTierConnector"
MULTI_CONNECTOR = "MultiConnector"
EXTRA_CONFIG = "kv_connector_extra_config"

Flag = Mapping[str, Any]
"""The JSON object of `--kv-transfer-config`, or that of one connector inside it."""


def walk(flag: Flag) -> Iterator[Flag]:
    """Yield `flag`, and then every connector inside it, in the order in which vLLM asks them."""
    yield flag
    if is_multi(flag):
        for child in flag.get(EXTRA_CONFIG, {}).get("connectors", ()):
            yield from walk(child)


def is_multi(flag: Flag) -> bool:
    return flag.get("kv_connector") == MULTI_CONNECTOR


def names_kvtier(flag: Flag) -> bool:
    return flag.get("kv_connector") == CONNECTOR_NAME
