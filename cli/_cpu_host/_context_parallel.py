"""Attention under decode context parallelism, where each rank holds some of a sequence's tokens."""

from typing import NamedTuple

import torch

from . import _paged


class RankPart(NamedTuple):
    """One rank's part of a sequence. The ranks take its tokens in turn, `interleave` at a time."""

    rank: int
    ranks: int
    interleave: int

    def positions(self, length: int) -> torch.Tensor:
        """Return where this rank's tokens are in a sequence of this length."""
        every = torch.arange(length)
        return every[every // self.interleave % self.ranks == self.rank]


def attend(
    query: torch.Tensor,
    cache: torch.Tensor,
    sequence: _paged.Sequence,
    part: RankPart,
    *,
    value_width: int,
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attend to this rank's tokens alone. Return the output and its scores' log-sum-exp.

    The cache has one head, whose values are the leading columns of its keys.
    """
    positions = part.positions(sequence.length)
    (keys,) = _paged.read(cache, sequence.blocks, 0, len(positions)).to(query.dtype)
    query_positions = torch.arange(sequence.length - len(sequence.rows), sequence.length)
    scores = query[sequence.rows.start : sequence.rows.stop] @ keys.T * scale
    scores.masked_fill_((positions > query_positions[:, None])[:, None], -torch.inf)
    # A row that sees none of this rank's tokens has no weights.
    weights = scores.softmax(dim=-1).nan_to_num()
    return weights @ keys[:, :value_width], scores.logsumexp(dim=-1).float()


def rescale(
    output: torch.Tensor, sums: torch.Tensor, rank: int, *_: object, **__: object
) -> tuple[torch.Tensor, torch.Tensor]:
    """Weigh a rank's output by its share of every rank's `sums`, so that the outputs add up."""
    total = sums.logsumexp(dim=0)
    share = (sums[rank] - total).exp().nan_to_num()
    return output * share[..., None].to(output.dtype), total
