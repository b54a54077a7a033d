"""A bucket remembers its size, and only `kvtier store gc --size` makes that smaller."""

import pytest

from kvtier.tiering._remote import collector, marks, sizes, use_records
from kvtier.tiering._remote.bucket import FOLDER, Bucket, BucketError
from tests.operations.support import kvtier, reported
from tests.stores import eventually, kv, sequence

from .support import SPAN_BYTES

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
    forget(place, "notes", "collections")  # The larger writer left long ago.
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


def test_a_collection_allows_for_a_size_that_grew_after_it_was_planned(in_folder):
    fill(in_folder, 5, LARGE)
    assert collector.collect(Bucket(in_folder.url, 5), SMALL, 0).objects == 0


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
    with in_folder.open(remote_size=SMALL):
        eventually(lambda: len(refused) > 3)
        assert in_folder.objects() == before
        monkeypatch.undo()


@pytest.mark.parametrize("left", ["notes", "marks", "a smaller writer's note", "nothing"])
def test_a_full_bucket_without_a_record_loses_nothing_to_a_start(in_folder, left):
    """The first release kept none. Its bucket is between nine tenths of its size and all of it."""
    fill(in_folder, 10, 100 * LARGE)  # So large that no late collection leaves a mark.
    forget(in_folder, "sizes", "notes", "collections")
    bucket = Bucket(in_folder.url, 5)
    size = 41 * SPAN_BYTES
    before = in_folder.objects()
    if left == "notes":
        use_records.write(bucket, "a" * 8, 1, use_records.UseRecord(size, use_records.table({})))
    if left == "marks":
        marks.leave_mark(bucket, 1, size, 1)
    if left != "nothing":
        use_records.write(bucket, "b" * 8, 2, use_records.UseRecord(SMALL, use_records.table({})))
    with in_folder.open(remote_size=SMALL, model="another") as store:
        eventually(lambda: store.counts().get("remote_collections"))
    assert in_folder.objects() == before
    if left in ("notes", "marks"):
        assert size_of(in_folder) == size
    else:
        assert size_of(in_folder) == pytest.approx(40 * SPAN_BYTES / sizes.KEPT_SHARE)
