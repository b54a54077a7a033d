"""Groups with blocks of very different sizes, and groups that need their own rule for hits."""

import math

import pytest

from kvtier.tiering._ledger import shape as _shape

from .jobs import Job
from .moves import HIT, hits, job, only_on_disk, push_out, served
from .shapes import SHAPES

V4 = SHAPES["DeepSeek-V4"].but(policy="lru")
LONG, LONG_HIT = 1100, 1024
CHECKPOINT = 2 + 2 + 16 + 2  # The window groups' blocks for one hit.


def leave_device(rig):
    push_out(rig, "gpu", length=LONG)


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("checkpoint_every", [0, 512, None])
def test_small_windows_come_back_from_each_tier(start, asynchronous, checkpoint_every):
    rig = start(
        V4.but(disk_blocks=800, asynchronous=asynchronous, checkpoint_every=checkpoint_every)
    )
    rig.wait_for_disk()
    served(rig, job(length=LONG))
    leave_device(rig)
    assert rig.audit.predict(job(length=LONG)) == (0, LONG_HIT, 0)
    assert hits(rig, job(length=LONG, outputs=20)) == {"cpu": LONG_HIT}
    only_on_disk(rig)
    assert rig.audit.predict(job(length=LONG)) == (0, 0, LONG_HIT)
    assert hits(rig, job(length=LONG)) == {"disk": LONG_HIT}


def test_a_document_with_different_questions_hits_from_the_third(start):
    rig, document, cached = start(V4), job(length=512).prompt, []
    for number in range(1, 6):
        cached += rig.run(Job(document + job(number, 300).prompt))
        leave_device(rig)
    assert cached == [0, 0, 512, 512, 512] and rig.totals["hit_tokens:cpu"] == 3 * 512


def test_prompts_that_part_within_a_window_each_keep_all_of_it(start):
    def talks():
        return [Job(job(length=480).prompt + job(number, 50).prompt) for number in (1, 2, 3)]

    rig = start(V4.but(disk_blocks=300))
    for each in talks():
        served(rig, each)
    only_on_disk(rig)
    assert [rig.audit.predict(each).disk for each in talks()] == [512] * 3
    assert [rig.run(each) for each in talks()] == [[512]] * 3
    assert rig.totals["hit_tokens:disk"] >= 512 + 2 * 256


def test_a_chain_has_a_link_only_where_a_hit_can_end(start):
    rig = start(V4.but(longest=8192 + 256))
    served(rig, job(length=8192 + 7))
    assert rig.cache.ledger.blocks.used == 5 * 8192 // 256 + CHECKPOINT - 4


def test_long_prompts_fill_the_whole_disk_and_go_on_hitting(start):
    rig = start(V4.but(longest=8192 + 256, disk_blocks=200, host_blocks=100), audit_every=200)
    rig.wait_for_disk()
    for number in range(8):
        served(rig, job(number, 8192 + 7))
    assert rig.cache.ledger.disk.slots.used == rig.cache.tiers["disk"].capacity
    assert hits(only_on_disk(rig), job(7, 8192 + 7)) == {"disk": 8192}


@pytest.mark.parametrize("mode", ["read-write", "read-only"])
def test_a_released_store_with_a_link_for_each_block_opens_whole(start, monkeypatch, mode):
    jobs = [
        lambda: job(1, LONG),
        lambda: job(2, 600, salt="sea"),
        lambda: job(3, 300, adapter="red"),
    ]
    with monkeypatch.context() as released:
        released.setattr(_shape, "_LEAST_STRIDE", math.inf)
        rig = start(V4.but(disk_blocks=200))
        rig.wait_for_disk()
        served(rig, *(make() for make in jobs))
        assert rig.wait_until_stored() and rig.cache.disk.shard._links.slots.used == 105 * 7
        stored = rig.cache.ledger.disk.slots.used
    for others in range(2):  # The second time, the links that were freed have been written over.
        rig.restart(disk_mode=mode)
        rig.wait_for_disk()
        found = rig.cache.ledger.disk.slots.used + rig.cache.disk.neighbours.mirrors.blocks
        assert others or found == stored
        assert [rig.audit.predict(make()).disk for make in jobs] == [1024, 512, 256]
        assert hits(rig, *(make() for make in jobs)) == {"disk": 1024 + 512 + 256}
        served(rig, *(job(10 * others + number, LONG) for number in range(4, 8)))


@pytest.mark.parametrize("shape", ["a ring buffer first", "a window that is replayed"])
def test_a_group_outside_prefix_caching_is_not_stored(start, shape):
    rig = only_on_disk(start(SHAPES[shape].but(disk_blocks=100)), job())
    windows = 3 * (shape == "a ring buffer first")
    assert rig.cache.ledger.disk.slots.used == HIT // 16 + windows
    assert hits(rig, job(outputs=30)) == {"disk": HIT}


@pytest.mark.parametrize("checkpoint_every", [0, None])
@pytest.mark.parametrize("more", [0, 8, 100])
def test_a_drafters_window_is_loaded_only_as_far_as_it_is_read(start, checkpoint_every, more):
    setup = SHAPES["a windowed drafter"].but(disk_blocks=200, checkpoint_every=checkpoint_every)
    first = job(length=HIT + 13)
    rig = only_on_disk(start(setup), first)
    longer = Job(first.prompt + job(1, more).prompt if more else first.prompt, outputs=10)
    assert rig.audit.predict(longer).disk == HIT
    moved = served(rig, longer)
    drafted = max(HIT // 16 - (len(longer.prompt) - 39) // 16, 0)
    assert moved["transfer_bytes:disk_to_device"] == (HIT // 16 + drafted) * 4096
    assert moved["hit_tokens:disk"] == longer.cached == HIT


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_state_among_accepted_drafts_is_stored_right(start, asynchronous):
    setup = SHAPES["recurrent with speculation"].but(
        disk_blocks=200, asynchronous=asynchronous, checkpoint_every=None
    )
    rig = only_on_disk(start(setup), first := job(length=20, outputs=100))
    talk = first.prompt + first.answer
    for end in range(32, 113, 16):
        assert rig.run(Job(talk[: end + 2])) == [end]
    assert rig.totals["hit_tokens:disk"] >= 112
