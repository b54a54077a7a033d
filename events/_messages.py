"""What subscribers yield: an engine's events, and notices about the stream itself."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from ._types import Event, Header

KeyReason = Literal["missing_key", "wrong_key", "unencrypted"]
FaultReason = Literal["malformed", "oversized", "newer_version", "recovery", KeyReason]
KEY_REASONS = get_args(KeyReason)


@dataclass(frozen=True, slots=True)
class Recovering:
    """Events are missing, and the subscriber is fetching them."""

    reason: Literal["join", "restart", "gap"]


@dataclass(frozen=True, slots=True)
class Synced:
    """The events so far add up to the engine's cache, as of the last batch received."""


@dataclass(frozen=True, slots=True)
class Silent:
    """The engine has missed its heartbeats. `Recovering` or `Synced` follows if it returns."""


@dataclass(frozen=True, slots=True)
class Fault:
    """A frame was dropped, or a recovery request or the key failed. The subscriber carries on."""

    reason: FaultReason
    detail: str


Notice = Recovering | Synced | Silent | Fault


class Message(NamedTuple):
    """`engine` is the subscriber's name for the stream. Notices have no `id` or `header`."""

    engine: str
    event: Event | Notice
    id: int | None = None
    header: Header | None = None
