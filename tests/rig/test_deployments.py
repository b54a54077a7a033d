"""Engines that share a folder, and what a store goes through between them."""

import logging
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from kvtier.tiering._disk import records
from kvtier.tiering._disk.reclaim import GRACE_SECONDS
from kvtier.tiering._ledger import table
from kvtier.tiering._ledger.states import KIND_MASK, priority_in
from kvtier.tiering._ledger.table import DISK as DISK_BIT
from kvtier.tiering._policy.base import UNSORTED

from . import drive
from .fleet import NEWS_SECONDS, disk_bytes
from .moves import DISK, HIT, hits, job, only_on_disk, push_out, served, start_load
from .purges import command, problem_in
from .shapes import SHAPES

SMALL = DISK.but(disk_blocks=100, host_blocks=24, policy="lru")
WARM = {"disk": HIT}


def write(rig, numbers, **options):
    rig.wait_for_disk()
    for number in numbers:
        served(rig, job(number, **options))
        rig.world.pass_time(1)


def known(rig, numbers):
    """Those whose whole prompt the engine announces."""
    return [number for number in numbers if rig.audit.predict(job(number)).tokens == HIT]


def join(start, first, setup=None):
    (rig := start(setup or first.setup, sharing=first)).wait_for_disk()
    return rig


def outlast_grace(rig):
    rig.world.pass_time(GRACE_SECONDS + NEWS_SECONDS)


def faults(*rigs):
    return [name for rig in rigs for name in +rig.totals if name.startswith("faults")]


@pytest.mark.parametrize("shape", ["full", "recurrent and full", "tensor and pipeline parallel"])
def test_engines_serve_each_others_blocks_old_and_new(start, shape):
    old = start(SHAPES[shape].but(disk_blocks=300, host_blocks=48, drives=2))
    write(old, [0])
    new, reader = join(start, old), join(start, old, old.setup.but(disk_mode="read-only"))
    assert hits(new, job(0)) == WARM
    write(old, [1])
    write(new, [2])
    old.world.pass_time(NEWS_SECONDS - 2)
    assert [hits(new, job(1)), hits(old, job(2))] == [WARM] * 2
    assert [hits(reader, job(number)) for number in range(3)] == [WARM] * 3
    assert not faults(old, new, reader)


def test_another_engines_eviction_is_a_miss_and_no_fault(start):
    write(writer := start(SMALL), [0])
    reader = join(start, writer, SMALL.but(disk_mode="read-only"))
    waiting = start_load(reader, job(0))
    read_in_time = reader.drive.bytes_read // 4096 * 16
    writer.cache.arrange(writer.cache.ledger.clear, table.DISK)
    (store := writer.workers[0].shard.store).discard(np.arange(1, store.slots + 1), np.arange(0))
    reader.settle()
    assert waiting.cached == read_in_time < HIT
    assert reader.totals["misses:load_failed"] == 1 and not faults(reader)


def test_a_block_missing_from_another_shard_costs_no_other_block(start):
    setup = DISK.but(groups=("full", "window"))
    writer = only_on_disk(start(setup), job())
    reader = start(setup.but(disk_mode="read-only"), sharing=writer)
    reader.wait_for_disk()
    (mirror,) = reader.cache.disk.neighbours.mirrors.by_shard.values()
    blocks, before = reader.cache.ledger.blocks, mirror.blocks
    row = next(
        r for r in mirror.slots.rows if (blocks.contents.group(r), blocks.depth[r]) == (0, 3)
    )
    writer.workers[0].disk.shard.store.erase([int(mirror.slot_of[row])])
    assert served(reader, job())["misses:load_failed"] and mirror.blocks == before - 1


def test_a_reader_stops_announcing_what_the_writer_has_evicted(start):
    write(writer := start(SMALL), [0])
    reader = join(start, writer, SMALL.but(disk_mode="read-only"))
    assert known(reader, [0]) == [0]
    write(writer, range(1, 20))
    reader.world.pass_time(NEWS_SECONDS)
    assert 0 not in known(reader, range(20)) == known(writer, range(20))


