"""When an idle engine steps for the sake of vLLM's event stream."""

import pytest

from kvtier.kv_connector._idle_steps import BEAT_SECONDS, BURST_SECONDS, NEW_SECONDS, IdleSteps

STEP = 0.01


class Engine:
    """vLLM's busy loop on a clock of its own. Each step publishes one piece of news."""

    def __init__(self, age=NEW_SECONDS + 1):
        self.time, self.news, self.paused, self.beats = 0.0, 0, False, 0
        self._awake, self._due = False, 0.0
        self.idle_steps = IdleSteps(self, lambda: self.news > 0)
        self.idle_steps.start(self)
        self.run(age)

    def now(self):
        return self.time

    def repeat(self, name, tick):
        self._tick = tick

    def may_step(self):
        return not self.paused

    def wake(self):
        self._awake = True

    def run(self, seconds):
        """Gives the seconds for which it stepped."""
        steps = 0
        for _ in range(round(seconds / STEP)):
            self.time += STEP
            if self.time >= self._due:
                self._due = self.time + self._tick()
            self._awake = self._awake and self.idle_steps.wants_step()
            if self._awake:
                steps, self.news = steps + 1, max(self.news - 1, 0)
                self.beats += self.idle_steps.step_returned()
        return steps * STEP


def test_news_is_published_at_once_and_then_the_engine_sleeps():
    engine = Engine()
    engine.news = 30
    assert engine.run(0.6) == pytest.approx(30 * STEP) and not engine.news
    assert engine.run(60) == 0


def test_endless_news_gets_half_of_the_time():
    engine = Engine()
    engine.news = 10**9
    assert engine.run(2 * BURST_SECONDS) == pytest.approx(BURST_SECONDS, abs=0.1)
    assert engine.run(20 * BURST_SECONDS) == pytest.approx(10 * BURST_SECONDS, rel=0.05)


def test_a_pause_ends_a_burst_and_the_news_follows_it():
    engine = Engine()
    engine.news = 200
    assert engine.run(1)
    engine.paused = True
    assert engine.run(30) == 0
    engine.paused = False
    assert engine.run(3) and not engine.news


def test_only_a_new_engine_beats():
    engine = Engine()
    assert engine.beats == pytest.approx(NEW_SECONDS / BEAT_SECONDS, rel=0.15)
    assert engine.run(60) == 0


def test_nothing_steps_once_kvtier_is_off():
    engine = Engine(age=1)
    engine.news = 5
    engine.idle_steps.stop()
    assert engine.run(30) == 0
