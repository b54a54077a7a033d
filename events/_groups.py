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
    draft: bool = False  # A drafter's window, which is read only from the prompt's end.

    def first_needed(self, tokens: int, prompt_tokens: int = 0) -> int:
        """A hit of `tokens` tokens needs this group's blocks from this index to the hit's end."""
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
    The caller already has the first `start` tokens. A longer hit can hold where a shorter one does
    not, so the longest is tried first.
    """
    gaps = []
    for group, blocks in zip(groups, held, strict=True):
        first = start // group.block_size
        if group.kind == "full":
            end = next((i for i in range(first, len(blocks)) if not blocks[i]), len(blocks))
            limit = min(limit, end * group.block_size)
        else:
            gaps.append((group, first, [0, *accumulate(not block for block in blocks)]))

    for tokens in range(limit // alignment * alignment, start, -alignment):
        for group, first, missing in gaps:
            low = max(group.first_needed(tokens, prompt_tokens), first)
            high = tokens // group.block_size
            if low < high and (high >= len(missing) or missing[high] > missing[low]):
                break
        else:
            return tokens
    return start
