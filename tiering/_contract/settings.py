"""The settings of a whole cache, and the one validator that engines, scripts and commands share."""

import difflib
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from .._config.settings import CommonSettings, SetupError
from .spec import TierSpec

Model = TypeVar("Model", bound=BaseModel)
Spec = TypeVar("Spec", bound=TierSpec)

_shown = reprlib.Repr()
_shown.maxstring = 200

# Other caches use these words for the host tier. An unknown setting that has one gets the hint
# `host_size`, because the closest spelling to a name like `cpu_size` may be another tier's size.
_HOST_WORDS = re.compile(r"cpu|mem|(^|_)d?ram")
# People put credentials in a URL, and a key where the path of its file belongs.
_NEAR_SECRETS = ("_url", "_key_file")
_MAY_BE_SECRET = re.compile(r"[@?#]|[0-9a-fA-F]{32}")


class Settings(NamedTuple):
    common: CommonSettings
    specs: tuple[TierSpec, ...]  # One for each registered tier, on or off, the fastest first.

    @property
    def tiers(self) -> list[TierSpec]:
        """The tiers that are on."""
        return [spec for spec in self.specs if spec.is_on]

    @property
    def lasting(self) -> bool:
        """Whether any tier lets blocks reach another engine, or this one after a restart."""
        return any(spec.is_lasting for spec in self.tiers)

    def of(self, kind: type[Spec]) -> Spec:
        return next(spec for spec in self.specs if isinstance(spec, kind))

    def as_json(self) -> dict[str, Any]:
        """Every setting with its value, as one flat object."""
        values: dict[str, Any] = {}
        for part in (self.common, *self.specs):
            values |= part.model_dump(mode="json")
        return values


def setting_names(kinds: Sequence[type[TierSpec]]) -> list[str]:
    names = [*CommonSettings.model_fields, *(name for kind in kinds for name in kind.model_fields)]
    if len(set(names)) < len(names):
        raise TypeError("two tiers declare a setting of the same name")
    return names


def parse(given: object, kinds: Sequence[type[TierSpec]]) -> Settings:
    """Validate the settings. One `SetupError` names all the values that are wrong.

    Conflicts between settings are looked for only once each value is right in itself.
    `kinds` has the spec class of each registered tier.
    """
    if not isinstance(given, Mapping):
        raise SetupError(
            f'kvtier: the settings must be an object such as {{"host_size": "8GiB"}},'
            f" not {_shown.repr(given)}"
        )
    problems: list[str] = []
    common = _validate(CommonSettings, given, problems)
    specs = [_validate(kind, given, problems) for kind in kinds]
    known = setting_names(kinds)
    problems += [_unknown(str(key), known) for key in given if key not in known]
    if common is None or problems:
        raise SetupError("kvtier: " + "; ".join(problems))
    settings = Settings(common, tuple(spec for spec in specs if spec is not None))
    conflicts = _conflicts(settings, given)
    if conflicts:
        raise SetupError("kvtier: " + "; ".join(conflicts))
    return settings


def _validate(model: type[Model], given: Mapping[Any, Any], problems: list[str]) -> Model | None:
    """The model's own part of the settings, or None after adding to `problems`."""
    # Templates write null for a value that was left out.
    stated = {key: given[key] for key in model.model_fields if given.get(key) is not None}
    try:
        return model.model_validate(stated)
    except ValidationError as error:
        problems.extend(map(_explain, error.errors()))
        return None


def _conflicts(settings: Settings, given: Mapping[Any, Any]) -> list[str]:
    common = settings.common
    # `allow_unencrypted` may name only what otherwise requires an encryption key: the event stream,
    # and each tier whose spec says that it encrypts its data.
    protected = ["events", *(spec.name for spec in settings.specs if spec.is_encrypted)]
    if not set(common.allow_unencrypted) <= set(protected):
        value = _shown.repr(given["allow_unencrypted"])
        choices = " and ".join(f'"{name}"' for name in protected)
        return [f"allow_unencrypted={value}: write a list with any of {choices}"]
    found = [common.conflict(), *(spec.conflict(common) for spec in settings.specs)]
    return [conflict for conflict in found if conflict]


def _explain(problem: Mapping[str, Any]) -> str:
    reason: str = problem["msg"].removeprefix("Value error, ")
    key = str(problem["loc"][0])
    value = _shown.repr(problem["input"])
    if key.endswith(_NEAR_SECRETS) and _MAY_BE_SECRET.search(str(problem["input"])):
        value = "(not shown)"
    # A validator's reason may quote the value. The message already starts with it, so the quotation
    # becomes "that".
    return f"{key}={value}: {reason.replace(f'{value} is ', 'that is ', 1)}"


def _unknown(key: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(key.lower().replace("-", "_"), known, n=1)
    if _HOST_WORDS.search(key.lower()):
        hint = "did you mean host_size?"
    elif close:
        hint = f"did you mean {close[0]}?"
    else:
        hint = f"the settings are {', '.join(known)}"
    return f"unknown setting {_shown.repr(key)}: {hint}"
