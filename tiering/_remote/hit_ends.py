"""Decides at which tokens hits on a finished request's objects should be able to end."""

from collections.abc import Callable, Sequence

from ...events._groups import longest_hit
from .._ledger.ledger import Ledger, TrackedRequest
from .layout import ObjectLayout


def hit_ends(
    ledger: Ledger,
    layout: ObjectLayout,
    request: TrackedRequest,
    junction: int,
    can_read_back: Callable[[int], bool],
) -> list[int]:
    """The tokens at which hits should be able to end, in order. Full attention needs only one.

    Each checkpoint repeats a whole window. So only those are kept that later prompts are likely to
    need: at the end of the answer, of the prompt, and of what the prompt shares with others, which
    is `junction`.
    """
    shape = layout.shape
    tokens = [int(min(each, request.vouchable_tokens)) for each in _computed(layout, request)]
    longest = max(tokens)
    if not shape.sparse or longest < layout.span:
        return [min(tokens)]
    held: list[Sequence[int]] = []
    for group, layers in enumerate(shape.groups):
        if layers.kind == "full":
            # All count as held, because the bucket may have those that the engine has lost.
            held.append([True] * (tokens[group] // layers.block_size))
        else:
            rows = ledger.rows(request.prompt, group)
            held.append([ledger.where.is_at_hand(row) or can_read_back(row) for row in rows])
    prompt_tokens = request.prompt.prompt_tokens
    # vLLM computes at least a prompt's last token, so a repeat of the prompt hits no further.
    repeated_prompt = prompt_tokens - 1 - shape.lookahead
    ends = {
        longest_hit(shape.groups, held, min(limit, longest), shape.alignment, 0, prompt_tokens)
        for limit in {longest, repeated_prompt, junction}
    }
    return sorted(end for end in ends if end >= layout.span)


def deserves_checkpoint(layout: ObjectLayout, request: TrackedRequest) -> bool:
    """Whether the request computed its whole prompt, and that is long enough for a checkpoint."""
    alignment = layout.shape.alignment
    prompt_tokens = request.prompt.prompt_tokens
    if request.vouchable_tokens < prompt_tokens:
        return False
    is_computed = max(_computed(layout, request)) + alignment > prompt_tokens
    return is_computed and prompt_tokens > layout.span + 2 * alignment


def _computed(layout: ObjectLayout, request: TrackedRequest) -> list[int]:
    """How many tokens the request's chain covers in each cache group."""
    chains = zip(request.rows, layout.shape.chains, strict=True)
    return [len(rows) * chain.group.block_size for rows, chain in chains]
