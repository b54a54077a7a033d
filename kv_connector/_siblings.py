"""kvtier's place among the other connectors of a `MultiConnector`."""

from collections.abc import Mapping
from typing import Any

from ..tiering._config import SetupError
from ._plugin import CONNECTOR_NAME


def refuse_split_hits(flag: Mapping[str, Any]) -> None:
    """kvtier loads whole hits, and none of vLLM's own connectors could take the rest of one."""
    if flag.get("kv_connector") != "MultiConnector":
        return
    settings = flag.get("kv_connector_extra_config", {})
    if settings.get("load_policy") == "range_aware":
        raise SetupError(
            "kvtier: cannot load a part of a hit, as MultiConnector's load_policy=range_aware asks:"
            " remove load_policy, and the first connector with a hit will load it"
        )
    for child in settings.get("connectors", ()):
        refuse_split_hits(child)


def is_behind_others(flag: Mapping[str, Any]) -> bool:
    """`flag` is the engine's `--kv-transfer-config`. The first child with any hit serves it."""
    names = [child.get("kv_connector") for child in _children(flag)]
    return CONNECTOR_NAME in names[1:]


def order_warning(flag: Mapping[str, Any]) -> str | None:
    children = _children(flag)
    names = [str(child.get("kv_connector")) for child in children]
    if CONNECTOR_NAME not in names:
        return None
    for name, child in list(zip(names, children, strict=True))[names.index(CONNECTOR_NAME) :]:
        if name.startswith("Nixl") and child.get("kv_role") != "kv_producer":
            return (
                f"{CONNECTOR_NAME} comes before {name}, so even a short hit in its tiers discards"
                f" a remote prefill, and this engine computes the rest: put {name} first"
            )
    return None


def _children(flag: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    if flag.get("kv_connector") != "MultiConnector":
        return [flag]
    children = flag.get("kv_connector_extra_config", {}).get("connectors", ())
    return [each for child in children for each in _children(child)]
