"""The settings, and the one validator that the engine, `TieredStore` and `kvtier check` share."""

import difflib
import os
import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    StringConstraints,
    ValidationError,
    model_validator,
)

from ._policies import DEFAULT_POLICY, POLICIES
from ._sizes import parse_size

_shown = reprlib.Repr()
_shown.maxstring = 200


class SetupError(ValueError):
    """kvtier cannot start as asked. The message names the cause and the fix."""


def _paths(given: object) -> tuple[Path, ...]:
    items = [] if given is None else given if isinstance(given, list | tuple) else [given]
    names: list[Any] = [
        os.fspath(item) if isinstance(item, os.PathLike) else item for item in items
    ]
    if not all(isinstance(name, str) and name.strip() and "\0" not in name for name in names):
        raise ValueError("give a folder's path, or a list of them")
    paths = tuple(Path(os.path.realpath(os.path.expanduser(name))) for name in names)
    if len(set(paths)) < len(paths):
        raise ValueError("the same folder is listed twice")
    return paths


def _policy(name: str) -> str:
    if name not in POLICIES:
        raise ValueError(f"choose one of {', '.join(sorted(POLICIES))}")
    return name


def _endpoint(address: str) -> str:
    if not address.startswith(("tcp://", "ipc://")):
        raise ValueError("write an address such as tcp://127.0.0.1:5557 or ipc:///run/kvtier")
    return address


_Size = Annotated[int, BeforeValidator(parse_size)]
_Name = Annotated[str, StringConstraints(min_length=1, max_length=200)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    host_size: _Size = 4 << 30
    disk_path: Annotated[tuple[Path, ...], BeforeValidator(_paths)] = ()
    disk_size: _Size | None = None
    disk_mode: Literal["read-write", "read-only", "write-only"] = "read-write"
    disk_write_limit: _Size | None = None
    flush: Literal["ray", "thread"] = "ray"
    ray_address: _Name | None = None
    events_endpoint: Annotated[str, AfterValidator(_endpoint)] | None = None
    policy: Annotated[str, AfterValidator(_policy)] = DEFAULT_POLICY

    @property
    def writes_disk(self) -> bool:
        return bool(self.disk_path) and self.disk_mode != "read-only"

    @property
    def reads_disk(self) -> bool:
        return bool(self.disk_path) and self.disk_mode != "write-only"

    @model_validator(mode="after")
    def _agree(self) -> Self:
        for key in ("disk_size", "disk_mode", "disk_write_limit"):
            value = getattr(self, key)
            if not self.disk_path and value != Settings.model_fields[key].default:
                raise ValueError(f"{key}={value!r} needs disk_path: add a folder for the disk tier")
        if self.writes_disk and not self.disk_size:
            raise ValueError("disk_path needs disk_size: add the most it may hold, such as 100GiB")
        if self.disk_write_limit == 0:
            raise ValueError("disk_write_limit=0 allows no writes: set disk_mode to read-only")
        if self.disk_path and not self.host_size:
            raise ValueError(
                "host_size=0 leaves no memory for blocks on their way to and from disk"
            )
        return self


def parse_settings(given: Mapping[str, Any]) -> Settings:
    try:
        return Settings.model_validate(given)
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
        return f"{key}={_shown.repr(problem['input'])}: {reason}"
    known = list(Settings.model_fields)
    close = difflib.get_close_matches(key.lower().replace("-", "_"), known, n=1)
    hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(known)}"
    return f"unknown setting {_shown.repr(key)}: {hint}"
