"""`kvtier purge`, a drain and `close` on a bucket: none reports a success that is not true."""

import errno
import itertools
import json
import os
import shutil
import stat
import subprocess
import sys
import time

import pytest

from kvtier.tiering._ledger.origins import tenant_of
from kvtier.tiering._remote import bucket as bucket_module
from kvtier.tiering._remote.errors import BucketError
from kvtier.tiering._remote.retention import retention_of
from kvtier.tiering._runtime import control
from kvtier.tiering._standalone import api
from tests import s3
from tests.operations.support import kvtier, reported
from tests.stores import eventually, kv, read_back, sequence

from .support import KEYLESS, Place

TOKENS = sequence(1024)
SALT = "tenant-42"
CLASHING = "tenant-39588", "tenant-67738"


def purge(place, *options, salt=SALT):
    return kvtier("purge", "--salt", salt, place.url, "--key-file", place.key, "--yes", *options)


@pytest.fixture
def elsewhere(monkeypatch):
    """The stores of this process then seem to be on another machine."""
    monkeypatch.setattr(control, "listed_engines", set)


def test_an_engine_on_another_machine_obeys_and_is_counted(place, elsewhere):
    with place.open() as store:
        for salt in (SALT, "stays"):
            store.insert(TOKENS, *kv(TOKENS), salt=salt)
        assert store.flush()
        foretold = purge(place, "--dry-run")
        assert f"{place.url}: 4 objects found" in foretold.stdout and len(place.objects()) == 8
        assert "a purge would reach it too" in foretold.stderr
        result = purge(place)
        assert result.exit_code == 0, result.output
        assert "host memory: 64 blocks erased" in result.stdout
        assert f"{place.url}: 4 objects erased" in result.stdout
        assert (read_back(store, TOKENS, SALT), read_back(store, TOKENS, "stays")) == (0, 1024)
        store.insert(TOKENS, *kv(TOKENS), salt=SALT)
    assert place.served(TOKENS, SALT) == 1024


def test_the_board_of_an_encrypted_bucket_lets_nobody_test_a_salt(place):
    place.fill(TOKENS, salt=SALT)
    assert kvtier("purge", "--salt", SALT, place.url, "--yes").exit_code == 1
    assert purge(place).exit_code == 0
    notes = [path for path in place.sizes() if "/purges/" in path]
    assert len(notes) == 1 and "plain" not in notes[0]
    everything = "".join(place.sizes())
    assert SALT not in everything and f"{tenant_of(SALT):016x}" not in everything


@pytest.mark.parametrize("wrong", ["{}v", "{}/kvtier-1", "s3://bucket"])
def test_a_url_with_no_data_is_an_error(on_s3, wrong):
    on_s3.fill(TOKENS, salt=SALT)
    before = on_s3.sizes()
    result = kvtier("purge", "--salt", SALT, wrong.format(on_s3.url), "--yes")
    assert result.exit_code == 2 and "has no kvtier data" in result.stderr
    assert on_s3.sizes() == before


def test_salts_that_share_a_folder_are_told_apart(place):
    first, second = CLASHING
    assert tenant_of(first) >> 32 == tenant_of(second) >> 32
    place.fill(TOKENS, salt=first)
    assert purge(place, salt=second).exit_code == 3
    place.fill(TOKENS[:512], salt=second)
    assert len({path.rpartition("/")[0] for path in place.objects()}) == 1
    assert purge(place, salt=second).exit_code == 0
    assert (place.served(TOKENS, first), place.served(TOKENS, second)) == (1024, 0)
    assert len(place.objects()) == 4


def test_a_writer_of_the_last_release_is_named(in_folder):
    in_folder.fill(TOKENS, salt=SALT)
    in_folder.raw.put(f"kvtier-1/notes/{int(time.time())}-1a2b3c4d-5e6f7a8b", b"")
    result = purge(in_folder)
    assert result.exit_code == 1 and "0.1.0 has lately written there" in result.stderr
    assert not in_folder.objects()


def test_a_bucket_that_keeps_versions_is_never_called_erased(minio, tmp_path, monkeypatch):
    s3.make_versioned_bucket(minio, "versioned")
    with s3.Gate(minio) as gate:
        for name, value in gate.env.items():
            monkeypatch.setenv(name, value)
        place = Place("s3://versioned/kv", tmp_path, gate)
        assert "keeps deleted objects" in kvtier("check", place.settings(host_size="64MiB")).stdout
        place.fill(TOKENS, salt=SALT)
        result = purge(place)
        assert result.exit_code == 1 and "keeps deleted objects" in result.stderr


@pytest.mark.parametrize("url", ["gs://bucket", "az://container"])
def test_soft_delete_is_named_where_it_cannot_be_seen(url):
    retention = retention_of(url, "1700000000" if url.startswith("gs") else None)
    assert "soft delete" in retention.warning and not retention.is_certain


def test_a_write_that_gets_no_answer_fails_a_purge(on_s3):
    with on_s3.open() as store:
        store.insert(TOKENS[:256], *kv(TOKENS[:256]))
        assert store.flush()
        on_s3.gate.fail_uploads("gone")
        store.insert(TOKENS[:256], *kv(TOKENS[:256]), salt=SALT)
        eventually(lambda: store.counts().get("dropped_blocks:not_uploaded"))
        on_s3.gate.fault = None
        with pytest.raises(RuntimeError, match="may still land"):
            store.purge(SALT)


