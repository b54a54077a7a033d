"""The kinds of value that settings have, as people type them."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, StringConstraints

from .sizes import parse_size

_NOT_PATHS = (
    (r"^~", "there is no such user's home: write the full path"),
    (r"(^|/)\$[{(A-Za-z_]", "variables are not expanded inside single quotes: write the full path"),
    (r"^\w+://", "give a folder on a mounted filesystem, not a URL"),
    (r"[,:;]\s*[/~]", 'write several folders as a list, such as ["/mnt/a", "/mnt/b"]'),
)


def one_of(*choices: str) -> BeforeValidator:
    """A validator that accepts only these choices.

    Case and separators do not matter, since `READ_ONLY` can only mean `read-only`.
    """
    known = {choice.replace("-", ""): choice for choice in choices}

    def choose(given: object) -> str:
        plain = re.sub(r"[-_\s]", "", str(given).lower())
        if plain not in known:
            raise ValueError(f"choose one of {', '.join(choices)}")
        return known[plain]

    return BeforeValidator(choose)


def _folders(given: object) -> tuple[Path, ...]:
    if given is None:
        return ()
    items = given if isinstance(given, list | tuple) else [given]
    names: list[Any] = [
        os.fspath(item) if isinstance(item, os.PathLike) else item for item in items
    ]
    if not all(isinstance(name, str) and name.strip() and "\0" not in name for name in names):
        raise ValueError("give a folder's path, or a list of them")
    paths = tuple(map(_folder, names))
    if len(set(paths)) < len(paths):
        raise ValueError("the same folder is listed twice")
    return paths


def _folder(name: str) -> Path:
    """Refuses what would quietly become a folder with a strange name, on the wrong drive."""
    name = os.path.expanduser(name.strip())
    for pattern, advice in _NOT_PATHS:
        if re.search(pattern, name):
            raise ValueError(advice)
    try:
        return Path(os.path.realpath(name))
    except UnicodeEncodeError:
        raise ValueError("this locale cannot spell that path: set LC_ALL=C.UTF-8") from None


def _key_file(given: object) -> Path:
    if isinstance(given, str) and re.fullmatch(r"\s*[0-9a-fA-F]{32,}\s*", given):
        raise ValueError("give the path of a file that holds the key, and not the key")
    if isinstance(given, list | tuple):
        raise ValueError("give one file's path")
    # Links are not followed: a mounted secret is one, and its target moves when it is renewed.
    return Path(os.path.abspath(os.path.expanduser(str(given).strip())))


def _not_a_switch(given: object) -> object:
    if isinstance(given, bool):
        raise ValueError("give a number")
    return given


_Access = Literal["read-write", "read-only", "write-only"]

Access = Annotated[_Access, one_of(*get_args(_Access))]
Folders = Annotated[tuple[Path, ...], BeforeValidator(_folders)]
KeyFile = Annotated[Path, BeforeValidator(_key_file)]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]
Number = Annotated[float, BeforeValidator(_not_a_switch), Field(allow_inf_nan=False)]
Size = Annotated[int, BeforeValidator(parse_size)]
