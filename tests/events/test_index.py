import hashlib
import random

import pytest
from msgspec.structs import replace

from kvtier.events import (
    Cleared,
    Group,
    Match,
    Media,
    Message,
    Recovering,
    Removed,
    Silent,
    Stored,
    Synced,
    Updated,
)

from .support import BLOCK, CREATED, block_hash, chain, fold, prompt

TOKENS = prompt(1, 4)
HASHES = chain(TOKENS).block_hashes


def test_the_last_token_is_never_promised():
    index = fold(chain(TOKENS))
    assert [index.match(TOKENS[:n])["a"].tokens for n in (0, 4, 5, 16, 17)] == [0, 0, 4, 12, 16]
    assert index.match([*TOKENS[:9], 0, *TOKENS[10:]])["a"].tokens == 8


def test_tokens_are_told_apart_by_tier():
    index = fold(
        chain(TOKENS, ("disk",)),
        Updated(HASHES[:3], 0, ("disk",), ("cpu", "disk")),
        Updated(HASHES[:1], 0, ("cpu", "disk"), ("gpu",)),
    )
    assert index.match(TOKENS) == {"a": Match(gpu=4, cpu=8, disk=4)}
    assert index.blocks("a") == {"gpu": 1, "cpu": 2, "disk": 3}


@pytest.mark.parametrize(("room", "expected"), [(16, Match(4, 0, 12)), (0, Match(4, 0, 4))])
def test_device_blocks_past_the_devices_hit_need_a_host_tier(room, expected):
    created = replace(CREATED, blocks_per_tier={"gpu": 8, "cpu": room})
    index = fold(chain(TOKENS), Updated(HASHES[1:2], 0, ("gpu",), ("disk",)), created=created)
    assert index.match(TOKENS)["a"] == expected


def test_a_hole_ends_a_hit_until_it_is_filled():
    index = fold(chain(TOKENS), Removed(HASHES[1:2], 0))
    assert index.match(TOKENS)["a"].tokens == 4
    index.apply(Message("a", chain(TOKENS[:8], start=1)))
    assert index.match(TOKENS)["a"].tokens == 16


def test_adapters_salts_and_media_separate_equal_tokens():
    digest = hashlib.sha256("sél".encode()).hexdigest()
    adapter = ("adapter", "lora")
    extra = [
        [adapter, ("media", "cat", 3), ("salt", digest)],
        [adapter, ("media", "cat", -1), ("media", "dog", 2)],
        [adapter],
        [adapter],
    ]
    index = fold(chain(TOKENS, extra_keys=extra))
    right = {"adapter": "lora", "salt": "sél", "media": [Media("dog", 6, 2), Media("cat", 3, 2)]}
    assert index.match(TOKENS, **right)["a"].tokens == 16
    for wrong in {"adapter": None}, {"adapter": "x"}, {"salt": None}, {"salt": "x"}, {"media": []}:
        assert index.match(TOKENS, **right | wrong)["a"].tokens == 0


def test_empty_extra_keys_are_the_same_as_none():
    assert fold(chain(TOKENS, extra_keys=[[]] * 4)).match(TOKENS)["a"].tokens == 16


def test_a_block_includes_its_lookahead():
    ahead = [TOKENS[end : end + 2] for end in (4, 8, 12)]
    index = fold(
        chain(TOKENS[:12], lookahead_token_ids=ahead), created=replace(CREATED, lookahead=2)
    )
    assert index.match(TOKENS[:14])["a"].tokens == 12
    assert index.match(TOKENS[:13])["a"].tokens == 8
    assert index.match([*TOKENS[:13], 0])["a"].tokens == 8


def test_links_wait_for_their_descendants():
    created = replace(CREATED, groups=[Group("window", BLOCK, window=5)])
    link, last = chain(TOKENS[:12], ()), chain(TOKENS, ("cpu",), start=3)
    index = fold(link, Cleared(("gpu",)), last, created=created)
    assert index.match(TOKENS)["a"] == Match(cpu=16)
    assert index.match(TOKENS[:16])["a"].tokens == 0


def test_what_cannot_be_placed_is_counted():
    index = fold(chain(TOKENS, start=1), chain(TOKENS, group=5), Removed([1], 0))
    assert (index.skipped, index.match(TOKENS)["a"].tokens) == (8, 0)


def test_notices_hide_and_forget_engines():
    index, seen = fold(chain(TOKENS)), []
    for notice in Silent(), Synced(), Recovering("gap"), Recovering("restart"):
        index.apply(Message("a", notice))
        seen.append(index.match(TOKENS).get("a"))
    assert seen == [None, Match(16), Match(16), None]


def slow_hit(created, held, tokens, tiers, start):
    """The hit rule, spelled out."""
    for end in range(len(tokens) - 1, start, -1):
        if end % created.hit_alignment == 0 and all(
            tiers & set(held.get((number, tuple(tokens[: (i + 1) * group.block_size])), ()))
            for number, group in enumerate(created.groups)
            for i in range(start // group.block_size, end // group.block_size)
            if i >= group.first_needed(end)
        ):
            return end
    return start


def known(held, groups):
    """The held blocks and their ancestors."""
    return {
        (number, prefix[:end])
        for number, prefix in held
        for end in range(len(prefix), 0, -groups[number].block_size)
    }


@pytest.mark.parametrize("seed", range(12))
def test_the_index_equals_a_model_after_every_event(seed):
    rng = random.Random(seed)
    others = [Group("window", 2, window=4), Group("chunked", 2, chunk=8), Group("recurrent", 4)]
    groups = [Group("full", 2), *others[seed % 4 :][:1]]
    created = replace(CREATED, hit_alignment=4, groups=groups)
    prompts = [[0] * rng.randrange(9) + [rng.randrange(2) for _ in range(9)] for _ in range(4)]
    index, held, hits = fold(created=created), {}, 0
    for _ in range(250):
        number = rng.randrange(len(groups))
        size, tokens = groups[number].block_size, rng.choice(prompts)
        prefix = tuple(tokens[: rng.randint(1, len(tokens) // size) * size])
        tiers = rng.choice([(), ("gpu",), ("cpu",), ("disk",), ("gpu", "disk")])
        events, hashes = [], [block_hash(prefix)]
        if rng.random() < 0.03:
            events.append(Cleared(tiers))
            left = {block: tuple(t for t in now if t not in tiers) for block, now in held.items()}
            held = {block: now for block, now in left.items() if now}
        elif old := held.pop((number, prefix), None):
            events.append(Updated(hashes, number, old, tiers) if tiers else Removed(hashes, number))
        elif tiers:
            links = known(held, groups)
            for end in range(size, len(prefix) + 1, size):
                if end == len(prefix) or (number, prefix[:end]) not in links:
                    parent = block_hash(prefix[: end - size]) if end > size else None
                    where = tiers if end == len(prefix) else ()
                    block = [block_hash(prefix[:end])], parent, prefix[end - size : end]
                    events.append(Stored(*block, size, number, where))
        if tiers and not isinstance(events[0], Cleared):
            held[number, prefix] = tiers
        for event in events:
            index.apply(Message("a", event))

        assert sum(len(g._row_by_hash) for g in index._caches["a"].groups) == len(
            known(held, groups)
        )
        gpu = slow_hit(created, held, tokens, {"gpu"}, 0)
        total = slow_hit(created, held, tokens, {"gpu", "cpu", "disk"}, gpu)
        match = index.match(tokens)["a"]
        assert (match.gpu, match.tokens) == (gpu, total)
        hits += total > 0
    assert hits and not index.skipped
