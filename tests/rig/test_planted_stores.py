"""Bugs planted in purges, shared shards and the bucket, and the tests that catch them."""

from functools import partial

import pytest

from kvtier.tiering._disk.folders import Folder
from kvtier.tiering._disk.mirrors import Mirrors
from kvtier.tiering._disk.place import FolderPlace
from kvtier.tiering._disk.shard import Shard
from kvtier.tiering._ledger import table
from kvtier.tiering._ledger.origins import Origins
from kvtier.tiering._ledger.table import Blocks
from kvtier.tiering._remote.collection import eviction
from kvtier.tiering._remote.format import HEADER_BYTES, Codec
from kvtier.tiering._remote.uploads import Uploads
from kvtier.tiering._scheduler.memory_eraser import MemoryEraser
from kvtier.tiering._worker.arena import Arena
from kvtier.tiering._worker.loader import Loader
from tests.plants import wrap

from . import test_deployments as deployments
from . import test_tenants as tenants
from .fleet import disk_bytes
from .moves import DISK, HIT, job, served
from .purges import assert_no_traces, purge
from .test_deployments import NEWS_SECONDS, SMALL, join, known, write
from .test_remote import PLAIN, only_in_the_bucket, remote_hit

WRONG = "request and slot"  # The model has read a wrong byte.
BUGS = []


def bug(owner, name, test, complaint):
    """The function takes that one's place, and is handed it. The test must then say this."""
    return lambda plant: BUGS.append(
        pytest.param(owner, name, plant, test, complaint, id=plant.__name__)
    )


# Purges.


@bug(
    Blocks,
    "blank_free_rows",
    tenants.test_a_purge_erases_the_tokens_of_blocks_that_are_already_gone,
    "are left: .*the ledger's table has tokens",
)
def free_rows_keep_their_tokens(*_):
    return iter(())


@bug(
    Blocks,
    "disown",
    tenants.test_a_purge_erases_the_tokens_of_a_request_that_is_running,
    "are left: .*extras has the salt.*the ledger's table has tokens",
)
def a_running_requests_rows_keep_their_tokens(*_):
    pass


@bug(
    Arena,
    "blank",
    partial(tenants.test_a_purge_overwrites_host_memory, by_way_of="a host slot"),
    "are left: .*the arena of .* has KV",
)
def free_host_slots_keep_their_bytes(real, self, buffers):
    is_staging = isinstance(buffers, range)
    if is_staging:
        real(self, buffers)


@bug(
    Loader,
    "blank_staging",
    partial(tenants.test_a_purge_overwrites_host_memory, by_way_of="staging"),
    "are left: .*the arena of .* has KV",
)
def staging_keeps_its_bytes(real, self, blank):
    return real(self, lambda buffers: None)


@bug(
    Shard,
    "discard",
    tenants.test_a_purge_erases_tokens_from_the_ledger_and_the_files,
    "are left: .*chain has tokens",
)
def the_chain_file_keeps_its_entries(real, self, slots, links):
    real(self, slots, b"")


@bug(
    FolderPlace,
    "erase",
    tenants.test_a_purge_reaches_the_shards_of_an_earlier_model,
    "are left: .*data has KV",
)
def a_purge_skips_idle_shards(*_):
    return []


# Shared shards.


def test_a_reader_follows_a_writers_evictions(start):
    writer = start(SMALL)
    write(writer, [0])
    reader = join(start, writer, SMALL.but(disk_mode="read-only"))
    assert known(reader, [0]) == [0]
    # No later write takes these slots, so only the news of the eviction can clear them.
    writer.cache.arrange(writer.cache.ledger.clear, table.DISK)
    purge(writer, "nobody")  # Any purge blanks the free slots.
    reader.world.pass_time(NEWS_SECONDS)
    assert not reader.audit.stale_places(), "it announces blocks that are gone"
    assert known(reader, [0]) == []


def test_each_writer_has_a_shard_of_its_own(start):
    first = start(DISK)
    write(first, [0])
    second = join(start, first)
    write(second, [1])
    assert len(first.shard_folders()) == 2, "two engines write one shard"


@pytest.mark.parametrize("checkpoint", [0, 1], ids=["of this fingerprint", "of another"])
def test_idle_shards_go_once_their_grace_is_over(start, checkpoint):
    gone = start(SMALL)
    write(gone, range(12))
    engine = join(start, gone)
    engine.checkpoint = checkpoint
    engine.restart()
    write(engine, range(12, 24))
    budget = engine.cache.disk_settings.disk_size
    assert disk_bytes(engine) > budget
    gone.crash()
    deployments.outlast_grace(engine)
    assert disk_bytes(engine) <= budget, "the folder stays over its budget"


@bug(Mirrors, "add", test_a_reader_follows_a_writers_evictions, "announces blocks that are gone")
def a_mirror_misses_the_writers_evictions(real, self, mirror, batch, *args):
    is_first = not mirror.blocks
    if is_first:
        real(self, mirror, batch, *args)
    else:
        mirror.slots.is_current[:] = True


