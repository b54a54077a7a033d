"""Shares, purges, ages and leases."""

import pytest

from .moves import DISK, HIT, hits, job, only_on_disk, served, start_load, step_until
from .purges import assert_erased, assert_no_traces, problem_in, purge, start_purge, traces
from .shapes import SHAPES, Setup

SALT = "a tenant's salt"
TOP = {"priority": 100}


def tokens(rig, each):
    return rig.audit.predict(each).tokens


@pytest.mark.parametrize("disk_blocks", [0, 100])
@pytest.mark.parametrize(("share", "others_hit"), [(1, False), (0.5, True)])
def test_a_share_outranks_priority(start, share, others_hit, disk_blocks):
    setup = Setup(device_blocks=18, host_blocks=16 if disk_blocks else 100, disk_blocks=disk_blocks)
    rig = start(setup.but(settings={"tenant_share": share, "priority_share": 1}))
    rig.wait_for_disk()
    for number in range(20):
        served(rig, job(number, salt=SALT, retention=TOP))
    assert sum(tokens(rig, job(n, salt=SALT)) == HIT for n in range(20)) >= 10  # It was alone.
    found = [hits(rig, job(100 + number % 5)) for number in range(15)]
    assert all(sum(each.values()) == HIT for each in found[5:]) == others_hit
    assert bool(rig.totals[f"dropped_blocks:{'disk' if disk_blocks else 'host'}_refused"]) != (
        others_hit
    )
    assert sum(tokens(rig, job(n, salt=SALT)) for n in range(20)) >= 5 * HIT


@pytest.mark.parametrize(
    "shape", ["full", "recurrent, finer hashes", "tensor and pipeline parallel"]
)
@pytest.mark.parametrize("has_fallocate", [True, False])
def test_a_purge_erases_one_tenant_from_every_tier(start, shape, has_fallocate):
    rig = start(SHAPES[shape].but(disk_blocks=300, host_blocks=32, drives=2))
    rig.drive.has_fallocate = has_fallocate
    theirs, others = ([job(n, salt=salt) for n in range(6)] for salt in (SALT, "another"))
    only_on_disk(rig, *theirs[:3], *others)
    for each in theirs[3:]:
        served(rig, each)
    assert len(traces(rig, theirs)) > 3
    purge(rig, SALT)
    rig.purges[SALT] += 1
    assert_no_traces(rig, theirs)
    assert [tokens(rig, each) for each in theirs] == [0] * 6
    assert hits(rig, job(5, salt=SALT)) == {}
    assert hits(rig, job(0, salt="another")) == {"disk": HIT}
    only_on_disk(rig)
    assert [tokens(rig, each) for each in theirs] == [0] * 5 + [HIT]


def test_a_purge_erases_tokens_from_the_ledger_and_the_files(start):
    rig = start(DISK)
    rig.wait_for_disk()
    theirs = job(0, salt=SALT)
    served(rig, theirs)
    served(rig, job(0, length=64, salt="another"))  # It has the same first tokens, and keeps them.
    assert rig.reset()
    rig.settle()
    found = [place.rpartition("/")[2] for place in traces(rig, [theirs])]
    assert "the ledger's table has tokens" in found
    assert "chain has tokens" in found
    purge(rig, SALT)
    assert_no_traces(rig, [theirs])
    assert tokens(rig, job(0, salt="another")) == 64


def test_a_purge_erases_the_tokens_of_blocks_that_are_already_gone(start):
    rig = start(Setup())
    theirs = job(salt=SALT)
    served(rig, theirs)
    assert rig.reset()
    served(rig, job(1, length=5))  # The step tells vLLM's subscribers, and so lets the rows go.
    assert rig.cache.ledger.blocks.used == 0
    assert "the ledger's table has tokens" in traces(rig, [theirs])
    purge(rig, SALT)
    assert_no_traces(rig, [theirs])


def test_a_purge_erases_the_tokens_of_a_request_that_is_running(start):
    rig = start(Setup())
    theirs = rig.submit(job(outputs=40, salt=SALT))
    step_until(rig, lambda: theirs.answer)
    reply = start_purge(rig, SALT)
    assert rig.world.wait(reply.done, 60)
    assert_erased(reply)
    assert not theirs.done
    assert_no_traces(rig, [theirs])


@pytest.mark.parametrize("by_way_of", ["a host slot", "staging"])
def test_a_purge_overwrites_host_memory(start, by_way_of):
    rig = start(DISK)
    theirs = job(salt=SALT)
    if by_way_of == "staging":
        only_on_disk(rig, theirs)
        assert hits(rig, job(salt=SALT)) == {"disk": HIT}
    else:
        rig.wait_for_disk()
        served(rig, theirs)
    assert "the arena of (0, 0) has KV" in traces(rig, [theirs])
    purge(rig, SALT)
    assert_no_traces(rig, [theirs])


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("state", ["waiting", "loading", "running", "writing"])
def test_nothing_under_way_brings_a_purged_tenant_back(start, state, asynchronous):
    rig = only_on_disk(start(DISK.but(asynchronous=asynchronous)), job(salt=SALT))
    longer = job(length=200, outputs=40, salt=SALT)
    if state == "loading":
        start_load(rig, longer)
    else:
        rig.world.paces["write", 0] = 0.5
        rig.submit(longer)
    if state == "running":
        step_until(rig, lambda: len(longer.answer) > 10)
    if state == "writing":
        step_until(rig, lambda: rig.cache.writer.writing)
    reply = start_purge(rig, SALT)
    assert rig.world.wait(lambda: rig.cache.is_erasing or reply.done(), 1)
    rig.drain()
    assert rig.world.wait(reply.done, 60) and reply.result()
    rig.settle()
    rig.purges[SALT] += 1
    assert_no_traces(rig, [longer])
    assert hits(rig, job(length=200, salt=SALT)) == {}


