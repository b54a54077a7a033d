"""Why a request's hit ended where it did."""

from collections import Counter
from typing import Literal, NamedTuple, get_args

from .._ledger.shape import Shape
from .past_prompts import SAMPLE_TOKENS, Known

Hindrance = Literal["too_slow", "late", "load_failed", "not_cacheable"]
"""What has kept kvtier from loading blocks that it has, or may have."""
Reason = Literal["new", "continued", "diverged", "evicted", Hindrance]
REASONS: tuple[Reason, ...] = get_args(Reason)


class Start(NamedTuple):
    """A request as it begins to be computed. The numbers are tokens."""

    prompt: int
    cached: int
    limit: int  # The longest hit that vLLM allows it.
    hindrance: Hindrance | None


class Explanation(NamedTuple):
    reason: Reason
    # The computed tokens by reason. There can be two reasons, since the new text after an evicted
    # prefix would have been computed anyway.
    computed: Counter[Reason]


def explain(shape: Shape, start: Start, known: Known, hit_ends_chain: bool) -> Explanation:
    """Say why a request's hit ended where it did, and divide its computed tokens by reason.

    `hit_ends_chain` says that neither the host tier nor the disk has another prompt's block after
    the hit's last. That tells `continued` from `diverged` if `PastPrompts` does not remember the
    prompt, as after a restart.
    """
    size = shape.chains[shape.dense_groups[0]].group.block_size
    # Window and recurrent groups keep a state where a prompt ends, and seldom anywhere else.
    could_hit = (known.prompt_end if shape.sparse else known.blocks) * size
    could_hit = shape.whole_blocks(min(could_hit, start.limit))
    lost = max(could_hit - start.cached, 0)
    rest = start.prompt - start.cached - lost
    of_the_rest = _relation(known, start.cached, size, hit_ends_chain)
    if not lost:
        reason = start.hindrance or of_the_rest
        return Explanation(reason, Counter({reason: rest}))
    reason = start.hindrance or "evicted"
    computed: Counter[Reason] = Counter({reason: lost})
    computed[reason if rest <= shape.alignment else of_the_rest] += rest
    return Explanation(reason, computed)


def _relation(known: Known, cached: int, block_size: int, hit_ends_chain: bool) -> Reason:
    """How a prompt stands to earlier ones."""
    if known.prompt_end:
        return "continued"
    if known.blocks and cached < known.blocks * block_size + SAMPLE_TOKENS:
        return "diverged"
    if cached:
        return "continued" if hit_ends_chain else "diverged"
    return "new"
