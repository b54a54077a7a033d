"""A folder whose locks fail, stay on one machine, or are kept by a process that has stopped."""

import errno
import fcntl
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from kvtier.tiering._disk import own_shard, shard, turns, views, writers
from kvtier.tiering._disk.folders import FILES, MARKER, folders
from kvtier.tiering._runtime import machine, syscalls
from tests.operations.support import ROOT, kvtier
from tests.stores import eventually, kv, open_store, read_back, sequence, traces

FIRST, SECOND = sequence(960, 1), sequence(960, 2)
SALT = "a tenant's salt"

_TAKE_THE_TURN_AND_STOP = """
import fcntl, os, signal, sys
fcntl.flock(os.open(sys.argv[1], os.O_RDONLY), fcntl.LOCK_EX)
signal.raise_signal(signal.SIGSTOP)
"""
_ON_ANOTHER_MACHINE = """
import fcntl, sys
from kvtier.tiering._runtime import machine
from tests.stores import kv, open_store, sequence
fcntl.flock = lambda *_: None
machine.boot_id = lambda: sys.argv[2]
tokens = sequence(960, int(sys.argv[2]))
print(flush=True), sys.stdin.readline()
with open_store(sys.argv[1]) as store:
    store.insert(tokens, *kv(tokens))
    print(store.flush(), flush=True)
    sys.stdin.readline()
"""


