"""What must be true of a ledger at any moment. Each check walks all of it."""

from collections import Counter

from kvtier.events._types import DEFAULT_PRIORITY
from kvtier.tiering._ledger.table import GPU


def check_ledger(ledger, outside=()):
    """`outside` has a row for each reference from outside."""
    blocks = ledger.blocks
    live = blocks.where(blocks.ref_count)
    assert len(live) == blocks.used
    references = Counter(outside)
    references.update(blocks.parent[row] for row in live)
    references.update(blocks.where(ledger.states.tiers, GPU))
    for tier in (ledger.host, ledger.disk, ledger.idle):
        check_tier(ledger, tier)
        references.update(blocks.where(tier.slot))
    del references[0]
    assert references == Counter({row: blocks.ref_count[row] for row in live}), "miscounted rows"
    assert blocks.where(ledger.states.urgency) == blocks.where(ledger.awaited.waiters)
    assert all(blocks.find(blocks.contents.key(row)) == row for row in live)


def check_tier(ledger, tier):
    blocks, tiers = ledger.blocks, ledger.states.tiers
    rows = blocks.where(tier.slot)
    assert len({tier.slot[row] for row in rows}) == len(rows) <= tier.slots.used
    assert tier.slots.top <= tier.slots.limit, "slots past the limit"
    assert {*blocks.where(tiers, tier.bit), *tier.pinned()} <= set(rows)
    children = dict.fromkeys(blocks.where(tier._children), 0)
    for row in rows:
        assert tier._pins[row] > 0 or (not tier._pins[row] and tiers[row] & tier.bit)
        children[blocks.parent[row]] += 1
    assert all(tier._children[row] == count for row, count in children.items())
    check_raised(ledger, tier, rows)
    if tier._shares:
        check_tenants(ledger, tier._shares, rows)


def check_raised(ledger, tier, rows):
    """Each block counts at the highest raised priority that keeps it in the tier."""
    blocks, counts = ledger.blocks, tier.raised.counts
    levels, below = {}, {}
    for row in sorted(rows, key=blocks.depth.__getitem__, reverse=True):
        level = max([ledger.states.priority(row), *below.get(row, ())])
        if level > DEFAULT_PRIORITY and tier.raised._share < 1:
            levels[row] = level
            below.setdefault(blocks.parent[row], []).append(level)
    below.pop(0, None)
    assert dict(counts.by_level) == dict(Counter(levels.values())), "miscounted raised blocks"
    assert {row: counts._level[row] for row in blocks.where(counts._level)} == levels
    inherited = {row: counts._inherited[row] for row in blocks.where(counts._inherited)}
    assert inherited == {row: max(each) for row, each in below.items()}
    assert counts._forks == {row: Counter(each) for row, each in below.items() if len(each) > 1}


def check_tenants(ledger, shares, rows):
    held = Counter(map(ledger.origins.tenant, rows))
    assert shares._ranking.held == held, "miscounted tenants"
    ranked = list(shares._ranking.above(0))
    assert sorted(ranked) == sorted(held)
    assert [held[tenant] for tenant in ranked] == sorted(held.values(), reverse=True)
