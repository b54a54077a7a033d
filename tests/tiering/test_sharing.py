"""Real processes on one folder, which are killed while they share, adopt, shrink and purge."""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import pytest

from kvtier.tiering._disk import neighbours, reclaim, side_files, space
from kvtier.tiering._disk.turns import turn_at
from tests.operations.support import kvtier, reported
from tests.stores import BLOCK, du, eventually, kv, open_store, read_back, sequence, traces

SIZES = 150, 150, 50  # In blocks.


def hurry():
    reclaim.GRACE_SECONDS = 0.05
    neighbours.SURVEY_SECONDS = space.SURVEY_SECONDS = side_files._SAVE_SECONDS = 0.01


def salt_of(seed):
    return f"tenant {seed // 4}." if seed // 4 % 2 else None


def serve_until_killed(root, first, others, disk_blocks):
    """It writes its own sequences, reads the other process's, and purges each salt that it ends."""
    with open_store(root, host_blocks=32, disk_blocks=disk_blocks) as store:
        for seed in range(first, first + 1000):
            store.insert(tokens := sequence(96, seed), *kv(tokens), salt=salt_of(seed))
            store.flush()
            for other in range(others, others + seed - first)[-6:]:
                # It would keep a copy of what it reads, out of the reach of the other's purge.
                if not salt_of(other) and read_back(store, sequence(96, other)):
                    os.write(1, b"shared %d\n" % other)
            if salt_of(seed) and seed % 4 == 3:
                store.purge(salt_of(seed))
                os.write(1, b"purged %d\n" % seed)
            assert not [name for name in store.counts() if name.startswith("faults")]


def in_child(work, *args, output=1):
    if child := os.fork():
        return child
    try:
        os.dup2(output, 1)
        work(*args)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def check_after_kills(root, firsts, purged):
    for seed in (last - back for last in purged for back in range(4)):
        assert not (found := traces(root, sequence(96, seed), salt_of(seed))), found
    assert reported("store", "verify", root)["ok"]
    with open_store(root, disk_blocks=min(SIZES)) as store:
        for seed in (first + n for first in firsts for n in range(40)):
            assert not read_back(store, sequence(96, seed), salt_of(seed)) * (seed | 3 in purged)
        if len(purged) % 2:
            board = Path(root, "kvtier-board")  # It comes on top of the budget.
            eventually(lambda: du(root) - du(board) <= min(SIZES) * BLOCK + 4096, 20)
            assert du(board) <= (32 << 10) + 512 * len(list(board.glob("purges/*")))
        assert not [name for name in store.counts() if name.startswith("faults")]


def kill_many_times(root, kills):
    """It runs in a process with no other threads, so that it can fork."""
    rng, seen = random.Random(0), Counter()
    hurry()
    for round in range(kills):
        firsts = 2000 * round, 2000 * round + 1000
        with tempfile.TemporaryFile("a+") as said:
            children = [
                in_child(serve_until_killed, root, *pair, rng.choice(SIZES), output=said.fileno())
                for pair in (firsts, firsts[::-1])
            ]
            for child in children:
                time.sleep(rng.uniform(0.05, 0.7))
                os.kill(child, signal.SIGKILL)
            assert [os.waitpid(child, 0)[1] for child in children] == [signal.SIGKILL] * 2
            said.seek(0)
            lines = [line.split() for line in said]
        seen.update(kind for kind, _ in lines)
        purged = [int(seed) for kind, seed in lines if kind == "purged"]
        assert not os.waitpid(in_child(check_after_kills, root, firsts, purged), 0)[1]
    assert seen["shared"] and seen["purged"], seen
    print(seen)


@pytest.mark.parametrize("kills", [12, pytest.param(200, marks=pytest.mark.soak)])
def test_no_kill_gives_a_wrong_byte_or_brings_back_what_was_purged(tmp_path, kills):
    script = f"from {__name__} import *; kill_many_times({str(tmp_path)!r}, {kills})"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_process_that_keeps_its_turn_does_not_stop_a_shard_from_growing(tmp_path, monkeypatch):
    monkeypatch.setattr(reclaim, "BRIEF_SECONDS", 0.01)
    open_store(tmp_path, model="another").close()
    with open_store(tmp_path) as store, turn_at(tmp_path, 60):
        store.insert(tokens := sequence(200 * 16), *kv(tokens))
        assert store.flush(30) and store.counts()["flushed_blocks:thread"] == 200


def write_as(user, root, seed):
    os.setgid(4242)
    os.setuid(user)
    warning = (
        "has shards of user 4001"
        in kvtier("check", {"disk_path": root, "disk_size": "9MiB", "host_size": "1MiB"}).stdout
    )
    with open_store(root) as store:
        store.insert(tokens := sequence(96, seed), *kv(tokens))
    with open_store(root) as store:
        assert read_back(store, tokens) == store.counts()["hit_tokens:disk"] == 96
        assert not [name for name in store.counts() if name.startswith("faults")]
    assert warning == (user != 4001)


def change_users():
    with tempfile.TemporaryDirectory() as root:
        with open_store(root) as store:  # All is imported while this user can still read it.
            store.insert(tokens := sequence(96), *kv(tokens))
        kvtier("check", {"disk_path": root, "disk_size": "9MiB", "host_size": "1MiB"})
        kvtier("store", "remove", root, "--all", "--yes")
        os.chown(root, 0, 4242)
        Path(root).chmod(0o2775)
        for user in (4001, 4002):
            assert not os.waitpid(in_child(write_as, user, root, user), 0)[1]


@pytest.mark.skipif(os.geteuid(), reason="only root can become another user")
def test_a_new_user_on_a_group_writable_volume_gets_a_shard_and_a_warning():
    subprocess.run([sys.executable, "-c", f"from {__name__} import *; change_users()"], check=True)
