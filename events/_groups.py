"""Cache groups, and the rule that says how long a prefix they can serve together."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Annotated, Literal

from msgspec import Meta

GroupKind = Literal["full", "window", "chunked", "recurrent"]
Positive = Annotated[int, Meta(ge=1)]


@dataclass(frozen=True, slots=True)
class Group:
    """Layers that share one block table."""

    kind: GroupKind
    block_size: Positive
    window: Positive | None = None
    chunk: Positive | None = None
    draft: bool = False  # The window of a draft model is read only from the prompt's end.

    def first_needed(self, tokens: int, prompt_tokens: int = 0) -> int:
        """The index of the first block that a hit of `tokens` tokens needs from this group.

        The hit also needs every later block, up to its end.
        """
        if self.kind == "recurrent":
            return max(tokens - 1, 0) // self.block_size
        if self.window is not None:
            end = max(tokens, prompt_tokens) if self.draft else tokens
            return max(end - (self.window - 1), 0) // self.block_size
        if self.chunk is not None:
            return tokens // self.chunk * self.chunk // self.block_size
        return 0


def longest_hit(
    groups: Sequence[Group],
    held: Sequence[Sequence[int]],
    limit: int,
    alignment: int,
    start: int = 0,
    prompt_tokens: int = 0,
) -> int:
    """The longest prefix, of `start` to `limit` tokens, whose needed blocks are all held.

    `held[g][i]` is non-zero if group g holds its block i; blocks past the list's end are not held.
    The caller already has the first `start` tokens. The result is `start` if no longer prefix is
    held, and a multiple of `alignment` otherwise.
    """
    # A full group needs all of its blocks, so its first missing block limits the hit.
    partial_groups = []
    for group, blocks in zip(groups, held, strict=True):
        start_block = start // group.block_size
        if group.kind == "full":
            limit = min(limit, _first_missing(blocks, start_block) * group.block_size)
        else:
            missing_before = [0, *accumulate(not block for block in blocks)]
            partial_groups.append((group, start_block, missing_before))

    # The other groups can serve a long hit and lack blocks for a shorter one, so each length is
    # tried, from the longest down.
    for tokens in range(limit // alignment * alignment, start, -alignment):
        for group, start_block, missing_before in partial_groups:
            first = max(group.first_needed(tokens, prompt_tokens), start_block)
            end = tokens // group.block_size
            if first >= end:
                continue  # The hit needs no block of this group.
            if end >= len(missing_before) or missing_before[end] > missing_before[first]:
                break
        else:
            return tokens
    return start


def _first_missing(blocks: Sequence[int], start: int) -> int:
    """The index of the first block from `start` on that is not held, or else the list's length."""
    for index in range(start, len(blocks)):
        if not blocks[index]:
            return index
    return len(blocks)
