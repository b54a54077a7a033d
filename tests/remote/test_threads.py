"""A store's threads start when there is work for them, and end when there is none."""

import threading
from concurrent.futures import ThreadPoolExecutor

from kvtier.tiering._remote import source
from kvtier.tiering._runtime import threads
from tests.stores import eventually, kv, open_store, read_back, sequence

MOST_WHEN_IDLE = 29


def test_an_idle_store_with_a_disk_and_a_bucket_has_few_threads(in_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(threads, "IDLE_SECONDS", 2.0)
    monkeypatch.setattr(source, "LOOKUP_SECONDS", 30)
    stored = [sequence(1024, seed) for seed in range(8)]
    in_folder.fill(*stored)
    others = set(threading.enumerate())

    def count():
        return len(set(threading.enumerate()) - others)

    def work(seed):
        assert read_back(store, stored[seed]) == 1024
        tokens = sequence(4096, 100 + seed)
        store.insert(tokens, *kv(tokens))
        return count()

    with open_store(tmp_path / "disk", "m", 4096, 4096, **in_folder.settings()) as store:
        assert count() <= MOST_WHEN_IDLE
        with ThreadPoolExecutor(len(stored)) as callers:
            peak = max(callers.map(work, range(len(stored))))
        assert store.flush()
        assert peak > MOST_WHEN_IDLE, "the burst was too small to show anything"
        eventually(lambda: count() <= MOST_WHEN_IDLE, 20)
