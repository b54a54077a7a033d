"""The remote tier under vLLM's scheduler, on simulated time."""

import gc
import weakref

import pytest

from kvtier.tiering._interfaces import DrainTerms
from kvtier.tiering._remote.source import LOOKUP_SECONDS

from . import bucket
from .moves import HIT, job, pace, served, step_until
from .purges import purge, traces
from .shapes import SHAPES, Setup
from .test_choice import LONG, TIMED, long

REMOTE = {"disk_blocks": 0, "host_blocks": 200, "remote_blocks": 4000}
PLAIN = Setup(**REMOTE)


def only_in_the_bucket(rig, *jobs):
    for each in jobs:
        served(rig, each)
    assert rig.wait_until_stored()
    rig.restart()
    return rig


def remote_hit(rig, each):
    moved = served(rig, each)
    assert moved["hit_tokens:remote"] == each.cached
    return each.cached


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_hits(start, shape):
    hit = max(HIT, 3 * SHAPES[shape].block_size)
    roomy = REMOTE | {"host_blocks": max(SHAPES[shape].host_blocks, 200)}
    rig = only_in_the_bucket(start(SHAPES[shape].but(**roomy)), job(length=hit + 7))
    assert remote_hit(rig, job(length=hit + 7)) >= hit - 32
    assert not rig.totals["stored_blocks:remote"]


@pytest.mark.parametrize("shape", ["tensor parallel", "pipeline parallel"])
def test_a_hit_needs_every_ranks_part(start, shape):
    rig = start(SHAPES[shape].but(**REMOTE))
    rig.world.paces["upload", 1] = 3.0
    rig.run(job())
    rig.world.pass_time(0.1)
    assert not [path for path in rig.bucket.objects(rig.folder) if path.name.endswith(".0.0")]
    only_in_the_bucket(rig)
    next(p for p in rig.bucket.objects(rig.folder) if p.match("96-span-*.0.1")).unlink()
    moved = served(rig, again := job())
    assert again.cached <= 64 and moved["misses:load_failed"] == 1
    assert remote_hit(only_in_the_bucket(rig), job()) == HIT


def test_a_request_can_stay_out(start):
    rig = only_in_the_bucket(start(PLAIN), job(retention={"store": False}))
    assert not rig.bucket.objects(rig.folder)


def test_the_search_starts_when_the_request_arrives(start):
    rig = only_in_the_bucket(start(PLAIN), job())
    rig.bucket.latency = 0.02
    rig.submit(waiting := job())
    rig.world.pass_time(0.2)
    asked = rig.totals["remote_requests:lookup"]
    step_until(rig, lambda: waiting.answer)
    assert waiting.cached == HIT and rig.totals["remote_requests:lookup"] == asked


@pytest.mark.parametrize("fault", bucket.FAULTS)
def test_a_failing_bucket_holds_up_no_step_and_is_tried_again(start, fault):
    rig = only_in_the_bucket(start(PLAIN), job(0), job(1))
    rig.bucket.fault = fault
    began = rig.world.now
    long = rig.submit(job(0))
    short = rig.submit(job(2, length=20))
    step_until(rig, lambda: short.answer)
    assert fault not in ("slow", "frozen") or not long.answer
    step_until(rig, lambda: long.answer)
    assert fault == "flaky" or rig.world.now - began < 2 * LOOKUP_SECONDS
    for number in range(10, 20):
        rig.run(job(number))
        rig.world.pass_time(0.15)  # Faults must go on for a second.
    rig.world.pass_time(6)
    assert rig.totals["faults:remote"] and (fault == "flaky" or rig.totals["faults:remote_aside"])
    rig.bucket.fault = None
    rig.world.pass_time(60)
    assert remote_hit(rig, job(1)) == HIT


def test_a_slow_read_is_computed_instead(start):
    setup = TIMED.but(**REMOTE | {"span": 256, "host_blocks": 400})
    rig = start(setup, audit_every=50, paces=(0.0001,))
    pace(only_in_the_bucket(rig, *map(long, range(3))), read=0.0001)
    served(rig, job(99, 1025, retention={"store": False}))  # So that it has timed a prefill.
    assert remote_hit(rig, long(0)) == LONG
    rig.bucket.read_seconds = 1.0
    assert served(rig, long(1))["misses:too_slow"] == 1
    assert served(rig, refused := long(2))["misses:too_slow"] == 1 and refused.cached == 0


def test_the_backlog_is_bounded_and_drops_are_counted(start, monkeypatch):
    monkeypatch.setattr("kvtier.tiering._remote.uploads._MOST_QUEUED", 4)
    monkeypatch.setattr("kvtier.tiering._remote.uploads._MOST_RUNNING", 2)
    rig = start(PLAIN)
    rig.world.paces["upload", 0] = 2.0
    for number in range(12):
        rig.run(job(number))
    assert rig.cache.tiers["remote"].request_sink.queued <= 6 * 8
    assert not rig.wait_until_stored()
    # Six prompts found no room in the queue. The flush has tried the last four of those again.
    assert rig.totals["dropped_blocks:not_uploaded"] == 6 * 8
    assert rig.totals["stored_blocks:remote"] == (6 + 4) * 8


@pytest.mark.parametrize("change", ["reload_weights", "reset"])
def test_it_is_off_after_new_weights_or_a_reset(start, change):
    rig = only_in_the_bucket(start(PLAIN), job(0))
    objects = rig.bucket.objects(rig.folder)
    if change == "reset":
        rig.reset(running=True, connector=True)
    else:
        rig.reload_weights()
    assert remote_hit(rig, job(0)) == remote_hit(rig, job(1)) == 0
    assert rig.bucket.objects(rig.folder) == objects


