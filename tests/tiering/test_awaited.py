"""What a tier keeps for the requests in an engine's queue."""

import random
from functools import partial

import pytest

from kvtier.tiering._ledger import awaited
from kvtier.tiering._ledger.awaited import Needs
from kvtier.tiering._ledger.states import UNWANTED_SECONDS
from kvtier.tiering._standalone.session import Tokens
from tests.invariants import check_ledger

from .test_priority_share import LENGTH, Tier


class Queue(Tier):
    def __init__(self, *args, **shares):
        super().__init__(*args, **shares)
        self.searches = 0

    def join(self, prompts, priority=0):
        ledger = self.ledger
        waiters = [ledger.awaited.new_waiter(priority) for _ in prompts]
        for waiter, prompt in zip(waiters, prompts, strict=True):
            ledger.awaited.join(waiter, partial(self._needs, prompt))
        return waiters

    def leave(self, waiters):
        for waiter in waiters:
            self.ledger.awaited.leave(waiter)

    def take_room(self, blocks):
        """As a write to disk or a read ahead does, whatever the blocks are worth."""
        tracked = self.ledger.begin(Tokens(1, range(10**6, 10**6 + blocks)))
        rows = self.ledger.host.reserve(self.ledger.extend(tracked, 0, blocks), force=True)
        self.ledger.host.unpin(rows)
        self.ledger.release(tracked)

    def each_held(self, prompts):
        return [self.held([prompt]) for prompt in prompts]

    def check(self):
        check_ledger(self.ledger, self.ledger.blocks.where(self.ledger.awaited.waiters))

    def _needs(self, prompt):
        self.searches += 1
        rows = self.ledger.rows(prompt, 0)
        return Needs(rows, self.ledger.next_unknown_key(prompt, 0, len(rows)))


@pytest.mark.parametrize("priority", [0, 35, 80])
def test_blocks_stay_while_their_requests_wait_and_no_longer(priority):
    tier = Queue(priority_share=1)
    waiting = tier.write(8, priority=priority)
    waiters = tier.join(waiting)
    tier.now += UNWANTED_SECONDS
    tier.write(60, priority=max(priority, 35))
    assert tier.held(waiting) == 8 * LENGTH
    tier.leave(waiters[:3])
    tier.write(3, priority=max(priority, 35))
    assert tier.each_held(waiting) == [0] * 3 + [LENGTH] * 5
    tier.check()


def test_the_last_in_the_queue_gives_way_and_from_its_end():
    tier = Queue(50)
    prompts = tier.write(5)
    tier.join(prompts[::-1])
    tier.take_room(LENGTH + 4)
    assert tier.each_held(prompts) == [0, LENGTH - 4, LENGTH, LENGTH, LENGTH]


@pytest.mark.parametrize("urgent", [-1, -(10**30)])
def test_the_queues_order_is_by_priority_first(urgent):
    tier = Queue(30)
    first, second, third = prompts = tier.write(3)
    tier.join([first], priority=10**30)
    tier.join([second])
    tier.join([third], priority=urgent)
    tier.take_room(LENGTH + 1)
    assert tier.each_held(prompts) == [0, LENGTH - 1, LENGTH]


def test_a_shared_prefix_stays_until_its_last_request_has_left():
    tier = Queue()
    prompts = tier.write(1)
    first, second = tier.join(prompts * 2)
    tier.leave([first, first])
    tier.write(40)
    assert tier.held(prompts) == LENGTH
    tier.leave([second])
    tier.write(1)
    assert tier.held(prompts) == 0
    tier.check()


def test_a_queue_takes_no_other_tenants_share():
    tier = Queue(tenant_share=0.5)
    waiting = tier.write(20, "a deep queue")
    tier.join(waiting)
    others = tier.write(10, "another")
    assert tier.held(others) >= 99
    assert tier.each_held(waiting)[:10] == [LENGTH] * 10
    tier.check()


def test_a_queue_leaves_raised_blocks_their_share():
    tier = Queue()
    raised = tier.write(10, priority=80)
    waiting = tier.write(10)
    tier.join(waiting)
    tier.take_room(50)
    assert (tier.held(raised), tier.held(waiting)) == (100, 50)


def test_blocks_that_are_computed_while_a_request_waits_stay_too():
    tier = Queue()
    prompts = [Tokens(1, range(10**5, 10**5 + length)) for length in (5, 12, 20)]
    tier.join(prompts[-1:])
    for prompt in prompts[:-1]:
        tier.use([prompt])
        tier.ledger.awaited.catch_up()
    tier.write(40)
    assert tier.held(prompts[-1:]) == 12


def test_no_step_searches_for_more_than_a_few_requests():
    tier = Queue()
    prompt = Tokens(1, range(10**5, 10**5 + LENGTH))
    waiters = tier.join([prompt] * 1000)
    tier.searches = 0
    tier.use([prompt])
    tier.ledger.awaited.catch_up()
    assert tier.searches == 4 and all(len(waiter.rows) for waiter in waiters[:4])
    tier.leave(waiters)
    assert not tier.ledger.awaited._by_next_key and not any(tier.ledger.awaited._due)
    tier.check()


def test_a_queue_cannot_fill_the_ledgers_table(monkeypatch):
    monkeypatch.setattr(awaited, "_TABLE_DIVISOR", Queue().ledger.blocks.size // 30)
    tier = Queue()
    waiters = tier.join(tier.write(5))
    assert [len(waiter.rows) for waiter in waiters] == [LENGTH] * 3 + [0] * 2
    tier.leave(waiters[:1])
    tier.ledger.awaited.catch_up()
    assert [len(waiter.rows) for waiter in waiters] == [0] + [LENGTH] * 3 + [0]


@pytest.mark.parametrize("seed", range(6))
def test_random_traffic_evicts_no_awaited_block_while_others_could_go(seed):
    rng = random.Random(seed)
    tier = Queue(120)
    prompts = [
        Tokens(1, [rng.randrange(3), *range(n % 7, n % 7 + 4), *[n] * rng.randrange(8)])
        for n in range(60)
    ]
    waiting = []
    for _ in range(400):
        if len(waiting) < 6 and rng.random() < 0.4:
            prompt = rng.choice(prompts)
            waiting.append((prompt, tier.held([prompt]), *tier.join([prompt], rng.randrange(3))))
        elif waiting and rng.random() < 0.3:
            tier.leave(waiting.pop(rng.randrange(len(waiting)))[-1:])
        tier.use([rng.choice(prompts)], priority=rng.choice((10, 35)))
        tier.ledger.awaited.catch_up()
        assert all(tier.held([prompt]) >= held for prompt, held, _ in waiting)
    tier.check()
    tier.leave(waiter for *_, waiter in waiting)
    check_ledger(tier.ledger)
