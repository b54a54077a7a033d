"""What must be true of a ledger at any moment. Each check walks all of it."""

from collections import Counter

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
