import gc
import random
import tracemalloc

import pytest

from kvtier.cli._simulate.replay import Setup, SimulatedEngine, Sizes, replay
from kvtier.cli._simulate.trace import Trace
from kvtier.events import Group
from kvtier.tiering._keys import make_key
from kvtier.tiering._ledger import candidates
from kvtier.tiering._ledger.ledger import Ledger
from kvtier.tiering._ledger.shape import Shape
from kvtier.tiering._policy.adaptive import Adaptive
from kvtier.tiering._policy.base import UNSORTED, LeastRecentlyUsed, Outcome
from kvtier.tiering._standalone.session import Tokens
from tests.invariants import check_ledger
from tests.workloads import WORKLOADS, generate


def hit_rates(trace, tokens, warm_up=None):
    sizes = Sizes(host=tokens // trace.block_size)
    warm_up = len(trace.requests) // 4 if warm_up is None else warm_up
    return [replay(trace, Setup(sizes, name), warm_up).hit_rate for name in ("lru", "adaptive")]


def fresh_keys(rng, count):
    return [make_key(rng.randbytes(32), 0) for _ in range(count)]


def teach(policy, rounds=600, block_size=256):
    """Prompts with long answers return after 20 seconds, and those with short ones never do.

    Gives the kinds of the two.
    """
    rng, waiting = random.Random(0), []
    for now in range(rounds):
        good, bad = (fresh_keys(rng, 1024 // block_size) for _ in range(2))
        kinds = [
            policy.classify(Outcome(keys, block_size, 1024, output, now))[0]
            for keys, output in ((good, 500), (bad, 5))
        ]
        waiting.append(good)
        if len(waiting) > 20:
            policy.classify(Outcome(waiting.pop(0), block_size, 1024, 500, now))
    return kinds


@pytest.mark.parametrize("name", WORKLOADS)
def test_stays_within_a_point_of_lru(name):
    lru, adaptive = hit_rates(generate(name, 2000, 2048), 1 << 19)
    assert adaptive > lru - 0.01


@pytest.mark.parametrize("speed", [0.01, 1, 100])
def test_gains_at_any_pace(speed):
    lru, adaptive = hit_rates(generate("shared documents", 1200, 1024, speed=speed), 1 << 17)
    assert adaptive > lru + 0.08


def test_gains_with_blocks_of_16_tokens():
    lru, adaptive = hit_rates(generate("shared documents", 500, 16), 1 << 17, warm_up=250)
    assert adaptive > lru + 0.05


def test_is_back_near_lru_soon_after_a_sudden_change():
    requests = generate("sudden change", 3000, 1024).requests[:2000]
    assert requests[1500].time >= 1500 > requests[1499].time
    lru, adaptive = hit_rates(Trace(requests, 1024), 1 << 18, warm_up=1750)
    assert adaptive > lru - 0.03


def test_is_lru_until_it_has_evidence():
    trace = generate("shared documents", 60, 256)
    lru, adaptive = hit_rates(trace, 1 << 16, warm_up=0)
    assert adaptive == lru > 0


def test_stays_lru_while_nothing_returns():
    policy, rng = Adaptive(1000), random.Random(0)
    for now in range(500):
        policy.classify(Outcome(fresh_keys(rng, 4), 256, 1024, now, now))
    assert {policy.value(kind, age) for kind in range(250) for age in (0, 5, 500)} == {0}


@pytest.mark.parametrize("blocks", [1000, 1_000_000])
def test_learns_who_returns_and_when(blocks):
    good, bad = teach(policy := Adaptive(blocks))
    assert policy.value(good, 5) > 10 * policy.value(bad, 5)
    assert policy.value(good, 15) > policy.value(good, 1) > policy.value(good, 100)


def test_an_unsorted_block_is_average_and_fades():
    good, bad = teach(policy := Adaptive(1000))
    assert policy.value(bad, 5) < policy.value(UNSORTED, 5) < policy.value(good, 5)
    assert 0 <= policy.value(UNSORTED, 1e12) <= policy.value(UNSORTED, 1e5) < policy.value(bad, 5)


def test_kinds_do_not_depend_on_the_block_size():
    assert teach(Adaptive(1000), 3, block_size=16) == teach(Adaptive(1000), 3, block_size=512)


def test_known_new_and_generated_text_are_different_kinds():
    policy, keys = Adaptive(1000), fresh_keys(random.Random(0), 100)
    policy.classify(Outcome(keys[:32], 16, 512, 1, 0.0))
    kinds = list(policy.classify(Outcome(keys, 16, 1024, 580, 1.0)))
    known, new, generated = kinds[0], kinds[32], kinds[64]
    assert kinds == [known] * 32 + [new] * 32 + [generated] * 36
    assert len({UNSORTED, known, new, generated}) == 4


def test_odd_requests_and_clocks_leave_values_sound():
    policy, rng = Adaptive(16), random.Random(0)
    chains = [fresh_keys(rng, count) for count in (0, 1, 17, 5000)]
    for _ in range(600):
        keys, now = rng.choice(chains), rng.choice([0.0, 0.0, 5.0, 1.8e9])
        kinds = policy.classify(Outcome(keys, 16, rng.choice([0, 3, 10**6]), 0, now))
        assert len(kinds or ()) == len(keys)
    values = [policy.value(kind, age) for kind in range(251) for age in (0, 1, 1e10)]
    assert all(0 <= value < float("inf") for value in values) and any(values)


def test_memory_does_not_grow_with_traffic():
    policy, rng, used = Adaptive(1000), random.Random(0), []
    tracemalloc.start()
    try:
        for now in range(1280):
            policy.classify(Outcome(fresh_keys(rng, 20), 256, 5120, 10, now))
            if now in (255, 1279):
                gc.collect()
                used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert used[1] - used[0] < 20_000


def test_the_ledger_stays_sound_over_three_tiers():
    engine = SimulatedEngine(Sizes(20, 40, 100), "adaptive", 512)
    for request in generate("chat", 600, 512).requests:
        engine.serve(request, request.keys(), request.time)
    check_ledger(engine.ledger)
    assert (engine.ledger.host.slots.used, engine.ledger.disk.slots.used) == (40, 100)


def test_sweeping_the_candidates_changes_no_eviction(monkeypatch):
    rng = random.Random(0)
    requests = [
        [(chain, n) for n in range(rng.randint(1, 9))] for chain in rng.choices(range(200), k=3000)
    ]

    def held(between_sweeps):
        monkeypatch.setattr(candidates, "_LEAST_BETWEEN_SWEEPS", between_sweeps)
        ledger = Ledger(Shape([Group("full", 1)], 1), 100, LeastRecentlyUsed(), lambda: 0.0)
        ledger.host.slots.limit, history = 100, []
        for tokens in requests:
            tracked = ledger.begin(Tokens(1, [chain * 10 + n for chain, n in tokens]))
            placed = ledger.host.reserve(ledger.extend(tracked, 0, len(tokens)))
            ledger.host.commit(placed)
            ledger.host.unpin(placed)
            ledger.end(tracked)
            history.append(len(placed))
        return history

    assert held(1) == held(10**9)
