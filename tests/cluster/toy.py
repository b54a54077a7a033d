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
from kvtier.tiering._build import start_manager, start_worker
from kvtier.tiering._interfaces import NoHit
from kvtier.tiering._keys import make_key
from kvtier.tiering._ledger.shape import Shape
from kvtier.tiering._registry import parse_settings
from kvtier.tiering._runtime.runtime import Runtime
from kvtier.tiering._scheduler.engine import Engine, identify
from kvtier.tiering._scheduler.engine_client import EngineClient, Filled
from kvtier.tiering._scheduler.lookup import Hit
from kvtier.tiering._scheduler.offload import DeviceChanges
from kvtier.tiering._scheduler.prefill import Prefill
from kvtier.tiering._worker.copy.device import TorchDevice
from tests.cluster.nodes import eventually
from tests.inside import Inside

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
        self.prompt_tokens = tokens
        self._groups = shape.groups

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
        self.shape = shape
        self.copies = copies
        self.runtime = Runtime()
        blocks, self.block_bytes = size
        self.caches = [torch.zeros(blocks + 1, self.block_bytes, dtype=torch.uint8) for _ in copies]
        devices = [TorchDevice([[cache]] * len(shape.groups)) for cache in self.caches]
        self.ranks = [start_worker(self.runtime, device, self.block_bytes) for device in devices]
        infos = [
            rank.info()._replace(copy_of=copy, **(info or {}))
            for rank, copy in zip(self.ranks, copies, strict=True)
        ]
        identity = identify("toy", {"weights": weights, "shape": repr(shape), "copies": copies})
        settings = parse_settings({"host_size": "8MiB"} | settings)
        engine = Engine(identity, shape, infos, "toy", BLOCK, device_blocks=blocks, most_loads=8)
        self.manager = start_manager(self.runtime, settings, engine)
        assert self.manager.wait_until_open(60)
        self.cache = EngineClient(self.manager)
        self.inside = Inside(self.manager, self.cache, settings)
        self._free = itertools.cycle(range(1, blocks + 1))
        self._steps = itertools.count(1)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.runtime.close()

    def count(self, series):
        return self.manager.totals()[series]

    def level(self, series):
        return self.manager.report().levels[series]

    def compute(self, text, **retention):
        request = self.cache.open_request("computed", text, retention or None)
        self.cache.admit(request, 0, [])
        for group in range(len(self.shape.groups)):
            keys = text.keys(group)
            blocks = list(itertools.islice(self._free, len(keys)))
            step = self._begin_step(blocks)
            for tensor, copy in zip(self.caches, self.copies, strict=True):
                for block, key in zip(blocks, keys, strict=True):
                    tensor[block] = self._bytes(key, copy)
            self.cache.complete_step(step, [], [Filled(request, group, dict(enumerate(blocks)))])
        self.cache.close_request(request)
        return text

    def flush(self):
        return self.inside.flush(60)

    def look_up(self, text):
        """A hit stays on offer until the next lookup or step."""
        self.request = request = self.cache.open_request("request", text)
        while (tokens := self.cache.lookup(request, 0, text.prompt_tokens)) is None:
            time.sleep(0.001)
        if tokens:
            return self.inside.admission.offers[request.name]
        return NoHit.NOT_READY if request.answer.miss == "not_ready" else NoHit.MISS

    def load(self, text, hit=None):
        """The hit, if it was loaded, with every byte checked. `hit` is that of the last lookup."""
        if not isinstance(hit := hit or self.look_up(text), Hit):
            return None
        tables = []
        for group in self.shape.groups:
            first = group.first_needed(hit.end)
            end = hit.end // group.block_size
            tables.append([0] * first + list(itertools.islice(self._free, end - first)))
        request = self.request
        started = time.perf_counter()
        self.cache.admit(request, hit.end, tables)
        step = self._begin_step([block for table in tables for block in table if block])
        self.cache.complete_step(step, [], [])
        results = []
        while len(results) < len(self.ranks):
            results += [result for rank in self.ranks for result in rank.finished_loads()]
            time.sleep(0.001)
        self.load_seconds = time.perf_counter() - started
        self.cache.complete_loads(results, {request.name: request})
        self.cache.withdraw(request)
        self.cache.close_request(request)
        if request.attempts.failed_loads:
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

    def _begin_step(self, reused):
        step = self.cache.plan_step(next(self._steps), Prefill(1), DeviceChanges(reused))
        for rank in self.ranks:
            rank.begin_step(step)
        return step.number

    def _bytes(self, key, copy):
        random = np.random.default_rng(list(key + copy.encode()))
        return torch.frombuffer(bytearray(random.bytes(self.block_bytes)), dtype=torch.uint8)


def blocks_by_source(hit):
    return {source.name: len(each.blocks.groups) for source, each in hit.segments.items()}


def await_spread(cluster, *toys, others=()):
    """Until each of two nodes has half of the directory, and the toys are listed there."""
    eventually(lambda: cluster.partitions(others) == [2, 2])
    for toy in toys:
        toy.await_peers(len(toys) - 1)


if __name__ == "__main__":
    # An engine for a test to kill. It says when Ray is at work for it.
    toy = Toy(**json.loads(sys.argv[1]))
    if pool := toy.inside.tiers.get("peer"):
        toy.compute(Text(name="its own"))
        eventually(lambda: (session := pool.membership.session) and all(session.members), 400)
    else:
        eventually(lambda: toy.level("flushers:ray"), 400)
        toy.compute(Text(name="its own"))
        assert toy.flush()
    print("ready", flush=True)
    sys.stdin.read()
