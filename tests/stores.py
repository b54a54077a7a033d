"""Small `TieredStore`s, with KV that can be told from its tokens."""

import contextlib
import os
import time
from pathlib import Path

import numpy as np

from kvtier.tiering import TieredStore

SHAPE = {"layers": 2, "heads": 2, "head_size": 32, "dtype": "float16"}
BLOCK = 8192


def open_store(path=None, model="m", host_blocks=64, disk_blocks=400, **settings):
    if path is not None:
        settings |= {"disk_path": path, "disk_size": disk_blocks * BLOCK}
    settings = {"host_size": host_blocks * BLOCK, "flush": "thread", "policy": "lru"} | settings
    return TieredStore(model, **SHAPE, **settings)


def sequence(length, seed=0):
    """With one seed, a shorter sequence is a prefix of a longer one."""
    return [(seed * 7919 + i * i * 31 + i * (seed + 1)) % 50_000 for i in range(length)]


def kv(tokens):
    """Each token's KV depends on every token before it."""
    state = np.cumsum(np.array(tokens, np.int64) * np.arange(1, len(tokens) + 1)) % 65_521
    cells = np.arange(2 * 2 * 64).reshape(2, 2, 1, 2, 32)
    return ((state[:, None, None] * (cells + 1) + cells) % 2039).astype("float16")


def empty(length):
    return np.zeros((2, 2, length, 2, 32), "float16")


def read_back(store, tokens, salt=None):
    """How many tokens the store gives, once their bytes have been checked."""
    buffers = empty(len(tokens))
    count = store.read(tokens, *buffers, salt=salt)
    assert np.array_equal(buffers[:, :, :count], kv(tokens)[:, :, :count])
    return count


def _all_under(root):
    """`rglob` would raise if a running store removed a folder meanwhile."""
    for folder, folders, files in os.walk(root):
        yield from (Path(folder, name) for name in (*folders, *files))


def traces(root, tokens, salt):
    """The files under `root` that have the salt, or the tokens or the KV of any of these blocks."""
    ends = range(16, len(tokens) + 1, 16)
    needles = [salt.encode(), *(np.array(tokens[end - 16 : end], "<u4").tobytes() for end in ends)]
    needles += [kv(tokens)[0, 0, end - 8 : end].tobytes() for end in ends]
    files = {}
    for path in filter(Path.is_file, _all_under(root)):
        with contextlib.suppress(FileNotFoundError):  # A running engine renames its notes.
            files[path] = path.read_bytes()
    return sorted(path.name for path, raw in files.items() if any(n in raw for n in needles))


def shards_in(root):
    return sorted(path.name for path in Path(root).glob("kvtier-*-shard*"))


def du(root):
    total = 0
    for path in (Path(root), *_all_under(root)):
        with contextlib.suppress(FileNotFoundError):
            total += path.lstat().st_blocks * 512
    return total


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return result
