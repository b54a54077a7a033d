"""kvtier's place among the other connectors of a `MultiConnector`.

Each function takes the engine's whole `--kv-transfer-config`.
"""

from ..tiering._config import SetupError
from ._flag import CONNECTOR_NAME, EXTRA_CONFIG, Flag, is_multi, names_kvtier, walk


def refuse_split_hits(flag: Flag) -> None:
    """Raise `SetupError` if a `MultiConnector` would divide a hit among its connectors.

    kvtier loads whole hits, and none of vLLM's own connectors could take the rest of one.
    """
    for multi in filter(is_multi, walk(flag)):
        if multi.get(EXTRA_CONFIG, {}).get("load_policy") == "range_aware":
            raise SetupError(
                "kvtier: cannot load a part of a hit, as MultiConnector's load_policy=range_aware"
                " asks: remove load_policy, and the first connector with a hit will load it"
            )


def is_behind_others(flag: Flag) -> bool:
    """Whether vLLM asks another connector before kvtier. The first with any hit serves it."""
    return any(names_kvtier(connector) for connector in _connectors(flag)[1:])


def order_warning(flag: Flag) -> str | None:
    """Return a warning if kvtier comes before a NIXL connector that receives prefills."""
    is_after_kvtier = False
    for connector in _connectors(flag):
        name = str(connector.get("kv_connector"))
        receives_prefills = name.startswith("Nixl") and connector.get("kv_role") != "kv_producer"
        if is_after_kvtier and receives_prefills:
            return (
                f"{CONNECTOR_NAME} comes before {name}, so even a short hit in its tiers discards"
                f" a remote prefill, and this engine computes the rest: put {name} first"
            )
        if names_kvtier(connector):
            is_after_kvtier = True
    return None


def _connectors(flag: Flag) -> list[Flag]:
    """List the connectors that move KV, without the `MultiConnector`s that hold them."""
    return [connector for connector in walk(flag) if not is_multi(connector)]
