"""A deep queue in front of a slow bucket: searches, reading ahead, and uploads that lag."""

import pytest

from kvtier.tiering._remote import source
from kvtier.tiering._remote.source import LOOKUP_SECONDS

from . import bursts
from .moves import HIT, job, served, step_until
from .purges import assert_no_traces, problem_in, purge, start_purge
from .shapes import SHAPES
from .test_remote import PLAIN, REMOTE, only_in_the_bucket, remote_hit


def test_a_burst_loads_nearly_all_that_is_stored(start, monkeypatch):
    monkeypatch.setattr(source, "SEARCHES_AT_ONCE", 2)  # So that few requests make a long queue.
    rig = start(bursts.setup_for(360, 32, 256, 8, host_blocks=64), **bursts.QUICK)
    assert bursts.share_loaded_in_a_burst(rig, 30, 360) >= 0.98


def test_searches_run_in_the_queues_order(start, monkeypatch):
    monkeypatch.setattr(source, "SEARCHES_AT_ONCE", 1)
    rig = only_in_the_bucket(start(PLAIN.but(scheduling="priority")), *map(job, range(4)))
    rig.bucket.latency = 0.03
    jobs = [rig.submit(job(n, priority=level)) for n, level in enumerate((5, 5, 9, 0))]
    states = [rig.half._entries[each.name].state for each in jobs]
    ended = []
    while len(ended) < len(jobs):
        rig.world.pass_time(0.01)
        over = (n for n, state in enumerate(states) if state.attempts.scratch["remote"].is_over)
        ended += [number for number in over if number not in ended]
    assert ended == [0, 3, 1, 2]  # The first had begun before the others came.


def test_no_search_is_made_for_a_request_that_has_left(start, monkeypatch):
    monkeypatch.setattr(source, "SEARCHES_AT_ONCE", 1)
    rig = start(PLAIN)
    rig.bucket.latency = 0.03
    for each in [rig.submit(job(number)) for number in range(10)]:
        rig.abort(each)
    rig.settle()
    assert rig.totals["remote_requests:lookup"] == 1


def test_a_lone_miss_waits_for_one_round_trip(start):
    rig = start(PLAIN, paces=(0.00002,))
    rig.bucket.latency = 0.1
    began = rig.world.now
    each = rig.submit(job(retention={"store": False}))
    step_until(rig, lambda: each.answer)
    assert 0.1 < rig.world.now - began < 0.2 and rig.totals["remote_requests:lookup"] == 1


def test_a_stalled_bucket_holds_a_whole_queue_up_only_once(start):
    rig = start(PLAIN, paces=(0.00002,))
    rig.bucket.fault = "frozen"
    began = rig.world.now
    rig.run(*(job(number, outputs=1) for number in range(20)))
    assert rig.world.now - began < 2 * LOOKUP_SECONDS


@pytest.mark.parametrize(("prefill_seconds", "is_loaded"), [(0.001, False), (2.0, True)])
def test_a_request_waits_longer_if_a_hit_would_save_more(start, prefill_seconds, is_loaded):
    rig = only_in_the_bucket(start(PLAIN.but(blocking=True), paces=(0.00002,)), job())
    rig.world.steady = True
    rig.world.paces["compute", 0] = prefill_seconds / 2
    served(rig, job(99, retention={"store": False}))  # So that it has timed a prefill.
    rig.bucket.latency = 0.4
    assert (remote_hit(rig, job()) == HIT) == is_loaded


def queued_behind_a_long_answer(rig, *jobs):
    rig.world.steady = True
    rig.world.paces["compute", 0] = 0.02
    first = rig.submit(job(99, 20, outputs=60))
    step_until(rig, lambda: first.answer)
    for each in jobs:
        rig.submit(each)
    step_until(rig, lambda: len(first.answer) > 50)


ONE_AT_A_TIME = REMOTE | {"most_requests": 1, "host_blocks": 2000}


@pytest.mark.parametrize(
    "shape", ["full", "window and full", "recurrent and full", "tensor parallel", "two block sizes"]
)
def test_a_waiting_requests_hit_is_read_ahead(start, shape):
    rig = only_in_the_bucket(start(SHAPES[shape].but(**ONE_AT_A_TIME)), job())
    queued_behind_a_long_answer(rig, waiting := job())
    assert rig.cache.read_ahead_blocks and not waiting.answer
    rig.settle()
    assert waiting.cached == rig.totals["hit_tokens:remote"] == HIT
    assert not rig.totals["transfer_bytes:remote_to_device"]


