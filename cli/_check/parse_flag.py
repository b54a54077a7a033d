"""Finds kvtier's settings in their own JSON, in that of the flag, or in a `vllm serve` command."""

import difflib
import json
import os
import re
import reprlib
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...kv_connector._plugin import CONNECTOR_NAME
from ...tiering._config.settings import Settings, SetupError

_EXTRA = "kv_connector_extra_config"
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
)
_OPTION = re.compile(r"--kv[-_]transfer[-_]config(?:=|(?:\s|\\\n)+)")
_FENCE = re.compile(r"^```\w*$", re.MULTILINE)
_ROLES = ("kv_both", "kv_producer", "kv_consumer")
_MAX_BYTES = 1 << 20


def read_text(argument: str) -> str:
    """The argument itself, or the file that it names. Raises `ValueError`."""
    path = Path(os.path.expanduser(argument))
    if argument != "-" and "{" in argument and not os.path.exists(path):
        return argument
    try:
        with sys.stdin.buffer if argument == "-" else path.open("rb") as file:
            data = file.read(_MAX_BYTES)
    except OSError as error:
        raise ValueError(
            f"cannot read {argument}: {error.strerror}; give JSON in single quotes, or a file of it"
        ) from None
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        # Guessing would turn an accent in a path into another folder's name.
        raise ValueError(f"{argument} is not UTF-8 text: save it as UTF-8") from None


def find_settings(text: str) -> Any:
    """The value that the engine would validate. Raises `SetupError` where vLLM would stop."""
    given = _load(_unquote(text))
    if not isinstance(given, dict) or set(given).isdisjoint(FLAG_KEYS):
        return given
    found = list(_connectors(given))
    if not found:
        raise SetupError(
            f"kv_connector={reprlib.repr(given.get('kv_connector'))} does not use kvtier: name"
            f' "{CONNECTOR_NAME}", alone or among a MultiConnector\'s "connectors"'
        )
    if len(found) > 1:
        raise SetupError(f"{CONNECTOR_NAME} is named {len(found)} times: an engine takes one")
    for flag in (given, *found):
        _check_keys(flag)
    return found[0].get(_EXTRA, {})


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
    text = _FENCE.sub("", text)
    if option := _OPTION.search(text):
        text = text[option.end() :]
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


def _connectors(flag: Any) -> Iterator[dict[str, Any]]:
    if not isinstance(flag, dict):
        return
    if flag.get("kv_connector") == CONNECTOR_NAME:
        yield flag
    elif flag.get("kv_connector") == "MultiConnector" and isinstance(flag.get(_EXTRA), dict):
        children = flag[_EXTRA].get("connectors")
        for child in children if isinstance(children, list) else ():
            yield from _connectors(child)
