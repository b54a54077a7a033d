"""kvtier's real cache and workers around a stand-in for vLLM, which starts in no time.

A block's bytes follow from its key and rank, and each load is compared with them.
"""

import hashlib
import itertools
import json
import sys
import time

import numpy as np
import psutil
import torch

from kvtier.events._groups import Group
from kvtier.tiering._config.retention import parse_retention
from kvtier.tiering._config.settings import parse_settings
from kvtier.tiering._ledger.shape import Shape
from kvtier.tiering._ledger.table import make_key
from kvtier.tiering._peer.source import Inquiry
from kvtier.tiering._runtime.runtime import Runtime
from kvtier.tiering._scheduler.admission import Admission
from kvtier.tiering._scheduler.lookup import Hit, NoHit, Patience
from kvtier.tiering._scheduler.manager import Cache, Engine, identify
from kvtier.tiering._scheduler.metrics import report
from kvtier.tiering._worker.copy.device import TorchDevice
from kvtier.tiering._worker.worker import CacheWorker
from tests.cluster.nodes import eventually

BLOCK = 16
FULL = Shape([Group("full", BLOCK)], BLOCK)
HYBRID = Shape(
    [Group("full", BLOCK), Group("window", BLOCK, window=40), Group("recurrent", 2 * BLOCK)],
    2 * BLOCK,
)
_names = itertools.count()


class Text:
    """Prompts of one name are prefixes of each other. Without a name, it is a new one."""

    def __init__(self, tokens=320, name=None, shape=FULL):
        self.name = next(_names) if name is None else name
        self.prompt_tokens, self._groups = tokens, shape.groups

    def keys(self, group):
        count = self.prompt_tokens // self._groups[group].block_size
        digests = (hashlib.sha256(f"{self.name} {n}".encode()).digest() for n in range(count))
        return [make_key(digest, group) for digest in digests]

    def tokens(self, group, start, end):
        return [bytes(4 * self._groups[group].block_size)] * (end - start)

    def extras(self, group, start, end):
        return None


class Toy:
    """`copies` has an entry for each rank, equal for ranks that hold the same bytes."""

    def __init__(
        self, shape=FULL, copies=("0",), weights=0, size=(200, 8192), info=None, **settings
    ):
        self.shape, self.copies, self.runtime = shape, copies, Runtime()
        blocks, self.block_bytes = size
        self.caches = [torch.zeros(blocks + 1, self.block_bytes, dtype=torch.uint8) for _ in copies]
        devices = [TorchDevice([[cache]] * len(shape.groups)) for cache in self.caches]
        self.ranks = [CacheWorker(self.runtime, device, self.block_bytes) for device in devices]
        infos = [
            rank.info()._replace(copy_of=copy, **(info or {}))
            for rank, copy in zip(self.ranks, copies, strict=True)
        ]
        identity = identify("toy", {"weights": weights, "shape": repr(shape), "copies": copies})
        settings = parse_settings({"host_size": "8MiB"} | settings)
        self.cache = Cache(self.runtime, settings, Engine(identity, shape, blocks, infos))
        assert self.cache.wait_for_disk(60)
        self.lock = self.cache.tasks.lock
        self.admission = Admission(self.cache, 8)
        self._free = itertools.cycle(range(1, blocks + 1))
        self._steps = itertools.count(1)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.runtime.close()

    def count(self, series):
        return self.cache.tasks.stats.totals[series]

    def level(self, series):
        with self.lock:
            return report(self.cache).levels[series]

    def compute(self, text, **retention):
        cache = self.cache
        with self.lock:
            tracked = cache.ledger.begin(text, parse_retention(retention)[0])
            for group in range(len(self.shape.groups)):
                keys = text.keys(group)
                blocks = list(itertools.islice(self._free, len(keys)))
                self._step(blocks)
                for tensor, copy in zip(self.caches, self.copies, strict=True):
                    for block, key in zip(blocks, keys, strict=True):
                        tensor[block] = self._bytes(key, copy)
                new = cache.offloader.arrive(blocks, cache.ledger.extend(tracked, group, len(keys)))
                if cache.writer:
                    cache.writer.add(new)
            cache.end(tracked, 0)
        cache.tasks.wake()
        return text

    def flush(self):
        return self.cache.run(self.cache.flush(60), 150)

    def look_up(self, text):
        finder = self.cache.pool.peers if self.cache.pool else self.cache.lookups
        self.inquiry = Inquiry()
        terms = [self.inquiry] if self.cache.pool else []
        while True:
            with self.lock:
                found = finder.find(*terms, text, 0, text.prompt_tokens, Patience.FETCH)
            if found is not NoHit.SOON:
                return found
            time.sleep(0.001)

    def load(self, text, hit=None):
        """The hit, if it was loaded, with every byte checked."""
        if not isinstance(hit := hit or self.look_up(text), Hit):
            return None
        tables = []
        for group in self.shape.groups:
            first, end = group.first_needed(hit.end), hit.end // group.block_size
            tables.append([0] * first + list(itertools.islice(self._free, end - first)))
        started = time.perf_counter()
        with self.lock:
            assert self.admission.offer("request", hit)
            self.admission.start("request", hit.end, tables)
            self._step([block for table in tables for block in table if block])
        results = []
        while len(results) < len(self.ranks):
            results += [result for rank in self.ranks for result in rank.finished_loads()]
            time.sleep(0.001)
        self.load_seconds = time.perf_counter() - started
        with self.lock:
            for result in results:
                self.admission.heard(result)
            loaded = self.admission.finish("request")
            self.admission.withdraw("request")
        if not loaded:
            return None
        for tensor, copy in zip(self.caches, self.copies, strict=True):
            for group, table in enumerate(tables):
                for block, key in zip(table, text.keys(group), strict=False):
                    assert not block or torch.equal(tensor[block], self._bytes(key, copy))
        return hit

    def actor(self):
        return psutil.Process(self.ranks[0]._sharing._flushers[0].pid)

    def await_peers(self, count=1):
        eventually(lambda: self.level("peers:") == count)

    def _step(self, reused):
        with self.lock:
            number, loads = next(self._steps), self.admission.end_pass(computing=True)
            step = self.cache.offloader.plan_step(number, reused, loads)
            self.cache.offloader.written_by = number
        for rank in self.ranks:
            rank.begin_step(step)

    def _bytes(self, key, copy):
        random = np.random.default_rng(list(key + copy.encode()))
        return torch.frombuffer(bytearray(random.bytes(self.block_bytes)), dtype=torch.uint8)


if __name__ == "__main__":
    # An engine for a test to kill. It says when Ray is at work for it.
    toy = Toy(**json.loads(sys.argv[1]))
    eventually(toy.cache.flushers.staff, 400)
    toy.compute(Text(name="its own"))
    if toy.cache.pool:
        eventually(lambda: (seat := toy.cache.pool.membership.seat) and all(seat.members))
    else:
        assert toy.flush()
    print("ready", flush=True)
    sys.stdin.read()
