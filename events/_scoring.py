"""Which engine should take a request. Pure functions, so a simulator can route as the pool does."""

from collections.abc import Sequence
from typing import NamedTuple

# These are the shares of a token's prefill that a hit is taken to save. They only rank engines, and
# are not measurements.
_CPU_WORTH = 0.9
_DISK_WORTH = 0.7
# Without a margin, a system prompt would send every new conversation to the engine that saw it
# first, and leave the others' caches empty.
_MARGIN = 0.1


class Match(NamedTuple):
    """Tokens of a prompt that an engine need not compute, by the slowest tier they rely on."""

    gpu: int = 0
    cpu: int = 0
    disk: int = 0

    @property
    def tokens(self) -> int:
        return self.gpu + self.cpu + self.disk


def score(match: Match, prompt_tokens: int, load: float) -> float:
    """An engine's score: the share of the prefill that it saves, less its share of busy slots."""
    saved = match.gpu + _CPU_WORTH * match.cpu + _DISK_WORTH * match.disk
    return saved / max(prompt_tokens, 1) - load


def choose(scores: Sequence[float]) -> int:
    """The index of the first score close to the best. List the least recently chosen first."""
    best = max(scores)
    return next(index for index, value in enumerate(scores) if value > best - _MARGIN)
