"""Each fault ends in a right answer in bounded simulated time, is counted, and passes.

The rig itself fails on a wrong byte, and on an engine that gives no token for `STUCK_SECONDS`.
"""

import random
import shutil
from operator import attrgetter

import pytest

from kvtier.tiering._runtime.stats import log
from kvtier.tiering._scheduler import workers as _workers
from tests.invariants import check_tier

from . import drive
from .moves import DISK, HIT, hits, job, only_on_disk, push_out, served
from .streams import LazyDevice

# With two ranks, only the second has the fault.
ranks = pytest.mark.parametrize("tp", [1, 2])


def comes_back(rig):
    rig.drive.heal()
    rig.wait_for_disk()
    rig.settle()
    rig.wait_until_stored()  # It reports the losses so far, once.
    return hits(only_on_disk(rig, job(9)), job(9)) == {"disk": HIT}


def damage(rig, how):
    rig.audit.damaged = True
    how(rig.shard_folders()[-1], 4096, random.Random(0))


@ranks
@pytest.mark.parametrize("how", [drive.flip_all, drive.swap, drive.truncate])
def test_damaged_records_are_counted_misses(start, how, tp):
    rig = only_on_disk(start(DISK.but(tp=tp)), job())
    damage(rig, how)
    moved = served(rig, again := job())
    assert again.cached < 48 and moved["faults:checksum"] >= 6
    assert moved["misses:load_failed"] == 1
    assert comes_back(rig)
    assert hits(rig, job()) == {"disk": HIT}


@pytest.mark.parametrize("how", [drive.flip_index, drive.flip_chain, drive.truncate, drive.delete])
def test_damage_between_runs_costs_only_hits(start, how):
    rig = only_on_disk(start(DISK.but(tp=2)), job())
    rig.crash()
    rig.audit.damaged = True
    how(rig.shard_folders()[0], 4096, random.Random(0))
    rig.start()
    rig.wait_for_disk()
    predicted = rig.audit.predict(job()).tokens
    assert rig.run(job()) == [predicted] and predicted < HIT
    assert comes_back(rig)


@pytest.mark.parametrize("requests", [1, 3])
def test_a_failed_load_does_not_stop_the_queue(start, requests):
    # Each retry is a load that does not fit beside what vLLM still has reserved for the first try.
    setup = DISK.but(device_blocks=18, whole_prompt_must_fit=False)
    rig = only_on_disk(start(setup), job(length=250))
    rig.audit.damaged = True
    with open(rig.shard_folders()[0] / "data", "r+b") as data:
        data.seek(14 * 4096)
        data.write(b"damage")
    moved = served(rig, *(job(length=250) for _ in range(requests)))
    assert (moved["faults:checksum"], moved["misses:load_failed"]) == (1, 1)


@ranks
def test_a_deleted_folder_is_made_again(start, tp):
    rig = only_on_disk(start(DISK.but(tp=tp)), job())
    damage(rig, drive.delete)
    assert served(rig, job(1))["faults:disk_error"] == 1
    assert comes_back(rig)


@ranks
def test_failed_writes_set_the_disk_aside(start, tp):
    rig = start(DISK.but(tp=tp))
    rig.wait_for_disk()
    rig.drive.fail("broken", rank=tp - 1, after=2)
    moved = served(rig, job())
    assert moved["faults:disk_error"] == 1 and moved["dropped_blocks:not_flushed"]
    assert not rig.wait_until_stored()
    push_out(rig, "gpu")
    assert hits(rig, job()) == {"cpu": HIT}
    assert comes_back(rig)