def test_a_write_to_a_closed_port_cannot_land_later(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:1")
    with pytest.raises(BucketError) as failure:
        bucket_module.Bucket("s3://bucket", 2, retries=0).write("name", b"")
    assert failure.value.kind == "failed"


def test_a_stat_that_fails_hides_no_object(in_folder, monkeypatch):
    in_folder.fill(TOKENS, salt=SALT)
    lstat = os.lstat

    def failing(path, **options):
        if "-span-" in str(path):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return lstat(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "lstat", failing)
        result = purge(in_folder)
    assert result.exit_code == 1 and "lstat on " in result.stderr
    assert "Input/output error" in result.stderr


@pytest.mark.parametrize("leaves_a_folder", [False, True])
def test_an_unmounted_share_is_a_fault_and_takes_no_write(in_folder, tmp_path, leaves_a_folder):
    root = bucket_module.local_folder(in_folder.url)
    store = in_folder.open()
    store.insert(TOKENS, *kv(TOKENS), salt=SALT)
    assert store.flush()
    root.rename(tmp_path / "unmounted")
    (root / "kvtier-1" if leaves_a_folder else root).mkdir(parents=True)
    with pytest.raises(RuntimeError, match="removed, replaced or unmounted"):
        store.purge(SALT)
    store.insert(other := sequence(512, 1), *kv(other))
    assert not store.flush(2)
    assert any(name.startswith("faults:remote") for name in store.counts())
    assert len(list(root.rglob("*"))) == leaves_a_folder
    shutil.rmtree(root)
    (tmp_path / "unmounted").rename(root)
    store.purge(SALT)
    store.close()
    assert (in_folder.served(TOKENS, SALT), in_folder.served(other)) == (0, 512)


def test_a_folder_is_private_and_synced(in_folder, monkeypatch):
    root = bucket_module.local_folder(in_folder.url)
    (root / "kvtier-1").mkdir(0o755)
    synced, fsync = [], os.fsync

    def noting(descriptor):
        synced.append(os.readlink(f"/proc/self/fd/{descriptor}").partition("#")[0])
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    in_folder.fill(TOKENS, salt=SALT)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in root.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}
    objects = [root / path for path in in_folder.objects()]
    assert {*map(str, objects), str(objects[0].parent)} <= set(synced)
    synced.clear()
    assert purge(in_folder).exit_code == 0
    assert str(objects[0].parent) in synced


def test_close_raises_with_the_count_and_the_cause(on_s3, monkeypatch):
    monkeypatch.setattr(api, "_CLOSE_SECONDS", 3)
    with (
        pytest.raises(RuntimeError, match="up to 64 blocks are not in the remote tier, as "),
        on_s3.open() as store,
    ):
        on_s3.gate.fault, on_s3.gate.only = (507, "XMinioStorageFull"), "PUT"
        store.insert(TOKENS, *kv(TOKENS))
    with pytest.raises(ValueError, match="closed"):
        store.lookup(TOKENS)


def test_a_prompt_that_is_too_short_fails_a_flush_and_not_a_close(in_folder):
    with in_folder.open() as store:
        store.insert(TOKENS[:240], *kv(TOKENS[:240]))
        assert not store.flush()
        assert read_back(store, TOKENS[:240]) == 240 and store.flush()
        store.insert(other := sequence(240, 1), *kv(other))
    assert not in_folder.objects()


def test_gc_erases_what_has_expired_with_no_key(place):
    place.fill(TOKENS, model="lasting")
    place.fill(TOKENS, max_age_s=4)
    assert len(place.objects()) == 8
    eventually(lambda: reported("store", "gc", place.url)["expired"], 10)
    assert len(place.objects()) == 4 and place.served(TOKENS, model="lasting") == 1024


_AS_ANOTHER_USER = """
import json, os, sys
from tests.stores import kv, open_store, read_back, sequence
tokens = sequence(1024)
open_store().close()  # The interpreter's files may be closed to that user.
import kvtier.tiering._remote.tier
os.setgid(65534), os.setuid(65534)
with open_store(host_blocks=160, **json.loads(sys.argv[1])) as store:
    store.insert(tokens, *kv(tokens), salt="tenant-42")
    store.flush() if sys.argv[1] != "{}" else None
    while True:
        print(read_back(store, tokens, "tenant-42"), flush=True)
        if not sys.stdin.readline():
            break
"""


@pytest.mark.skipif(os.geteuid(), reason="only root can become another user")
@pytest.mark.parametrize("has_bucket", [True, False])
def test_another_users_engine_obeys_through_the_bucket_or_is_named(open_folder, has_bucket):
    os.chown(open_folder, 65534, 65534)
    settings = {"remote_url": open_folder.as_uri(), "remote_size": "64MiB"} | KEYLESS
    command = [sys.executable, "-c", _AS_ANOTHER_USER, json.dumps(settings if has_bucket else {})]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as engine:
        assert engine.stdout.readline() == "1024\n"
        drained = kvtier("drain")
        assert (
            drained.exit_code == 1 and f"engine {engine.pid}: it runs as the user" in drained.stderr
        )
        url = itertools.repeat(settings["remote_url"], has_bucket)
        result = kvtier("purge", "--salt", SALT, *url, "--yes")
        assert result.exit_code == (0 if has_bucket else 1), result.output
        assert has_bucket or "it runs as the user 65534" in result.stderr
        print(file=engine.stdin, flush=True)
        assert engine.stdout.readline() == ("0\n" if has_bucket else "1024\n")
    assert {path.stat().st_uid for path in open_folder.rglob("*")} <= {65534}