@pytest.mark.parametrize("has_fallocate", [True, False])
def test_daily_rolling_updates_stay_warm_and_return_to_one_budget(start, has_fallocate):
    engine = start(SMALL)
    engine.drive.has_fallocate = has_fallocate
    engine.restart()
    write(engine, range(12))
    for day in range(1, 4):
        engine, old = join(start, engine), engine
        old.crash()
        assert hits(engine, job(12 * day - 1)) == WARM
        outlast_grace(engine)
        write(engine, range(12 * day, 12 * day + 12))
        assert disk_bytes(engine) <= engine.cache.disk_settings.disk_size
        assert not faults(engine)
    engine.restart()
    engine.wait_for_disk()
    assert known(engine, range(40, 48)) == list(range(40, 48))


def test_after_scaling_in_the_least_valuable_blocks_of_both_shards_go(start):
    first = start(SMALL)
    second = join(start, first)
    write(second, [0], retention={"priority": 90})
    for number in range(1, 21):
        write((first, second)[number % 2], [number])
    second.world.pass_time(2)
    second.crash()
    first.world.pass_time(GRACE_SECONDS - 1)
    assert known(first, range(21)) == list(range(21))
    first.world.pass_time(NEWS_SECONDS)
    assert disk_bytes(first) <= first.cache.disk_settings.disk_size
    precious, oldest, *rest = known(only_on_disk(first), range(21))
    assert precious == 0 and len(rest) > 5 and [oldest, *rest] == list(range(oldest, 21))


def test_ranks_that_restart_together_keep_their_shards(start):
    first = start(SMALL)
    second = join(start, first)
    write(first, range(11))
    write(second, range(11, 22))
    second.crash()
    first.restart()
    first.world.pass_time(90)
    write(first, [30])
    second.start()
    outlast_grace(first)
    assert known(second, range(11, 22)) == list(range(11, 22))
    assert second.cache.ledger.disk.slots.used == 11 * HIT // 16


def test_a_reset_erases_own_and_idle_shards_and_reads_no_others(start):
    write(engine := start(DISK), [0])
    write(live := join(start, engine), [1])
    write(gone := join(start, engine), [2])
    gone.crash()
    engine.world.pass_time(NEWS_SECONDS)
    assert known(engine, range(3)) == [0, 1, 2]
    assert engine.reset(connector=True)
    engine.wait_for_disk()
    write(live, [3])
    engine.world.pass_time(NEWS_SECONDS)
    assert known(engine, range(4)) == [] and known(live, range(4)) == [1, 3]
    assert len(engine.shard_folders()) == 2
    engine.restart()
    engine.wait_for_disk()
    assert known(engine, range(4)) == [1, 3]


def test_an_engine_that_has_reset_cuts_an_idle_shard_only_as_far_as_it_must(start):
    (engine := start(SMALL)).wait_for_disk()
    assert engine.reset(connector=True)
    gone, reader = join(start, engine), join(start, engine, SMALL.but(disk_mode="read-only"))
    write(gone, range(12))
    write(engine, range(20, 24))
    gone.crash()
    outlast_grace(engine)
    assert disk_bytes(engine) <= engine.cache.disk_settings.disk_size
    assert 2 < len(known(reader, range(12))) < 12 and not reader.audit.stale_places()


def test_the_shard_of_an_earlier_fingerprint_goes_after_its_grace(start):
    write(old := start(SMALL), range(14))
    new = join(start, old)
    new.checkpoint = 1
    new.restart()
    write(new, range(4))
    old.crash()
    write(new, range(4, 14))
    old.start()
    old.wait_for_disk()
    assert known(old, range(4, 14)) == list(range(4, 14))
    old.crash()
    outlast_grace(new)
    assert disk_bytes(new) <= new.cache.disk_settings.disk_size