@bug(Folder, "lock_for_writing", test_each_writer_has_a_shard_of_its_own, "write one shard")
def a_second_writer_gets_the_same_shard(real, *args):
    real(*args)
    return True


@bug(
    Folder,
    "has_writer",
    partial(test_idle_shards_go_once_their_grace_is_over, checkpoint=0),
    "stays over its budget",
)
def an_idle_shard_is_never_reclaimed(*_):
    return True


@bug(
    Folder,
    "lock_if_idle",
    partial(test_idle_shards_go_once_their_grace_is_over, checkpoint=1),
    "stays over its budget",
)
def the_shard_of_an_earlier_fingerprint_is_never_reclaimed(*_):
    return False


# The bucket.


def first_objects(rig):
    """Those of each prompt's first span."""
    return [path for path in rig.bucket.objects(rig.folder) if path.match("32-span-*")]


def test_a_record_that_has_changed_in_the_bucket_is_not_loaded(start):
    rig = only_in_the_bucket(start(PLAIN), job())
    [path] = first_objects(rig)
    content = bytearray(path.read_bytes())
    content[HEADER_BYTES + 32] ^= 1  # It is in the first record's KV.
    path.write_bytes(content)
    assert served(rig, job())["faults:checksum"] == 1


def test_an_object_under_anothers_name_is_not_loaded(start):
    rig = only_in_the_bucket(start(PLAIN), job(0), job(1))
    one, other = first_objects(rig)
    other.write_bytes(one.read_bytes())
    moved = served(rig, job(0), job(1))
    assert moved["hit_tokens:remote"] == HIT
    assert moved["faults:checksum"]


def test_an_object_past_its_age_is_not_served_though_it_is_still_there(start):
    rig = only_in_the_bucket(start(PLAIN), job(0), job(1))
    rig.restart(remote_mode="read-only", settings={"max_age_s": 100})
    assert remote_hit(rig, job(0)) == HIT
    rig.world.pass_time(101)
    assert len(first_objects(rig)) == 2
    assert remote_hit(rig, job(1)) == 0, "an expired object was served"


def test_a_full_bucket_is_collected(start):
    rig = start(PLAIN.but(remote_blocks=60))
    for number in range(16):
        served(rig, job(number))
        rig.world.pass_time(2)
    size = rig.cache.remote_settings.remote_size
    assert rig.bucket.size(rig.folder) < 1.1 * size, "the bucket has outgrown its size"
    assert remote_hit(only_in_the_bucket(rig), job(15)) == HIT


def test_a_purge_waits_for_an_upload_that_it_has_cancelled(start):
    rig = start(PLAIN)
    rig.world.steady = True
    rig.world.paces["upload", 0] = 1.0
    theirs = job(salt="theirs")
    rig.run(theirs)
    rig.world.pass_time(0.5)
    assert not rig.bucket.objects(rig.folder)
    purge(rig, "theirs")
    rig.world.pass_time(10)
    assert_no_traces(rig, [theirs])


@bug(Codec, "_checksum", test_a_record_that_has_changed_in_the_bucket_is_not_loaded, WRONG)
def a_records_bytes_are_not_checked(real, self, number, head, content):
    return real(self, number, head, b"")


@bug(Codec, "__init__", test_an_object_under_anothers_name_is_not_loaded, WRONG)
def a_record_is_not_bound_to_its_objects_name(real, self, key, path):
    real(self, key, "")


@bug(
    Origins,
    "oldest_allowed",
    test_an_object_past_its_age_is_not_served_though_it_is_still_there,
    "an expired object was served",
)
def an_objects_age_is_not_checked(*_):
    return 0


@bug(eviction, "delete_parts", test_a_full_bucket_is_collected, "has outgrown its size")
def a_collection_removes_nothing(*_):
    pass


def test_the_rig_catches_a_cancelled_upload_that_still_lands(start, monkeypatch):
    """A purge waits both for the upload and for its host slots, so this bug has two parts."""

    def clear_without_waiting(real, self, job, seconds):
        yield from real(self, job, 0)
        return True

    def cancel_without_waiting(real, self, erasure, deadline):
        yield from ()
        self.cancel(erasure)
        return True

    wrap(monkeypatch, MemoryEraser, "clear", clear_without_waiting)
    wrap(monkeypatch, Uploads, "stop", cancel_without_waiting)
    with pytest.raises(AssertionError, match=r"are left: .*/bucket/"):
        test_a_purge_waits_for_an_upload_that_it_has_cancelled(start)


@pytest.mark.parametrize(("owner", "name", "plant", "test", "complaint"), BUGS)
def test_the_rig_catches(owner, name, plant, test, complaint, start, monkeypatch):
    wrap(monkeypatch, owner, name, plant)
    with pytest.raises(AssertionError, match=complaint):
        test(start)
