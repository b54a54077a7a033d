"""A whole tier, written against the interfaces alone. It is the example for a new one.

It is like a remote store: it answers late, it has no slots, and the ledger knows nothing of it.
A real one must also file its blocks under `engine.identity.fingerprint`, and checksum each read.
"""

import math

import pytest

from kvtier.tiering import _build
from kvtier.tiering._config.budget import Staging
from kvtier.tiering._interfaces import NoHit, Reader, Segment
from kvtier.tiering._runtime.tasks import Signal, ask
from kvtier.tiering._scheduler.core import Tier

from .moves import HIT, job, served
from .shapes import SHAPES

ANSWER_SECONDS = 0.02


class MemoryTier(Tier):
    """The scheduler's half, which is both source and sink. `keys` outlasts the engine."""

    name, in_arena, remote, staging = "memory", False, True, Staging(2, 1 << 14, 2)
    route, write_route, asks_early = "memory_to_device", "host_to_memory", False
    writers, daily_bytes, state, generation, is_short = 2, None, "ready", 1, False

    def __init__(self, keys):
        self.source = self.sink = self
        self.changed = Signal()
        self.keys, self.writing, self.reading = keys, set(), 0

    def open(self, core, runtime):
        self.core = core

    def drop(self, erase):
        if erase:
            self.keys.clear()
        else:  # Its blocks are still good for the engine's next start.
            self.keys, self.state = set(), "off"
        self.generation += 1
        self.changed.ring()
        return []

    def probe(self, query):
        if self.core.now() < query.notes.setdefault(self.name, self.core.now() + ANSWER_SECONDS):
            return NoHit.PENDING
        groups = range(len(query.shape.groups))
        return [bytes(key in self.keys for key in query.prompt.keys(group)) for group in groups]

    def prepare_load(self, query, blocks):
        self.reading += 1
        return Segment(blocks, query.keys_of(blocks), [])

    def load_failed(self, segment, failure):
        self.keys.difference_update(failure.keys)

    def release(self, segment):
        self.reading -= 1

    def lacking(self, rows):
        keys = self.core.keys_of(rows)
        pairs = zip(rows, keys, strict=True)
        return [row for row, key in pairs if key not in self.keys and row not in self.writing]

    def room(self, writing):
        return 64

    def prepare_write(self, rows):
        self.writing.update(rows)
        return rows

    def write(self, rows, buffers):
        keys, generation = self.core.keys_of(rows), self.generation
        yield from ask(self.core.workers.leaders, "remember", keys, buffers, seconds=math.inf)
        if good := generation == self.generation:
            self.keys.update(keys)
        return good

    def complete_write(self, rows):
        self.writing.difference_update(rows)

    def sync(self, seconds):
        yield from ()


class MemoryWorker(Reader):
    """A worker's half, which moves the bytes. `records` outlasts the engine."""

    stall_seconds = 5.0

    def __init__(self, worker, records):
        self.buffers, self.records = worker.arena.buffers, records
        worker.handlers.add(worker.runtime.thread_pool("write", 2).submit, remember=self.remember)
        worker.add_reader("memory", self)

    def remember(self, keys, buffers):
        self.records.update(zip(keys, self.buffers[buffers], strict=True))

    def read(self, piece, first):
        for buffer, key in enumerate(piece.keys, first):
            self.buffers[buffer] = self.records.get(key, 0)
        return [key for key in piece.keys if key not in self.records]


@pytest.fixture
def memory(monkeypatch):
    """Does what a real tier does in `_build.py`. Gives each rank's records."""
    keys, records = set(), {}

    def attach(worker):
        return MemoryWorker(worker, records.setdefault(worker.runtime.rank, {}))

    monkeypatch.setattr(_build, "tiers_for", lambda *_: [MemoryTier(keys)])
    monkeypatch.setattr(_build, "WORKER_TIERS", [attach])
    return records


def stored_and_restarted(start, shape, *jobs):
    rig = start(SHAPES[shape].but(disk_blocks=0, host_blocks=64))
    served(rig, *jobs)
    assert rig.wait_until_stored()
    rig.restart()
    return rig


@pytest.mark.parametrize("shape", ["full", "tensor parallel", "recurrent and full"])
def test_a_new_tier_serves_exact_hits(start, memory, shape):
    rig = stored_and_restarted(start, shape, job(0), job(1))
    moved = served(rig, first := job(0), second := job(1))
    assert first.cached == second.cached == HIT
    assert moved["hit_tokens:memory"] == 2 * HIT and moved["transfer_bytes:memory_to_device"]
    assert not rig.cache.tiers["memory"].reading


def test_a_new_tier_serves_nothing_from_before_new_weights(start, memory):
    rig = stored_and_restarted(start, "full", job())
    rig.reload_weights()
    served(rig, again := job())
    assert again.cached == 0


def test_what_a_new_tier_has_lost_is_computed(start, memory):
    rig = stored_and_restarted(start, "full", job())
    memory[0].clear()
    moved = served(rig, again := job())
    assert again.cached == 0 and moved["misses:load_failed"] == 1
    assert not rig.cache.tiers["memory"].reading
