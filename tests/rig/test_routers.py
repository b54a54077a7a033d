"""vLLM's stream, as a router hears it that joins after the blocks were announced."""

from collections import Counter

import pytest
from vllm.distributed.kv_events import BlockStored

from kvtier.tiering._ledger import repeats

from .moves import DISK, HIT, job, only_on_disk, served
from .purges import purge
from .shapes import SHAPES

BLOCKS = HIT // 16


class LateRouter:
    """It counts arrivals, and drops a block whose parent it does not know, as llm-d does."""

    def __init__(self, rig):
        self.held, self.tokens, self._known = Counter(), [], {None}
        early = rig.audit.compatible
        publish = early.publish
        early.publish = lambda batch: (publish(batch), self._hear(batch))

    def on_disk(self, group=0):
        assert set(self.held.values()) <= {0, 1}
        return sum(n for key, n in self.held.items() if key[1:] == ("STORAGE", group))

    def _hear(self, batch):
        for event in (e for e in batch.events if getattr(e, "medium", "GPU") != "GPU"):
            keys = [(each, event.medium, event.group_idx) for each in event.block_hashes]
            if not isinstance(event, BlockStored):
                self.held -= Counter(keys)
            elif event.parent_block_hash in self._known:
                self.held += Counter(keys)
                self._known.update(event.block_hashes)
                self.tokens += event.token_ids


def tick(rig, seconds, times=1):
    """Steps that fill no block."""
    for _ in range(times):
        rig.world.pass_time(seconds)
        served(rig, job(999, length=5))


def warm(start, setup, *jobs):
    rig = only_on_disk(start(setup), *jobs)
    tick(rig, 0)
    return rig, LateRouter(rig)


@pytest.mark.parametrize("shape", ["full", "window and full"])
def test_a_chain_is_announced_again_when_it_is_used_but_not_each_time(start, shape):
    rig, late = warm(start, SHAPES[shape].but(disk_blocks=300), job(0), job(1))
    full = SHAPES[shape].groups.index("full")
    tick(rig, repeats.USED_SECONDS + 1)
    assert not late.held
    served(rig, job(0))
    tick(rig, 1)
    assert late.on_disk(full) == BLOCKS
    heard = len(late.tokens)
    served(rig, job(0))
    tick(rig, 1)
    assert len(late.tokens) == heard


def test_the_rest_comes_at_the_stated_pace_with_parents_first(start, monkeypatch):
    monkeypatch.setattr(repeats, "ROUND_TOKENS_A_SECOND", 64)
    monkeypatch.setattr(repeats, "_TOKENS_A_STEP", 48)
    rig, late = warm(start, DISK, *map(job, range(10)))
    tick(rig, repeats.ROUND_SECONDS + 1)
    began = rig.world.now
    while late.on_disk() < 10 * BLOCKS:
        assert len(late.tokens) <= 2 * 48 + 64 * (rig.world.now - began) < 20 * HIT
        tick(rig, 0.25)
    assert len(late.tokens) == 10 * HIT
    tick(rig, 1, times=10)
    assert len(late.tokens) == 10 * HIT  # The next round is not due yet.


def test_used_chains_come_at_their_own_pace(start, monkeypatch):
    monkeypatch.setattr(repeats, "USED_TOKENS_A_SECOND", 64)
    monkeypatch.setattr(repeats, "_TOKENS_A_STEP", 48)
    rig, late = warm(start, DISK, *map(job, range(4)))
    tick(rig, repeats.USED_SECONDS + 1)
    began = rig.world.now
    served(rig, *map(job, range(4)))
    while late.on_disk() < 4 * BLOCKS:
        assert late.on_disk() * 16 <= 48 + 64 * (rig.world.now - began) < 8 * HIT
        tick(rig, 0.25)


@pytest.mark.parametrize(("is_behind", "cached"), [(False, HIT), (True, 0)])
def test_behind_nixl_a_remote_prefill_is_not_looked_up(start, monkeypatch, is_behind, cached):
    rig = only_on_disk(start(DISK), job(0))
    rig.half.is_behind_others, add = is_behind, rig.scheduler.add_request

    def add_as_prefilled(request):
        request.kv_transfer_params = {"do_remote_prefill": True}
        add(request)

    monkeypatch.setattr(rig.scheduler, "add_request", add_as_prefilled)
    assert served(rig, job(0))["hit_tokens:disk"] == cached


def test_a_purged_tenant_is_not_announced_again(start):
    rig, late = warm(start, DISK, job(0, salt="gone"), job(1))
    rig.world.pass_time(repeats.ROUND_SECONDS + 1)
    purge(rig, "gone")
    tick(rig, 1, times=3)
    assert late.tokens == job(1).prompt[:HIT]


def test_a_beat_repeats_the_first_block_of_a_chain(start):
    rig, late = warm(start, DISK, job(0))
    assert not rig.cache.client.has_news() and not rig.cache.client.tier_changes()
    rig.half.idle_steps._owes_beat = True
    tick(rig, 0)
    assert late.tokens == job(0).prompt[:16]
