"""Loading against computing, from a drive whose reads take simulated time."""

from types import SimpleNamespace

import pytest

from kvtier.tiering._runtime.messages import LaneBudget
from kvtier.tiering._scheduler.costs import RETRY_SECONDS
from kvtier.tiering._worker.lanes import Lane, Lanes, ReadTimes, Work

from . import engine
from .moves import FORWARD, job, only_on_disk, pace, served, step_until
from .shapes import Setup

LONG = 2048
BLOCK_SECONDS = FORWARD / 16  # To compute, as a step has 16 blocks.
TIMED = Setup(
    asynchronous=True,
    blocking=True,
    patience=0.25,
    step_tokens=256,
    most_requests=8,
    longest=LONG + 64,
    device_blocks=400,
    host_blocks=64,
    disk_blocks=1400,
)


def long(number):
    return job(number, LONG + 1)


def warm(start, *jobs, **changes):
    """These are on disk, and the engine has measured its prefill."""
    rig = start(TIMED.but(**changes), audit_every=50, paces=(0.0001,))
    pace(only_on_disk(rig, *jobs), read=0.0001)
    served(rig, job(99, 1025, retention={"store": False}))
    return rig


def first_token(rig, each):
    began = rig.world.now
    rig.submit(each)
    step_until(rig, lambda: each.answer)
    return rig.world.now - began


def test_a_load_is_taken_though_it_is_somewhat_slower_than_computing(start):
    rig = warm(start, long(0), long(1))
    rig.drive.read_seconds = 1.7 * BLOCK_SECONDS
    for number in (0, 1):
        assert served(rig, long(number))["hit_tokens:disk"] == LONG


def test_a_short_load_is_taken_however_slow_the_drive(start):
    rig = warm(start, long(0), job(1, 65))
    rig.drive.read_seconds = 10 * BLOCK_SECONDS
    assert served(rig, long(0))["misses:too_slow"] == 1
    assert served(rig, job(1, 65))["hit_tokens:disk"] == 64


@pytest.mark.parametrize("groups", [("full",), ("full", "window")])
def test_a_slow_drive_is_given_up_then_refused_and_then_tried_again(start, groups):
    rig = warm(start, *map(long, range(4)), groups=groups)
    computed = first_token(rig, long(9))
    rig.settle()
    rig.drive.read_seconds = 10 * BLOCK_SECONDS
    assert first_token(rig, long(0)) < computed + 0.6
    assert first_token(rig, refused := long(1)) < 1.05 * computed and refused.cached == 0
    assert rig.totals["misses:too_slow"] == 2
    rig.settle()
    rig.drive.read_seconds = BLOCK_SECONDS / 10
    rig.world.pass_time(RETRY_SECONDS)
    assert served(rig, long(2))["misses:too_slow"] == 1  # It starts a small read.
    assert served(rig, long(3))["hit_tokens:disk"] == LONG
    assert not any(name.startswith("faults") for name in rig.totals)


def test_a_hit_is_shortened_to_its_part_in_host_memory(start):
    rig = warm(start, long(0), long(1), host_blocks=256)
    served(rig, job(0, 513))
    rig.cache.copy_device_to_host()
    rig.settle()
    assert rig.reset()
    rig.drive.read_seconds = 10 * BLOCK_SECONDS
    served(rig, long(1))
    moved = served(rig, again := long(0))
    assert again.cached == moved["hit_tokens:cpu"] == 512 and moved["misses:too_slow"] == 1


def test_a_load_is_refused_behind_a_long_queue_of_others(start):
    rig = warm(start, *map(long, range(5)), device_blocks=1200, host_blocks=32)
    rig.drive.read_seconds = 0.8 * BLOCK_SECONDS
    served(rig, long(0))
    moved = served(rig, *map(long, range(1, 5)))
    assert moved["hits:disk"] >= 2 and moved["misses:too_slow"] >= 1


