"""Reads batches, and refuses what the protocol does not allow.

msgspec builds the events and checks their types. An event has no field for its id, so a second
pass over the batch reads the ids.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, get_args

from msgspec import Raw, Struct, msgpack
from msgspec.structs import replace

from ._tokens import Tokens, mark_packed
from ._types import TIERS, Cleared, Count, Event, Header, Stored, Tier, Updated
from ._wire import DECODE_ERRORS, Batch, WireError, pack, read_as, unpack


class Decoded(Struct, gc=False):
    """One batch as a subscriber uses it. `ids` has an entry for each event."""

    header: Header
    events: list[Event]
    ids: list[int]
    is_stopping: bool


class _Required(Struct, gc=False):
    """What the protocol requires of an event's map, and the event's own struct cannot check.

    The structs have no id. They have default priorities, which would hide a missing one.
    """

    id: Count
    priority: Any = None
    old_priority: Any = None


class _RequiredOfBatch(Struct, gc=False):
    events: list[_Required]


class _Tagged(Struct):
    type: str


_EVENT_TYPES = {kind.__struct_config__.tag: kind for kind in get_args(Event)}
_BATCH_DECODER = msgpack.Decoder(Batch[Event])
_REQUIRED_DECODER = msgpack.Decoder(_RequiredOfBatch)
# Every set of tiers, in the order in which subscribers get it.
_ORDERED_TIERS = {tiers for size in range(len(TIERS) + 1) for tiers in combinations(TIERS, size)}


def decode(payload: bytes) -> Decoded:
    """Read a batch, or raise `WireError`. Unknown fields, event types and tiers are skipped."""
    marked = mark_packed(payload)
    try:
        batch = _BATCH_DECODER.decode(marked)
        required = _REQUIRED_DECODER.decode(marked).events
    except DECODE_ERRORS:
        batch, required = _decode_one_by_one(payload)
    header = Header(
        batch.engine_id, batch.epoch, batch.dp_rank, batch.ts, batch.heartbeat_s, batch.recovery
    )
    ids = [each.id for each in required]
    return Decoded(header, _checked(batch.events, required), ids, bool(batch.stopping))


def _decode_one_by_one(payload: bytes) -> tuple[Batch[Event], list[_Required]]:
    """Decode a batch slowly, in order to skip what is unknown and to name what is wrong."""
    batch = unpack(payload, Batch[Raw])
    events = []
    required = []
    for raw in batch.events:
        kind = _EVENT_TYPES.get(read_as(raw, _Tagged).type)
        if kind is not None:
            events.append(read_as(_fit_to_struct(raw, kind), kind))
            required.append(read_as(raw, _Required))
    batch.events = events
    return batch, required


def _fit_to_struct(raw: Raw, kind: type[Event]) -> bytes:
    """Rewrite an event's map where the protocol allows more than the struct `kind` does."""
    fields = read_as(raw, dict[str, Raw])
    present = fields.keys() & kind.__struct_fields__
    for name in present & {"tiers", "old_tiers"}:
        fields[name] = _known_tiers(read_as(fields[name], list[str]))
    if "blocks_per_tier" in present:
        sizes = read_as(fields["blocks_per_tier"], dict[str, Raw])
        fields["blocks_per_tier"] = {tier: size for tier, size in sizes.items() if tier in TIERS}
    if kind is Stored:
        fields.setdefault("parent_block_hash", None)
    return pack(fields)


def _known_tiers(names: Sequence[str]) -> tuple[Tier, ...]:
    """The tiers among `names`, each once, from the fastest to the slowest."""
    return tuple(tier for tier in TIERS if tier in names)


def _checked(events: list[Event], required: list[_Required]) -> list[Event]:
    """The events as subscribers get them. Raises `WireError` for what their types cannot show."""
    checked: list[Event] = []
    for event, on_wire in zip(events, required, strict=True):
        if type(event) is Stored:
            event = _checked_stored(event, on_wire)
        elif type(event) is Updated:
            event = _checked_updated(event, on_wire)
        elif type(event) is Cleared:
            event = Cleared(_known_tiers(event.tiers))
        checked.append(event)
    return checked


def _checked_stored(event: Stored, on_wire: _Required) -> Stored:
    if on_wire.priority is None:
        raise WireError("a stored event must have a priority")
    if type(event.token_ids) is bytes:
        event = replace(event, token_ids=Tokens(event.token_ids))
    if event.tiers not in _ORDERED_TIERS:
        event = replace(event, tiers=_known_tiers(event.tiers))
    blocks = len(event.block_hashes)
    if len(event.token_ids) != blocks * event.block_size:
        raise WireError("token_ids must hold block_size tokens for each block")
    if event.lookahead_token_ids is not None and len(event.lookahead_token_ids) != blocks:
        raise WireError("lookahead_token_ids must have one entry for each block")
    if event.extra_keys is not None and len(event.extra_keys) != blocks:
        raise WireError("extra_keys must have one entry for each block")
    return event


def _checked_updated(event: Updated, on_wire: _Required) -> Updated:
    if on_wire.priority is None or on_wire.old_priority is None:
        raise WireError("an updated event must have a priority and an old_priority")
    if event.tiers in _ORDERED_TIERS and event.old_tiers in _ORDERED_TIERS:
        return event
    return replace(event, tiers=_known_tiers(event.tiers), old_tiers=_known_tiers(event.old_tiers))
