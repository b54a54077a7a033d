"""Causal attention over a paged cache, in plain torch.

A cache is `[block, head, token, content]`, with any strides.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.nn.functional import scaled_dot_product_attention

# Queries are attended this many at a time, to bound the mask and skip keys that it would hide.
_QUERY_CHUNK = 256


@dataclass(frozen=True)
class Sequence:
    """One request's part in a step: its rows of the batch are the last of its `length` tokens."""

    rows: range
    length: int
    blocks: torch.Tensor


def write(cache: torch.Tensor, slots: torch.Tensor, states: torch.Tensor) -> None:
    """Put `states`, `[token, head, content]`, in their slots. A negative slot is padding."""
    (rows,) = torch.nonzero(slots >= 0, as_tuple=True)
    slots = slots[rows]
    block_size = cache.shape[2]
    cache[slots // block_size, :, slots % block_size] = states[rows].to(cache.dtype)


def attend(
    query: torch.Tensor,
    cache: torch.Tensor,
    sequence: Sequence,
    output: torch.Tensor,
    *,
    value_columns: slice,
    scale: float,
    window: int | None = None,
) -> None:
    """Fill the sequence's rows of `output`. Keys are the leading columns of the content."""
    position = sequence.length - len(sequence.rows)
    reach = window or sequence.length
    # Blocks behind the window are freed and may hold NaNs, which a mask would not hide.
    oldest = max(0, position + 1 - reach)
    states = read(cache, sequence.blocks, oldest, sequence.length).to(query.dtype)
    for rows in _chunks(sequence.rows):
        first = max(0, position + 1 - reach)
        end = position + rows.stop - rows.start
        age = torch.arange(position, end)[:, None] - torch.arange(first, end)
        visible = states[None, :, first - oldest : end - oldest]
        attended = scaled_dot_product_attention(
            query[None, rows].transpose(1, 2),
            visible[..., : query.shape[-1]],
            visible[..., value_columns],
            attn_mask=(age >= 0) & (age < reach),
            scale=scale,
            enable_gqa=True,
        )
        output[rows] = attended[0].transpose(0, 1)
        position = end


def read(cache: torch.Tensor, blocks: torch.Tensor, start: int, end: int) -> torch.Tensor:
    """Return tokens `start` to `end` of a sequence as `[head, token, content]`."""
    block_size = cache.shape[2]
    needed = blocks[start // block_size : (end - 1) // block_size + 1]
    tokens = cache.transpose(1, 2).index_select(0, needed).flatten(0, 1)
    return tokens[start % block_size :][: end - start].transpose(0, 1)


def _chunks(rows: range) -> Iterator[slice]:
    for start in rows[::_QUERY_CHUNK]:
        yield slice(start, min(start + _QUERY_CHUNK, rows.stop))
