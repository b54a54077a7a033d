"""The events of the native stream. Field names are the wire's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ._groups import Group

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
    hash_block_size: int
    hit_alignment: int
    lookahead: int
    groups: Sequence[Group]


@dataclass(frozen=True, slots=True)
class Stored:
    """A chain of blocks entered the cache. With no `tiers`, they are only links to later ones."""

    block_hashes: Sequence[int]
    parent_block_hash: int | None
    token_ids: Sequence[int]
    block_size: int
    group: int
    tiers: tuple[Tier, ...]
    priority: int = DEFAULT_PRIORITY
    lookahead_token_ids: Sequence[Sequence[int]] | None = None
    extra_keys: Sequence[Sequence[ExtraKey]] | None = None


@dataclass(frozen=True, slots=True)
class Updated:
    """Held blocks changed tiers or priority, and are still held."""

    block_hashes: Sequence[int]
    group: int
    old_tiers: tuple[Tier, ...]
    tiers: tuple[Tier, ...]
    old_priority: int = DEFAULT_PRIORITY
    priority: int = DEFAULT_PRIORITY


@dataclass(frozen=True, slots=True)
class Removed:
    """Blocks left their last tier."""

    block_hashes: Sequence[int]
    group: int


@dataclass(frozen=True, slots=True)
class Cleared:
    """Every block left these tiers."""

    tiers: tuple[Tier, ...]


Event = Created | Stored | Updated | Removed | Cleared
