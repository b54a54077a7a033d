"""Events, and their source. The annotations of an event say what the decoder accepts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, Protocol

from msgspec import Meta

from ._groups import Group, Positive

Count = Annotated[int, Meta(ge=0)]
Tier = Literal["gpu", "cpu", "disk"]
TIERS: tuple[Tier, ...] = ("gpu", "cpu", "disk")
DEFAULT_PRIORITY = 35

# ("adapter", name), ("media", identifier, offset), ("salt", digest) or ("embeds", digest).
ExtraKey = tuple[str | int, ...]


@dataclass(frozen=True, slots=True)
class Created:
    """Opens an epoch or a snapshot: forget all that this engine said before."""

    model: str
    fingerprint: str
    blocks_per_tier: Mapping[Tier, int]
    hash_block_size: Positive
    hit_alignment: Positive
    lookahead: Count
    groups: Annotated[Sequence[Group], Meta(max_length=1024)]


@dataclass(frozen=True, slots=True)
class Stored:
    """A chain of blocks entered the cache. With no `tiers`, they are only links to later ones."""

    block_hashes: Sequence[int]
    parent_block_hash: Count | None
    token_ids: Sequence[int]
    block_size: Positive
    group: Count
    tiers: tuple[Tier, ...]
    priority: Count = DEFAULT_PRIORITY
    lookahead_token_ids: Sequence[Sequence[int]] | None = None
    extra_keys: Sequence[Sequence[ExtraKey]] | None = None


@dataclass(frozen=True, slots=True)
class Updated:
    """Held blocks changed tiers or priority, and are still held."""

    block_hashes: Sequence[int]
    group: Count
    old_tiers: tuple[Tier, ...]
    tiers: tuple[Tier, ...]
    old_priority: Count = DEFAULT_PRIORITY
    priority: Count = DEFAULT_PRIORITY


@dataclass(frozen=True, slots=True)
class Removed:
    """Blocks left their last tier."""

    block_hashes: Sequence[int]
    group: Count


@dataclass(frozen=True, slots=True)
class Cleared:
    """Every block left these tiers."""

    tiers: tuple[Tier, ...]


Event = Created | Stored | Updated | Removed | Cleared


class Header(NamedTuple):
    """What every batch says about its sender."""

    engine_id: str
    epoch: str
    dp_rank: int
    ts: float
    heartbeat_s: float
    recovery: str


class Snapshot(Protocol):
    def piece(self, index: int) -> list[Event] | None:
        """Stored events of bounded size, parents first, or None past the last piece.

        A piece can be asked for again. `index` is at most one more than any asked for before.
        """

    def close(self) -> None:
        """Let the cache reuse the memory of blocks that have left it since the snapshot."""


class Source(Protocol):
    """What a publisher needs from a cache. Only the publisher's thread calls it."""

    def created(self) -> Created: ...

    def take(self) -> list[Event] | None:
        """The next changes, merged and of bounded size, or None when there are no more for now."""

    def snapshot(self) -> Snapshot:
        """The state that all events taken so far add up to. Close one before opening the next."""