def test_a_broken_shard_costs_only_its_own_blocks(start, caplog):
    write(broken := start(DISK), [0])
    sound, engine = join(start, broken), join(start, broken)
    broken.crash()
    (chain := engine.shard_folders()[0] / "chain").unlink()
    chain.symlink_to("elsewhere")
    write(sound, [1])
    engine.world.pass_time(NEWS_SECONDS)
    assert [hits(engine, job(number)) for number in (0, 1)] == [{}, WARM]
    assert "shard 0 is neither served nor counted" in caplog.text


def test_a_read_error_in_another_shard_leaves_the_own_one_serving(start):
    write(other := start(DISK), [0])
    (engine := join(start, other)).drive.fail("broken")
    assert engine.run(job(0)) == [0]
    engine.drive.heal()
    assert engine.cache.disk.generation == 1


def test_an_engine_writes_while_it_still_reads_the_other_shards(start):
    write(old := start(DISK), [0])
    old.world.paces["follow", 0], old.world.steady = 5.0, True
    (new := start(DISK, sharing=old)).run(job(1))
    assert new.world.wait(lambda: new.cache.ledger.disk.commits == HIT // 16, 60)
    assert new.cache.disk.state == "opening"


def test_on_a_volume_with_room_for_one_the_newcomer_reads_and_then_writes(
    start, monkeypatch, caplog
):
    write(old := start(SMALL), range(14))
    volume, fallocate = old.cache.disk_settings.disk_size + 4096, drive._fallocate

    def allocate(descriptor, mode, begin, length):
        if not mode and disk_bytes(old) + length > volume:
            raise OSError(28, "No space left on device")
        fallocate(descriptor, mode, begin, length)

    with monkeypatch.context() as patch:
        patch.setattr(drive, "_fallocate", allocate)
        patch.setattr(
            shutil, "disk_usage", lambda _: SimpleNamespace(free=volume - disk_bytes(old))
        )
        new = join(start, old)
        assert "beside the engines that are running" in caplog.text
        assert hits(new, job(13)) == WARM
        write(new, range(30, 34))
        assert new.totals["faults:disk_full"] and new.cache.disk.state == "ready"
        old.crash()
        outlast_grace(new)
        assert not new.wait_until_stored()
        write(new, range(21, 25))
        only_on_disk(new)
        assert known(new, [0, 13, 21, 22, 23, 24]) == [13, 21, 22, 23, 24]


@pytest.mark.parametrize("shape", ["full", "window and full", "tensor parallel"])
def test_a_smaller_disk_size_keeps_the_most_valuable(start, shape, caplog):
    rig = start(SHAPES[shape].but(disk_blocks=450, host_blocks=48, policy="lru", drives=2))
    write(rig, [0], retention={"priority": 90})
    write(rig, range(1, 24))
    write(rig, [1])
    assert rig.wait_until_stored()
    with caplog.at_level(logging.WARNING):
        rig.restart(disk_blocks=60)
        rig.wait_for_disk()
    rig.settle()  # It checks the budget.
    precious, used_again, oldest, *rest = known(rig, range(24))
    assert (precious, used_again) == (0, 1) and [oldest, *rest] == list(range(oldest, 24))
    assert oldest > 12 and "None had a priority above 35" in caplog.text
    assert hits(rig, job(23)) == WARM


def test_reads_go_on_when_another_program_fills_the_filesystem(start):
    rig = start(DISK.but(host_blocks=16, device_blocks=16))
    write(rig, range(4))
    rig.drive.fail("full")
    write(rig, range(4, 12))
    assert rig.totals["faults:disk_full"] and rig.cache.disk.state == "ready"
    assert [hits(rig, job(number)) for number in range(4)] == [WARM] * 4
    rig.drive.heal()
    rig.world.pass_time(NEWS_SECONDS)
    assert not rig.wait_until_stored()
    assert hits(only_on_disk(rig, job(20)), job(20)) == WARM


@pytest.mark.parametrize("how", ["stop", "drain"])
def test_a_stop_or_a_drain_writes_all_of_a_burst(start, how):
    rig = start(DISK.but(device_blocks=200, host_blocks=16))
    rig.wait_for_disk()
    rig.world.paces["write", 0] = 0.1
    rig.run(*map(job, range(20)))
    assert rig.cache.ledger.disk.slots.used < 100
    if how == "stop":
        rig.half.cache.stop(18)
    else:
        assert rig.world.wait((reply := command(rig, "drain", 18.0)).done, 18)
        assert problem_in(reply) is None
    assert not faults(rig)
    rig.restart()
    rig.wait_for_disk()
    assert known(rig, range(20)) == list(range(20))


def test_a_drain_says_what_it_could_not_write(start):
    (rig := start(DISK)).wait_for_disk()
    rig.drive.fail("hung")
    rig.run(job())
    assert rig.world.wait((reply := command(rig, "drain", 3.0)).done, 4)
    assert problem_in(reply) == "8 blocks are not written, as the time is up"


def test_a_drain_fails_on_a_full_drive_and_writes_what_was_refused_once_there_is_room(start):
    def drain():
        reply = command(rig, "drain", 30.0)
        assert rig.world.wait(reply.done, 31)
        return problem_in(reply)

    (rig := start(DISK)).wait_for_disk()
    rig.drive.fail("full")
    served(rig, job())
    assert drain() == "8 blocks are not written, as the drive is full"
    rig.drive.heal()
    rig.world.pass_time(NEWS_SECONDS)
    assert drain() is None and rig.cache.ledger.disk.slots.used == 8


def test_priorities_their_expiry_and_recency_survive_a_kill(start):
    write(rig := start(SMALL), range(10))
    write(rig, [0], retention={"priority": 90, "ttl_s": 100})
    write(rig, [1], retention={"priority": 70})
    write(rig, [2])
    rig.world.pass_time(2)
    rig.restart()

    def priorities():
        rig.wait_for_disk()
        rig.audit.on_disk()
        return {priority for _, priority in rig.audit.native.held.values()}

    assert priorities() == {35, 70, 90}
    write(rig, range(10, 16))
    assert known(rig, range(5)) == [0, 1, 2]
    rig.world.pass_time(100)
    assert priorities() == {35, 70}


def test_the_first_releases_kinds_are_dropped_and_its_priorities_kept(start, monkeypatch):
    rig = start(DISK)
    with monkeypatch.context() as patch:
        patch.setattr(records, "_KIND_NUMBERING", 0)
        only_on_disk(rig, job(0, retention={"priority": 80}))

    def restored():
        ledger = rig.cache.ledger
        keys = [ledger.states.eviction_key[row] for row in ledger.where.all_in(DISK_BIT)]
        return {(priority_in(key), key & KIND_MASK != UNSORTED) for key in keys}

    assert restored() == {(80, True)}
    rig.restart()
    rig.wait_for_disk()
    assert restored() == {(80, False)}
    only_on_disk(rig, job(0))
    assert restored() == {(80, True)}


def test_what_the_policy_has_learned_survives_a_restart(start):
    rig = start(DISK.but(longest=512, device_blocks=80, disk_blocks=3000), audit_every=0)
    rig.wait_for_disk()
    for number in range(200):
        rig.run(job(number // 3, 300 + 20 * (number % 3)))
        rig.world.pass_time(1)
    learned = np.array(rig.cache.ledger.states.policy._values)
    only_on_disk(rig)
    again = np.array(rig.cache.ledger.states.policy._values)
    assert learned.any() and np.corrcoef(learned.ravel(), again.ravel())[0, 1] > 0.99


def test_blocks_stay_hits_after_they_leave_the_newcomers_memory(start):
    write(old := start(DISK), [0])
    new = join(start, old)
    assert hits(new, job(0)) == WARM
    old.crash()
    push_out(new, "gpu", "cpu")
    assert hits(new, job(0)) == WARM
