"""An engine's cache groups, and the chains that the ledger keeps for them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ...events._groups import Group, longest_hit

_LEAST_STRIDE = 4


class Chain(NamedTuple):
    """How one group's blocks are linked.

    Usually each block is a link. But a short window of small blocks, as in DeepSeek-V4, needs only
    the last few before each place where a hit can end. Its chain then has one link for each such
    place, which is the last of those blocks. The others are that link's leaves.
    """

    group: Group  # With the tokens of one link as its block size. Events describe this one.
    stride: int = 1  # The group's blocks for each link.
    leaves: int = 0  # How many blocks before each link a hit also needs.


@dataclass(frozen=True)
class Shape:
    groups: Sequence[Group]
    # A block of every group ends at each multiple of this many tokens.
    alignment: int
    # How many tokens after a block are part of its hash, as with EAGLE and MTP drafting.
    lookahead: int = 0
    match_unit: int | None = None  # If set, a hit can end at any multiple of it, inside a block.

    @property
    def step(self) -> int:
        """A hit ends at a multiple of this many tokens."""
        return self.match_unit or self.alignment

    @cached_property
    def widest(self) -> int:
        """The first group with the largest blocks."""
        return max(range(len(self.groups)), key=lambda number: self.groups[number].block_size)

    @cached_property
    def width(self) -> int:
        """How many tokens the ledger and the disk have room for in each link."""
        return self.groups[self.widest].block_size + self.lookahead

    @cached_property
    def sparse(self) -> bool:
        """Whether any group is not full attention, so that a hit needs only some of its blocks."""
        return any(group.kind != "full" for group in self.groups)

    @cached_property
    def chains(self) -> list[Chain]:
        return [self._chain(group) for group in self.groups]

    @cached_property
    def dense_groups(self) -> list[int]:
        """The groups of full attention, or else the first group."""
        return [n for n, group in enumerate(self.groups) if group.kind == "full"] or [0]

    def whole_blocks(self, tokens: int) -> int:
        """Round a number of tokens down to the last point at which a block of every group ends."""
        return tokens - tokens % self.alignment

    def junction(self, held: Sequence[Sequence[int]], limit: int, start: int) -> int:
        """How many tokens a prompt shares with earlier ones, even if a hit cannot reach that far.

        As in vLLM, this is the hit that the `dense_groups` would give alone. Window and recurrent
        groups may lack their state at that token.
        """
        numbers = self.dense_groups
        groups = [self.groups[number] for number in numbers]
        return longest_hit(groups, [held[n] for n in numbers], limit, self.alignment, start)

    def _chain(self, group: Group) -> Chain:
        """A group's chain. A short window of small blocks gets one link for several blocks."""
        span = self.alignment
        stride = self.alignment // group.block_size
        short = group.kind == "recurrent" or (group.window is not None and group.window <= span + 1)
        # A link takes its tokens from a block of the widest group.
        if not short or group.draft or stride < _LEAST_STRIDE or self.width - self.lookahead < span:
            return Chain(group)
        leaves = max(stride - group.first_needed(span) - 1, 0)
        return Chain(replace(group, block_size=span), stride, leaves)
