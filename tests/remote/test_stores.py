"""The remote tier through `TieredStore`, in a folder and on a real S3 server."""

import logging
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvtier.tiering import SetupError
from kvtier.tiering._remote import source
from kvtier.tiering._remote.bucket import FOLDER, Bucket, local_folder
from tests.operations.support import kvtier
from tests.stores import eventually, kv, open_store, read_back, sequence

from .support import KEYLESS, SPAN_BYTES

TOKENS = sequence(1100)


@pytest.mark.parametrize("encrypted", [True, False])
def test_another_store_reads_whole_spans(place, encrypted):
    key = {} if encrypted else KEYLESS
    assert place.fill(TOKENS, **key)["stored_blocks:remote"] == 64
    assert [place.sizes()[path] for path in place.objects()] == [SPAN_BYTES] * 4
    assert place.served(TOKENS, **key) == 1024
    assert place.counts["transfer_bytes:remote_to_device"] == 64 * 8192
    assert place.served(TOKENS[:700] + sequence(300, 1), **key) == 512
    assert place.served(TOKENS, salt="a tenant", **key) == 0
    assert place.served(TOKENS, model="other weights", **key) == 0


def test_a_sequence_longer_than_host_memory_is_stored_whole(place):
    place.fill(tokens := sequence(6400), host_blocks=64)
    assert place.served(tokens, host_blocks=64) == 6400


def test_what_is_there_is_not_uploaded_again(place):
    place.fill(TOKENS[:600])
    assert place.fill(TOKENS)["remote_requests:write"] == 2
    assert "remote_requests:write" not in place.fill(TOKENS)


def test_many_write_at_once(place):
    sequences = [TOKENS[:512] + sequence(512, seed) for seed in range(1, 5)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(place.fill, sequences))
    assert len(place.objects()) == 2 + 4 * 2
    assert [place.served(tokens) for tokens in sequences] == [1024] * 4


def test_the_local_tiers_come_first(place, tmp_path):
    place.fill(TOKENS)
    place.fill(TOKENS[:400], path=tmp_path / "disk")
    with place.open(path=tmp_path / "disk") as store:
        assert read_back(store, TOKENS) == 1024
        assert [store.counts()[f"hit_tokens:{tier}"] for tier in ("disk", "remote")] == [400, 624]


@pytest.mark.parametrize("local", [0, 16, 400, 496])
def test_a_hit_reads_each_object_once_and_all_together(place, tmp_path, monkeypatch, local):
    place.fill(TOKENS)
    with open_store(tmp_path / "disk") as store:
        store.insert(TOKENS[:local], *kv(TOKENS[:local]))
    together = threading.Barrier(4 - local // 256)
    read = Bucket.read
    paths = []

    def read_together(bucket, path, start, length):
        if start and "-span-" in path:  # Lookups read the header.
            paths.append(path)
            together.wait(3)
        return read(bucket, path, start, length)

    monkeypatch.setattr(Bucket, "read", read_together)
    with place.open(path=tmp_path / "disk", host_blocks=4096) as store:
        assert read_back(store, TOKENS) == 1024
        assert store.counts()["hit_tokens:remote"] == 1024 - local
    assert len(paths) == len(set(paths)) == together.parties


def test_the_modes(place):
    place.fill(TOKENS, remote_mode="write-only")
    before = place.sizes()
    with place.open(remote_mode="read-only", remote_size=None) as store:
        store.insert(other := sequence(600, 1), *kv(other))
        assert read_back(store, TOKENS) == 1024
    assert place.sizes() == before
    assert place.served(TOKENS, remote_mode="write-only") == 0


def test_lookups_grow_with_the_logarithm_of_the_prompt(place, monkeypatch):
    monkeypatch.setattr(source, "LOOKUP_SECONDS", 30)
    place.fill((long := sequence(100 * 256))[: 77 * 256])
    with place.open(remote_mode="read-only") as store:

        def lookup(tokens):
            before = store.counts().get("remote_requests:lookup", 0)
            return store.lookup(tokens), store.counts().get("remote_requests:lookup", 0) - before

        assert lookup(long[:255]) == (0, 0)
        assert lookup(sequence(100 * 256, 1)) == (0, 1)
        found, requests = lookup(long)
        assert found == 77 * 256 and requests <= 1 + 4 * 4


@pytest.mark.parametrize("encrypted", [True, False])
def test_no_token_or_salt_is_in_the_clear_and_with_a_key_no_kv(place, encrypted):
    place.fill(TOKENS, salt="tenant-42", **{} if encrypted else KEYLESS)
    everything = b"".join(path.encode() + place.content(path) for path in place.sizes())
    assert b"tenant-42" not in everything
    assert np.array(TOKENS[:16], "<u4").tobytes() not in everything
    assert (kv(TOKENS)[0, 0, 8:16].tobytes() in everything) != encrypted


def test_names_depend_on_the_key(place):
    for key in (None, place.key, place.other_key):
        place.fill(TOKENS[:256], remote_key_file=key, allow_unencrypted=["remote"])
    _, _, keys, tenants, names = zip(*(path.split("/") for path in place.objects()), strict=True)
    assert len(set(keys)) == len(set(tenants)) == len(set(names)) == 3


def test_a_wrong_key_gives_misses_and_one_message(place, caplog):
    place.fill(TOKENS)
    assert not caplog.records
    assert place.served(TOKENS, remote_key_file=place.other_key) == 0
    (warning,) = (record for record in caplog.records if record.levelno >= logging.WARNING)
    assert "written with another key" in warning.getMessage()


def test_no_key_is_warned_of(in_folder, caplog):
    in_folder.open(**KEYLESS).close()
    assert "has no remote_key_file" in caplog.text
    assert stat.S_IMODE((local_folder(in_folder.url) / FOLDER).stat().st_mode) == 0o700


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
@pytest.mark.parametrize("saved", ["{}", "{}\r\n", "\ufeff{}\n\n", "  {} "])
def test_a_key_file_as_editors_save_it(in_folder, saved, encoding):
    in_folder.fill(TOKENS)
    in_folder.key.write_text(saved.format("5E" * 32), encoding)
    assert in_folder.served(TOKENS) == 1024


@pytest.mark.parametrize("content", [b"", b"5e" * 31, b"5e" * 33, b"zz" * 32, b"\xff" * 32])
def test_a_bad_key_file_is_not_shown(in_folder, content):
    in_folder.key.write_bytes(content)
    with pytest.raises(SetupError, match="must hold 64 hex digits") as refusal:
        in_folder.open()
    assert "5e5e" not in str(refusal.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"remote_url": "https://bucket/x"}, "write s3://bucket/prefix"),
        ({"remote_url": "/mnt/share"}, "file:///full/path"),
        ({"remote_url": "s3://bucket/a/../b"}, "write s3://bucket/prefix"),
        ({"remote_url": "s3://me:hunter2@bucket"}, "credentials come from the environment"),
        ({"remote_url": "az://box?sig=hunter2"}, "credentials come from the environment"),
        ({"remote_url": "file:///no/such/share"}, "No such file or directory"),
        ({"remote_url": None}, "remote_size needs remote_url"),
        ({"remote_size": None}, "remote_url needs remote_size"),
        ({"remote_size": "100KiB"}, "remote_size=100KiB cannot hold two"),
        ({"host_blocks": 20}, "host_size=160KiB cannot hold two"),
        ({"remote_key_file": None}, "needs remote_key_file"),
        ({"remote_key_file": "5e" * 32}, "and not the key"),
        ({"remote_key_file": "/no/such/key"}, "No such file or directory"),
    ],
)
def test_bad_settings_stop_the_start(in_folder, settings, message):
    with pytest.raises(SetupError) as refusal:
        in_folder.open(**settings)
    assert message in str(refusal.value)
    assert "hunter2" not in str(refusal.value) and "5e5e" not in str(refusal.value)