def test_stopping_does_not_wait_for_a_write_once_the_tier_is_off(start):
    rig = start(PLAIN)
    rig.world.paces["upload", 0] = 25.0
    rig.run(job())
    sender = rig.cache.tiers["remote"]._sender
    assert rig.world.wait(lambda: sender.writing, 5)
    rig.cache.arrange(rig.cache.tiers["remote"].drop, False)
    terms = DrainTerms(rig.cache.tasks.deadline(50), awaits_recovery=False)
    receipt = rig.cache.run(rig.cache.tiers["remote"].drain(terms))
    assert sender.writing and receipt.problem.endswith("as it is off")


@pytest.mark.parametrize("shape", ["full", "recurrent and full"])
def test_an_upload_under_way_does_not_outlive_a_purge(start, shape):
    rig = start(SHAPES[shape].but(**REMOTE))
    served(rig, stored := job(0, salt="theirs"), job(0, salt="others"))
    rig.world.paces["upload", 0] = 1.0
    rig.run(on_its_way := job(1, salt="theirs"))
    assert rig.world.wait(lambda: rig.cache.tiers["remote"]._sender.writing, 5)
    assert any("/bucket/" in place for place in traces(rig, [stored]))
    purge(rig, "theirs")
    rig.settle()
    assert not traces(rig, [stored, on_its_way])
    assert remote_hit(only_in_the_bucket(rig), job(0, salt="others")) == HIT


def test_a_loaded_block_keeps_its_age(start):
    rig = only_in_the_bucket(start(PLAIN.but(settings={"max_age_s": 100})), job())
    rig.world.pass_time(70)
    assert remote_hit(rig, job()) == HIT
    rig.world.pass_time(35)
    assert not rig.bucket.objects(rig.folder)
    served(rig, again := job())
    assert again.cached == 0


@pytest.mark.parametrize("fault", ["throttled", "frozen"])
def test_a_failing_bucket_does_not_keep_the_disk_from_expiring(start, fault):
    rig = start(PLAIN.but(disk_blocks=300, settings={"max_age_s": 16}))
    served(rig, first := job(0, salt="theirs"))
    rig.world.pass_time(3)
    served(rig, second := job(1, salt="theirs"))
    assert rig.wait_until_stored()
    rig.bucket.fault = fault
    rig.world.pass_time(17)
    left = traces(rig, [first, second])
    assert left and all("/bucket/" in place for place in left)
    assert not rig.totals["faults:disk_error"]
    rig.bucket.fault = None
    rig.world.pass_time(60)
    assert not rig.bucket.objects(rig.folder)


def test_a_rewritten_object_has_its_new_age(start):
    rig = only_in_the_bucket(start(PLAIN.but(settings={"max_age_s": 100})), job())
    rig.world.pass_time(80)
    assert remote_hit(rig, job()) == HIT  # So that its use records outlast it.
    rig.world.pass_time(25)
    assert not rig.bucket.objects(rig.folder)
    only_in_the_bucket(rig, job()).world.pass_time(50)
    assert remote_hit(rig, job()) == HIT


@pytest.mark.parametrize("restart", [False, True])
def test_a_hole_from_a_failed_write_is_filled_by_the_next_writer(start, restart):
    rig = start(PLAIN.but(remote_mode="write-only", longest=512))
    rig.bucket.refuses = lambda name, path: name == "write" and "/64-span" in path
    served(rig, job(length=400))
    assert not rig.wait_until_stored() and len(rig.bucket.objects(rig.folder)) == 7
    rig.bucket.refuses = lambda name, path: False
    if restart:
        rig.restart()
    served(rig, job(length=400))
    assert rig.wait_until_stored() and len(rig.bucket.objects(rig.folder)) == 12


def test_what_another_has_removed_is_written_again(start):
    served(rig := start(PLAIN), job())
    for path in rig.bucket.objects(rig.folder)[:3]:
        path.unlink()
    assert remote_hit(only_in_the_bucket(rig, job()), job()) == HIT


def test_a_bucket_that_refuses_writes_still_serves(start):
    rig = only_in_the_bucket(start(PLAIN), job())
    rig.bucket.refuses = lambda name, path: name == "write"
    while not rig.totals["faults:remote_aside"]:
        rig.run(job(1 + rig.counts["steps"]))
        rig.world.pass_time(0.3)
    assert remote_hit(rig, job()) == HIT


def test_one_hiccup_does_not_set_it_aside(start):
    rig = start(PLAIN)
    rig.bucket.fault = "slow"
    for number in range(12):
        rig.submit(job(number))
    rig.world.pass_time(0.1)
    rig.bucket.fault = None
    rig.settle()
    assert rig.totals["faults:remote"] >= 12 and not rig.totals["faults:remote_aside"]


def test_a_lost_checkpoint_counts_as_a_drop(start, monkeypatch):
    rig = start(SHAPES["window and full"].but(**REMOTE))
    monkeypatch.setattr("kvtier.tiering._remote.hit_ends.longest_hit", lambda *_: 0)
    assert served(rig, job())["dropped_blocks:not_uploaded"] and not rig.wait_until_stored()


def test_a_waiting_upload_does_not_keep_its_request_alive(start):
    rig = start(PLAIN)
    rig.world.paces["upload", 0] = 5.0
    rig.submit(each := job())
    request = weakref.ref(rig.scheduler.requests[each.name])
    rig.drain()
    rig.run(*(job(number, 20) for number in range(1, 4)))
    rig.world.pass_time(0.2)  # Until the request's use has been counted.
    gc.collect()
    assert rig.cache.tiers["remote"].request_sink.queued and request() is None