@pytest.mark.parametrize("prompts", [1, 25])
def test_each_block_offered_while_the_disk_is_aside_is_written_or_counted(start, prompts):
    rig = start(DISK.but(host_blocks=24, device_blocks=18))
    rig.wait_for_disk()
    rig.cache.arrange(rig.cache.disk.set_aside, "disk_error", "for the test")
    rig.run(*(job(number) for number in range(prompts)))
    assert rig.cache.disk.state == "aside" and len(rig.cache.writer.backlog) <= 2 * (24 + 18) + 16
    assert rig.wait_until_stored() == (prompts == 1)
    written, lost = rig.cache.ledger.disk.slots.used, rig.totals["dropped_blocks:not_flushed"]
    assert written + lost == prompts * HIT // 16


@pytest.mark.parametrize(("part", "method"), [("writer", "dispatch"), ("disk.shard", "restore")])
def test_background_work_goes_on_after_it_has_raised(start, part, method, caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    rig = start(DISK)
    rig.audit.must_be_alive = False
    rig.wait_for_disk()
    with monkeypatch.context() as broken:
        broken.setattr(attrgetter(part)(rig.cache), method, lambda: 1 / 0)
        assert rig.reset(connector=True)
        assert rig.world.wait(lambda: rig.totals["faults:internal"], 5)
    assert "ZeroDivisionError" in caplog.text
    assert hits(only_on_disk(rig, job()), job()) == {"disk": HIT}


def test_a_store_that_a_worker_cannot_take_frees_its_slots(start, monkeypatch):
    rig = start(DISK)
    rig.wait_for_disk()
    with monkeypatch.context() as broken:
        broken.setattr(rig.workers[0].cache._stores, "_accept", lambda _: 1 / 0)
        rig.run(job(1))
        rig.settle()
    assert rig.totals["faults:device_copy"] and rig.totals["dropped_blocks:copy_failed"]


def test_a_disk_that_is_full_from_the_start_is_tried_again(start):
    rig = start(DISK)
    rig.wait_for_disk()
    rig.crash()
    shutil.rmtree(rig.folder / "drive0")
    rig.drive.fail("full")
    rig.start()
    rig.world.pass_time(20)
    assert (
        rig.run(job()) == [0] and rig.totals["faults:disk_full"] and rig.cache.disk.state == "ready"
    )
    rig.drive.heal()
    rig.world.pass_time(6)
    assert comes_back(rig)


@ranks
def test_failed_reads_are_computed_instead(start, tp):
    rig = only_on_disk(start(DISK.but(tp=tp)), job())
    rig.drive.fail("broken", rank=tp - 1)
    moved = served(rig, again := job())
    assert (again.cached, moved["faults:disk_error"], moved["misses:load_failed"]) == (0, 1, 1)
    assert comes_back(rig)


def test_a_filesystem_without_direct_io_works(start):
    rig = start(DISK)
    rig.drive.fail("no direct I/O")
    assert hits(only_on_disk(rig, job()), job()) == {"disk": HIT}
    assert not any(name.startswith("faults") for name in rig.counts + rig.totals)
    if not rig.drive.refusals:
        pytest.skip("this filesystem refuses the flag itself, so the later refusal was not tried")


@ranks
def test_a_read_that_hangs_is_given_up_and_cannot_write_later(start, tp):
    rig = only_on_disk(start(DISK.but(tp=tp, device_blocks=16)), job())
    rig.drive.fail("hung", rank=tp - 1)
    began = rig.world.now
    assert rig.run(job()) == [0]
    assert rig.drive.stuck and rig.world.now - began < 8
    assert rig.totals["faults:disk_error"] == 1
    # The reads return while other requests are using their blocks.
    rig.run(job(1, 240))
    rig.workers[-1].device.synchronize()
    rig.drive.heal()
    rig.world.pass_time(1)
    rig.workers[-1].device.synchronize()
    assert rig.run(job(1, 240)) == [224]
    assert comes_back(rig)


@ranks
def test_a_write_that_hangs_keeps_its_slots(start, tp):
    rig = start(DISK.but(tp=tp, host_blocks=16, device_blocks=16))
    rig.wait_for_disk()
    rig.drive.fail("hung", rank=tp - 1)
    rig.run(job())
    assert rig.world.wait(lambda: rig.drive.stuck, 5)
    rig.drive.heal(stuck_calls=False)
    rig.world.pass_time(40)
    assert rig.totals["faults:disk_stalled"] == 1
    # If the stuck writes' host slots were reused, they would put these bytes under the old keys.
    assert rig.run(*(job(number, 240) for number in range(1, 4))) == [0] * 3
    rig.world.pass_time(1)
    rig.drive.heal()
    rig.world.pass_time(1)
    rig.restart()
    rig.wait_for_disk()
    assert rig.run(job())[0] > 0
    assert comes_back(rig)


@pytest.mark.parametrize("calls", range(1, 6))
def test_a_crash_in_mid_write_leaves_no_wrong_record(start, calls):
    rig = start(DISK.but(disk_blocks=8, settings={"priority_share": 1}))
    rig.wait_for_disk()
    served(rig, job())
    rig.drive.fail("hung", after=calls)
    rig.run(job(1, retention={"priority": 90}))
    assert rig.world.wait(lambda: rig.drive.stuck, 5)
    rig.restart()
    rig.drive.heal()
    rig.wait_for_disk()
    for number in (1, 0):
        predicted = rig.audit.predict(job(number)).tokens
        assert rig.run(job(number, retention={"store": False})) == [predicted]
    assert not rig.totals["faults:checksum"]


@ranks
def test_failed_device_copies_cost_only_hits(start, tp):
    rig = start(DISK.but(tp=tp, disk_blocks=0))
    served(rig, job())
    push_out(rig, "gpu")
    rig.workers[-1].device.failing = True
    moved = served(rig, again := job(), job(1))
    assert (again.cached, moved["misses:load_failed"]) == (0, 2)
    push_out(rig, "gpu")
    assert rig.totals["dropped_blocks:copy_failed"] and rig.totals["faults:device_copy"]
    rig.workers[-1].device.failing = False
    assert hits(rig, job(), job(1)) == {"cpu": HIT}


def test_a_host_tier_that_cannot_be_pinned_whole_serves_at_the_size_it_has(start, monkeypatch):
    def pin(device, rows, pin=LazyDevice.pin):
        if rows > 32:
            raise OSError("the GPU's memory is nearly gone")
        pin(device, rows)

    monkeypatch.setattr(LazyDevice, "pin", pin)
    monkeypatch.setattr(_workers, "_GROWTH_BYTES", 16 * 4096)
    rig = start(DISK.but(disk_blocks=0, device_blocks=18))
    served(rig, job())
    push_out(rig, "gpu")
    assert hits(rig, job()) == {"cpu": HIT}
    assert (rig.cache.ledger.host.slots.limit, rig.totals["faults:host_memory"]) == (32, 1)


def test_a_wiped_disk_is_sound_while_it_reopens(start):
    rig = only_on_disk(start(DISK), job())
    rig.world.paces["disk", 0] = 0.03
    assert rig.reset(running=True, connector=True)
    while rig.cache.disk.state == "opening":
        rig.world.pass_time(0.001)
        check_tier(rig.cache.ledger, rig.cache.ledger.disk)
    assert comes_back(rig)


@pytest.mark.every_release
def test_a_failed_load_gets_a_second_lookup(start):
    rig = only_on_disk(start(DISK), job(length=241))
    ledger = rig.cache.ledger
    last = max(ledger.blocks.where(ledger.disk.slot), key=ledger.blocks.depth.__getitem__)
    with open(rig.shard_folders()[0] / "data", "r+b") as data:
        data.seek((ledger.disk.slot[last] - 1) * 4096)
        data.write(b"damaged!")
    rig.audit.damaged = True
    assert hits(rig, job(length=241)) == {"disk": 224}
    assert rig.totals["faults:checksum"] == rig.totals["misses:load_failed"] == 1
