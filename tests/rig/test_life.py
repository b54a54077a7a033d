"""What can become of a request, and what an operator can do meanwhile. `settle` finds any leak."""

import pytest

from kvtier.tiering._policy.registry import POLICIES

from .engine import Rig
from .moves import DISK, HIT, hits, job, only_on_disk, push_out, served, start_load, step_until
from .shapes import SHAPES, Setup

both_schedulers = pytest.mark.parametrize("asynchronous", [False, True])


@both_schedulers
@pytest.mark.parametrize("state", ["waiting", "loading", "loaded", "running"])
def test_an_abort_leaks_nothing(start, state, asynchronous):
    rig = only_on_disk(start(DISK.but(asynchronous=asynchronous)), job())
    victim, admission = job(outputs=30), rig.cache.admission
    rig.submit(victim) if state == "waiting" else start_load(rig, victim)
    if state == "loaded":
        step_until(rig, lambda: not admission.loading)
        assert victim.name in admission.parked
    if state == "running":
        step_until(rig, lambda: victim.answer)
    rig.abort(victim)
    rig.settle()
    assert rig.run(job()) == [HIT]


@both_schedulers
def test_a_preempted_request_resumes_from_the_host(start, asynchronous):
    rig = start(Setup(device_blocks=18, asynchronous=asynchronous))
    moved = served(rig, job(0, 100, outputs=140), job(1, 100, outputs=140))
    assert rig.counts["preemptions"]
    assert moved["hit_tokens:cpu"]


def test_a_block_that_was_hashed_but_never_written_is_not_stored(start):
    setup = DISK.but(scheduling="priority", prefill_chunk=32, whole_prompt_must_fit=False)
    rig = start(setup.but(device_blocks=14, longest=208))
    rig.submit(job(0, 200, priority=2))
    rig.step()
    # Three steps on, it needs a block just after the first has been given, and hashed, two more.
    rig.submit(job(1, 70))
    rig.settle()
    assert rig.counts["preemptions"] == 1
    assert hits(only_on_disk(rig), job(0, 200)) == {"disk": 192}


def test_identical_prompts_at_once_are_read_once(start):
    rig = only_on_disk(start(DISK), job())
    assert hits(rig, *(job() for _ in range(4))) == {"disk": HIT, "gpu": 3 * HIT}
    assert rig.drive.bytes_read == HIT // 16 * 4096


def test_a_prompt_repeated_during_its_own_flush_hits(start):
    rig = start(DISK)
    rig.wait_for_disk()
    rig.drive.fail("hung")
    rig.run(job())
    assert rig.world.wait(lambda: rig.drive.stuck, 5)
    assert rig.run(job()) == [HIT]
    rig.drive.heal()
    assert hits(only_on_disk(rig), job()) == {"disk": HIT}


def test_a_deep_queue_reads_little_more_than_it_uses(start):
    setup = DISK.but(disk_blocks=500, asynchronous=True, most_requests=8)
    rig = start(setup, audit_every=50)
    for number in range(40):
        served(rig, job(number))
    only_on_disk(rig)
    assert rig.run(*(job(number, outputs=12) for number in range(40))) == [HIT] * 40
    assert rig.drive.bytes_read <= 1.2 * 40 * HIT // 16 * 4096


def test_a_prompt_larger_than_the_host_tier_loads(start):
    rig = only_on_disk(start(DISK.but(host_blocks=6)), job(length=250))
    assert hits(rig, job(length=250)) == {"disk": 240}


@pytest.mark.parametrize("connector", [False, True])
@pytest.mark.parametrize("loading", [False, True])
def test_a_reset_drops_the_tiers_only_if_it_includes_the_connector(start, connector, loading):
    rig = only_on_disk(start(DISK.but(tp=2)), job(), job(1))
    waiting = start_load(rig, job()) if loading else rig.submit(job())
    assert rig.reset(running=True, connector=connector)
    rig.settle()
    assert waiting.cached == (0 if connector else HIT)
    rig.restart()
    rig.wait_for_disk()
    assert rig.run(job(1)) == [0 if connector else HIT]


def test_a_reset_works_just_after_a_load_has_failed(start):
    rig = only_on_disk(start(DISK), job())
    rig.drive.fail("broken")
    waiting = start_load(rig, job())
    step_until(rig, lambda: rig.totals["misses:load_failed"])
    assert rig.reset()
    rig.settle()
    assert waiting.cached == 0


def test_a_reset_stops_loads_before_their_blocks_are_reused(start):
    for seed in range(6):
        rig = start(Setup(device_blocks=16, blocking=True), seed)
        served(rig, job())
        push_out(rig, "gpu")
        waiting = start_load(rig, job(), "load")
        rig.world.paces["copy", 0] = 0.05
        assert rig.world.wait(lambda: rig.workers[0].device.loads_queued, 5)  # noqa: B023
        assert rig.reset()
        rig.abort(waiting)
        assert rig.run(job(1, 200, outputs=50)) == [0]
        rig.settle()


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_a_pause_completes_with_a_load_under_way(start, mode):
    rig = only_on_disk(start(DISK), job())
    waiting = start_load(rig, job())
    rig.pause(mode)
    assert waiting.done == (mode != "keep")
    rig.resume()
    rig.settle()
    assert waiting.cached == (None if mode == "abort" else HIT)


