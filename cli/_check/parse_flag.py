"""Finds kvtier's settings in their own JSON or in that of --kv-transfer-config, without vLLM."""

import difflib
import json
import reprlib
from typing import Any

from ...kv_connector._flag import (
    CONNECTOR_NAME,
    EXTRA_CONFIG,
    MULTI_CONNECTOR,
    Flag,
    is_multi,
    names_kvtier,
    walk,
)
from ...tiering._config.settings import SetupError
from ...tiering._contract.settings import setting_names
from ...tiering._registry import TIERS
from .._dry_run.messages import Connector

_MODULE_PATH = "kv_connector_module_path"
# The fields of vLLM's KVTransferConfig, copied here because importing it takes many seconds.
FLAG_KEYS = (
    "kv_connector",
    "kv_role",
    EXTRA_CONFIG,
    "engine_id",
    "kv_buffer_device",
    "kv_port",
    _MODULE_PATH,
    "enable_permute_local_kv",
    "kv_load_failure_policy",
    "enable_kv_checksum",
)
_ROLES = ("kv_both", "kv_producer", "kv_consumer")
_CONTEXT_CHARACTERS = 20  # A message quotes this much on each side of a mistake in JSON.


class OtherClassError(Exception):
    """The flag names a class in a module, and only importing it would show if that is kvtier's."""


def read_flag(text: str) -> Connector:
    """Read JSON. Settings alone get an empty flag. Raises `SetupError` where vLLM would stop."""
    given = _load(text)
    if not isinstance(given, dict) or set(given).isdisjoint(FLAG_KEYS):
        return Connector({}, given)
    flags = _well_formed_flags(given)
    ours = [flag for flag in flags if names_kvtier(flag)]
    if not ours:
        if any(flag.get(_MODULE_PATH) for flag in flags):
            raise OtherClassError
        raise SetupError(
            f"kv_connector={reprlib.repr(given.get('kv_connector'))} does not use kvtier: name"
            f' "{CONNECTOR_NAME}", alone or among a MultiConnector\'s "connectors"'
        )
    for flag in (given, *ours):
        _check_keys(flag)
    return Connector(given, ours[0].get(EXTRA_CONFIG, {}))


def check_siblings(flag: Flag) -> None:
    """Raise `SetupError` for a `MultiConnector` that kvtier cannot be part of."""
    ours = [each for each in _well_formed_flags(flag) if names_kvtier(each)]
    if len(ours) > 1:
        raise SetupError(f"{CONNECTOR_NAME} is named {len(ours)} times: an engine takes one")
    if is_multi(flag) and flag.get("kv_load_failure_policy") != "recompute":
        raise SetupError(
            "inside another connector, a damaged block would fail its request:"
            ' add "kv_load_failure_policy": "recompute" to the outer --kv-transfer-config'
        )


def names_module(flag: Flag) -> bool:
    """Whether vLLM is told kvtier's module, and so finds the connector without the plugin."""
    return any(names_kvtier(each) and each.get(_MODULE_PATH) for each in walk(flag))


def _well_formed_flags(outer: Flag) -> list[Flag]:
    """List a flag and all those inside it. Each is checked before the walk goes into it."""
    flags = []
    for flag in walk(outer):
        if is_multi(flag) and not _has_connectors(flag):
            raise SetupError(
                f'a {MULTI_CONNECTOR} needs "{EXTRA_CONFIG}": {{"connectors": [...]}},'
                " a list of objects"
            )
        flags.append(flag)
    return flags


def _has_connectors(multi: Flag) -> bool:
    extra = multi.get(EXTRA_CONFIG)
    if not isinstance(extra, dict):
        return False
    children = extra.get("connectors")
    return isinstance(children, list) and all(isinstance(child, dict) for child in children)


def _check_keys(flag: Flag) -> None:
    if misplaced := sorted(set(flag) & set(setting_names(TIERS))):
        raise SetupError(f'{", ".join(misplaced)} must go inside "{EXTRA_CONFIG}"')
    if unknown := sorted(set(flag) - set(FLAG_KEYS)):
        (closest,) = difflib.get_close_matches(unknown[0], FLAG_KEYS, n=1, cutoff=0)
        raise SetupError(f"vLLM knows no key {reprlib.repr(unknown[0])}: did you mean {closest}?")
    role = flag.get("kv_role")
    if role not in _ROLES:
        raise SetupError(
            f'kv_role={reprlib.repr(role)}: vLLM needs "kv_role": "kv_both" for each connector'
        )


def _load(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        start = max(error.pos - _CONTEXT_CHARACTERS, 0)
        near = text[start : error.pos + _CONTEXT_CHARACTERS]
        problem = f"{error.msg} at line {error.lineno}, near {near!r}"
    except (ValueError, RecursionError):
        problem = "it is too large"
    raise SetupError(
        f"this is not JSON ({problem}): use straight double quotes, no comments"
        " and no comma before a closing bracket"
    )
