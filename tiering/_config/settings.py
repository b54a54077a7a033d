"""The settings, and the one validator that the engine, `TieredStore` and `kvtier check` share."""

import difflib
import os
import re
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
    model_validator,
)

from ...events._endpoints import well_formed
from ...events._key_file import MAKE_KEY
from .._policy.registry import DEFAULT_POLICY, POLICIES
from .sizes import format_size, parse_size

_shown = reprlib.Repr()
_shown.maxstring = 200

_NOT_PATHS = (
    (r"^~", "there is no such user's home: write the full path"),
    (r"(^|/)\$[{(A-Za-z_]", "variables are not expanded inside single quotes: write the full path"),
    (r"^\w+://", "give a folder on a mounted filesystem, not a URL"),
    (r"[,:;]\s*[/~]", 'write several folders as a list, such as ["/mnt/a", "/mnt/b"]'),
)
# Other caches' words for the host tier. By spelling alone, `cpu_size` is as near to `disk_size`.
_HOST_WORDS = re.compile(r"cpu|mem|(^|_)d?ram")
_REMOTE_URL = re.compile(
    r"(s3|gs|az)://[a-z0-9][a-z0-9._-]*(/(?!\.\.?(/|$))[\w.=+-]+)*|file://(/[^/\0]+)+", re.ASCII
)
_NEAR_SECRETS = "remote_url", "remote_key_file", "events_key_file"
_MAY_BE_SECRET = re.compile(r"[@?#]|[0-9a-fA-F]{32}")


class SetupError(ValueError):
    """kvtier cannot start as asked. The message names the cause and the fix."""

    kind = "setup"  # For `RemoteError`, when a worker raises it.


def _paths(given: object) -> tuple[Path, ...]:
    items = [] if given is None else given if isinstance(given, list | tuple) else [given]
    names: list[Any] = [
        os.fspath(item) if isinstance(item, os.PathLike) else item for item in items
    ]
    if not all(isinstance(name, str) and name.strip() and "\0" not in name for name in names):
        raise ValueError("give a folder's path, or a list of them")
    paths = tuple(map(_path, names))
    if len(set(paths)) < len(paths):
        raise ValueError("the same folder is listed twice")
    return paths


def _path(name: str) -> Path:
    """Refuses what would quietly become a folder with a strange name, on the wrong drive."""
    name = os.path.expanduser(name.strip())
    for pattern, advice in _NOT_PATHS:
        if re.search(pattern, name):
            raise ValueError(advice)
    try:
        return Path(os.path.realpath(name))
    except UnicodeEncodeError:
        raise ValueError("this locale cannot spell that path: set LC_ALL=C.UTF-8") from None


def _remote_url(given: object) -> str:
    url = given.strip().rstrip("/") if isinstance(given, str) else ""
    if re.search(r"[@?#]", url):
        raise ValueError("give only the address: credentials come from the environment")
    if not _REMOTE_URL.fullmatch(url):
        raise ValueError("write s3://bucket/prefix, gs://..., az://... or file:///full/path")
    return url


def _file(given: object) -> Path:
    if isinstance(given, str) and re.fullmatch(r"\s*[0-9a-fA-F]{32,}\s*", given):
        raise ValueError("give the path of a file that holds the key, and not the key")
    if isinstance(given, list | tuple):
        raise ValueError("give one file's path")
    # Not its real path: a mounted secret is a link, whose target moves when it is renewed.
    return Path(os.path.abspath(os.path.expanduser(str(given).strip())))


def _choice(*choices: str) -> BeforeValidator:
    """`READ_ONLY` and `readonly` can only mean `read-only`."""
    known = {choice.replace("-", ""): choice for choice in choices}

    def choose(given: object) -> str:
        if not (choice := known.get(re.sub(r"[-_\s]", "", str(given).lower()))):
            raise ValueError(f"choose one of {', '.join(choices)}")
        return choice

    return BeforeValidator(choose)


