"""Writes events as batches of bounded size."""

from collections.abc import Sequence
from typing import Any, TypeVar

from msgspec.structs import asdict, replace

from ._tokens import MIN_PACKED, pack_tokens
from ._types import Cleared, Created, Event, Header, Stored
from ._wire import BATCH_BYTES, VERSION, Batch, WireError, pack

_T = TypeVar("_T")


def encode(
    header: Header, events: Sequence[Event], first_id: int, is_stopping: bool = False
) -> tuple[list[bytes], int]:
    """The payloads of one or more batches that hold `events`, and the next free event id."""
    payload = pack(Batch(VERSION, *header, _wire_maps(events, first_id), is_stopping or None))
    if len(payload) <= BATCH_BYTES:
        return [payload], first_id + len(events)
    if len(events) == 1:
        events = _split(events[0])
    middle = len(events) // 2
    first_half, next_id = encode(header, events[:middle], first_id, is_stopping)
    second_half, next_id = encode(header, events[middle:], next_id, is_stopping)
    return first_half + second_half, next_id


def _wire_maps(events: Sequence[Event], first_id: int) -> list[dict[str, Any]]:
    """The map that the wire has for each event: its type, its id and its fields."""
    maps = []
    with_long_tokens = []
    for event_id, event in enumerate(events, first_id):
        if not isinstance(event, Stored):
            maps.append({"type": event.__struct_config__.tag, "id": event_id, **asdict(event)})
            continue
        # `asdict` would give another order of fields than the one that the wire has always had.
        fields: dict[str, Any] = {
            "type": "stored",
            "id": event_id,
            "block_hashes": event.block_hashes,
            "token_ids": event.token_ids,
            "block_size": event.block_size,
            "group": event.group,
            "tiers": event.tiers,
            "priority": event.priority,
            "parent_block_hash": event.parent_block_hash,
            "lookahead_token_ids": event.lookahead_token_ids,
            "extra_keys": event.extra_keys,
        }
        maps.append(fields)
        if len(event.token_ids) >= MIN_PACKED:
            with_long_tokens.append(fields)

    if with_long_tokens:
        arrays = pack_tokens([fields["token_ids"] for fields in with_long_tokens])
        for fields, packed in zip(with_long_tokens, arrays, strict=True):
            fields["token_ids"] = packed
    return maps


def _split(event: Event) -> list[Event]:
    """Two events that together say what `event` does."""
    if isinstance(event, Created | Cleared) or len(event.block_hashes) < 2:
        raise WireError(f"an event that cannot be split is over {BATCH_BYTES} bytes")
    middle = len(event.block_hashes) // 2
    if isinstance(event, Stored):
        return [_part(event, 0, middle), _part(event, middle, len(event.block_hashes))]
    return [
        replace(event, block_hashes=event.block_hashes[:middle]),
        replace(event, block_hashes=event.block_hashes[middle:]),
    ]


def _part(event: Stored, start: int, end: int) -> Stored:
    """The event that stores only blocks `start` to `end` of a chain."""
    return replace(
        event,
        block_hashes=event.block_hashes[start:end],
        parent_block_hash=event.block_hashes[start - 1] if start else event.parent_block_hash,
        token_ids=event.token_ids[start * event.block_size : end * event.block_size],
        lookahead_token_ids=_slice(event.lookahead_token_ids, start, end),
        extra_keys=_slice(event.extra_keys, start, end),
    )


def _slice(per_block: Sequence[_T] | None, start: int, end: int) -> Sequence[_T] | None:
    return None if per_block is None else per_block[start:end]
