"""Finds kvtier's settings in their own JSON or in that of --kv-transfer-config, without vLLM."""

import difflib
import json
import reprlib
import shlex
from collections.abc import Iterator
from typing import Any

from ...kv_connector._plugin import CONNECTOR_NAME
from ...tiering._config.settings import Settings, SetupError
from .._dry_run.messages import Connector

_EXTRA = "kv_connector_extra_config"
_MULTI = "MultiConnector"
# The fields of vLLM's KVTransferConfig, copied here because importing it takes many seconds.
FLAG_KEYS = (
    "kv_connector",
    "kv_role",
    _EXTRA,
    "engine_id",
    "kv_buffer_device",
    "kv_port",
    "kv_connector_module_path",
    "enable_permute_local_kv",
    "kv_load_failure_policy",
    "enable_kv_checksum",
)
_ROLES = ("kv_both", "kv_producer", "kv_consumer")


class OtherClassError(Exception):
    """The flag names a class in a module, and only importing it would show if that is kvtier's."""


def read_flag(text: str) -> Connector:
    """For settings alone, the flag is empty. Raises `SetupError` where vLLM would stop."""
    given = _load(_unquote(text))
    if not isinstance(given, dict) or set(given).isdisjoint(FLAG_KEYS):
        return Connector({}, given)
    if not (found := [flag for flag in _flags(given) if _is_ours(flag)]):
        if any(flag.get("kv_connector_module_path") for flag in _flags(given)):
            raise OtherClassError
        raise SetupError(
            f"kv_connector={reprlib.repr(given.get('kv_connector'))} does not use kvtier: name"
            f' "{CONNECTOR_NAME}", alone or among a MultiConnector\'s "connectors"'
        )
    for flag in (given, *found):
        _check_keys(flag)
    return Connector(given, found[0].get(_EXTRA, {}))


def check_siblings(flag: dict[str, Any]) -> None:
    """Raises `SetupError` for a `MultiConnector` that kvtier cannot be part of."""
    if (count := sum(map(_is_ours, _flags(flag)))) > 1:
        raise SetupError(f"{CONNECTOR_NAME} is named {count} times: an engine takes one")
    if flag.get("kv_connector") == _MULTI and flag.get("kv_load_failure_policy") != "recompute":
        raise SetupError(
            "inside another connector, a damaged block would fail its request:"
            ' add "kv_load_failure_policy": "recompute" to the outer --kv-transfer-config'
        )


def names_module(flag: dict[str, Any]) -> bool:
    return any(_is_ours(each) and each.get("kv_connector_module_path") for each in _flags(flag))


def _check_keys(flag: dict[str, Any]) -> None:
    if misplaced := sorted(set(flag) & set(Settings.model_fields)):
        raise SetupError(f'{", ".join(misplaced)} must go inside "{_EXTRA}"')
    if unknown := sorted(set(flag) - set(FLAG_KEYS)):
        (closest,) = difflib.get_close_matches(unknown[0], FLAG_KEYS, n=1, cutoff=0)
        raise SetupError(f"vLLM knows no key {reprlib.repr(unknown[0])}: did you mean {closest}?")
    if (role := flag.get("kv_role")) not in _ROLES:
        raise SetupError(
            f'kv_role={reprlib.repr(role)}: vLLM needs "kv_role": "kv_both" for each connector'
        )


def _unquote(text: str) -> str:
    if not (text := text.strip()).startswith(("'", '"')):
        return text
    words = shlex.shlex(text, posix=True)
    words.whitespace_split = True
    try:
        return words.get_token() or ""
    except ValueError:
        raise SetupError("the quote before the JSON is never closed") from None


def _load(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        problem = f"{error.msg} at line {error.lineno}, near {near!r}" if text else "it is empty"
    except (ValueError, RecursionError):
        problem = "it is too large"
    raise SetupError(
        f"this is not JSON ({problem}): use straight double quotes, no comments"
        " and no comma before a closing bracket"
    )


def _is_ours(flag: dict[str, Any]) -> bool:
    return flag.get("kv_connector") == CONNECTOR_NAME


def _flags(flag: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Itself, and those of all the connectors inside it."""
    yield flag
    if flag.get("kv_connector") != _MULTI:
        return
    children = flag[_EXTRA].get("connectors") if isinstance(flag.get(_EXTRA), dict) else None
    if not isinstance(children, list) or not all(isinstance(child, dict) for child in children):
        raise SetupError(f'a {_MULTI} needs "{_EXTRA}": {{"connectors": [...]}}, a list of objects')
    for child in children:
        yield from _flags(child)
