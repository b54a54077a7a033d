"""Says how much a tier holds, in the terms that users size it in."""

from .._config.sizes import format_size
from .._ledger.shape import Shape


def tokens_in(shape: Shape, blocks: int) -> int:
    """How many tokens so many blocks hold, if every block of every cache group is stored."""
    blocks_a_token = sum((1 + chain.leaves) / chain.group.block_size for chain in shape.chains)
    return int(blocks / blocks_a_token)


def room_in_words(shape: Shape, size: int, blocks: int) -> str:
    least = "at least " if shape.sparse else ""
    return f"{format_size(size)} ({blocks:,} blocks, {least}{tokens_in(shape, blocks):,} tokens)"
