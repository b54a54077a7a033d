"""Batches and recovery messages as bytes, and back. docs/protocol.md specifies the format."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields, replace
from functools import lru_cache
from operator import attrgetter
from types import NoneType
from typing import Annotated, Any, Final, Generic, Literal, TypedDict, TypeVar, Union, get_args

import msgspec
from msgspec import UNSET, DecodeError, Meta, Raw, Struct, UnsetType, defstruct, msgpack

from ._groups import Positive
from ._tokens import MIN_PACKED, Tokens, WireTokens, mark_packed, pack_tokens
from ._types import TIERS, Cleared, Count, Created, Event, Header, Stored, Tier

VERSION: Final = 1
TOPIC = b"kvtier"
BATCH_BYTES = 1 << 20  # Publishers split what is larger.
MAX_FRAME_BYTES = 2 << 20  # Readers refuse what is larger.

_T = TypeVar("_T")
_Seconds = Annotated[float, Meta(ge=0, le=sys.float_info.max)]


class WireError(ValueError):
    """Bad input. The text never quotes a value, because that could be part of a prompt."""

    reason: Literal["malformed", "newer_version"] = "malformed"


class _NewerVersionError(WireError):
    reason = "newer_version"


class ReplayRequest(Struct, tag="replay"):
    epoch: str
    seq: Count
    version: int = VERSION


class SnapshotRequest(Struct, tag="snapshot"):
    epoch: str
    piece: Count
    seq: Count | None = None
    version: int = VERSION


class Reply(Struct):
    status: Literal["ok", "gone", "busy", "invalid"]
    seq: Count | UnsetType = UNSET
    piece: Count | UnsetType = UNSET
    detail: str | UnsetType = UNSET
    version: int = VERSION


class _Batch(Struct, Generic[_T]):
    version: Literal[1]
    engine_id: str
    epoch: str
    dp_rank: Count
    ts: _Seconds
    heartbeat_s: _Seconds
    recovery: str
    events: list[_T]


def _plain(value: Any) -> Any:
    """Lets a source use numpy's arrays and numbers, ranges, and any kind of mapping or string."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, str):
        return str.__str__(value)
    return dict(value) if isinstance(value, Mapping) else list(value)


def _record_type(kind: type[Event]) -> Any:
    """An event as the wire has it, with a `type` and an `id`. Nil fields may be left out."""
    types = {"id": Count} | {f.name: _WIRE_TYPES.get(f.name, f.type) for f in fields(kind)}
    required = [(name, t) for name, t in types.items() if NoneType not in get_args(t)]
    optional = [(name, t, None) for name, t in types.items() if NoneType in get_args(t)]
    return defstruct(kind.__name__, [*required, *optional], tag=str.lower, gc=False)


Request = ReplayRequest | SnapshotRequest
pack = msgpack.Encoder(enc_hook=_plain).encode

_Sizes = TypedDict("_Sizes", {"gpu": Count, "cpu": Count, "disk": Count}, total=False)  # noqa: UP013
# These differ from the events' own types, so that unknown tiers pass and tokens stay packed.
_WIRE_TYPES: dict[str, Any] = dict.fromkeys(("tiers", "old_tiers"), tuple[str, ...])
_WIRE_TYPES |= {"blocks_per_tier": _Sizes, "token_ids": WireTokens}
_RECORDS = {kind: _record_type(kind) for kind in get_args(Event)}
_KINDS = {record: kind for kind, record in _RECORDS.items()}
_VALUES = {kind: attrgetter(*record.__struct_fields__[1:]) for kind, record in _RECORDS.items()}
_TAGS = {kind.__name__.lower() for kind in _RECORDS}
_AnyRecord: Any = Union[*_RECORDS.values()]
_BATCH = msgpack.Decoder(_Batch[_AnyRecord])
_UnfrozenStored = type("UnfrozenStored", (), {"__slots__": Stored.__slots__})
_Versioned: Any = defstruct("Versioned", [("version", Positive)])
_Tagged: Any = defstruct("Tagged", [("type", str)])


def event_fields(event: Event) -> dict[str, Any]:
    """An event as the wire's map, without its id."""
    values = {name: getattr(event, name) for name in event.__slots__}
    if isinstance(event, Created):
        values["groups"] = [asdict(group) for group in event.groups]
    return {"type": type(event).__name__.lower(), **values}


