"""What raised priorities protect, and small tenant shares, in a ledger and in a store."""

import itertools
import random

import pytest

from kvtier.cli._simulate.engine import store
from kvtier.events import Group
from kvtier.tiering._ledger.leases import Hints, Leases
from kvtier.tiering._ledger.ledger import Ledger
from kvtier.tiering._ledger.retention import Retention
from kvtier.tiering._ledger.shape import Shape
from kvtier.tiering._ledger.shares import Shares
from kvtier.tiering._ledger.states import UNWANTED_SECONDS
from kvtier.tiering._ledger.victims import Victims
from kvtier.tiering._policy.base import LeastRecentlyUsed
from kvtier.tiering._standalone.session import Tokens
from tests.invariants import check_ledger
from tests.stores import kv, open_store, read_back, sequence

LENGTH = 10


class Tier:
    """A ledger's host tier, with one token to a block."""

    def __init__(self, size=200, **shares):
        self.now = 1000.0
        shape = Shape([Group("full", 1)], 1)
        self.ledger = Ledger(shape, size, LeastRecentlyUsed(), lambda: self.now, **shares)
        self.ledger.host.slots.limit = size
        self._starts = itertools.count(0, 1000)

    def write(self, count, salt=None, length=LENGTH, **retention):
        """Store so many new prompts, and give them."""
        starts = itertools.islice(self._starts, count)
        prompts = [Tokens(1, range(start, start + length), salt) for start in starts]
        self.use(prompts, **retention)
        return prompts

    def use(self, prompts, **retention):
        for prompt in prompts:
            self.now += 1
            tracked = self.ledger.begin(prompt, Retention.model_validate(retention))
            store(self.ledger.host, self.ledger.extend(tracked, 0, prompt.prompt_tokens))
            self.ledger.end(tracked)

    def held(self, prompts):
        """Their blocks that can give a hit."""
        slot = self.ledger.host.slot.__getitem__
        chains = (self.ledger.rows(prompt, 0) for prompt in prompts)
        return sum(len(list(itertools.takewhile(slot, rows))) for rows in chains)

    def check(self):
        check_ledger(self.ledger)


@pytest.mark.parametrize(("share", "kept"), [(0, 0), (0.25, 50), (0.5, 100), (1, 200)])
@pytest.mark.parametrize("priority", [36, 100])
def test_raised_blocks_fill_an_unwanted_tier_and_then_keep_their_share(share, kept, priority):
    tier = Tier(priority_share=share)
    raised = [tier.write(1, f"salt {n}", priority=priority)[0] for n in range(30)]
    assert tier.held(raised) == 200
    ordinary = tier.write(40)
    assert (tier.held(raised), tier.held(ordinary)) == (kept, 200 - kept)
    tier.check()


def test_the_most_valuable_keep_the_share():
    tier = Tier()
    top, old, new = (tier.write(n, priority=p) for n, p in ((6, 100), (10, 60), (4, 60)))
    tier.write(40)
    assert [tier.held(each) for each in (top, old, new)] == [60, 0, 40]


def test_a_flood_of_raised_blocks_takes_only_its_share_until_others_have_left():
    tier = Tier()
    ordinary = tier.write(20)
    raised = tier.write(60, priority=100)
    assert (tier.held(ordinary), tier.held(raised[-10:])) == (100, 100)
    tier.now += UNWANTED_SECONDS
    assert tier.held(tier.write(20, priority=100)) >= 100 and tier.held(ordinary) == 0
    tier.check()


@pytest.mark.parametrize(("first", "second"), [(100, 90), (90, 100)])
def test_no_raised_priority_shuts_out_another(first, second):
    tier = Tier()
    earlier = tier.write(30, priority=first)
    later = tier.write(30, priority=second)
    assert (tier.held(earlier), tier.held(later[-10:])) == (100, 100)
    tier.write(30, priority=first)
    assert tier.held(later) == 100


def test_a_priority_that_has_left_does_not_keep_the_whole_share_from_lower_ones():
    tier = Tier()
    top = tier.write(20, priority=100)
    ordinary = tier.write(10)
    assert tier.held(tier.write(2, priority=90)) == 0
    tier.now += UNWANTED_SECONDS
    tier.use(ordinary)
    lower = tier.write(10, priority=90)
    assert [tier.held(each) for each in (top, lower, ordinary)] == [75, 25, 100]


def test_lowered_blocks_have_no_claim_on_raised_ones():
    tier = Tier()
    lowered = tier.write(10, priority=10)
    raised = tier.write(16, priority=100)
    ordinary = tier.write(4)
    lowered += tier.write(10, priority=10)
    assert [tier.held(each) for each in (lowered, raised, ordinary)] == [0, 160, 40]


def test_unused_room_is_no_way_into_a_large_tenants_ordinary_blocks():
    tier = Tier(tenant_share=0.1)
    unused = tier.write(2, "left")
    tier.now += UNWANTED_SECONDS
    ordinary = tier.write(8, "ordinary")
    for number in range(30):
        tier.write(1, f"salt {number}", priority=100)
    assert (tier.held(unused), tier.held(ordinary)) == (0, 80)


