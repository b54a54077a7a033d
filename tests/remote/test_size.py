"""A bucket remembers its size, and only `kvtier store gc --size` makes that smaller."""

import json
import struct
import subprocess
import sys

import psutil
import pytest
from xxhash import xxh3_64_digest

from kvtier.tiering._remote import health
from kvtier.tiering._remote.bucket import FOLDER, Bucket
from kvtier.tiering._remote.collection import election, sizes, survey
from kvtier.tiering._remote.collection.changes import Times, pack_times
from kvtier.tiering._remote.collection.collector import Collector
from kvtier.tiering._remote.errors import BucketError
from kvtier.tiering._runtime.runtime import Runtime
from tests.operations.support import kvtier, reported
from tests.stores import eventually, kv, sequence

from .support import SPAN_BYTES, in_this_process

LARGE = 100 * SPAN_BYTES
SMALL = 8 * SPAN_BYTES


def prompts(count, first=0):
    """Each makes four objects."""
    return [sequence(1024, seed) for seed in range(first, first + count)]


def upload(store, sequences):
    for tokens in sequences:
        store.insert(tokens, *kv(tokens))
        assert store.flush()


def fill(place, count, size, first=0, **changes):
    with place.open(remote_size=size, **changes) as store:
        upload(store, prompts(count, first))


def size_of(place):
    return sizes.read_size(Bucket(place.url, 5)).size


def forget(place, *folders):
    starts = tuple(f"{FOLDER}/{folder}/" for folder in folders)
    place.raw.delete([path for path in place.sizes() if path.startswith(starts)])


def test_a_smaller_writer_removes_nothing_and_says_so(place, caplog):
    fill(place, 10, LARGE)
    before = set(place.objects())
    fill(place, 5, SMALL, model="another", remote_key_file=place.other_key)
    assert before < set(place.objects()) and len(place.objects()) == 60
    assert caplog.text.count(f"`kvtier store gc {place.url} --size {SMALL}B` shrinks it") == 1
    assert reported("store", "gc", place.url)["objects"] == 0


def test_a_smaller_writer_keeps_to_the_buckets_size(in_folder):
    fill(in_folder, 1, 40 * SPAN_BYTES)
    fill(in_folder, 20, SMALL, first=1)
    assert 34 <= len(in_folder.objects()) <= 41


def test_a_larger_writer_grows_it_beside_a_smaller_one_that_runs(in_folder, caplog):
    with in_folder.open(remote_size=SMALL) as small:
        upload(small, prompts(1))
        fill(in_folder, 10, LARGE, first=1)
        upload(small, prompts(5, 11))
    assert len(in_folder.objects()) == 64 and size_of(in_folder) == LARGE
    assert "shrinks it" in caplog.text


def test_check_names_the_larger_size_and_changes_nothing(in_folder):
    fill(in_folder, 1, LARGE)
    for size, warns in ((SMALL, True), (2 * LARGE, False)):
        result = kvtier("check", in_folder.settings(host_size="64MiB", remote_size=size))
        assert ("shrinks" in result.stdout) == warns
    assert size_of(in_folder) == LARGE


def test_gc_shrinks_it_until_a_larger_writer_starts(place, caplog):
    with place.open(remote_size=LARGE) as running:
        upload(running, prompts(10))
        assert reported("store", "gc", place.url, "--size", 20 * SPAN_BYTES)["objects"] >= 22
        upload(running, prompts(10, 10))
        assert len(place.objects()) <= 21 and "has shrunk" in caplog.text
    fill(place, 5, SMALL, first=20)
    assert size_of(place) == 20 * SPAN_BYTES
    place.open(remote_size=LARGE).close()
    assert size_of(place) == LARGE


def test_no_race_loses_the_larger_size_or_undoes_a_shrink(place):
    bucket = Bucket(place.url, 5, may_make=True)
    for size in (LARGE, SMALL):  # Both have read that there is no record.
        sizes.grow(bucket, None, size)
    assert size_of(place) == LARGE
    stale = sizes.read_size(bucket)
    sizes.set_size(bucket, SMALL)
    sizes.grow(bucket, stale, 2 * LARGE)
    assert size_of(place) == SMALL