@pytest.mark.parametrize("connector", [False, True])
def test_sleep_keeps_the_tiers(start, connector):
    rig = only_on_disk(start(DISK), job())
    cache, waiting = rig.cache, start_load(rig, job())
    rig.sleep("keep", connector)
    rig.world.pass_time(10)
    rig.wake_up()
    assert rig.cache is cache
    rig.settle()
    assert waiting.cached == HIT
    assert hits(only_on_disk(rig, job(1)), job(1)) == {"disk": HIT}


@pytest.mark.parametrize("connector", [False, True])
def test_no_older_kv_is_served_after_new_weights(start, connector):
    rig = start(DISK)
    rig.wait_for_disk()
    served(rig, job())
    rig.reload_weights()
    served(rig, job(length=200))  # Computed on top of old KV.
    assert rig.reset(connector=connector)
    rig.model.mixed = False
    assert hits(rig, job(length=200)) == {}
    push_out(rig, "gpu")
    assert hits(rig, job(length=200)) == {"cpu": 192}
    rig.restart()  # With the first weights again.
    rig.wait_for_disk()
    assert rig.run(job(length=200)) == [0 if connector else HIT]


def test_an_idle_engine_flushes_without_a_step(start):
    rig = start(DISK)
    rig.run(job())
    steps = rig.counts["steps"]
    rig.world.pass_time(20)
    assert rig.counts["steps"] == steps
    rig.restart()
    rig.wait_for_disk()
    assert hits(rig, job()) == {"disk": HIT}


def test_readers_share_a_store_that_a_writer_made(start):
    writer = start(DISK.but(disk_mode="write-only", drives=3))
    only_on_disk(writer, job())
    assert hits(writer, job()) == {}

    def contents():
        return {path: path.read_bytes() for path in writer.folder.glob("drive*/*-rank*/*")}

    files = contents()
    assert len(writer.shard_folders()) == 3
    setup = writer.setup.but(disk_mode="read-only")
    with Rig(setup, writer.folder) as first, Rig(setup, writer.folder) as second:
        for reader in (first, second):
            reader.audit.damaged = True  # It never saw the job that wrote these blocks.
            reader.wait_for_disk()
            assert hits(reader, job(), job(1)) == {"disk": HIT}
    assert files and contents() == files


@pytest.mark.parametrize("policy", POLICIES)
def test_a_high_priority_outlasts_traffic_until_its_time_is_up(start, policy):
    rig = start(Setup(host_blocks=24, device_blocks=18, policy=policy))
    served(rig, job(retention={"priority": 90, "ttl_s": 100}))
    served(rig, job(1, retention={"store": False}))
    for number in range(2, 10):
        served(rig, job(number))
    assert [rig.audit.predict(job(number)).tokens for number in (0, 1, 2)] == [HIT, 0, 0]
    rig.world.pass_time(102)
    rig.settle()
    assert {priority for _, priority in rig.audit.native.held.values()} == {35}


def test_parents_are_announced_first_though_they_arrive_last(start):
    rig = start(SHAPES["full"].but(device_blocks=18, host_blocks=64, step_tokens=24))
    rig.audit.lag = 1000
    served(rig, job())
    # The tail is on the host and announced, which makes links of the rest. Those follow together.
    served(rig, job(1, 170, retention={"store": False}))
    push_out(rig, "gpu")
    assert len(rig.audit.compatible.as_set) == HIT // 16


@pytest.mark.parametrize("hook", ["look_up", "allocated", "plan_step", "step_returned"])
def test_the_engine_serves_on_when_the_connector_raises(start, hook):
    rig = only_on_disk(start(DISK.but(asynchronous=True)), job(), job(1))
    rig.audit.every, rig.audit.must_be_alive = 0, False
    loading = start_load(rig, job())
    setattr(rig.half, hook, lambda *_: 1 / 0)
    rig.run(*(job(number, outputs=20) for number in range(1, 8)))
    assert loading.answer and rig.totals["faults:internal"] == 1
    pool = rig.scheduler.kv_cache_manager.block_pool
    assert pool.get_num_free_blocks() == rig.setup.device_blocks
    assert not rig.cache.ledger.blocks.where(rig.cache.ledger.states.tiers)


def test_under_a_write_limit_a_block_lost_before_its_request_ends_is_counted(start):
    setup = Setup(("window",), device_blocks=8, host_blocks=4, disk_blocks=300)
    rig = start(setup.but(checkpoint_every=None, settings={"disk_write_limit": "1TiB"}))
    rig.wait_for_disk()
    rig.run(job(length=250))
    assert not rig.wait_until_stored()
    lost = rig.totals["dropped_blocks:not_flushed"]
    assert lost and lost + rig.cache.ledger.disk.slots.used == 250 // 16
