import asyncio
import contextlib
import gc
import os
import socket
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from kvtier.events import PrefixIndex, Subscriber
from kvtier.tiering import SetupError, TieredStore
from tests.inside import Inside
from tests.stores import (
    BLOCK,
    SHAPE,
    du,
    empty,
    eventually,
    kv,
    open_store,
    read_back,
    sequence,
    shards_in,
)


def test_a_prefix_comes_back_from_host_memory():
    with open_store() as store:
        tokens = sequence(100)
        store.insert(tokens, *kv(tokens))
        assert store.lookup([*tokens[:40], 7, 7, 7, 7, 7, 7, 7, 7, 7]) == 32
        assert store.lookup(sequence(100, seed=1)) == store.lookup([]) == 0
        assert read_back(store, tokens) == 96
        assert store.counts()["hit_tokens:cpu"] == 96


def test_a_sequence_longer_than_the_host_tier_comes_back_from_disk(tmp_path):
    tokens = sequence(100 * 16)
    with open_store(tmp_path, host_blocks=16) as store:
        store.insert(tokens, *kv(tokens))
        assert store.flush()
        assert read_back(store, tokens) == 1600
    with open_store(tmp_path, host_blocks=16) as store:
        assert read_back(store, tokens) == 1600
        assert store.counts()["hit_tokens:disk"] == 1600
        assert read_back(store, tokens[:64]) == 64
        assert store.counts()["hit_tokens:cpu"] == 64


def test_a_sequence_is_stored_as_it_grows():
    tokens = sequence(90)
    k, v = kv(tokens)
    with open_store() as store:
        with store.appender() as growing:
            for start, end in [(0, 5), (5, 6), (6, 37), (37, 37), (37, 48)]:
                growing.append(tokens[start:end], k[:, start:end], v[:, start:end])
                assert store.lookup(tokens) == end // 16 * 16
        with store.appender(tokens[:48]) as resumed:
            resumed.append(tokens[48:], k[:, 48:], v[:, 48:])
        assert read_back(store, tokens) == 80
        with pytest.raises(ValueError, match="has ended"):
            growing.append(tokens[:1], k[:, :1], v[:, :1])


def test_resuming_a_sequence_loses_nothing(tmp_path):
    tokens = sequence(80)
    k, v = kv(tokens)
    with open_store(tmp_path) as store:
        store.insert(tokens[:64], k[:, :64], v[:, :64])
        assert store.flush()
        with store.appender(tokens[:64]) as resumed:
            resumed.append(tokens[64:], k[:, 64:], v[:, 64:])
        assert store.flush() and "dropped_blocks:untracked" not in store.counts()


def test_what_is_held_is_not_evicted_and_a_chain_loses_its_tail_first():
    first = sequence(8 * 16)
    with open_store(host_blocks=16) as store:
        store.insert(first, *kv(first))
        with store.hold(first) as held:
            for seed in range(1, 5):
                store.insert(other := sequence(12 * 16, seed), *kv(other))
            assert held.read(*(buffers := empty(held.tokens))) == 128
            assert np.array_equal(buffers, kv(first))
        store.insert(other := sequence(11 * 16, 9), *kv(other))
        assert read_back(store, first) == 5 * 16


def test_a_priority_outlasts_newer_blocks_until_its_time_is_up():
    kept = sequence(8 * 16)
    with open_store(host_blocks=16) as store:
        store.insert(kept, *kv(kept), priority=90, ttl_s=2)
        seeds = iter(range(1, 10_000))

        def survives():
            store.insert(other := sequence(16 * 16, next(seeds)), *kv(other))
            return store.lookup(kept)

        assert survives() == 128
        eventually(lambda: not survives())


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float32"])
def test_torch_tensors_and_k_alone(dtype):
    import torch

    with TieredStore("m", **SHAPE | {"dtype": dtype}, values=False, host_size="1MiB") as store:
        k = torch.randn(2, 2, 32, 32).to(getattr(torch, dtype)).transpose(1, 2)
        store.insert(torch.arange(32), k)
        out = torch.zeros(2, 40, 2, 32, dtype=k.dtype)
        assert store.read(range(40), out) == 32
        assert torch.equal(out[:, :32].float(), k.float())


@pytest.mark.parametrize("has_fault", [False, True])
def test_closing_raises_for_an_overload_only_after_a_fault(tmp_path, has_fault):
    store = open_store(tmp_path, host_blocks=32)
    inside = Inside(store._session.manager)
    with inside.paused():
        inside.stats.dropped("not_flushed", 3, inside.writer.backlog._too_late)
        if has_fault:
            inside.stats.fault("disk_error", "it has failed")
    lost = pytest.raises(RuntimeError, match="3 blocks left memory")
    with lost if has_fault else contextlib.nullcontext():
        store.close()


