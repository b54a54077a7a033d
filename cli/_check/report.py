"""What a check has found, and the verdict that follows from it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ...tiering._config.settings import SetupError
from ...tiering._contract.settings import Settings

Level = Literal["ok", "warning", "error", "not checked"]


class Finding(NamedTuple):
    level: Level
    subject: str
    message: str


class Sizes(NamedTuple):
    bytes_per_token: int | None
    tokens: dict[str, int]  # By tier, if every block of every group is stored.
    prompts: dict[str, int]  # By tier, of the length that was asked about.


@dataclass
class Report:
    findings: list[Finding] = field(default_factory=list)
    settings: Settings | None = None
    sizes: Sizes = field(default_factory=lambda: Sizes(None, {}, {}))
    answered: bool = True  # False if the very thing that was asked about is not checked.

    def add(self, level: Level, subject: str, message: str) -> None:
        self.findings.append(Finding(level, subject, message.removeprefix("kvtier: ")))

    @contextlib.contextmanager
    def checking(self, subject: str) -> Iterator[None]:
        try:
            yield
        except (SetupError, OSError) as error:
            self.add("error", subject, str(error))

    def has(self, level: Level) -> bool:
        return any(finding.level == level for finding in self.findings)

    @property
    def verdict(self) -> bool | None:
        """One error settles it, whatever else could not be checked."""
        if self.has("error"):
            return False
        return True if self.answered else None

    def as_json(self) -> dict[str, Any]:
        return {
            "ok": self.verdict,
            "settings": self.settings.as_json() if self.settings else None,
            "findings": [finding._asdict() for finding in self.findings],
            **self.sizes._asdict(),
        }
