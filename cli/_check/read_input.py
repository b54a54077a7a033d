"""Reads what the user gave, and tells JSON from a `--config` file and from a command."""

import contextlib
import dataclasses
import itertools
import json
import os
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._dry_run.messages import Program
from .launch import Launch, NeedsShellError
from .plain_command import is_comment_or_blank, read_command, split_words

_MOST_BYTES = 1 << 20
_MARKS_OF_INLINE_TEXT = ("{", "\n", "--", "vllm ")
_FENCE = "```"
_YAML_SUFFIXES = (".yaml", ".yml")
_FLAG_NAME = "kv-transfer-config"
_WINDOWS_LINE_ENDS = "the file has Windows line ends, which a shell would not take"


@contextlib.contextmanager
def read_input(argument: str, has_model: bool) -> Iterator[str | Launch]:
    """Yield JSON as its text, and anything else as a command. Raises `ValueError`."""
    path = Path(os.path.expanduser(argument))
    is_inline = any(mark in argument for mark in _MARKS_OF_INLINE_TEXT) and not os.path.exists(path)
    saved = argument if is_inline else _read(argument, path)
    text = _content(saved)
    if not is_inline and path.suffix in _YAML_SUFFIXES:
        # vLLM reads the file itself, so the check fails on whatever an engine would fail on.
        yield _config_launch(text, path, has_model)
    elif _is_yaml(text):
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".yaml") as copy:
            print(text, file=copy, flush=True)
            yield _config_launch(text, Path(copy.name), has_model)
    elif text.startswith(("{", "'", '"')):
        yield _json_text(text)
    elif text.startswith("["):
        raise NeedsShellError("this is a list or a script, and not one plain command")
    else:
        launch = read_command(text)
        if "\r\n" in saved and _FENCE not in saved:
            launch = dataclasses.replace(launch, warning=_WINDOWS_LINE_ENDS)
        yield _lone_flag_value(launch.arguments) or launch


def _read(argument: str, path: Path) -> str:
    try:
        with sys.stdin.buffer if argument == "-" else path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(
            f"cannot read {argument}: {error.strerror}; give JSON in single quotes, or a file of it"
        ) from None
    if len(data) > _MOST_BYTES:
        raise ValueError(f"{argument} is over 1MiB, which is too long for settings or a command")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        # Guessing would turn an accent in a path into another folder's name.
        raise ValueError(f"{argument} is not UTF-8 text: save it as UTF-8") from None


def _content(saved: str) -> str:
    """Return the text from its first line that is no comment. In Markdown, only code counts."""
    lines = saved.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    lines = _fenced(lines) or lines
    if lines[0].startswith("#!"):
        raise NeedsShellError("this is a script")
    text = textwrap.dedent("\n".join(itertools.dropwhile(_is_preamble, lines)))
    if not text:
        raise ValueError("the input is empty")
    return text.strip()


def _is_preamble(line: str) -> bool:
    """Whether a line is blank or a comment, also in the style that people put above JSON."""
    return is_comment_or_blank(line) or line.startswith("// ")


def _fenced(lines: list[str]) -> list[str]:
    """Return the lines that are inside Markdown's code fences."""
    code = []
    is_inside = False
    for line in lines:
        if line.lstrip().startswith(_FENCE):
            is_inside = not is_inside
        elif is_inside:
            code.append(line)
    return code


def _json_text(text: str) -> str:
    """Return JSON without the shell's quotes that it may have been pasted with."""
    if not text.startswith("{"):
        text, *others = split_words(text)
        if others:
            raise NeedsShellError("this is neither JSON nor a plain `vllm serve` command")
    try:
        given = json.loads(text)
    except (ValueError, RecursionError):
        if "vllm serve" in text:
            raise NeedsShellError("this is a script") from None
        return text  # The check reports bad JSON as an error in the settings.
    if isinstance(given, dict) and _has_flag(given):
        raise ValueError("this has kv_transfer_config inside it: give only that key's value")
    return text


def _is_yaml(text: str) -> bool:
    """Whether the text starts with YAML's document marker, or with a key and a colon."""
    first_word = text.split(maxsplit=1)[0]
    key = first_word.removesuffix(":").strip("\"'")
    return first_word == "---" or (first_word.endswith(":") and key[:1].isalpha())


def _config_launch(text: str, path: Path, has_model: bool) -> Launch:
    """Return the command that serves the `--config` file at `path`, whose content is `text`."""
    config = _load_yaml(text)
    if not isinstance(config, dict) or not _has_flag(config):
        raise NeedsShellError(f"this YAML has no {_FLAG_NAME} at its top level")
    arguments = ["--config", str(path.absolute())]
    if "model" in config:
        return Launch(Program.SERVE, arguments)
    if not has_model:
        raise ValueError("this --config file names no model: add --model, or give the command")
    # vLLM's parser insists on a model. The dry run then replaces it with --model.
    return Launch(Program.SERVE, [".", *arguments])


def _load_yaml(text: str) -> object:
    """Return the first document. A manifest often has several."""
    import yaml

    try:
        return next(yaml.safe_load_all(text), None)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"this is not valid YAML: {' '.join(str(error).split())}") from None


def _has_flag(config: dict[Any, Any]) -> bool:
    """Whether a key names --kv-transfer-config, or one of its fields after a dot."""
    return any(_with_dashes(str(key)).partition(".")[0] == _FLAG_NAME for key in config)


def _lone_flag_value(arguments: list[str]) -> str | None:
    """Return the JSON of --kv-transfer-config, if that flag was pasted with nothing else."""
    match arguments:
        case [name, value]:
            pass
        case [argument]:
            name, _, value = argument.partition("=")
        case _:
            return None
    return value if _with_dashes(name) == f"--{_FLAG_NAME}" else None


def _with_dashes(name: str) -> str:
    return name.replace("_", "-")
