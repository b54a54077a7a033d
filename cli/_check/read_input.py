"""Reads what the user gave, and tells JSON from a command and from a `--config` file."""

import contextlib
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .script import Launch, find_launch

_MAX_BYTES = 1 << 20
_INLINE = re.compile(r"[{\n]|(^|\s)--|vllm\s+serve")
_FENCED = re.compile(r"^ *```\w* *\n(.*?)(?:^ *``` *$|\Z)", re.MULTILINE | re.DOTALL)
_JSON = re.compile(r"""\s*(\{(?!\s+[\w./-]+[\s;])|['"]\s*\{)""")
_LIST = re.compile(r"""\s*\[\s*["{\]]""")
_UNCLOSED = re.compile(r"\s*'[^']*")
_YAML = re.compile(r"""(\s*#.*\n)*\s*(---\s|["']?[\w.-]+["']? *:\s)""")
_YAML_KEY = r"""(^ {0,1}|[{,]\s*)["']?%s["']? *:"""


@contextlib.contextmanager
def read_input(argument: str, has_model: bool) -> Iterator[str | Launch]:
    """Gives JSON as its text, and anything else as a command. Raises `ValueError`."""
    path = Path(os.path.expanduser(argument))
    inline = _INLINE.search(argument) and not os.path.exists(path)
    text = argument if inline else _read(argument, path)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    blocks = _FENCED.findall(text)
    text = "\n".join(blocks) if blocks else text
    if not inline and path.suffix in (".yaml", ".yml"):
        yield _with_config(text, path, has_model)  # vLLM reads the file itself.
    elif _LIST.match(text) and not re.search(r"vllm\s+serve", text):
        raise ValueError("this is a list: give the command as a shell would run it")
    elif _JSON.match(text) and _is_nested(text):
        raise ValueError("this has kv_transfer_config inside it: give only that key's value")
    elif _JSON.match(text) and not _UNCLOSED.fullmatch(text):
        yield text
    elif _YAML.match(text):
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".yaml") as copy:
            print(text, file=copy, flush=True)
            yield _with_config(text, Path(copy.name), has_model)
    else:
        launch = find_launch(text)
        yield _flag_alone(launch.arguments) or launch


def _is_nested(text: str) -> bool:
    return bool(re.search(r"""["']kv[-_]transfer[-_]config["']\s*:""", text))


def _read(argument: str, path: Path) -> str:
    try:
        with sys.stdin.buffer if argument == "-" else path.open("rb") as file:
            data = file.read(_MAX_BYTES)
    except OSError as error:
        raise ValueError(
            f"cannot read {argument}: {error.strerror}; give JSON in single quotes, or a file of it"
        ) from None
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        # Guessing would turn an accent in a path into another folder's name.
        raise ValueError(f"{argument} is not UTF-8 text: save it as UTF-8") from None


def _with_config(text: str, path: Path, has_model: bool) -> Launch:
    """A manifest is YAML too, and vLLM would call its keys unknown flags."""
    if not re.search(_YAML_KEY % r"kv[-_]transfer[-_]config[\w.]*", text, re.MULTILINE):
        raise ValueError(
            "this YAML has no kv-transfer-config at its top level:"
            " give a file for `vllm serve --config`, or the command itself"
        )
    named = re.search(_YAML_KEY % "model", text, re.MULTILINE)
    if not named and not has_model:
        raise ValueError("this --config file names no model: add --model, or give the command")
    placeholder = [] if named else ["."]
    return Launch([*placeholder, "--config", str(path.absolute())], dict(os.environ), Path.cwd())


def _flag_alone(arguments: list[str]) -> str | None:
    """One pasted flag is only its JSON."""
    if not arguments or not (flag := re.match(r"--kv[-_]transfer[-_]config(=|$)", arguments[0])):
        return None
    values = [arguments[0][flag.end() :], *arguments[1:]] if flag[1] else arguments[1:]
    return values[0] if len(values) == 1 else None
