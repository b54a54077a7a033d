"""Events as bytes, and back. docs/protocol.md specifies the format."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeVar, get_args

import msgpack

from . import _tokens
from ._groups import Group, GroupKind
from ._types import TIERS, Cleared, Created, Event, ExtraKey, Removed, Stored, Tier, Updated

VERSION = 1
TOPIC = b"kvtier"
BATCH_BYTES = 1 << 20  # Publishers split what is larger.
MAX_FRAME_BYTES = 2 << 20  # Readers refuse what is larger.
MAX_GROUPS = 1024

_T = TypeVar("_T")
_Map = dict[str, Any]


class WireError(ValueError):
    def __init__(
        self, detail: str, reason: Literal["malformed", "newer_version"] = "malformed"
    ) -> None:
        super().__init__(detail)
        self.reason = reason


class Header(NamedTuple):
    """What every batch says about its sender."""

    engine_id: str
    epoch: str
    dp_rank: int
    ts: float
    heartbeat_s: float
    recovery: str


class Batch(NamedTuple):
    header: Header
    events: list[tuple[int, Event]]  # With their ids.


def event_fields(event: Event) -> _Map:
    """An event as the wire's map, less its id."""
    fields: _Map = {"type": type(event).__name__.lower()}
    for name in event.__slots__:
        fields[name] = getattr(event, name)
    if isinstance(event, Created):
        fields["blocks_per_tier"] = dict(event.blocks_per_tier)
        fields["groups"] = [{n: getattr(g, n) for n in g.__slots__} for g in event.groups]
    return fields


def pack(fields: _Map) -> bytes:
    return msgpack.packb({"version": VERSION, **fields}, default=_plain)


def _plain(value: Any) -> Any:
    """Lets a source hand over numpy arrays and ranges."""
    return value.tolist() if hasattr(value, "tolist") else list(value)


def encode(header: Header, events: Sequence[Event], first_id: int) -> tuple[list[bytes], int]:
    """The payloads of one or more batches of bounded size, and the next free event id."""
    maps = [{"id": id_, **event_fields(event)} for id_, event in enumerate(events, first_id)]
    token_lists = []
    for fields in maps:
        if len(fields.get("token_ids", ())) >= _tokens.WORTH_IT:
            token_lists.append(fields["token_ids"])
            fields["token_ids"] = _tokens.PLACEHOLDER
    payload = pack({**header._asdict(), "events": maps})
    if token_lists:
        payload = _tokens.fill(payload, token_lists)
    if len(payload) <= BATCH_BYTES:
        return [payload], first_id + len(events)
    payloads = []
    for half in _halves(events):
        more, first_id = encode(header, half, first_id)
        payloads += more
    return payloads, first_id