def test_a_hit_that_was_read_ahead_in_part_is_loaded_whole(start):
    setup = PLAIN.but(**ONE_AT_A_TIME | {"host_blocks": 200, "span": 64})
    rig = only_in_the_bucket(start(setup), job())
    rig.cache.loads.read_ahead._credit = 7
    queued_behind_a_long_answer(rig, waiting := job())
    assert rig.cache.read_ahead_blocks == 7
    rig.settle()
    assert waiting.cached == HIT


def test_nothing_is_read_ahead_for_a_request_that_stays_out(start):
    rig = only_in_the_bucket(start(PLAIN.but(**ONE_AT_A_TIME)), job())
    queued_behind_a_long_answer(rig, waiting := job(retention={"store": False}))
    rig.settle()
    assert waiting.cached == HIT and not rig.totals["transfer_bytes:remote_to_host"]


def test_what_was_read_ahead_keeps_its_age(start):
    setup = PLAIN.but(**ONE_AT_A_TIME, settings={"max_age_s": 100})
    rig = only_in_the_bucket(start(setup), theirs := job(salt="theirs"))
    rig.world.pass_time(60)
    queued_behind_a_long_answer(rig, waiting := job(salt="theirs"))
    assert rig.cache.read_ahead_blocks
    rig.abort(waiting)
    rig.settle()
    rig.world.pass_time(42)
    assert_no_traces(rig, [theirs])


@pytest.mark.parametrize("read_seconds", [0, 1.5], ids=["after", "during"])
def test_a_purge_takes_what_is_read_ahead(start, read_seconds):
    rig = only_in_the_bucket(start(PLAIN.but(**ONE_AT_A_TIME)), theirs := job(salt="theirs"))
    rig.bucket.read_seconds = read_seconds
    rig.world.steady = True
    rig.world.paces["compute", 0] = 0.02
    rig.submit(job(99, 20, outputs=60))
    waiting = rig.submit(job(salt="theirs"))
    step_until(rig, lambda: rig.cache.read_ahead_blocks)
    rig.world.pass_time(0.5)
    purge(rig, "theirs")
    rig.settle()
    assert waiting.done and not waiting.cached
    assert_no_traces(rig, [theirs])


def test_uploads_start_while_the_request_runs(start):
    rig = start(PLAIN)
    rig.world.steady = True
    rig.world.paces["compute", 0] = 0.02
    rig.submit(each := job(outputs=100))
    step_until(rig, lambda: len(rig.bucket.objects(rig.folder)) == 4)
    assert not each.done
    rig.settle()
    assert rig.totals["remote_requests:write"] == len(rig.bucket.objects(rig.folder)) == 7


@pytest.mark.parametrize("disk_blocks", [0, 2000])
def test_slow_uploads_read_from_disk_what_memory_has_lost(start, disk_blocks):
    setup = bursts.setup_for(640, 16, 128, 2, host_blocks=40, disk_blocks=disk_blocks)
    rig = start(setup, **bursts.QUICK)
    share = bursts.share_uploaded_by_slow_puts(rig, 6, 640, put_seconds=0.4)
    assert (share == 1) == bool(rig.totals["read_back_blocks:"]) == bool(disk_blocks)
    if disk_blocks:
        rig.restart(disk_blocks=0)
        assert [remote_hit(rig, job(number, 641)) for number in range(6)] == [640] * 6


def test_uploads_that_found_the_queue_full_are_made_later(start, monkeypatch):
    monkeypatch.setattr("kvtier.tiering._remote.uploads._MOST_QUEUED", 4)
    monkeypatch.setattr("kvtier.tiering._remote.uploads._MOST_RUNNING", 1)
    rig = start(PLAIN)
    rig.world.paces["upload", 0] = 1.0
    for number in range(8):
        rig.run(job(number))
    rig.world.pass_time(120)
    assert rig.totals["dropped_blocks:not_uploaded"]
    assert len(rig.bucket.objects(rig.folder)) == 8 * 4


def test_a_purge_does_not_wait_for_other_tenants_slow_uploads(start):
    rig = start(bursts.setup_for(640, 16, 128, 2, host_blocks=40, disk_blocks=2000), **bursts.QUICK)
    rig.wait_for_disk()
    bursts.pace(rig)
    rig.world.paces["upload", 0] = 8.0
    for number in range(4):
        rig.run(job(number, 641, outputs=1))
    assert rig.world.wait(lambda: rig.totals["read_back_blocks:"], 600)
    reply = start_purge(rig, "another", seconds=5)
    assert rig.world.wait(reply.done, 10) and problem_in(reply) is None