def _unencrypted(given: object) -> tuple[str, ...]:
    items = given if isinstance(given, list | tuple | set | frozenset) else [given]
    words = {str(item).strip().lower() for item in items}
    if not words <= set(get_args(_Exposed)):
        raise ValueError('write ["events"], ["remote"] or ["events", "remote"]')
    return tuple(sorted(words))


def _daily_size(given: object) -> int:
    return parse_size(given.strip().removesuffix("/day") if isinstance(given, str) else given)


def _not_a_switch(given: object) -> object:
    if isinstance(given, bool):
        raise ValueError("give a number")
    return given


_Number = Annotated[float, BeforeValidator(_not_a_switch), Field(allow_inf_nan=False)]
_Size = Annotated[int, BeforeValidator(parse_size)]
_Mode = Literal["read-write", "read-only", "write-only"]
_Exposed = Literal["events", "remote"]
_Flush = Literal["ray", "thread"]
_CopyPath = Literal["auto", "dma", "plain"]
_Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=200)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    host_size: _Size = 4 << 30
    disk_path: Annotated[tuple[Path, ...], BeforeValidator(_paths)] = ()
    disk_size: _Size | None = None
    disk_mode: Annotated[_Mode, _choice(*get_args(_Mode))] = "read-write"
    disk_write_limit: Annotated[int, BeforeValidator(_daily_size)] | None = None
    remote_url: Annotated[str, BeforeValidator(_remote_url)] | None = None
    remote_size: _Size | None = None
    remote_mode: Annotated[_Mode, _choice(*get_args(_Mode))] = "read-write"
    remote_key_file: Annotated[Path, BeforeValidator(_file)] | None = None
    flush: Annotated[_Flush, _choice(*get_args(_Flush))] = "ray"
    ray_address: _Name | None = None
    events_endpoint: Annotated[str, AfterValidator(well_formed)] | None = None
    events_key_file: Annotated[Path, BeforeValidator(_file)] | None = None
    allow_unencrypted: Annotated[tuple[_Exposed, ...], BeforeValidator(_unencrypted)] = ()
    policy: Annotated[str, _choice(*POLICIES)] = DEFAULT_POLICY
    pool: _Name | None = None
    copy_path: Annotated[_CopyPath, _choice(*get_args(_CopyPath))] = "auto"
    tenant_share: Annotated[_Number, Field(ge=0, le=1)] = 1.0
    priority_share: Annotated[_Number, Field(ge=0, le=1)] = 0.5
    max_age_s: Annotated[_Number, Field(ge=1, le=10 * 365 * 86_400)] | None = None

    @property
    def writes_disk(self) -> bool:
        return bool(self.disk_path) and self.disk_mode != "read-only"

    @property
    def lasting(self) -> bool:
        """Whether blocks can reach another engine or another run."""
        return bool(self.disk_path or self.pool or self.remote_url)

    @property
    def reads_disk(self) -> bool:
        return bool(self.disk_path) and self.disk_mode != "write-only"

    @property
    def reads_remote(self) -> bool:
        return bool(self.remote_url) and self.remote_mode != "write-only"

    @property
    def writes_remote(self) -> bool:
        return bool(self.remote_url) and self.remote_mode != "read-only"

    @property
    def events_are_open(self) -> bool:
        """Whether other users could read kvtier's stream. An `ipc://` one admits none of them."""
        on_tcp = (self.events_endpoint or "").startswith("tcp://")
        return on_tcp and not self.events_key_file

    @model_validator(mode="after")
    def _remote_agrees(self) -> Self:
        for key in ("remote_size", "remote_mode", "remote_key_file"):
            if not self.remote_url and getattr(self, key) != Settings.model_fields[key].default:
                raise ValueError(f"{key} needs remote_url: add one, such as s3://bucket/prefix")
        if self.writes_remote and not self.remote_size:
            raise ValueError("remote_url needs remote_size: add the most it may hold, such as 1TiB")
        if self.remote_url and not self.host_size:
            raise ValueError(
                "host_size=0 leaves no memory for remote blocks on their way: raise it"
            )
        return self

    @model_validator(mode="after")
    def _agree(self) -> Self:
        for key in ("disk_size", "disk_mode", "disk_write_limit"):
            value = getattr(self, key)
            if not self.disk_path and value != Settings.model_fields[key].default:
                shown = format_size(value) if isinstance(value, int) else value
                raise ValueError(f"{key}={shown} needs disk_path: add a folder for the disk tier")
        if self.writes_disk and not self.disk_size:
            raise ValueError("disk_path needs disk_size: add the most it may hold, such as 100GiB")
        if self.disk_write_limit == 0:
            raise ValueError("disk_write_limit=0 allows no writes: set disk_mode to read-only")
        if self.pool and not self.host_size:
            raise ValueError("host_size=0 leaves no memory for the pool's blocks: raise it")
        if self.pool and self.max_age_s:
            raise ValueError(
                f"max_age_s={self.max_age_s:g} cannot be kept in a pool, since peers do not say"
                " how old their blocks are: leave out pool or max_age_s"
            )
        if self.disk_path and not self.host_size:
            raise ValueError(
                "host_size=0 leaves no memory for blocks on their way to and from disk:"
                " give it some, such as 1GiB"
            )
        return self

    @model_validator(mode="after")
    def _has_keys(self) -> Self:
        if self.events_key_file and not self.events_endpoint:
            raise ValueError("events_key_file needs events_endpoint: add one, or leave it out")
        missing = []
        if self.events_are_open and "events" not in self.allow_unencrypted:
            missing.append(
                f"events_endpoint={self.events_endpoint!r} needs events_key_file, or whoever"
                f" connects can read users' prompts: make a key with `{MAKE_KEY}`, and give it to"
                " the subscribers too. An ipc:// address needs none. To publish in the clear, add"
                ' "allow_unencrypted": ["events"]'
            )
        if self.remote_url and not self.remote_key_file and "remote" not in self.allow_unencrypted:
            missing.append(
                f"remote_url={self.remote_url!r} needs remote_key_file, or users' KV lies there in"
                f" the clear: give it the key of the bucket's other engines, or make the first with"
                f' `{MAKE_KEY}`. For a bucket without a key, add "allow_unencrypted": ["remote"]'
            )
        if missing:
            raise ValueError("; ".join(missing))
        return self


