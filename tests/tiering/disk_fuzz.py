"""Damages a small store as a string of bytes says, and reads it back.

`python -m tests.tiering.disk_fuzz -max_total_time=60` searches for such strings with atheris.
"""

import shutil
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

if __name__ == "__main__":
    import atheris

with atheris.instrument_imports(include=["kvtier"]) if __name__ == "__main__" else nullcontext():
    from kvtier.events import Group
    from kvtier.tiering._disk.budget import DiskBudget
    from kvtier.tiering._disk.files import Write
    from kvtier.tiering._disk.folders import FILES, MARKER, explain_cold_start, folders
    from kvtier.tiering._disk.format import ENTRY_BYTES, ChainEntry, link_bytes
    from kvtier.tiering._disk.links import Links
    from kvtier.tiering._disk.restore import Restorer
    from kvtier.tiering._disk.shard import Shard, ShardPlan
    from kvtier.tiering._keys import make_key
    from kvtier.tiering._ledger.ledger import Ledger
    from kvtier.tiering._ledger.shape import Shape
    from kvtier.tiering._ledger.table import DISK
    from kvtier.tiering._policy.base import LeastRecentlyUsed
    from kvtier.tiering._scheduler.event_source import LedgerEvents

import msgpack
import numpy as np

from kvtier.tiering._worker.arena import Arena
from tests.invariants import check_ledger

RECORDS, SLOT, WIDTH = 6, 4096, 4
KEYS = [make_key(bytes([n]) * 32, 0) for n in range(1, RECORDS + 1)]
EXTRAS = msgpack.packb([["adapter", "a", "/a", b"d"], ["media", "m", -1], ["salt", "s"]])


class Target:
    def __init__(self, root):
        marker = {"facts": {"a": {"b": 1}}, "slot_bytes": SLOT, "width": WIDTH}
        budget = DiskBudget(1 << 30, 64, 64, SLOT, 0)
        self.root = Path(root)
        self.shard = Shard(ShardPlan([str(root)], "0" * 24, 0, marker, budget))
        self.arena = Arena.create(2 * RECORDS, SLOT).buffers
        self.arena[:RECORDS] = np.random.default_rng(0).integers(0, 256, (RECORDS, SLOT))
        slots, parents = list(range(1, RECORDS + 1)), [b"", *KEYS[:2], KEYS[0], b"", KEYS[4]]
        chain = [
            ChainEntry(link, key, parent, bytes(4 * WIDTH), EXTRAS)
            for link, key, parent in zip(slots, KEYS, parents, strict=True)
        ]
        self.shard.claim(0, 0, False)
        self.format = self.shard.store.format
        self.shard.store.write(self.arena, Write(0, range(RECORDS), slots, KEYS, slots, chain))
        (self.folder,) = folders(self.root)
        self.clean = {name: (self.folder.path / name).read_bytes() for name in (*FILES, MARKER)}

    def run(self, script):
        """Returns how many records were served, all of them right."""
        forged = self._damage(script)
        self.shard.view(0, 0)
        explain_cold_start(self.root, "1" * 24, {"a": {"b": 2}})
        ledger = Ledger(Shape([Group("full", WIDTH)], WIDTH), 64, LeastRecentlyUsed(), time.time)
        ledger.disk.slots.limit = 1 << 20
        announcer = LedgerEvents(ledger, nullcontext(), DISK, None)
        restorer = Restorer(ledger, Links(ledger, 64), self.shard.scan(), False)
        while batch := self.shard.restore():
            restorer.add(batch, (), ())
        list(restorer.close())
        check_ledger(ledger)
        announcer.take()
        served = 0
        for number, key in enumerate(KEYS):
            if slot := ledger.disk.slot[ledger.blocks.find(key)]:
                good = not self.shard.store.read(self.arena[RECORDS:], [slot], [key])
                assert not good or forged or (self.arena[RECORDS] == self.arena[number]).all()
                served += good
        return served

    def _damage(self, script):
        """Five bytes an edit. True if one forged an index entry, as only a writer could."""
        files, forged = {name: bytearray(raw) for name, raw in self.clean.items()}, False
        sizes = {"data": SLOT, "index": ENTRY_BYTES, "chain": link_bytes(WIDTH), MARKER: 16}
        for at in range(0, len(script) - 4, 5):
            how, record, high, low, value = script[at : at + 5]
            name, kind = list(files)[how % 4], how // 4 % 5
            raw, size = files[name], sizes[name]
            start, other = record % RECORDS * size, value % RECORDS * size
            place = start + (high << 8 | low) % size
            if kind == 0:
                del raw[place:]
            elif kind == 1:
                raw[start : start + size] = raw[other : other + size]
            else:
                raw[place : place + 1] = bytes([value])
            if kind >= 3 and name in ("index", "chain"):  # Past the checksum, into the parser.
                raw[start : start + size] = self.format._seal(bytes(raw[start : start + size - 8]))
                forged |= name == "index"
        for name, raw in files.items():
            (self.folder.path / name).write_bytes(raw)
        return forged


if __name__ == "__main__":
    root = tempfile.mkdtemp(dir="/dev/shm")
    target = Target(root)
    atheris.Setup(sys.argv, target.run)
    try:
        atheris.Fuzz()
    finally:
        shutil.rmtree(root)