def _halves(events: Sequence[Event]) -> Iterator[Sequence[Event]]:
    if len(events) > 1:
        yield events[: len(events) // 2]
        yield events[len(events) // 2 :]
        return
    (event,) = events
    if isinstance(event, Created | Cleared) or len(event.block_hashes) < 2:
        raise WireError(f"an event that cannot be split is over {BATCH_BYTES} bytes")
    count = len(event.block_hashes)
    for start, end in (0, count // 2), (count // 2, count):
        hashes = event.block_hashes[start:end]
        if not isinstance(event, Stored):
            yield [replace(event, block_hashes=hashes)]
            continue
        lookahead, extra = event.lookahead_token_ids, event.extra_keys
        yield [
            replace(
                event,
                block_hashes=hashes,
                parent_block_hash=(
                    event.block_hashes[start - 1] if start else event.parent_block_hash
                ),
                token_ids=event.token_ids[start * event.block_size : end * event.block_size],
                lookahead_token_ids=None if lookahead is None else lookahead[start:end],
                extra_keys=None if extra is None else extra[start:end],
            )
        ]


def unpack(payload: bytes | bytearray) -> _Map:
    """A map of this version of the protocol."""
    try:
        fields: _Map = msgpack.unpackb(payload, strict_map_key=False)
    except (ValueError, TypeError) as error:
        raise WireError(f"not msgpack ({type(error).__name__})") from None
    version = number(typed(fields, dict, "the payload"), "version", 1)
    if version > VERSION:
        raise WireError(f"protocol version {version}; this kvtier reads {VERSION}", "newer_version")
    return fields


def decode(payload: bytes) -> Batch:
    """Checks all that readers rely on. Unknown fields and event types are skipped."""
    fields = unpack(_tokens.shield(payload))
    header = Header(
        _text(fields, "engine_id"),
        _text(fields, "epoch"),
        number(fields, "dp_rank"),
        _seconds(fields, "ts"),
        _seconds(fields, "heartbeat_s"),
        _text(fields, "recovery"),
    )
    events = []
    for item in typed(fields.get("events"), list, "events"):
        if read := _READERS.get(_text(typed(item, dict, "an event"), "type")):
            events.append((number(item, "id"), read(item)))
    return Batch(header, events)


def typed(value: object, kind: type[_T], name: str) -> _T:
    # Values stay out of these messages: they may be prompts, or huge.
    if type(value) is not kind:
        raise WireError(f"{name} must be of type {kind.__name__}")
    return value


def number(fields: _Map, name: str, least: int = 0) -> int:
    value = fields.get(name)
    if type(value) is not int or value < least:
        raise WireError(f"{name} must be an integer, at least {least}")
    return value


def _optional(fields: _Map, name: str, least: int = 0) -> int | None:
    return None if fields.get(name) is None else number(fields, name, least)


def _text(fields: _Map, name: str) -> str:
    return typed(fields.get(name), str, name)


def _seconds(fields: _Map, name: str) -> float:
    value = fields.get(name)
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise WireError(f"{name} must be a number of seconds")
    return value


def _integers(values: Any, name: str) -> list[int]:
    # A sum is an int only if every term is, and costs a fraction of any other check.
    try:
        if type(values) is list and type(sum(values)) is int:
            return values
    except TypeError:
        pass
    raise WireError(f"{name} must be a list of integers")


def _tiers(fields: _Map, name: str) -> tuple[Tier, ...]:
    names = typed(fields.get(name), list, name)
    return tuple([tier for tier in TIERS if tier in names])


def _extra_keys(keys: object, name: str) -> list[ExtraKey]:
    tagged = [tuple(typed(key, list, name)) for key in typed(keys, list, name)]
    if not all(type(part) in (str, int) for key in tagged for part in key):
        raise WireError(f"{name} must hold strings and integers")
    return tagged


def _per_block(
    fields: _Map, name: str, blocks: int, read: Callable[[object, str], _T]
) -> list[_T] | None:
    if fields.get(name) is None:
        return None
    if len(typed(fields[name], list, name)) != blocks:
        raise WireError(f"{name} must have one entry for each block")
    return [read(entry, name) for entry in fields[name]]


def _group(item: object) -> Group:
    fields = typed(item, dict, "a group")
    if fields.get("kind") not in get_args(GroupKind):
        raise WireError("unknown kind of group")
    return Group(
        fields["kind"],
        number(fields, "block_size", 1),
        _optional(fields, "window", 1),
        _optional(fields, "chunk", 1),
        fields.get("draft") is True,
    )


def _created(fields: _Map) -> Created:
    sizes = typed(fields.get("blocks_per_tier"), dict, "blocks_per_tier")
    groups = typed(fields.get("groups"), list, "groups")
    if len(groups) > MAX_GROUPS:
        raise WireError(f"more than {MAX_GROUPS} groups")
    return Created(
        _text(fields, "model"),
        _text(fields, "fingerprint"),
        {tier: number(sizes, tier) for tier in TIERS if tier in sizes},
        number(fields, "hash_block_size", 1),
        number(fields, "hit_alignment", 1),
        number(fields, "lookahead"),
        [_group(group) for group in groups],
    )


def _stored(fields: _Map) -> Stored:
    hashes = _integers(fields.get("block_hashes"), "block_hashes")
    try:
        tokens = _tokens.Tokens(fields.get("token_ids"))
    except (TypeError, OverflowError):
        raise WireError("token_ids must be a list of unsigned 32-bit integers") from None
    block_size = number(fields, "block_size", 1)
    if len(tokens) != len(hashes) * block_size:
        raise WireError("token_ids must hold block_size tokens for each block")
    return Stored(
        hashes,
        _optional(fields, "parent_block_hash"),
        tokens,
        block_size,
        number(fields, "group"),
        _tiers(fields, "tiers"),
        number(fields, "priority"),
        _per_block(fields, "lookahead_token_ids", len(hashes), _integers),
        _per_block(fields, "extra_keys", len(hashes), _extra_keys),
    )


def _updated(fields: _Map) -> Updated:
    return Updated(
        _integers(fields.get("block_hashes"), "block_hashes"),
        number(fields, "group"),
        _tiers(fields, "old_tiers"),
        _tiers(fields, "tiers"),
        number(fields, "old_priority"),
        number(fields, "priority"),
    )


def _removed(fields: _Map) -> Removed:
    return Removed(_integers(fields.get("block_hashes"), "block_hashes"), number(fields, "group"))


_READERS: dict[str, Callable[[_Map], Event]] = {
    "created": _created,
    "stored": _stored,
    "updated": _updated,
    "removed": _removed,
    "cleared": lambda fields: Cleared(_tiers(fields, "tiers")),
}