def parse_settings(given: object) -> Settings:
    if not isinstance(given, Mapping):
        raise SetupError(
            f'kvtier: the settings must be an object such as {{"host_size": "8GiB"}},'
            f" not {_shown.repr(given)}"
        )
    # Templates write null for a value that was left out.
    stated = {k: v for k, v in given.items() if v is not None or k not in Settings.model_fields}
    try:
        return Settings.model_validate(stated)
    except ValidationError as error:
        problems = [_explain(problem) for problem in error.errors()]
    # Raised out here, so that the user sees one message and not a chain of them.
    raise SetupError("kvtier: " + "; ".join(problems))


def _explain(problem: Mapping[str, Any]) -> str:
    reason: str = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:
        return reason
    key = str(problem["loc"][0])
    if problem["type"] != "extra_forbidden":
        value = _shown.repr(problem["input"])
        if key in _NEAR_SECRETS and _MAY_BE_SECRET.search(str(problem["input"])):
            value = "(not shown)"
        return f"{key}={value}: {reason.replace(f'{value} is ', 'that is ', 1)}"
    known = list(Settings.model_fields)
    close = difflib.get_close_matches(key.lower().replace("-", "_"), known, n=1)
    close = ["host_size"] if _HOST_WORDS.search(key.lower()) else close
    hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(known)}"
    return f"unknown setting {_shown.repr(key)}: {hint}"
