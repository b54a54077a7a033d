"""vLLM's block pool, whose methods kvtier wraps to see each hash come and go."""

from pkgutil import resolve_name
from types import SimpleNamespace

import pytest

from .support import BLOCK_POOL, assert_same, methods_with, parameters

GIVERS = "cache_full_blocks", "cache_partial_block", "move_block_hashes"
TAKERS = "_remove_cached_block_hashes", "reset_prefix_cache"
# The hooks pass these on, and they do not change which blocks get a hash.
PASSED_ON = {"materialized", "replace_existing_hashes"}


@pytest.fixture
def watched(monkeypatch):
    from kvtier.kv_connector._vllm import block_pool

    pool, resets = resolve_name(BLOCK_POOL)(5, True, 16), []
    monkeypatch.setattr(block_pool, "served_groups", lambda _: [0])
    coordinator = SimpleNamespace(single_type_managers=[None])
    manager = SimpleNamespace(block_pool=pool, kv_cache_config=None, coordinator=coordinator)
    return pool, block_pool.BlockPoolHooks(manager, lambda: None, lambda: resets.append(1)), resets


@pytest.mark.parametrize("name", GIVERS + TAKERS)
def test_each_hook_takes_what_its_method_takes(watched, name):
    ours = parameters(vars(watched[0])[name])
    theirs = parameters(resolve_name(f"{BLOCK_POOL}.{name}"))
    assert_same(set(theirs) - PASSED_ON, ours, f"parameter {{}} of BlockPool.{name}")
    assert theirs[: len(ours)] == ours, f"BlockPool.{name} has reordered its parameters"


def test_an_eviction_is_told_from_other_losses_of_a_hash(watched):
    pool, watch, resets = watched
    request = SimpleNamespace(block_hashes=[bytes([n]) * 32 for n in range(4)], request_id="r")
    request.num_computed_tokens, request.is_finished, request.cache_salt = 0, lambda: False, None
    request.status = None
    taken = pool.get_new_blocks(4)
    pool.cache_full_blocks(request, taken, 0, 4, 16, 0)
    pool.free_blocks(reversed(taken))

    assert watch.next_to_go(2) == [4, 3]
    pool.evict_blocks({1})
    taken = pool.get_new_blocks(1) + pool.get_new_blocks(2)
    assert (watch.reused, watch.lost) == ([4, 3, 2], [1])
    assert not pool.reset_prefix_cache() and not resets
    pool.free_blocks(taken)
    assert pool.reset_prefix_cache() and resets and watch.is_empty()


def test_no_other_method_gives_a_hash():
    givers = methods_with(BLOCK_POOL, r"self\._insert_block_hash\(")
    assert_same(givers, GIVERS, "giver of hashes BlockPool.{}")


def test_no_other_method_takes_a_hash():
    assert_same(methods_with(BLOCK_POOL, r"\.reset_hash\("), TAKERS, "taker of hashes BlockPool.{}")


def test_keys_and_event_hashes_are_vllms():
    from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id, maybe_convert_block_hash

    from kvtier.tiering._keys import make_key
    from kvtier.tiering._ledger.table import Contents

    digest, contents = bytes(range(32)), Contents(1, 1)
    contents.keys[:] = key = make_key(digest, 3)
    assert key == make_block_hash_with_group_id(digest, 3)
    assert contents.short_hashes([0]) == [maybe_convert_block_hash(digest)]


def test_only_attention_and_recurrent_state_can_hit_inside_a_block():
    managers = vars(resolve_name("vllm.v1.core.single_type_kv_cache_manager")).items()
    fine = [
        name
        for name, manager in managers
        if isinstance(manager, type) and vars(manager).get("supports_fine_grained_hash_lookup")
    ]
    assert_same(fine, ["FullAttentionManager", "MambaManager"], "manager with tails {}")
