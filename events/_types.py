"""The events that an engine publishes, and the interface of the cache that they come from.

The decoder builds these structs directly, so their annotations also say what it accepts.
docs/protocol.md explains every field.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NamedTuple, Protocol

from msgspec import Meta, Struct

from ._groups import Group, Positive
from ._tokens import PackedTokens, Token

Count = Annotated[int, Meta(ge=0)]
Tier = Literal["gpu", "cpu", "disk"]
TIERS: tuple[Tier, ...] = ("gpu", "cpu", "disk")
DEFAULT_PRIORITY = 35

# ("adapter", name), ("media", identifier, offset), ("salt", digest) or ("embeds", digest).
ExtraKey = tuple[str | int, ...]

_MAX_GROUPS = 1024


class Created(Struct, frozen=True, gc=False, tag="created"):
    """The first event of an epoch or a snapshot. It voids all that the engine said before."""

    model: str
    fingerprint: str
    blocks_per_tier: Mapping[Tier, Count]
    hash_block_size: Positive  # vLLM hashes a prompt in steps of this many tokens.
    hit_alignment: Positive  # The length of a hit is a multiple of this many tokens.
    lookahead: Count
    groups: Annotated[Sequence[Group], Meta(max_length=_MAX_GROUPS)]


class Stored(Struct, frozen=True, gc=False, tag="stored"):
    """A chain of blocks entered the cache. With no `tiers`, they are only links to later blocks."""

    block_hashes: Sequence[int]
    parent_block_hash: Count | None
    # The decoder wraps packed tokens in a `Tokens`, so a subscriber never sees their bytes.
    token_ids: Sequence[Token] | PackedTokens
    block_size: Positive
    group: Count
    tiers: tuple[Tier, ...]
    priority: Count = DEFAULT_PRIORITY
    lookahead_token_ids: Sequence[Sequence[int]] | None = None
    extra_keys: Sequence[Sequence[ExtraKey]] | None = None


class Updated(Struct, frozen=True, gc=False, tag="updated"):
    """Blocks changed tiers or priority, and are still held."""

    block_hashes: Sequence[int]
    group: Count
    old_tiers: tuple[Tier, ...]
    tiers: tuple[Tier, ...]
    old_priority: Count = DEFAULT_PRIORITY
    priority: Count = DEFAULT_PRIORITY


class Removed(Struct, frozen=True, gc=False, tag="removed"):
    """Blocks left their last tier."""

    block_hashes: Sequence[int]
    group: Count


class Cleared(Struct, frozen=True, gc=False, tag="cleared"):
    """Every block left these tiers."""

    tiers: tuple[Tier, ...]


Event = Created | Stored | Updated | Removed | Cleared


class Header(NamedTuple):
    """What every batch says about its sender."""

    engine_id: str
    epoch: str  # It is new at each start of the engine.
    dp_rank: int
    ts: float
    heartbeat_s: float
    recovery: str  # The address at which a subscriber can ask for what it has missed.


class Snapshot(Protocol):
    """All that a cache held at one moment, in numbered pieces."""

    def piece(self, index: int) -> list[Event] | None:
        """A piece's `Stored` events, of bounded size and parents first. None past the last piece.

        A piece can be asked for again. `index` is at most one more than any asked for before.
        """

    def close(self) -> None:
        """Let the cache reuse the memory of blocks that have left it since the snapshot."""


class EventSource(Protocol):
    """What a publisher needs from a cache. Only the publisher's thread calls it."""

    def created(self) -> Created:
        """The event that describes the cache."""

    def take(self) -> list[Event] | None:
        """The next changes, merged and of bounded size, or None when there are no more for now."""

    def snapshot(self) -> Snapshot:
        """The state that all events taken so far add up to. Close one before opening the next."""
