"""Measures what a token costs to compute, from the times at which the engine's steps return.

vLLM dispatches a step before it takes the output of the one before. If the model runs on the
scheduler's own thread, an output therefore comes back only after the *next* step has been computed,
and the time between two returns is that of the wrong step. So steps are not timed singly. A *burst*
is a series of prefill steps that overlap, timed from its first dispatch to its last return.
"""

import statistics
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

_LEAST_CHUNK = 256  # The time of a smaller step says little about a token's cost.
_MOST_STEPS_A_BURST = 8
_TIMES_KEPT = 9
_FIRST_BAND_BITS = 12


class Prefill(NamedTuple):
    """What a step computes."""

    step_tokens: int
    requests: int = 0
    chunk: int = 0  # The most tokens for one request.
    position: int = 0  # Where in that request's prompt the middle of the chunk is.


@dataclass(slots=True)
class _Burst:
    began: float
    under_way: int = 0  # Its steps that have not returned. The other fields count those that have.
    steps: int = 0
    tokens: int = 0
    positions: int = 0  # The sum of its tokens' positions, from which their mean is taken.


class PrefillTimes:
    """What a token costs to compute, and what the loaded tokens would have cost.

    Later tokens cost more. So a prompt is cut into bands, each twice as long as the one before,
    and each band has its own figure.
    """

    def __init__(self, step_tokens: int, now: Callable[[], float]) -> None:
        self._least_chunk = max(min(_LEAST_CHUNK, step_tokens // 2), 1)
        self._now = now
        self._under_way: deque[tuple[int, Prefill]] = deque()
        self._burst: _Burst | None = None
        self._last_return = 0.0
        self._decode_steps: deque[float] = deque(maxlen=_TIMES_KEPT)  # Their seconds.
        self._bursts: dict[int, deque[float]] = defaultdict(partial(deque, maxlen=_TIMES_KEPT))
        self._cost: dict[int, float] = {}  # The seconds for one token, by band.
        self._tokens_a_step = 1.0  # In the last burst.
        self._saved = 0.0
        self._unpriced_tokens = 0  # These were loaded before any prefill had been measured.

    def dispatched(self, number: int, prefill: Prefill) -> None:
        self._under_way.append((number, prefill))
        if prefill.chunk >= self._least_chunk:
            self._burst = self._burst or _Burst(self._now())
            self._burst.under_way += 1

    def returned(self, number: int) -> None:
        now = self._now()
        while self._under_way and self._under_way[0][0] <= number:
            _, prefill = self._under_way.popleft()
            if self._burst and prefill.chunk >= self._least_chunk:
                self._add_to_burst(self._burst, prefill, now)
            elif prefill.step_tokens:
                self._note_decode_step(now)
        self._last_return = now

    def seconds(self, start: int, end: int) -> float | None:
        """The time to compute these tokens of a prompt. None until a prefill has been seen."""
        if not self._cost:
            return None
        total = 0.0
        cost = self._cost[min(self._cost)]
        for band in range(_band(end) + 1):
            cost = self._cost.get(band, cost)
            until = min(1 << (band + _FIRST_BAND_BITS), end)
            total += cost * max(until - start, 0)
            start = max(start, until)
        return total

    def seconds_saved(self, start: int, end: int) -> float | None:
        """The time that the engine saves by loading these tokens. None until a prefill is seen.

        Each step has a fixed cost, taken to be that of a decode step, which a load saves only if it
        saves the whole step. So the share of that cost for any part of a step is taken off, down to
        half of `seconds`.
        """
        seconds = self.seconds(start, end)
        if seconds is None or not self._decode_steps:
            return seconds
        of_a_step = (end - start) / self._tokens_a_step % 1
        return max(seconds - of_a_step * statistics.median_low(self._decode_steps), seconds / 2)

    def note_loaded(self, start: int, end: int) -> None:
        seconds = self.seconds_saved(start, end)
        if seconds is None:
            self._unpriced_tokens += end - start
        else:
            self._saved += seconds

    def take_saved(self) -> float:
        """The seconds that loads have saved since the last call, as far as that is known."""
        saved = self._saved
        self._saved = 0.0
        if self._cost:
            saved += self._unpriced_tokens * self._cost[min(self._cost)]
            self._unpriced_tokens = 0
        return saved

    def _note_decode_step(self, now: float) -> None:
        if not self._burst:
            self._decode_steps.append(now - self._last_return)
        elif self._decode_steps:
            # The burst has waited for this step, but for no longer than such a step takes.
            usual = statistics.median_low(self._decode_steps)
            self._burst.began = min(self._burst.began + usual, now)

    def _add_to_burst(self, burst: _Burst, prefill: Prefill, now: float) -> None:
        burst.under_way -= 1
        burst.steps += 1
        burst.tokens += prefill.step_tokens
        burst.positions += prefill.step_tokens * prefill.position
        if burst.under_way and burst.steps < _MOST_STEPS_A_BURST:
            return
        self._tokens_a_step = burst.tokens / burst.steps
        band = _band(burst.positions // burst.tokens)
        self._bursts[band].append((now - burst.began) / burst.tokens)
        # The median, because an engine's first steps also compile kernels.
        self._cost[band] = statistics.median_low(self._bursts[band])
        self._burst = _Burst(now, burst.under_way) if burst.under_way else None


def _band(position: int) -> int:
    return max(position.bit_length() - _FIRST_BAND_BITS, 0)
