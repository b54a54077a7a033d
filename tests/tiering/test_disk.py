"""The disk store: kills, damage, and files that an earlier release wrote."""

import fcntl
import os
import random
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest

from kvtier.tiering._disk.filesystem import use_direct_io
from kvtier.tiering._disk.format import VERSION
from kvtier.tiering._disk.worker import DiskWorker
from kvtier.tiering._standalone.arrays import Arrays
from tests.inside import Inside
from tests.invariants import check_ledger
from tests.stores import eventually, kv, open_store, read_back, sequence, shards_in
from tests.tiering.disk_fuzz import RECORDS, Target

FIXTURES = sorted(Path(__file__).parents[1].glob("data/format-*.tar.gz"))


def write_until_killed(root, first, disk_blocks):
    """Prints each sequence's seed once the store has acknowledged it."""
    with open_store(root, host_blocks=32, disk_blocks=disk_blocks) as store:
        os.write(1, b"open\n")
        for seed in range(first, first + 10_000):
            store.insert(tokens := sequence(96, seed), *kv(tokens))
            if seed % 2:
                assert store.flush()
                os.write(1, b"%d\n%d\n" % (seed - 1, seed))


def kill_many_times(root, kills):
    """It runs in a process with no other threads, so that it can fork the writers."""
    rng, total = random.Random(0), 0
    for round in range(kills):
        reader, writer = os.pipe()
        if not (child := os.fork()):
            os.dup2(writer, 1)
            try:
                write_until_killed(root, round * 10_000, disk_blocks=120)
            finally:
                os._exit(1)
        os.close(writer)
        with open(reader) as lines:
            assert lines.readline() == "open\n"
            time.sleep(rng.uniform(0, 0.15))
            os.kill(child, signal.SIGKILL)
            assert os.waitpid(child, 0)[1] == signal.SIGKILL
            acknowledged = [int(line) for line in lines]
        if not (child := os.fork()):
            check_after_kill(root, round * 10_000, acknowledged)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        total += len(acknowledged)
    assert total > kills


def check_after_kill(root, first, acknowledged):
    with open_store(root, disk_blocks=120) as store:
        seeds = range(first + max(len(acknowledged) - 20, 0), first + len(acknowledged) + 2)
        counts = {seed: read_back(store, sequence(96, seed)) for seed in seeds}
        # The disk holds 17 sequences, so the last 14, and two more under way, were not evicted.
        assert all(counts[seed] == 96 for seed in acknowledged[-14:]), counts
        assert not [name for name in store.counts() if name.startswith("faults")]
    assert len(shards_in(root)) == 1


@pytest.mark.parametrize("kills", [20, pytest.param(200, marks=pytest.mark.soak)])
def test_a_store_killed_while_writing_reopens_whole(tmp_path, kills):
    script = f"from tests.tiering.test_disk import *; kill_many_times({str(tmp_path)!r}, {kills})"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_damage_never_yields_a_wrong_record(tmp_path):
    target, rng = Target(tmp_path), random.Random(0)
    assert target.run(b"") == RECORDS
    served = {target.run(rng.randbytes(5 * rng.randint(1, 4))) for _ in range(300)}
    assert served == set(range(RECORDS + 1))


def test_a_damaged_record_shortens_a_read_and_stays_gone(tmp_path):
    tokens = sequence(160)
    with open_store(tmp_path) as store:
        store.insert(tokens, *kv(tokens))
    (data,) = tmp_path.glob("*/data")
    with open(data, "r+b") as file:
        file.seek(4 * 8192 + 5)
        file.write(b"\xff\xff")
    with open_store(tmp_path) as store:
        assert (store.lookup(tokens), read_back(store, tokens)) == (160, 64)
        assert store.counts()["faults:checksum"] == 1
    with open_store(tmp_path) as store:
        assert store.lookup(tokens) == 64
        store.insert(tokens[:80], *kv(tokens[:80]))
        assert read_back(store, tokens) == 160


def test_a_damaged_record_can_be_inserted_again_while_it_is_held(tmp_path):
    tokens = sequence(64)
    with open_store(tmp_path) as store:
        store.insert(tokens, *kv(tokens))
    with open(next(tmp_path.glob("*/data")), "r+b") as file:
        file.write(b"\xff" * 4 * 8192)
    with open_store(tmp_path) as store, store.hold(tokens):
        assert read_back(store, tokens) == 0
        store.insert(tokens, *kv(tokens))
        assert read_back(store, tokens) == 64


def test_a_large_tier_that_fails_is_let_go_in_the_background_and_comes_back(tmp_path):
    tokens = sequence(9000 * 16)
    with open_store(tmp_path, host_blocks=2000, disk_blocks=12_000) as store:
        store.insert(tokens, *kv(tokens))
        assert store.flush()
        cache = Inside(store._session.manager)
        with cache.paused():
            cache.disk.set_aside("disk_error", "a test")
            assert store.lookup(tokens) <= 2000 * 16
            assert cache.ledger.disk.slots.used == 9000
        eventually(lambda: cache.disk.state == "ready")
        assert read_back(store, tokens) == len(tokens)
        assert store.flush()
        with cache.paused():
            check_ledger(cache.ledger)


def test_a_slow_device_is_not_taken_for_a_stalled_disk(tmp_path, monkeypatch):
    tokens, load = sequence(30 * 16), Arrays.load
    with open_store(tmp_path) as store:
        store.insert(tokens, *kv(tokens))
    with open_store(tmp_path, host_blocks=8) as store:
        monkeypatch.setattr(DiskWorker, "stall_seconds", 0.5)
        delays = iter([1.0])
        monkeypatch.setattr(Arrays, "load", lambda *a: (time.sleep(next(delays, 0)), load(*a)))
        assert read_back(store, tokens) == len(tokens)
        assert "faults:disk_error" not in store.counts()


def test_records_are_read_and_written_with_direct_io(tmp_path):
    with open(tmp_path / "probe", "wb") as probe:
        if not use_direct_io(probe.fileno()):
            pytest.skip("this filesystem has no direct I/O")
    with open_store(tmp_path) as store:
        store.insert(tokens := sequence(32), *kv(tokens))
        assert store.flush()
        (volume,) = store._session._worker._loader._sources["disk"][0].shard.store.volumes
        assert fcntl.fcntl(volume.data, fcntl.F_GETFL) & os.O_DIRECT


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
@pytest.mark.parametrize("mode", ["read-only", "read-write"])
def test_a_store_from_an_earlier_release_opens_whole(tmp_path, fixture, mode):
    with tarfile.open(fixture) as archive:
        archive.extractall(tmp_path, filter="data")
    with open_store(tmp_path, model="fixture", disk_mode=mode) as store:
        assert [read_back(store, sequence(48, seed)) for seed in (0, 1)] == [48, 48]
        assert store.counts()["hit_tokens:disk"] == 96


def test_every_format_has_a_fixture():
    assert [path.name for path in FIXTURES] == [f"format-{n + 1}.tar.gz" for n in range(VERSION)]
