"""Reads from an engine the settings that enter its fingerprint."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any

from pydantic.fields import FieldInfo
from vllm import envs
from vllm.config import VllmConfig

from ....tiering._runtime import log
from .catalog import entries_of, names_in
from .entries import AlwaysRecorded, Entries, Nested, Recorded
from .values import digest, plain
from .variables import UNLISTED_VARIABLES, VARIABLES

Facts = Iterator[tuple[str, Any]]


def always_recorded(section: object) -> dict[str, Any]:
    """The fields of one config that count at any value. A config that is `None` has none."""
    facts = {}
    for entry in entries_of(type(section)):
        if isinstance(entry, AlwaysRecorded) and entry.is_in_release:
            name = entry.fact or entry.name
            facts[name] = plain(getattr(section, name))
    return facts


def unusual_settings(config: VllmConfig) -> dict[str, Any]:
    """The settings that count only at an unusual value, and that have one in this engine.

    Environment variables are read from this process.
    """
    facts = dict(_recorded(config, envs, VARIABLES, ""))
    unclassed = dict(_unclassed_variables())
    for path, section in _sections(config, ""):
        facts.update(_recorded(config, section, entries_of(type(section)), path))
        unclassed.update(_unclassed_fields(section, path))
    if unclassed:
        log.warning(
            "kvtier: it is not known whether these settings of vLLM's change KV, so stored blocks"
            " are shared only with engines that have the same values: %s",
            ", ".join(sorted(unclassed)),
        )
    return facts | unclassed


def _sections(section: Any, path: str) -> Facts:
    """A config and all those inside it, each with the prefix of its fields' paths."""
    if not dataclasses.is_dataclass(section):
        return
    yield path, section
    nested = [entry for entry in entries_of(type(section)) if isinstance(entry, Nested)]
    for name in sorted(names_in(nested)):
        yield from _sections(getattr(section, name, None), f"{path}{name}.")


def _recorded(config: VllmConfig, owner: object, entries: Entries, path: str) -> Facts:
    """The name and value of each `Recorded` setting of a config, or of `envs`, that is unusual."""
    for entry in entries:
        if not isinstance(entry, Recorded) or isinstance(entry, AlwaysRecorded):
            continue
        if entry.is_in_release and entry.applies(config):
            value = entry.reduce(plain(getattr(owner, entry.name)))
            if value not in entry.usual:
                yield entry.fact or path + entry.name, value


def _unclassed_fields(section: Any, path: str) -> Facts:
    """The name and digest of each field that is in no class, and is not at its default."""
    classed = names_in(entries_of(type(section)))
    for field in dataclasses.fields(section):
        if field.name not in classed:
            value = getattr(section, field.name, None)
            if plain(value) != plain(_default_of(field)):
                yield path + field.name, digest(value)


def _default_of(field: dataclasses.Field[Any]) -> object:
    """A field's default. A field with none gives a marker that equals no value."""
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    if isinstance(field.default, FieldInfo):
        return field.default.get_default(call_default_factory=True, validated_data={})
    return field.default


def _unclassed_variables() -> Facts:
    """The name and digest of each variable that is in no class, and is not at its default.

    Only variables that vLLM knows count. Kubernetes, for one, makes up others that start with
    VLLM_.
    """
    classed = names_in([*VARIABLES, *UNLISTED_VARIABLES])
    for name in envs.environment_variables:
        if name in os.environ and name not in classed and not _has_default(name):
            yield name, digest(os.environ[name])


def _has_default(name: str) -> bool:
    """Whether a variable that is set has its default value.

    vLLM keeps a default inside the function that reads the variable, so that function is run again
    with the variable unset.
    """
    read = envs.environment_variables[name]
    text = os.environ[name]
    try:
        value = read()
        del os.environ[name]
        return bool(plain(value) == plain(read()))
    except Exception:  # vLLM has no one type for a value that is bad or missing.
        return False
    finally:
        os.environ[name] = text
