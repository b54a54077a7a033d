"""A drive that cannot write all that is computed, and a disk tier that is large."""

import pytest

from kvtier.tiering._disk import files, lifecycle, scan
from kvtier.tiering._ledger import candidates, slots
from kvtier.tiering._scheduler.write_pace import BatchSize

from . import scenario
from .moves import DISK, HIT, hits, job, only_on_disk, served, step_until

LENGTH, PROMPTS, GAP = 512, 60, 0.2


def overloaded(start, groups, jobs, share):
    setup = DISK.but(groups=groups, blocking=True, longest=LENGTH + 64, step_tokens=256)
    setup = setup.but(device_blocks=120, host_blocks=160, disk_blocks=6000)
    rig = start(setup, audit_every=100, paces=(0.0001,))
    rig.wait_for_disk()
    rig.drive.write_seconds = (
        GAP / served(rig, job(999, LENGTH + 1))["flushed_blocks:thread"] / share
    )
    for each in jobs:
        due = rig.world.now + GAP
        rig.run(each)
        rig.world.pass_time(due - rig.world.now)
    assert rig.totals["dropped_blocks:not_flushed"]
    rig.restart(disk_mode="read-only")
    rig.wait_for_disk()
    return rig.run(*(job(number, LENGTH + 1) for number in range(len(jobs))))


@pytest.mark.slow
@pytest.mark.parametrize("groups", [("full",), ("full", "window"), ("full", "recurrent")])
def test_a_drive_that_falls_behind_writes_whole_prompts(start, groups):
    cached = overloaded(start, groups, [job(n, LENGTH + 1) for n in range(PROMPTS)], 0.7)
    assert cached.count(LENGTH) >= 0.6 * PROMPTS


def test_it_writes_the_most_valuable_first(start):
    retentions = [{"priority": 90} if n % 3 == 0 else None for n in range(PROMPTS)]
    jobs = [job(n, LENGTH + 1, retention=each) for n, each in enumerate(retentions)]
    cached = overloaded(start, ("full", "recurrent"), jobs, 0.5)
    assert cached[:-3:3] == [LENGTH] * 19


def test_what_is_left_of_an_overload_is_written_without_pauses(start):
    setup = DISK.but(device_blocks=4000, disk_blocks=5000, host_blocks=400, most_requests=8)
    rig = start(setup.but(step_tokens=16, blocking=True), audit_every=0, paces=(0.0001,))
    rig.wait_for_disk()
    rig.drive.write_seconds = 0.004
    rig.run(*map(job, range(150)))
    rig.submit(running := job(999, outputs=100))
    step_until(rig, lambda: running.answer)
    assert len(rig.cache.writer.backlog) > 500
    rig.drive.write_seconds = 0
    assert rig.world.wait(lambda: rig.cache.writer.idle, 0.9)


def test_batches_grow_on_a_quick_drive_and_shrink_on_a_slow_one():
    size = BatchSize(slot_bytes=2 << 20, writers=5)
    for rate, expected in ((20e6, 8), (3e9, 64), (60e6, 8)):
        for _ in range(10):
            size.note(size.blocks(2500), size.window(2500) * (2 << 20) / rate)
        assert size.blocks(2500) == expected


@pytest.fixture
def small_pieces(monkeypatch):
    """So that a small tier is opened, swept and emptied in many steps, as a large one is."""
    monkeypatch.setattr(lifecycle, "_ROWS_AT_ONCE", 3)
    monkeypatch.setattr(files, "_SCANNED_AT_ONCE", 7)
    monkeypatch.setattr(scan, "_BATCH_BLOCKS", 5)
    monkeypatch.setattr(scan, "_JOINED_AT_ONCE", 3)
    monkeypatch.setattr(slots, "_FREED_AT_ONCE", 16)
    monkeypatch.setattr(candidates, "_LEAST_BETWEEN_SWEEPS", 2)


def test_a_large_tier_serves_nothing_while_it_is_being_emptied(start, small_pieces):
    rig = start(DISK.but(drives=2, tp=2), audit_every=0, paces=(0.00002,))
    only_on_disk(rig, *map(job, range(30)))
    assert hits(rig, job(0), job(29)) == {"disk": 2 * HIT}
    rig.cache.arrange(rig.cache.disk.set_aside, "disk_error", "for the test")
    assert rig.run(job(28)) == [0] and rig.cache.ledger.disk.slots.used > 100
    rig.wait_for_disk()
    assert hits(rig, job(15)) == {"disk": HIT}


@pytest.mark.parametrize("seed", range(6))
def test_lives_with_small_pieces(seed, small_pieces, monkeypatch):
    monkeypatch.setattr(lifecycle, "_ROWS_AT_ONCE", 1 << 20)  # Events trail a slow emptying.
    assert scenario.run(5000 + seed, 500, audit_every=10).counts["requests"]