def test_async_forms_and_threads(tmp_path):
    with open_store(tmp_path, host_blocks=32) as store:

        def use(seed):
            store.insert(tokens := sequence(160, seed), *kv(tokens))
            return read_back(store, tokens)

        with ThreadPoolExecutor(4) as pool:
            assert sum(pool.map(use, range(24))) > 0
        store.insert(tokens := sequence(160, 99), *kv(tokens))

        async def main():
            buffers = empty(await store.alookup(tokens))
            return await store.aread(tokens, *buffers), buffers

        count, buffers = asyncio.run(main())
        assert count == 160 and np.array_equal(buffers, kv(tokens))


K, V = kv(sequence(16))


@pytest.mark.parametrize(
    ("tokens", "arrays", "message"),
    [
        (range(16), (K[:1], V), r"k has shape \(1, 16, 2, 32\).*\(2, 16, 2, 32\)"),
        (range(17), (K, V), "k has shape"),
        (range(16), (K, V.astype("float32")), "v has dtype float32, but the store's is float16"),
        (range(16), (K.astype(">f2"), V), "k has dtype"),
        (range(16), (K,), "holds K and V"),
        (range(16), (K.tolist(), V), "k is a list"),
        ([-1] * 16, (K, V), "tokens must be"),
        ([0.5] * 16, (K, V), "tokens must be"),
        ("sixteen letters!", (K, V), "tokens must be"),
    ],
)
def test_wrong_input_is_a_clear_error(tokens, arrays, message):
    with open_store() as store:
        with pytest.raises((ValueError, TypeError), match=message):
            store.insert(tokens, *arrays)
        assert store.lookup(range(16)) == 0
    with pytest.raises(ValueError, match="closed"):
        store.lookup([1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"host_sise": "1GiB"}, "did you mean host_size"),
        ({"host_size": "900TiB"}, "host_size needs .* is free"),
        ({"host_size": "9000B"}, "cannot hold 2 blocks"),
        ({"disk_path": "/dev/null/kv", "disk_size": "1GiB"}, "is a file"),
        ({"disk_path": "/tmp", "disk_size": "900TiB"}, "has room for"),
        ({"disk_path": "/tmp", "disk_size": "20KiB"}, "cannot hold 2 blocks"),
        ({"events_endpoint": "tcp://127.0.0.1:port"}, "events_endpoint"),
    ],
)
def test_bad_settings_stop_the_start(settings, message):
    with pytest.raises(SetupError, match=message):
        TieredStore("m", **SHAPE, **{"host_size": "1MiB", "flush": "thread"} | settings)


def test_a_busy_port_stops_the_start():
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(SetupError, match="in use"):
        open_store(
            events_endpoint=f"tcp://127.0.0.1:{busy.getsockname()[1]}", allow_unencrypted=["events"]
        )


def test_a_reopened_store_announces_its_disk(tmp_path):
    tokens, endpoint = sequence(600 * 16), f"ipc://@kvtier-test-{os.getpid()}"
    with open_store(tmp_path, disk_blocks=1000) as store:
        store.insert(tokens, *kv(tokens))
    index = PrefixIndex()
    with (
        open_store(tmp_path, disk_blocks=1000, events_endpoint=endpoint),
        Subscriber(endpoint) as s,
    ):

        def announced():
            for message in s.get_events(0.1):
                index.apply(message)
            return [match.disk for match in index.match([*tokens, 0]).values()] == [len(tokens)]

        eventually(announced)


def test_the_disk_never_holds_more_than_its_size(tmp_path):
    """Five times its size is written, over restarts and a change of model."""
    size, peak = 100 * BLOCK, 0
    for model, seeds in [("a", range(15)), ("a", range(15, 25)), ("b", range(25, 55))]:
        with open_store(tmp_path, model=model, disk_blocks=100) as store:
            for seed in seeds:
                store.insert(tokens := sequence(160, seed), *kv(tokens))
                peak = max(peak, du(tmp_path))
                assert store.flush()
                peak = max(peak, du(tmp_path))
            assert read_back(store, tokens) == 160
    assert 0.75 * size < peak <= size


def test_another_models_data_goes_only_as_room_is_needed(tmp_path):
    tokens = sequence(320)
    for model in ("a", "b"):
        with open_store(tmp_path, model=model) as store:
            assert store.lookup(tokens) == 0
            store.insert(tokens, *kv(tokens))
    with open_store(tmp_path, model="a") as store:
        assert read_back(store, tokens) == 320


