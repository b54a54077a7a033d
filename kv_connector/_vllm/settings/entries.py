"""The classes that a setting of vLLM's can be in, by what it does to KV."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vllm.config import VllmConfig

from ..._version import SUPPORTED, vllm_release


@dataclass(frozen=True)
class Recorded:
    """One setting that changes KV, and that enters the fingerprint because it is listed."""

    name: str
    why: str
    usual: tuple[object, ...] = ()
    """The values, as JSON, at which the setting is left out of the fingerprint.

    Listing a setting therefore does not change the fingerprint of engines that have such a value.
    """
    applies: Callable[[VllmConfig], bool] = lambda config: True
    """Whether the engine uses the setting at all. It is left out otherwise."""
    reduce: Callable[[Any], object] = lambda value: value
    """Takes the setting's value, and gives the part of it that matters."""
    since: str = SUPPORTED[0]
    """The first supported release that has the setting."""
    fact: str | None = None
    """The name that stored fingerprints have for it, if that is not its path in the config."""

    @property
    def names(self) -> list[str]:
        return [self.name]

    @property
    def is_in_release(self) -> bool:
        """Whether the installed release has the setting."""
        later_releases = SUPPORTED[SUPPORTED.index(vllm_release()) + 1 :]
        return self.since not in later_releases


@dataclass(frozen=True)
class AlwaysRecorded(Recorded):
    """A field that is in every fingerprint, whatever its value.

    Adding one changes every fingerprint, so that no stored block hits. If `fact` is given, it names
    the attribute that is read in place of the field.
    """


@dataclass(frozen=True)
class SettingList:
    """Settings that are in one class for one reason. A release need not have them all."""

    why: str
    listed: str  # The settings' names, with spaces between them.

    @property
    def names(self) -> list[str]:
        return self.listed.split()


class Covered(SettingList):
    """Settings that change KV, but reach the fingerprint another way or are refused at start-up."""


class Rounding(SettingList):
    """Settings that change only the order or rounding of arithmetic, as a batch's size does."""


class NoEffect(SettingList):
    """Settings that do not change the KV that is stored under a given block hash."""


class Nested(SettingList):
    """Fields that hold another config, whose own fields are classed."""


Entries = Sequence[Recorded | SettingList]
