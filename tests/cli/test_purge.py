"""`kvtier purge` and `kvtier drain`, on stores that run in this process."""

import errno
import os
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvtier.events import Removed
from kvtier.tiering._disk.files import DiskStore
from kvtier.tiering._runtime import control, rpc
from kvtier.tiering._scheduler import write_behind
from tests.engines import free_port
from tests.offline import Follower
from tests.operations.support import Writer, contents, kvtier, reported
from tests.stores import eventually, kv, open_store, read_back, sequence, traces

SALT, THEIRS, OTHERS = "crème $(brûlée)", sequence(96, 1), sequence(96, 2)


def fill(store):
    store.insert(THEIRS, *kv(THEIRS), salt=SALT)
    store.insert(OTHERS, *kv(OTHERS), salt="another")
    assert store.flush()
    return store


def held(store):
    return read_back(store, THEIRS, SALT), read_back(store, OTHERS, "another")


def test_running_engines_and_idle_shards_of_any_model_are_purged(tmp_path):
    near, far, events = (
        tmp_path / "near",
        tmp_path / "far" / "below",
        f"tcp://127.0.0.1:{free_port()}",
    )
    for root in (near, far):
        fill(open_store(root, model="yesterday's")).close()
    with open_store(near, events_endpoint=events, allow_unencrypted=["events"]) as store:
        fill(store)
        follower = Follower(events)
        assert follower.predict([*THEIRS, 0], salt=SALT) == {"host": 96}
        assert traces(near, THEIRS, SALT) == ["chain", "chain", "data", "data"]
        result = kvtier("purge", "--salt", SALT, far.parent, "--yes")
        assert result.exit_code == 0 and SALT not in result.output
        assert not traces(tmp_path, THEIRS, SALT) and held(store) == (0, 96)
        assert follower.predict([*THEIRS, 0], salt=SALT) == {}
        assert sum(len(e.block_hashes) for e in follower.heard if isinstance(e, Removed)) == 6
        follower.subscriber.close()
    for root, model in ((near, "m"), (near, "yesterday's"), (far, "yesterday's")):
        with open_store(root, model=model) as store:
            assert held(store) == (0, 96)


def test_an_engines_own_folder_is_not_searched_for_other_stores(tmp_path):
    fill(open_store(tmp_path / "below")).close()
    with fill(open_store(tmp_path)) as store:
        assert kvtier("purge", "--salt", SALT, "--yes").exit_code == 0
        assert held(store) == (0, 96) and traces(tmp_path / "below", THEIRS, SALT)


def test_a_shard_that_cannot_be_read_is_named_and_does_not_stop_the_others(tmp_path, monkeypatch):
    fill(open_store(tmp_path, model="closed")).close()
    (closed,) = tmp_path.glob("kvtier-*-shard*")
    fill(open_store(tmp_path, model="open")).close()
    (readable,) = set(tmp_path.glob("kvtier-*-shard*")) - {closed}
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, *how: path != closed and access(path, *how))
    with open_store(tmp_path):
        result = kvtier("purge", "--salt", SALT, "--yes")
    assert result.exit_code == 1 and f"{closed}: this user cannot read it" in result.output
    assert not traces(readable, THEIRS, SALT)


def test_a_late_sync_fails_a_flush_but_not_the_disk(tmp_path, monkeypatch):
    may_sync, sync = threading.Event(), DiskStore.sync
    with fill(open_store(tmp_path)) as store:
        monkeypatch.setattr(write_behind, "_LEAST_SYNC_SECONDS", 0)
        monkeypatch.setattr(DiskStore, "sync", lambda files: (may_sync.wait(60), sync(files)))
        assert not store.flush(0.1)
        may_sync.set()
        assert store.flush() and not [name for name in store.counts() if "faults" in name]


