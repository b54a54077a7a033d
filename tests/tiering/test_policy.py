import gc
import random
import statistics
import tracemalloc

import pytest

from kvtier.cli._simulate.engine import Job, SimulatedEngine, Sizes
from kvtier.cli._simulate.replay import Setup, replay
from kvtier.cli._simulate.trace import Trace
from kvtier.events import Group
from kvtier.tiering._keys import make_key
from kvtier.tiering._ledger import candidates
from kvtier.tiering._ledger.ledger import Ledger
from kvtier.tiering._ledger.shape import Shape
from kvtier.tiering._policy import kinds
from kvtier.tiering._policy.adaptive import Adaptive
from kvtier.tiering._policy.base import UNSORTED, Answer, LeastRecentlyUsed, Outcome
from kvtier.tiering._standalone.session import Tokens
from tests.invariants import check_ledger
from tests.workloads import WORKLOADS, generate


def hit_rates(trace, tokens, warm_up=None):
    sizes = Sizes(host=tokens // trace.block_size)
    warm_up = len(trace.requests) // 4 if warm_up is None else warm_up
    return [replay(trace, Setup(sizes, name), warm_up).hit_rate for name in ("lru", "adaptive")]


def fresh_keys(rng, count):
    return [make_key(rng.randbytes(32), 0) for _ in range(count)]


def outcome(keys, block_size, prompt_tokens, output_tokens, now):
    """Of a request that takes no time."""
    return Outcome(keys, block_size, prompt_tokens, Answer(output_tokens), now, now)


def teach(policy, rounds=600, block_size=256):
    """Prompts with long answers return after 20 seconds, and those with short ones never do.

    Gives the kinds of the two.
    """
    rng, waiting = random.Random(0), []
    for now in range(rounds):
        good, bad = (fresh_keys(rng, 1024 // block_size) for _ in range(2))
        found = [
            policy.classify(outcome(keys, block_size, 1024, output, now))[0]
            for keys, output in ((good, 500), (bad, 5))
        ]
        waiting.append(good)
        if len(waiting) > 20:
            policy.classify(outcome(waiting.pop(0), block_size, 1024, 500, now))
    return found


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
        policy.classify(outcome(fresh_keys(rng, 4), 256, 1024, now, now))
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
    policy.classify(outcome(keys[:32], 16, 512, 1, 0.0))
    found = list(policy.classify(outcome(keys, 16, 1024, 580, 1.0)))
    known, new, generated = found[0], found[32], found[64]
    assert found == [known] * 32 + [new] * 32 + [generated] * 36
    assert len({UNSORTED, known, new, generated}) == 4


def test_odd_requests_and_clocks_leave_values_sound():
    policy, rng = Adaptive(16), random.Random(0)
    chains = [fresh_keys(rng, count) for count in (0, 1, 17, 5000)]
    for _ in range(600):
        keys, now = rng.choice(chains), rng.choice([0.0, 0.0, 5.0, 1.8e9])
        found = policy.classify(outcome(keys, 16, rng.choice([0, 3, 10**6]), 0, now))
        assert len(found or ()) == len(keys)
    values = [policy.value(kind, age) for kind in range(255) for age in (0, 1, 1e10)]
    assert all(0 <= value < float("inf") for value in values) and any(values)


def converse(policy, conversations, in_queue=lambda: 0.0):
    """Play conversations, each a list of an answer's ending and the gap after it.

    One begins each second, and the play ends when none is left to begin. Gives the kind of
    the last block of each turn.
    """
    rng, turns, found = random.Random(0), [], {}
    for number, conversation in enumerate(conversations):
        keys, arrived = fresh_keys(rng, 8), float(number)
        for turn, (ending, gap) in enumerate(conversation):
            keys = keys + fresh_keys(rng, 1)
            finished = arrived + in_queue() + 1
            answer = Answer(200, ending)
            turns.append(
                (
                    finished,
                    number,
                    turn,
                    Outcome(keys, 256, 256 * len(keys), answer, arrived, finished),
                )
            )
            arrived = finished + gap
    for _, number, turn, each in sorted(turns):
        if each.finished < len(conversations):
            found[number, turn] = policy.classify(each)[-1]
    return found


def agent_tasks(rng, tool_endings):
    """Some tool calls, each answered in seconds, and then an answer that nothing follows."""
    for _ in range(200):
        calls = [(rng.choice(tool_endings), rng.uniform(1, 5)) for _ in range(rng.randint(2, 8))]
        yield [*calls, (int(rng.paretovariate(0.7)) + 10, 0)]


@pytest.mark.parametrize("tool_endings", [[1], [1, 2, 3]])
def test_a_tool_call_is_told_from_a_last_answer_by_its_ending_alone(tool_endings):
    tasks = list(agent_tasks(random.Random(0), tool_endings))
    found = converse(policy := Adaptive(10_000), tasks)
    late = range(100, 150)
    calls = [policy.value(found[n, len(tasks[n]) - 2], 2) for n in late]
    answers = [policy.value(found[n, len(tasks[n]) - 1], 2) for n in late]
    assert statistics.median(calls) > 5 * statistics.quantiles(answers, n=10)[-1]


@pytest.mark.parametrize("endings", [1, 3, 1000])
def test_endings_that_tell_nothing_are_not_told_apart(endings):
    rng = random.Random(0)
    chats = [
        [(rng.randrange(endings), rng.expovariate(0.1)) for _ in range(rng.randint(1, 6))]
        for _ in range(400)
    ]
    converse(policy := Adaptive(10_000), chats)
    assert not policy._sorter.endings.are_quick.any()


def test_a_conversations_own_gaps_count_and_its_time_in_the_queue_does_not():
    talks = [[(0, 2 if number % 2 else 60)] * 6 for number in range(900)]
    found = converse(policy := Adaptive(100_000), talks)
    slow, quick = found[400, 2], found[401, 2]
    assert policy.value(quick, 1) > 10 * policy.value(slow, 1)
    assert policy.value(slow, 50) > 10 * policy.value(quick, 50)

    rng = random.Random(0)
    queued = converse(policy := Adaptive(100_000), talks, lambda: rng.uniform(0, 90))
    slow_kinds = {queued[number, 2] for number in range(400, 500, 2)}
    quick_kinds = {queued[number, 2] for number in range(401, 500, 2)}
    assert slow_kinds.isdisjoint(quick_kinds)
    slow, quick = queued[400, 2], queued[401, 2]
    assert policy.value(quick, 1) > 5 * policy.value(slow, 1)
    assert policy.value(slow, 50) > 10 * policy.value(quick, 50)


def test_what_was_learned_of_endings_and_paces_is_saved():
    converse(policy := Adaptive(1000), list(agent_tasks(random.Random(0), [1])))
    list((again := Adaptive(1000)).load(b"".join(policy.save())))
    assert again._sorter.endings.are_quick.any()
    assert b"".join(again.save()) == b"".join(policy.save())


def test_the_first_releases_policy_is_learned_anew():
    """It had other kinds, and so tables of another meaning."""
    teach(policy := Adaptive(1000))
    saved = b"adaptive, take 1" + b"".join(policy.save())[16:]
    list((again := Adaptive(1000)).load(saved))
    assert {again.value(kind, 5) for kind in range(255)} == {0}
    good, bad = teach(again)
    assert again.value(good, 5) > 10 * again.value(bad, 5)


def test_a_kind_fits_in_its_byte():
    assert kinds.COUNT < 255


def test_memory_does_not_grow_with_traffic():
    policy, rng, used = Adaptive(1000), random.Random(0), []
    tracemalloc.start()
    try:
        for now in range(1280):
            policy.classify(outcome(fresh_keys(rng, 20), 256, 5120, 10, now))
            if now in (255, 1279):
                gc.collect()
                used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert used[1] - used[0] < 20_000


def test_the_ledger_stays_sound_over_three_tiers():
    engine = SimulatedEngine(Sizes(20, 40, 100), "adaptive", 512)
    for number, request in enumerate(generate("chat", 600, 512).requests):
        engine.submit(Job(number, request, request.keys(), request.time))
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