def test_a_raised_end_counts_with_all_the_blocks_before_it():
    tier = Tier()
    raised = tier.write(20, ranges=[{"start": LENGTH - 1, "priority": 100}])
    tier.check()
    ordinary = tier.write(40)
    assert (tier.held(raised), tier.held(ordinary)) == (100, 100)
    tier.check()


def test_raised_starts_behind_ordinary_ends_go_before_higher_priorities():
    tier = Tier()
    top = tier.write(4, priority=100)
    starts = tier.write(16, ranges=[{"end": LENGTH - 1, "priority": 60}])
    ordinary = tier.write(40)
    assert [tier.held(each) for each in (top, starts, ordinary)] == [40, 60, 100]
    tier.check()


def test_a_priority_counts_from_when_it_is_raised_until_it_expires():
    tier = Tier()
    first = tier.write(20)
    tier.use(first, priority=100, ttl_s=100)
    tier.write(20)
    assert tier.held(first) == 100
    tier.now += 100
    list(tier.ledger.expire())
    tier.check()
    second = tier.write(10, priority=50)
    tier.write(20)
    assert (tier.held(first), tier.held(second)) == (0, 100)


def test_leases_count():
    tier = Tier()
    leases = Leases(tier.ledger)
    leased = tier.write(20)
    for number, prompt in enumerate(leased):
        leases.grant(Hints("m", (), {f"{number}": 3000}), [tier.ledger.rows(prompt, 0)])
    tier.write(20)
    assert tier.held(leased) == 100
    leases.end_all()
    tier.check()
    tier.write(20)
    assert tier.held(leased) == 0


def test_many_small_tenants_get_no_more_than_the_share_together():
    tier = Tier(tenant_share=0.25)
    ordinary = tier.write(20, "ordinary")
    raised = [tier.write(1, f"salt {n}", priority=100)[0] for n in range(60)]
    assert (tier.held(raised), tier.held(ordinary)) == (100, 100)
    tier.check()


def test_of_the_raised_blocks_those_of_a_tenant_over_its_share_go_first():
    tier = Tier(tenant_share=0.25)
    small, large = tier.write(3, "small", priority=50), tier.write(17, "large", priority=100)
    for number in range(10):
        tier.write(1, f"salt {number}")
    assert (tier.held(small), tier.held(large)) == (30, 70)


def test_a_forced_block_gets_a_slot_even_beyond_the_share():
    tier = Tier()
    tier.write(10, priority=100)
    tier.write(10)
    tracked = tier.ledger.begin(Tokens(1, [7]), Retention(priority=50))
    rows = tier.ledger.extend(tracked, 0, 1)
    assert tier.ledger.host.reserve(rows) == []
    assert tier.ledger.host.reserve(rows, force=True) == rows


def test_shares_are_not_consulted_once_no_block_is_raised(monkeypatch):
    tier = Tier()
    tier.use(tier.write(20, priority=100), priority=35)
    monkeypatch.delattr(Victims, "for_row")
    assert tier.held(tier.write(20)) == 200


@pytest.mark.parametrize("tenant_share", [1, 0.2])
def test_the_counts_follow_any_history_of_branching_chains(tenant_share):
    chance, tier = random.Random(0), Tier(40, tenant_share=tenant_share)
    for _ in range(600):
        tokens = chance.choices(range(2), k=chance.randint(1, 7))
        span = {"start": chance.randrange(6), "priority": chance.choice((0, 35, 60, 80, 100))}
        span |= {"end": span["start"] + chance.randint(1, 6), "ttl_s": chance.choice((5, 500))}
        tier.use([Tokens(1, tokens, chance.choice("abc"))], ranges=[span])
        list(tier.ledger.expire())
        tier.ledger.host.drop([chance.randint(1, tier.ledger.blocks.top)])
        tier.check()


def test_a_tenant_share_below_a_hundredth_holds_without_a_search(monkeypatch):
    tier = Tier(2000, tenant_share=0.002)
    large = [tier.write(1, f"large {n}", priority=100)[0] for n in range(50)]
    for number in range(500):
        tier.write(1, f"small {number}", length=3)
    tried, worst_of = [], Shares.worst_of
    monkeypatch.setattr(Shares, "worst_of", lambda *args: tried.append(args) or worst_of(*args))
    new = [tier.write(1, f"new {n}", length=3)[0] for n in range(100)]
    assert tier.held(new) == len(tried) == 300
    assert {tier.held([prompt]) for prompt in large} == {4}
    tier.check()


@pytest.mark.parametrize(("settings", "stored"), [({}, 2048), ({"priority_share": 1}, 0)])
def test_a_client_that_has_left_does_not_keep_a_stores_disk(tmp_path, settings, stored):
    with open_store(tmp_path, **settings) as first:
        for seed in range(40):
            first.insert(tokens := sequence(256, seed), *kv(tokens), priority=100, salt="first")
            assert first.flush()
    others = [sequence(256, seed) for seed in range(100, 108)]
    with open_store(tmp_path, **settings) as second:
        for tokens in others:
            second.insert(tokens, *kv(tokens), salt="second")
            second.flush()
    with open_store(tmp_path, **settings) as third:
        assert sum(read_back(third, tokens, "second") for tokens in others) == stored