def encode(header: Header, events: Sequence[Event], first_id: int) -> tuple[list[bytes], int]:
    """The payloads of one or more batches of bounded size, and the next free event id."""
    records = [_record(id_, event) for id_, event in enumerate(events, first_id)]
    if long := [r for r in records if len(getattr(r, "token_ids", ())) >= MIN_PACKED]:
        for record, packed in zip(long, pack_tokens([r.token_ids for r in long]), strict=True):
            record.token_ids = packed
    payload = pack(_Batch(VERSION, *header, records))
    if len(payload) <= BATCH_BYTES:
        return [payload], first_id + len(events)
    halves = _split(events[0]) if len(events) == 1 else events
    first, next_id = encode(header, halves[: len(halves) // 2], first_id)
    second, next_id = encode(header, halves[len(halves) // 2 :], next_id)
    return first + second, next_id


def _record(id_: int, event: Event) -> Any:
    # For a single field, attrgetter returns the value itself instead of a tuple.
    values = (event.tiers,) if isinstance(event, Cleared) else _VALUES[type(event)](event)
    return _RECORDS[type(event)](id_, *values)


def _split(event: Event) -> list[Event]:
    """Two events that together say the same."""
    if isinstance(event, Created | Cleared) or len(event.block_hashes) < 2:
        raise WireError(f"an event that cannot be split is over {BATCH_BYTES} bytes")
    middle = len(event.block_hashes) // 2
    cuts = dict.fromkeys(("block_hashes", "lookahead_token_ids", "extra_keys"), middle)
    first = dict[str, Any]()
    second = dict[str, Any]()
    if isinstance(event, Stored):
        cuts["token_ids"] = middle * event.block_size
        second["parent_block_hash"] = event.block_hashes[middle - 1]
    for name, cut in cuts.items():
        if (values := getattr(event, name, None)) is not None:
            first[name] = values[:cut]
            second[name] = values[cut:]
    return [replace(event, **first), replace(event, **second)]


def _read(payload: bytes | Raw, kind: Any) -> Any:
    try:
        return msgpack.decode(payload, type=kind)
    except msgspec.ValidationError as error:
        text = str(error)
        if not text.startswith(("Expected", "Object missing")):  # The others quote the value.
            text = "Invalid value - at " + text.rpartition(" - at ")[2]
        raise WireError(text) from None
    except (DecodeError, ValueError, RecursionError) as error:
        raise WireError(f"not msgpack ({type(error).__name__})") from None


def unpack(payload: bytes, kind: Any) -> Any:
    """A message of this type. The version is read first, as a newer one may have any shape."""
    if (version := _read(payload, _Versioned).version) > VERSION:
        raise _NewerVersionError(f"protocol version {version}; this kvtier reads {VERSION}")
    return _read(payload, kind)


def decode(payload: bytes) -> tuple[Header, list[tuple[int, Event]]]:
    """A batch's header, and its events with their ids. Unknown fields and types are skipped."""
    try:
        batch = _BATCH.decode(mark_packed(payload))
    except (DecodeError, ValueError, RecursionError):
        # One event at a time, which is slower, but skips unknown types and names what is wrong.
        batch = unpack(payload, _Batch[Raw])
        known = [raw for raw in batch.events if _read(raw, _Tagged).type in _TAGS]
        batch.events = [_read(raw, _AnyRecord) for raw in known]
    stored = _RECORDS[Stored]
    events = [(r.id, _stored(r) if type(r) is stored else _event(r)) for r in batch.events]
    return Header(*msgspec.structs.astuple(batch)[1:-1]), events


@lru_cache(maxsize=16)
def _known(names: tuple[str, ...]) -> tuple[Tier, ...]:
    return tuple(tier for tier in TIERS if tier in names)


def _event(record: Any) -> Any:
    values = msgspec.structs.astuple(record)[1:]
    return _KINDS[type(record)](*[_known(v) if type(v) is tuple else v for v in values])


def _stored(record: Any) -> Any:
    """Fills an unfrozen twin of `Stored`, because the frozen constructor is four times slower."""
    event = _UnfrozenStored()
    event.block_hashes = record.block_hashes
    event.parent_block_hash = record.parent_block_hash
    event.block_size = record.block_size
    event.group = record.group
    event.tiers = _known(record.tiers)
    event.priority = record.priority
    event.lookahead_token_ids = ahead = record.lookahead_token_ids
    event.extra_keys = keys = record.extra_keys
    tokens = record.token_ids
    blocks = len(record.block_hashes)
    event.token_ids = tokens = Tokens(tokens) if type(tokens) is bytes else tokens
    if len(tokens) != blocks * record.block_size:
        raise WireError("token_ids must hold block_size tokens for each block")
    if (ahead is not None and len(ahead) != blocks) or (keys is not None and len(keys) != blocks):
        raise WireError("lookahead_token_ids and extra_keys must have one entry for each block")
    event.__class__ = Stored
    return event