def test_replicas_whose_locks_stay_on_their_machines_each_get_a_shard(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
    command = [sys.executable, "-c", _ON_ANOTHER_MACHINE, tmp_path]
    with (
        subprocess.Popen([*command, "1"], **pipes) as first,
        subprocess.Popen([*command, "2"], **pipes) as second,
    ):
        for replica in (first, second):
            replica.stdout.readline()
        for replica in (first, second):  # They start at the same moment.
            print(file=replica.stdin, flush=True)
        assert [replica.stdout.readline() for replica in (first, second)] == ["True\n"] * 2
        assert len(list(tmp_path.glob("*/data"))) == 2
        assert "in use" in kvtier("store", "list", tmp_path).stdout
    with open_store(tmp_path) as store:
        assert [read_back(store, tokens) for tokens in (FIRST, SECOND)] == [960, 960]
    assert len(list(tmp_path.glob("*/data"))) == 2


def test_only_one_machine_takes_a_free_shard_and_another_only_when_it_is_stale(
    tmp_path, monkeypatch
):
    def take(name):
        monkeypatch.setattr(machine, "boot_id", lambda: name)
        return writers.Writer(tmp_path, name).take()

    assert [take("a"), take("b")] == [True, False]
    (file,) = tmp_path.iterdir()
    os.utime(file, (time.time() - writers.STALE_SECONDS - 1,) * 2)
    assert [take("b"), take("a")] == [True, False]


def test_a_writer_that_has_lost_its_shard_says_so_and_takes_another(tmp_path, monkeypatch):
    monkeypatch.setattr(own_shard, "RENEW_SECONDS", 600)
    with open_store(tmp_path) as store:
        store.insert(FIRST, *kv(FIRST))
        (file,) = tmp_path.glob("*/writer-*")
        file.rename(file.with_name(f"writer-{'0' * 16}-{'1' * 16}"))
        assert not store.flush(1)
        assert store.counts()["faults:disk_error"]
        eventually(store.flush)
        assert len(list(tmp_path.glob("*/data"))) == 2


@pytest.fixture
def stopped_holder(tmp_path, monkeypatch):
    """A call that starts a process, which takes the folder's turn and then stops."""
    for module in (shard, views, turns):
        monkeypatch.setattr(module, "PATIENT_SECONDS", 0.2)
    for module in (turns, views):
        monkeypatch.setattr(module, "BRIEF_SECONDS", 0.2)
    started = []

    def hold():
        started.append(
            holder := subprocess.Popen([sys.executable, "-c", _TAKE_THE_TURN_AND_STOP, tmp_path])
        )
        os.waitpid(holder.pid, os.WUNTRACED)
        return holder

    yield hold
    for holder in started:
        holder.kill()
        holder.wait()


def test_a_stopped_process_does_not_hold_up_a_start_and_is_named(tmp_path, stopped_holder, caplog):
    holder = stopped_holder()
    with open_store(tmp_path) as store:
        assert store.counts()["faults:disk_error"]
        assert re.search(
            rf"the process {holder.pid} \(\S+\), which is stopped, has kept", caplog.text
        )
        holder.send_signal(signal.SIGKILL)
        store.insert(FIRST[:96], *kv(FIRST[:96]))
        assert store.flush()


def test_a_stopped_process_does_not_hold_up_ageing(tmp_path, stopped_holder, caplog):
    with open_store(tmp_path) as running, open_store(tmp_path) as idle:
        idle.insert(SECOND[:96], *kv(SECOND[:96]), salt="in an idle shard")
        assert running.flush()
    with open_store(tmp_path, max_age_s=4) as store:
        holder = stopped_holder()
        store.insert(FIRST[:96], *kv(FIRST[:96]), salt=SALT)
        assert store.flush() and traces(tmp_path, FIRST[:96], SALT)
        eventually(lambda: not traces(tmp_path, FIRST[:96], SALT), 20)
        assert store.counts()["faults:erasure"] and f"the process {holder.pid} " in caplog.text


def test_a_missing_flock_is_named_with_its_path(tmp_path, monkeypatch):
    open_store(tmp_path).close()

    def missing(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(fcntl, "flock", missing)
    for command in (("store", "list"), ("purge", "--yes", "--salt", SALT)):
        result = kvtier(*command, tmp_path)
        assert result.exit_code in (1, 2)
        assert f"flock on {tmp_path} failed: Function not implemented" in result.stderr


def test_an_error_on_a_descriptor_has_the_path_and_keeps_its_class(tmp_path):
    with syscalls.opened(tmp_path) as folder, pytest.raises(IsADirectoryError) as failure:
        syscalls.pread(folder, 1, 0)
    assert f"pread on {tmp_path} failed: Is a directory" in str(failure.value)


def test_the_stores_make_no_call_whose_error_would_lack_its_name():
    named = "|".join(name for name in vars(syscalls) if hasattr(os, name) and name[0] != "_")
    unnamed = re.compile(rf"\b(os|fcntl)\.({named}|flock)\(")
    files = [*(ROOT / "tiering").glob("_disk/*.py"), ROOT / "tiering/_remote/folder_store.py"]
    # `try_calls` names each call in a message of its own.
    sources = {file.name: Path(file).read_text().partition("def try_calls")[0] for file in files}
    assert not {
        name: unnamed.findall(text) for name, text in sources.items() if unnamed.search(text)
    }


@pytest.mark.parametrize(
    "missing",
    [("chain",), ("chain", "index"), FILES, (*FILES, "the marker's text")],
    ids=" and ".join,
)
@pytest.mark.parametrize("by_command", [False, True])
def test_a_shard_that_a_kill_left_half_made_or_half_removed_is_purged(
    tmp_path, missing, by_command
):
    tokens = sequence(96)
    with open_store(tmp_path), open_store(tmp_path) as killed:
        killed.insert(tokens, *kv(tokens), salt="a tenant")
    [folder] = tmp_path.glob("*-shard1-rank0")
    for name in missing:
        if name in FILES:
            (folder / name).unlink()
        else:
            (folder / MARKER).write_bytes(b"")
    with open_store(tmp_path) as store:
        store.insert(tokens, *kv(tokens), salt="a tenant")
        assert store.flush()
        if not by_command:
            store.purge("a tenant")
    if by_command:
        purged = kvtier("purge", "--salt", "a tenant", tmp_path, "--yes")
        assert purged.exit_code == 0, purged.output
    assert traces(tmp_path, tokens, "a tenant") == []


def test_a_kill_while_a_marker_is_rewritten_leaves_a_sound_one(tmp_path, monkeypatch):
    open_store(tmp_path).close()
    [folder] = folders(tmp_path)
    shorter = {"facts": {}}
    monkeypatch.setattr(os, "ftruncate", lambda *_: sys.exit())
    with pytest.raises(SystemExit), ExitStack() as locks:
        folder.claim(locks, shorter, "a")
    assert folder.marker() == shorter