def test_a_load_that_keeps_moving_has_no_deadline(start, monkeypatch):
    monkeypatch.setattr(engine, "STUCK_SECONDS", 100)
    rig = warm(start, long(0), patience=float("inf"))
    rig.drive.read_seconds = 65 / (LONG // 16)
    assert 65 <= first_token(rig, each := long(0)) < 67
    assert each.cached == rig.totals["hit_tokens:disk"] == LONG
    assert rig.drive.bytes_read == LONG // 16 * 4096
    assert not any(name.startswith("faults") for name in rig.totals)


@pytest.mark.parametrize(("fault", "tp"), [("broken", 1), ("hung", 1), ("broken", 2)])
def test_a_load_that_breaks_off_keeps_its_prefix(start, fault, tp):
    rig = warm(start, long(0), tp=tp)
    rig.drive.fail(fault, rank=tp - 1, after=30)
    rig.submit(each := long(0))
    request = rig.scheduler.requests[each.name]
    stats = request.prefill_stats
    rig.drain()
    assert 0 < each.cached == rig.totals["hit_tokens:disk"] == stats.num_cached_tokens < LONG
    assert rig.totals["misses:load_failed"] == 1
    rig.drive.heal()
    rig.settle()


def test_one_read_that_hangs_does_not_hold_its_request_while_other_loads_go_on(start):
    rig = warm(start, long(0), *(job(number, 257) for number in range(1, 9)))
    rig.drive.read_seconds = 0.0001
    rig.drive.fail("hung", after=30)
    rig.submit(first := long(0))
    step_until(rig, lambda: rig.drive.stuck)
    rig.drive.heal(stuck_calls=False)
    for number in range(1, 9):
        first_token(rig, job(number, 257))
        rig.world.pass_time(0.2)
    assert first.answer and 0 < first.cached < LONG and rig.drive.stuck
    rig.drive.heal()
    rig.settle()


def test_a_short_load_passes_a_long_one(start):
    rig = warm(start, long(0), job(1, 385), job(2, 385))
    rig.drive.read_seconds = 1.5 * BLOCK_SECONDS
    alone = first_token(rig, job(1, 385))
    rig.submit(ahead := long(0))
    step_until(rig, lambda: rig.drive.bytes_read > 16 * 4096)
    assert first_token(rig, behind := job(2, 385)) < 3 * alone and not ahead.answer
    rig.settle()
    assert (ahead.cached, behind.cached) == (LONG, 384)


def test_the_metrics_have_the_transfers_own_time_and_the_prefill_saved(start):
    rig = warm(start, long(0))
    rig.drive.read_seconds = 0.01 / 128
    decoding = rig.submit(job(98, 5, outputs=40))
    step_until(rig, lambda: decoding.answer)
    reports = []
    report = rig.cache.stats.report
    rig.cache.stats.report = lambda levels: reports.append(report(levels)) or reports[-1]
    served(rig, long(0))
    (seconds,) = (s for each in reports for route, s in each.timings if route == "disk_to_device")
    assert 0.005 <= seconds < FORWARD / 2
    saved = sum(each.counts.get("prefill_seconds_saved:", 0) for each in reports)
    assert saved == pytest.approx(LONG / 16 * BLOCK_SECONDS, rel=0.1)


def test_a_pace_counts_every_slow_read_and_is_forgotten_when_old():
    now, lane = [10.0], Lane(0, None)
    times = ReadTimes(LaneBudget(0, 2, 4), lambda: now[0])

    def read(blocks, seconds):
        with times.reading(lane, blocks):
            now[0] += seconds

    for seconds in (0.4, 0.0, 0.0, 0.0) * 2:  # One drive in four is slow.
        read(4, seconds)
    assert times.pace() == pytest.approx(0.025)
    for _ in range(20):
        read(1, 0.1)
    assert times.pace() is None


def test_a_load_that_fails_before_its_last_part_is_queued_raises_nothing():
    device, ran = SimpleNamespace(new_stream=list), []
    lanes = Lanes(SimpleNamespace(submit=ran.append), device, LaneBudget(0, 2, 0))
    (work := Work(5, ran.append)).cancel()
    lanes.add(work)
    assert not ran
