"""The protocol's messages and limits, and msgpack for them. docs/protocol.md specifies both."""

import sys
from collections.abc import Mapping
from typing import Annotated, Any, Final, Generic, Literal, TypeVar

import msgspec
from msgspec import UNSET, Meta, Raw, Struct, UnsetType, msgpack

from ._groups import Positive
from ._types import Count

VERSION: Final = 1
TOPIC = b"kvtier"
SEQ_BYTES = 8
BATCH_BYTES = 1 << 20  # Publishers split a batch that is larger.
MAX_FRAME_BYTES = 2 << 20  # Subscribers refuse a frame that is larger.

# msgspec raises one of these for bad input.
DECODE_ERRORS = (msgspec.DecodeError, ValueError, RecursionError)

_EventT = TypeVar("_EventT")
_Seconds = Annotated[float, Meta(ge=0, le=sys.float_info.max)]


class WireError(ValueError):
    """Bad input. The text never quotes a value, because that could be part of a prompt."""

    reason: Literal["malformed", "newer_version"] = "malformed"


class _NewerVersionError(WireError):
    reason = "newer_version"


class Batch(Struct, Generic[_EventT], omit_defaults=True):
    """The payload of a stream message. Its fields from `engine_id` to `recovery` are a `Header`."""

    version: Literal[1]
    engine_id: str
    epoch: str
    dp_rank: Count
    ts: _Seconds
    heartbeat_s: _Seconds
    recovery: str
    events: list[_EventT]
    stopping: bool | None = None


class ReplayRequest(Struct, tag="replay"):
    """Asks for the batches from number `seq` on."""

    epoch: str
    seq: Count
    version: int = VERSION


class SnapshotRequest(Struct, tag="snapshot"):
    """Asks for one piece of a snapshot. After piece 0, `seq` says which snapshot is meant."""

    epoch: str
    piece: Count
    seq: Count | None = None
    version: int = VERSION


Request = ReplayRequest | SnapshotRequest


class Reply(Struct):
    """The first frame of the answer to a request. Any further frames are batches."""

    status: Literal["ok", "gone", "busy", "invalid"]
    seq: Count | UnsetType = UNSET
    piece: Count | UnsetType = UNSET
    detail: str | UnsetType = UNSET
    version: int = VERSION


class _Versioned(Struct):
    """The one field that the messages of every protocol version have."""

    version: Positive


def _to_builtin(value: Any) -> Any:
    """Convert what msgpack lacks: numpy's types, ranges, and any kind of mapping or string."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Mapping):
        return dict(value)
    return list(value)


pack = msgpack.Encoder(enc_hook=_to_builtin).encode


def read_as(payload: bytes | Raw, kind: Any) -> Any:
    """Decode msgpack as the type `kind`, or raise `WireError`."""
    try:
        return msgpack.decode(payload, type=kind)
    except msgspec.ValidationError as error:
        text = str(error)
        # msgspec's other messages quote the bad value, so only their place is kept.
        if not text.startswith(("Expected", "Object missing")):
            text = "Invalid value - at " + text.rpartition(" - at ")[2]
        raise WireError(text) from None
    except DECODE_ERRORS as error:
        raise WireError(f"not msgpack ({type(error).__name__})") from None


def unpack(payload: bytes, kind: Any) -> Any:
    """Decode a whole message as the type `kind`, or raise `WireError`."""
    # The version is read first, because a newer message may have any shape.
    version = read_as(payload, _Versioned).version
    if version > VERSION:
        raise _NewerVersionError(f"protocol version {version}; this kvtier reads {VERSION}")
    return read_as(payload, kind)