def test_nothing_goes_while_the_size_cannot_be_read(in_folder, monkeypatch):
    fill(in_folder, 5, LARGE)
    before = in_folder.objects()
    list_folder = Bucket.list
    refused = []

    def fail_for_sizes(bucket, folder="", after=""):
        if folder == "sizes":
            refused.append(folder)
            raise BucketError("the server answered 500")
        return list_folder(bucket, folder, after)

    monkeypatch.setattr(Bucket, "list", fail_for_sizes)
    assert kvtier("store", "gc", in_folder.url).exit_code == 2
    monkeypatch.setattr(election, "_STAND_AFTER_SECONDS", 0.0)
    monkeypatch.setattr(Runtime, "start_process", in_this_process)
    monkeypatch.setattr(health, "FIRST_PAUSE", 0.1)
    with in_folder.open(remote_size=SMALL) as store:
        eventually(lambda: len(refused) > 3)
        assert in_folder.objects() == before
        monkeypatch.undo()
        eventually(store.flush)


@pytest.mark.parametrize("left", ["notes", "marks", "a smaller writer's note", "nothing"])
def test_a_full_bucket_without_a_record_loses_nothing_to_a_start(in_folder, monkeypatch, left):
    """The first release kept none. Its bucket is between nine tenths of its size and all of it."""
    fill(in_folder, 10, 100 * LARGE)
    forget(in_folder, "sizes", "claims", "catalog")
    bucket = Bucket(in_folder.url, 5)
    size = 41 * SPAN_BYTES
    before = in_folder.objects()
    if left == "notes":
        leave_use_record(bucket, 1, size)
    if left == "marks":
        bucket.write(f"collections/1-{size}-1-{'0' * 8}", b"")
    if left != "nothing":
        leave_use_record(bucket, 2, SMALL)
    monkeypatch.setattr(election, "_STAND_AFTER_SECONDS", 0.0)
    with in_folder.open(remote_size=SMALL, model="another"):
        eventually(lambda: sizes.read_size(bucket) and bucket.read("tally", 0, 1))
    assert in_folder.objects() == before
    if left in ("notes", "marks"):
        assert size_of(in_folder) == size
    else:
        assert size_of(in_folder) == pytest.approx(40 * SPAN_BYTES / sizes.KEPT_SHARE)


def test_such_a_bucket_loses_nothing_to_a_survey_of_several_turns(in_folder, monkeypatch):
    fill(in_folder, 10, 100 * LARGE)
    forget(in_folder, "sizes", "claims", "catalog")
    leave_use_record(Bucket(in_folder.url, 5), 1, 41 * SPAN_BYTES)
    before = in_folder.objects()
    monkeypatch.setattr(survey, "SLICE_PARTS", 8)
    runtime = Runtime()
    collector = Collector(runtime, in_folder.url, runtime.name, SMALL)
    turns = 1
    while collector.take_turn().has_more_work:
        turns += 1
    runtime.close()
    assert turns > 4 and size_of(in_folder) == 41 * SPAN_BYTES
    assert in_folder.objects() == before


def leave_use_record(bucket, time, size, lines=b""):
    content = struct.pack("<Q", size) + lines
    bucket.write(f"notes/{time}-{'a' * 8}-{'b' * 8}", xxh3_64_digest(content) + content)


def test_the_first_releases_uses_decide_what_goes(in_folder):
    fill(in_folder, 1, LARGE)
    first = in_folder.objects()
    fill(in_folder, 1, LARGE, first=1)
    forget(in_folder, "claims", "catalog")
    stems = (path.removeprefix(f"{FOLDER}/").partition(".")[0] for path in first)
    used_last = pack_times(dict.fromkeys(stems, Times(used=2**31)))
    leave_use_record(Bucket(in_folder.url, 5), 1, LARGE, used_last)
    assert reported("store", "gc", in_folder.url, "--size", 5 * SPAN_BYTES)["objects"] == 4
    assert sorted(in_folder.objects()) == sorted(first)


_A_COLLECTING_STORE = """
import json, sys
from kvtier.tiering._remote.collection import election
from tests.stores import open_store
election._STAND_AFTER_SECONDS = 0.0
with open_store(host_blocks=160, **json.loads(sys.argv[1])):
    sys.stdin.read()
"""


def test_the_collector_is_a_process_that_ends_with_a_killed_engine(in_folder):
    def collectors():
        commands = (each.info["cmdline"] or () for each in psutil.process_iter(["cmdline"]))
        return [command for command in commands if in_folder.url in command]

    command = [sys.executable, "-c", _A_COLLECTING_STORE, json.dumps(in_folder.settings())]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as engine:
        eventually(lambda: f"{FOLDER}/tally" in in_folder.sizes())
        assert len(collectors()) == 1
        engine.kill()
    eventually(lambda: not collectors(), 10)
