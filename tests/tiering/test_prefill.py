"""The measure of what computing costs, under each way in which vLLM runs its steps."""

from collections import deque

import pytest

from kvtier.tiering._scheduler.prefill import Prefill, PrefillTimes

TOKEN_SECONDS = 0.003
DECODE_SECONDS = 0.3
EMPTY = Prefill(0)
DECODE = Prefill(1, 1, 1, 700)


class Engine:
    """Up to `depth` steps are under way. With `is_inline`, dispatching a step computes it."""

    def __init__(self, depth, is_inline):
        self.now = 0.0
        self.times = PrefillTimes(8192, lambda: self.now)
        self._depth = depth
        self._is_inline = is_inline
        self._number = 0
        self._free_at = 0.0

    def run(self, *steps):
        under_way = deque()
        for step in steps:
            self._number += 1
            self.times.dispatched(self._number, step)
            seconds = max(step.step_tokens * TOKEN_SECONDS, DECODE_SECONDS * bool(step.step_tokens))
            self._free_at = max(self._free_at, self.now) + seconds
            if self._is_inline:
                self.now = self._free_at
            under_way.append((self._number, self._free_at))
            if len(under_way) == self._depth:
                self._collect(*under_way.popleft())
        for step in under_way:
            self._collect(*step)
        self.now += 60

    def _collect(self, number, done_at):
        self.now = max(self.now, done_at)
        self.times.returned(number)


def chunks(*sizes):
    return [Prefill(size, 1, size, sum(sizes[:n]) + size // 2) for n, size in enumerate(sizes)]


@pytest.mark.parametrize(("depth", "is_inline"), [(1, False), (2, False), (2, True), (3, False)])
@pytest.mark.parametrize(
    "before", [(), (EMPTY,) * 3, (DECODE,) * 5], ids=["idle", "lookup", "busy"]
)
@pytest.mark.parametrize("sizes", [(640,), (2048, 400), (256,) * 15])
def test_it_is_within_a_quarter_however_steps_overlap(depth, is_inline, before, sizes):
    engine = Engine(depth, is_inline)
    for _ in range(4):
        engine.run(*before, *chunks(*sizes), *[DECODE] * 4)
    assert engine.times.seconds(0, 640) == pytest.approx(640 * TOKEN_SECONDS, rel=0.25)


def test_later_tokens_cost_what_they_were_seen_to_cost():
    now = [0.0]
    times = PrefillTimes(8192, lambda: now[0])

    def step(number, prefill, seconds):
        times.dispatched(number, prefill)
        now[0] += seconds
        times.returned(number)

    step(1, Prefill(300, 15, 20, 100), 0.01)
    assert times.seconds(0, 1000) is None
    for number, seconds in enumerate((9.0, 0.1, 0.1), 2):  # The first step compiles kernels.
        step(number, Prefill(1000, 1, 1000, 500), seconds)
    step(5, Prefill(1000, 1, 1000, 70_000), 0.5)
    assert times.seconds(0, 65_536) == pytest.approx(6.5536)
    assert times.seconds(65_000, 200_000) == pytest.approx(0.0536 + 134_464 * 0.0005)


def test_what_was_loaded_before_any_measure_counts_once_there_is_one():
    engine = Engine(1, is_inline=False)
    engine.times.note_loaded(100, 1100)
    assert engine.times.take_saved() == 0
    engine.run(*chunks(640))
    assert engine.times.take_saved() == pytest.approx(1000 * TOKEN_SECONDS)
    assert engine.times.take_saved() == 0


def test_a_load_does_not_save_the_fixed_cost_of_the_step_that_is_left():
    now = [0.0]
    times = PrefillTimes(8192, lambda: now[0])
    for number, tokens in enumerate([1000, 1, 1]):
        times.dispatched(number, Prefill(tokens, 1, tokens, tokens // 2))
        now[0] += 0.3 + tokens / 1000
        times.returned(number)
    assert times.seconds(0, 900) == pytest.approx(1.17)
    assert times.seconds_saved(0, 900) == pytest.approx(0.9, abs=0.001)