def test_the_longest_unused_go_and_nothing_of_anyone_else(place):
    foreign = [
        "readme.txt",
        f"{FOLDER}/readme.txt",
        f"{FOLDER}/notes/mine",
        f"{FOLDER}/catalog/mine",
        "other/1-span-0.0.0",
    ]
    for path in foreign:
        place.raw.put(path, b"theirs")
    size = 40 * SPAN_BYTES
    kept = sequence(512, 999)
    with place.open(remote_size=size) as store:
        for seed in range(26):
            for tokens in (kept, sequence(512, seed)):
                store.insert(tokens, *kv(tokens))
            assert store.flush() and sum(place.sizes().values()) <= size + SPAN_BYTES
            time.sleep(1.1 * (seed == 12))  # Uses are noted to the second.
    assert all(place.content(path) == b"theirs" for path in foreign)
    assert len(place.objects()) >= 34
    assert place.served(kept) == 512 > place.served(sequence(512, 0))


def test_a_purge_erases_the_tenant_under_every_fingerprint(place):
    place.fill(TOKENS, salt="gone", model="yesterday's")
    place.fill(TOKENS, salt="stays")
    with place.open() as store:
        store.insert(TOKENS, *kv(TOKENS), salt="gone")
        store.purge("gone")
        assert read_back(store, TOKENS, "gone") == 0
    assert len(place.objects()) == 4 and place.served(TOKENS, "stays") == 1024


def test_a_purge_is_not_complete_while_there_is_another_key(in_folder):
    in_folder.fill(TOKENS, salt="gone", remote_key_file=in_folder.other_key)
    in_folder.fill(TOKENS, salt="gone")
    with in_folder.open() as store, pytest.raises(RuntimeError, match="it has another key"):
        store.purge("gone")
    in_folder.fill(TOKENS, salt="stays")
    keys = "--key-file", in_folder.key, "--key-file", in_folder.other_key
    assert kvtier("purge", "--yes", "--salt", "gone", in_folder.url, *keys).exit_code == 0
    assert len(in_folder.objects()) == 4


def test_a_missing_object_does_not_end_a_deletion(place):
    place.fill(TOKENS)
    paths = [path.removeprefix(f"{FOLDER}/") for path in place.objects()]
    Bucket(place.url, 5).delete([f"missing/{n}" for n in range(50)] + paths)
    assert not place.objects()


def test_old_objects_are_neither_served_nor_kept(place):
    place.fill(TOKENS)
    assert place.served(TOKENS, max_age_s=3600) == 1024
    time.sleep(3.1)
    assert place.served(TOKENS, max_age_s=2) == 0 and place.objects()
    with place.open(max_age_s=2):
        eventually(lambda: not place.objects())


def test_a_store_without_a_bucket_has_nothing_to_flush():
    with open_store() as store, pytest.raises(SetupError, match="no tier to write to"):
        store.flush()
