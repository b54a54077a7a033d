"""A real engine's start on a store of a million blocks, against its start on an empty one.

    python -m benchmarks.restart [BLOCKS]

The model is tiny, and the store's data file is sparse, as a start reads only the index and the
chains. Imports are done beforehand, so the start that is compared is as short as it can be.
"""

import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from kvtier.cli._bench.timing import seconds
from kvtier.tiering._disk.folders import folders
from kvtier.tiering._disk.format import ChainEntry, Entry, Format
from kvtier.tiering._keys import make_key
from tests import models
from tests.forked import Forker
from tests.inside import Inside
from tests.offline import Offline, connector

CHAIN = 128
BLOCK = 64


def start(model, root, size):
    """Seconds until the engine serves, and until every block can hit; and how many can."""
    began = time.perf_counter()
    transfer = connector(host_size="8MiB", disk_path=root, disk_size=size, flush="thread")
    engine = Offline(model, transfer, block_size=BLOCK)
    serving = time.perf_counter() - began
    cache = Inside.of(engine.llm)
    waited = seconds(lambda: cache.manager.wait_until_open(600))
    return serving, serving + waited, cache.ledger.disk.slots.used


def fill(root, blocks):
    (folder,) = folders(root)
    notes = folder.marker()
    rng = random.Random(0)
    format = Format.of(folder.fingerprint, 0, notes["slot_bytes"], notes["width"])
    zeros = format.checksum(np.zeros(format.slot_bytes, np.uint8))
    key = b""
    with open(folder.path / "index", "wb") as index, open(folder.path / "chain", "wb") as chain:
        for number in range(blocks):
            parent = key if number % CHAIN else b""
            key = make_key(rng.randbytes(32), 0)
            index.write(format.pack_entry(Entry(key, zeros, number // CHAIN)))
            tokens = rng.randbytes(4 * format.width)
            chain.write(format.pack_link(ChainEntry(0, key, parent, tokens, b"")))
    os.truncate(folder.path / "data", blocks * format.slot_bytes)


def main(blocks):
    from benchmarks.restart import start  # By the name that the forks can import.

    forked = Forker()
    size = blocks * 18_000
    with tempfile.TemporaryDirectory(dir=".") as folder:
        model = models.wide_llama(Path(folder, "model").absolute(), 2, kv_heads=1, head_size=16)
        runs = {Path(folder, name).absolute(): [] for name in ("empty", "full")}
        forked(start, model, full := list(runs)[1], size)
        fill(full, blocks)
        for _ in range(5):
            for root, results in runs.items():
                results.append(forked(start, model, root, size))
        for root, results in runs.items():
            serving, whole, found = map(statistics.median, zip(*results, strict=True))
            print(
                f"{root.name}: serves after {serving:.2f} s, {found:,} blocks after {whole:.2f} s"
            )
    forked.close()


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