@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_purge_takes_partly_filled_blocks_out_of_the_device_cache(
    start, asynchronous, is_running
):
    rig = start(SHAPES["recurrent, finer hashes"].but(asynchronous=asynchronous))
    rig.submit(theirs := job(length=42, outputs=40 if is_running else 2, salt=SALT))
    step_until(rig, lambda: len(theirs.answer) == 2)
    cached = rig.scheduler.kv_cache_manager.block_pool.blocks
    assert sum(block.block_hash_num_tokens == 40 for block in cached) == 2
    assert rig.world.wait((reply := start_purge(rig, SALT)).done, 60) and problem_in(reply) is None
    rig.drain()
    served(rig, job(1, length=5))  # An idle engine evicts when it next wakes.
    assert not [block for block in cached if block.block_hash]


def test_a_small_block_does_not_carry_the_end_of_a_larger_one_to_disk(start):
    rig = start(
        SHAPES["recurrent and full"].but(disk_blocks=300, host_blocks=16, checkpoint_every=None)
    )
    rig.wait_for_disk()
    served(rig, theirs := job(salt=SALT))
    for number in range(1, 5):
        served(rig, job(number))
    purge(rig, SALT)
    assert_no_traces(rig, [theirs])


def test_a_purge_waits_for_a_load_from_another_shard(start):
    writer = only_on_disk(start(DISK), theirs := job(length=200, salt=SALT))
    reader = start(DISK.but(disk_mode="read-only"), sharing=writer)
    reader.wait_for_disk()
    start_load(reader, job(length=200, salt=SALT))
    reply = start_purge(reader, SALT)
    reader.world.pass_time(0.5)
    reader.drain()
    assert reader.world.wait(reply.done, 60)
    assert_erased(reply)
    assert not [place for place in traces(reader, [theirs]) if "drive" not in place]


def test_a_purge_fails_once_kvtier_has_turned_itself_off(start):
    served(rig := start(Setup()), job(salt=SALT))
    rig.half.turn_off("a test")
    with pytest.raises(AssertionError, match="the device can still serve it"):
        purge(rig, SALT)


def test_a_purge_reaches_idle_shards_and_the_readers_of_a_shard(start):
    gone = only_on_disk(start(DISK), job(0, salt=SALT))
    live, reader = (start(DISK.but(disk_mode=m), sharing=gone) for m in ("read-write", "read-only"))
    gone.crash()
    live.wait_for_disk()
    served(live, second := job(1, salt=SALT))
    live.world.pass_time(10)
    assert [tokens(reader, job(number, salt=SALT)) for number in (0, 1)] == [HIT, HIT]
    purge(reader, SALT)
    purge(live, SALT)
    live.world.pass_time(10)
    assert_no_traces(live, [job(0, salt=SALT), second])
    assert [tokens(r, job(n, salt=SALT)) for r in (live, reader) for n in (0, 1)] == [0] * 4


def test_a_purge_reaches_the_shards_of_an_earlier_model(start):
    rig = only_on_disk(start(DISK), theirs := job(salt=SALT))
    rig.checkpoint = 1
    rig.restart()
    purge(rig, SALT)
    rig.model.weights = 0, 0  # The earlier model's KV is what must be gone.
    assert_no_traces(rig, [theirs])


@pytest.mark.parametrize("restart", [False, True])
def test_blocks_are_erased_at_their_age_however_often_they_are_used(start, restart):
    rig = start(DISK.but(settings={"max_age_s": 64}))
    rig.wait_for_disk()
    served(rig, old := job(salt=SALT))
    rig.world.pass_time(40)
    served(rig, job(1))
    if restart:
        only_on_disk(rig)
    assert sum(hits(rig, job(salt=SALT)).values()) == HIT
    rig.world.pass_time(25)
    assert not traces(rig, [old]) and rig.totals["erased_blocks:age"] == HIT // 16
    assert hits(rig, job(salt=SALT)) == {}
    assert sum(hits(rig, job(1)).values()) == HIT


def test_a_late_reader_hears_of_an_erased_block_before_its_successor(start):
    served(rig := start(Setup(settings={"max_age_s": 40})), job(salt=SALT))
    feed = rig.audit.native._source.tracker.feed
    feed.rows.extend(range(64, 0, -1))  # As if these had changed earlier, and it were behind.
    rig.audit.lag = 10**9
    rig.world.pass_time(50)
    rig.run(job(salt=SALT))
    assert tokens(rig, job(salt=SALT)) == HIT


def test_blocks_that_expire_while_no_engine_runs_are_erased_at_the_start(start):
    rig = only_on_disk(start(DISK), old := job(salt=SALT))
    rig.crash()
    rig.world.pass_time(100)
    rig.setup = DISK.but(settings={"max_age_s": 64})
    rig.start()
    rig.wait_for_disk()
    assert tokens(rig, old) == 0
    rig.world.pass_time(10)
    assert_no_traces(rig, [old])