def test_a_live_store_of_another_model_is_left_alone(tmp_path):
    tokens = sequence(70 * 16)
    with open_store(tmp_path, model="a", host_blocks=16, disk_blocks=100) as live:
        live.insert(tokens, *kv(tokens))
        with open_store(tmp_path, model="b", disk_blocks=100) as other:
            other.insert(tokens, *kv(tokens))
        assert read_back(live, tokens) == len(tokens)


def test_writers_get_a_shard_each_and_readers_see_them_all(tmp_path):
    drives = [tmp_path / "one", tmp_path / "två ä"]
    prompts = [sequence(160, seed) for seed in (0, 1)]
    with open_store(drives) as first, open_store(drives) as second:
        for store, tokens in zip((first, second), prompts, strict=True):
            store.insert(tokens, *kv(tokens))
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    with (
        open_store(drives, disk_mode="read-only") as one,
        open_store(drives, disk_mode="read-only") as two,
    ):
        assert [read_back(s, tokens) for s in (one, two) for tokens in prompts] == [160] * 4
        one.insert(tokens := sequence(160, 2), *kv(tokens))
    assert before == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in before}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_files_that_kvtier_did_not_make_are_never_touched(tmp_path):
    with open_store(tmp_path / "probe") as store:
        (name,) = shards_in(tmp_path / "probe")
    root = tmp_path / "kv"
    alien = name.replace(name.split("-")[1], "0" * 24)
    theirs = [root / "notes.txt", root / name / "data", root / alien / "data"]
    for path in theirs:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"mine" * 50_000)
    for model in ("m", "other"):
        with open_store(root, model=model, disk_blocks=40) as store:
            for seed in range(10):
                store.insert(tokens := sequence(160, seed), *kv(tokens))
                assert store.flush()
    assert all(path.read_bytes() == b"mine" * 50_000 for path in theirs)


def test_under_a_write_limit_the_best_blocks_go_first(tmp_path):
    usual, precious = sequence(160, 0), sequence(160, 1)
    with (
        pytest.raises(RuntimeError, match="10 blocks are not written, as disk_write_limit"),
        open_store(tmp_path, disk_write_limit=24 * 10 * BLOCK) as store,
    ):
        with Inside(store._session.manager).paused():  # So that the writer sees both at once.
            store.insert(precious, *kv(precious), priority=90)
            store.insert(usual, *kv(usual))
        eventually(lambda: store.counts().get("transfer_bytes:host_to_disk") == 10 * BLOCK)
        assert not store.flush(0.1)
    with open_store(tmp_path) as store:
        assert (read_back(store, precious), read_back(store, usual)) == (160, 0)


def test_a_long_prompt_of_low_priority_takes_nothing_from_a_full_disk(tmp_path):
    with open_store(tmp_path, host_blocks=400, disk_blocks=100) as store:
        kept = [sequence(160, seed) for seed in range(12)]
        for tokens in kept:
            store.insert(tokens, *kv(tokens), priority=90)
        store.flush()
        evictions = Inside(store._session.manager).ledger.disk.evictions
        store.insert(low := sequence(80 * 16, 99), *kv(low), priority=1)
        assert not store.flush()
        assert Inside(store._session.manager).ledger.disk.evictions == evictions
    with open_store(tmp_path, disk_blocks=100) as store:
        assert sum(read_back(store, tokens) for tokens in kept) >= 80 * 16


def test_a_path_that_is_not_utf_8_works(tmp_path):
    folder, tokens = tmp_path / os.fsdecode(b"caf\xe9"), sequence(64)
    with open_store(folder) as store:
        store.insert(tokens, *kv(tokens))
    with open_store(folder) as store:
        assert read_back(store, tokens) == store.counts()["hit_tokens:disk"] == 64


def test_it_needs_neither_torch_nor_ray_nor_vllm(tmp_path):
    script = f"""
import sys
sys.modules.update(torch=None, ray=None, vllm=None)
from tests.inside import Inside
from tests.stores import *
with open_store({str(tmp_path)!r}) as store:
    store.insert(tokens := sequence(32), *kv(tokens))
    assert store.flush() and read_back(store, tokens) == 32
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_closing_frees_the_arena_and_the_threads(tmp_path):
    def held():
        gc.collect()
        maps = Path("/proc/self/maps").read_text().count("kvtier-arena")
        return maps, len(os.listdir("/proc/self/fd")), threading.active_count()

    before = held()
    with open_store(tmp_path) as store:
        store.insert(tokens := sequence(32), *kv(tokens))
        assert held() > before
    eventually(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