@pytest.mark.parametrize("text", ["{}", "{}\n", "\ufeff{}\r\n"])
def test_the_salt_can_come_from_standard_input(tmp_path, text):
    fill(open_store(tmp_path)).close()
    assert not kvtier("purge", "--salt", "-", tmp_path, "-y", input=text.format(SALT)).exit_code
    assert not traces(tmp_path, THEIRS, SALT) and traces(tmp_path, OTHERS, "another")


@pytest.mark.parametrize(
    ("words", "typed", "message"),
    [
        (["--salt", SALT], "n\n", "Aborted"),
        (["--salt", "", "-y"], None, "not empty"),
        (["--salt", "-"], SALT, "add --yes"),
        (["--salt", "-", "-y"], f"{SALT}\nanother\n", "one line"),
        (["--salt", "-", "-y"], SALT.encode("utf-16"), "not UTF-8"),
        (["--salt", "-", "-y"], "x" * 100_000, "give one salt"),
        (["--salt", SALT, "-y", "absent"], None, "absent"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_refused_erases_nothing(tmp_path, words, typed, message):
    fill(open_store(tmp_path)).close()
    before = contents(tmp_path)
    result = kvtier("purge", tmp_path, *words, input=typed)
    assert result.exit_code and message in result.stderr and contents(tmp_path) == before


def test_it_names_a_shard_whose_engine_it_cannot_reach(tmp_path):
    fill(open_store(tmp_path)).close()
    writer = Writer(tmp_path)
    result = kvtier("purge", "--salt", SALT, tmp_path, "-y")
    writer.close()
    assert (
        result.exit_code == 1 and f"{writer.fingerprint}-shard0: the engine that" in result.stderr
    )
    assert not traces(tmp_path, THEIRS, SALT)


def test_a_block_that_is_held_is_purged_once_it_is_let_go(tmp_path):
    with fill(open_store(tmp_path)) as store:
        with store.hold(THEIRS, salt=SALT), pytest.raises(RuntimeError, match="not complete"):
            store.purge(SALT, timeout=0.2)
        with pytest.raises(LookupError):  # The first purge has counted all that there was.
            store.purge(SALT)
        assert not traces(tmp_path, THEIRS, SALT) and held(store) == (0, 96)


def test_a_block_that_is_held_holds_up_no_other_erasure(tmp_path):
    with fill(open_store(tmp_path, max_age_s=1)) as store, store.hold(THEIRS, salt=SALT):
        time.sleep(1.2)
        store.insert(later := sequence(96, 3), *kv(later), salt="later")
        eventually(lambda: not store.lookup(later, salt="later"), 10)
        eventually(lambda: not traces(tmp_path, later, "later"), 10)
        with pytest.raises(LookupError):  # It has expired too.
            store.purge("another", timeout=10)


def test_a_purge_does_not_count_on_another_that_is_nearly_over(tmp_path, monkeypatch):
    syncing, sync = threading.Event(), DiskStore.sync
    with fill(open_store(tmp_path)) as store, ThreadPoolExecutor(1) as other:
        monkeypatch.setattr(DiskStore, "sync", lambda s: (syncing.set(), time.sleep(0.5), sync(s)))
        other.submit(store.purge, "another")
        assert syncing.wait(30)
        store.purge(SALT)
        assert not traces(tmp_path, THEIRS, SALT)


def test_a_read_only_store_does_not_claim_to_have_erased_the_files(tmp_path):
    fill(open_store(tmp_path)).close()
    with open_store(tmp_path, disk_mode="read-only") as store:
        with pytest.raises(RuntimeError, match="read-only"):
            store.purge(SALT, timeout=0.5)
        assert not kvtier("purge", "--salt", SALT, "-y").exit_code
        assert not traces(tmp_path, THEIRS, SALT) and held(store) == (0, 96)


def test_half_a_slot_at_the_end_of_a_file_is_erased_too(tmp_path):
    with open_store(tmp_path) as store:
        store.insert(THEIRS, *kv(THEIRS), salt=SALT)
    (data,) = tmp_path.glob("*/data")
    os.truncate(data, data.read_bytes().index(kv(THEIRS)[0, 0, :16].tobytes()) + 4096)
    with open_store(tmp_path) as store, pytest.raises(LookupError):  # No block of it is whole.
        store.purge(SALT)
    assert not traces(tmp_path, THEIRS, SALT)


def test_a_purge_that_is_not_given_all_drives_fails_and_the_next_engine_finishes_it(tmp_path):
    first, _ = drives = [tmp_path / "first", tmp_path / "second"]
    fill(open_store(drives)).close()
    open_store(unrelated := tmp_path / "unrelated").close()
    refused = kvtier("purge", "--salt", SALT, first, unrelated, "-y")
    assert refused.exit_code == 1 and "it spans 2 folders" in refused.output
    with open_store(drives) as store:
        assert held(store) == (0, 96)


@pytest.mark.parametrize("keeps_first_block", [True, False])
def test_a_shard_that_lost_a_drive_is_purged_once_all_drives_are_given(tmp_path, keeps_first_block):
    first, second = drives = [tmp_path / "first", tmp_path / "second"]
    with open_store(drives) as store:
        if not keeps_first_block:  # Blocks take the drives in turn.
            store.insert(OTHERS[:16], *kv(OTHERS[:16]), salt="another")
            assert store.flush()
        store.insert(THEIRS, *kv(THEIRS), salt=SALT)
    shutil.rmtree(*second.glob("kvtier-*-shard*"))
    open_store(drives, model="today's").close()
    assert traces(first, THEIRS, SALT) == ["chain", "data"]
    # Only a chain's first block has the salt. The others go without it, but count for no tenant.
    status = 0 if keeps_first_block else 3
    assert kvtier("purge", "--salt", SALT, first, second, "-y").exit_code == status
    assert not traces(tmp_path, THEIRS, SALT)


@pytest.mark.parametrize(
    ("salt", "hint"), [(f"{SALT} ", "space"), (f'"{SALT}"', "quotation marks"), ("other", "found")]
)
def test_a_salt_that_matches_nothing_has_a_status_of_its_own(tmp_path, salt, hint):
    with fill(open_store(tmp_path)) as store:
        result = kvtier("purge", "--salt", salt, "--yes")
        assert result.exit_code == 3 and hint in result.stderr and salt not in result.output
        with pytest.raises(LookupError, match=hint):
            store.purge(salt)
        assert held(store) == (96, 96)


def test_each_of_several_salts_is_erased(tmp_path):
    fill(open_store(tmp_path)).close()
    result = kvtier(
        "purge", "--salt", SALT, "--salt", "nobody", "--salt", "another", tmp_path, "-y"
    )
    assert result.exit_code == 3 and "salt 2: nothing of that salt" in result.stderr
    assert not traces(tmp_path, THEIRS, SALT) and not traces(tmp_path, OTHERS, "another")


def test_a_folder_with_no_data_is_an_error(tmp_path):
    result = kvtier("purge", "--salt", SALT, tmp_path, "--yes")
    assert result.exit_code == 2 and "has no kvtier data" in result.stderr
    assert not contents(tmp_path)


def test_a_dry_run_counts_what_the_purge_then_erases(tmp_path):
    def amounts(*options):
        (report,) = reported("purge", "--salt", SALT, tmp_path, *options)["salts"]
        assert report["status"] == 0
        return sorted(place["amount"] for place in report["places"] if place["amount"])

    fill(open_store(tmp_path, model="yesterday's")).close()
    with fill(open_store(tmp_path)) as store:
        assert amounts("--dry-run") == [6, 6, 6]
        assert held(store) == (96, 96) and not list(tmp_path.glob("*/purges"))
        assert amounts("--yes") == [6, 6, 6]
    assert kvtier("purge", "--salt", SALT, tmp_path, "--dry-run").exit_code == 3


def test_a_purge_in_python_reaches_the_other_stores_on_the_folder(tmp_path):
    fill(open_store(tmp_path, model="yesterday's")).close()
    with open_store(tmp_path) as caller, fill(open_store(tmp_path)) as beside:
        assert sorted(caller.purge(SALT).values()) == [6, 6, 6]
        assert not traces(tmp_path, THEIRS, SALT) and held(beside) == (0, 96)
        fill(beside)  # It is in the same second.
    with open_store(tmp_path) as store:
        assert held(store) == (96, 96)


def test_salts_whose_hashes_begin_alike_are_told_apart(tmp_path):
    salts = "tenant-39588", "tenant-67738"
    for model in ("idle", "m"):
        store = open_store(tmp_path, model=model)
        for salt in salts:
            store.insert(THEIRS, *kv(THEIRS), salt=salt)
        assert store.flush()
        if model == "idle":
            store.close()
    with store:
        store.purge(salts[0])
        assert [read_back(store, THEIRS, salt) for salt in salts] == [0, 96]
    with open_store(tmp_path, model="idle") as store:
        assert [read_back(store, THEIRS, salt) for salt in salts] == [0, 96]


def test_a_shard_whose_stat_fails_is_not_passed_over(tmp_path, monkeypatch):
    fill(open_store(tmp_path)).close()
    lstat = os.lstat

    def failing(path, **options):
        if str(path).endswith(".json"):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return lstat(path, **options)

    monkeypatch.setattr(os, "lstat", failing)
    result = kvtier("purge", "--salt", SALT, tmp_path, "--yes")
    assert result.exit_code == 1 and "Stale file handle" in result.stderr


def test_drain_fails_if_it_finds_no_engine():
    result = kvtier("drain")
    assert result.exit_code == 1 and "no engine is running here" in result.stderr


def test_close_raises_for_a_write_limit_but_not_for_a_full_tier(tmp_path):
    tokens = sequence(640)
    with (
        pytest.raises(RuntimeError, match=r"\d+ blocks are not written, as disk_write_limit"),
        open_store(tmp_path / "limited", disk_write_limit="1MiB") as store,
    ):
        store.insert(tokens, *kv(tokens))
    with open_store(tmp_path / "small", disk_blocks=40) as store:
        for seed in range(4):
            store.insert(tokens := sequence(640, seed), *kv(tokens))


def test_close_does_not_replace_the_callers_own_error(tmp_path):
    tokens = sequence(640)
    with pytest.raises(KeyError), open_store(tmp_path, disk_write_limit="1MiB") as store:
        store.insert(tokens, *kv(tokens))
        raise KeyError


def test_drain_waits_for_the_disk(tmp_path, monkeypatch):
    go, write = threading.Event(), DiskStore.write
    monkeypatch.setattr(DiskStore, "write", lambda *args: (go.wait(), write(*args)))
    with open_store(tmp_path) as store:
        store.insert(THEIRS, *kv(THEIRS))
        late = kvtier("drain", "--timeout", 0.2)
        threading.Timer(0.2, go.set).start()
        assert late.exit_code == 1 and "6 blocks are not written" in late.stderr
        assert "all is written" in kvtier("drain").stdout
        assert store.counts()["flushed_blocks:thread"] == 6


@pytest.mark.skipif(os.geteuid(), reason="only root can become another user")
def test_only_the_engines_own_user_is_heard():
    def is_heard(name, user):
        if not (child := os.fork()):
            try:
                os.setuid(user)
                connection = rpc.dial(rpc.Address(name, None, control._TOKEN))
                time.sleep(0.5)
                connection.recv(1, socket.MSG_DONTWAIT)
            except BlockingIOError:  # It has not hung up.
                os._exit(0)
            finally:
                os._exit(1)
        return not os.waitpid(child, 0)[1]

    before = control.listed_engines()
    with open_store():
        (name,) = control.listed_engines() - before
        assert (is_heard(name, 0), is_heard(name, 65534)) == (True, False)
