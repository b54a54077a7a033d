"""What subscribers yield: an engine's events, and notices about the stream itself."""

from typing import Literal, get_args

from msgspec import Struct

from ._types import Event, Header

KeyReason = Literal["missing_key", "wrong_key", "unencrypted"]
FaultReason = Literal["malformed", "oversized", "newer_version", "recovery", KeyReason]
RecoveryReason = Literal["join", "restart", "gap"]
KEY_REASONS = get_args(KeyReason)


class Recovering(Struct, frozen=True):
    """Events are missing, and the subscriber is fetching them."""

    reason: RecoveryReason


class Synced(Struct, frozen=True):
    """The events so far add up to the engine's cache, as of the last batch received."""


class Silent(Struct, frozen=True):
    """The engine has missed its heartbeats. `Recovering` or `Synced` follows if it returns."""


class Stopping(Struct, frozen=True):
    """The engine is about to stop, and wants no new requests until it restarts."""


class Fault(Struct, frozen=True):
    """A frame was dropped, a recovery request failed, or the key does not fit.

    The subscriber carries on after a fault.
    """

    reason: FaultReason
    detail: str


Notice = Recovering | Synced | Silent | Stopping | Fault


class Message(Struct, frozen=True, gc=False):
    """An event or a notice, and the subscriber's name for the engine that it concerns.

    A notice has no `id` or `header`.
    """

    engine: str
    event: Event | Notice
    id: int | None = None
    header: Header | None = None
