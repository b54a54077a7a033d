"""Stores and loads on real threads and streams, against kernels that write the same blocks."""

import itertools
import queue
import random
import time
from collections import Counter, deque
from statistics import mean

import numpy as np
import pytest
import torch

from kvtier.tiering._runtime.messages import Load, Moves, Step, Store
from kvtier.tiering._runtime.runtime import Runtime
from kvtier.tiering._worker.arena import Arena, whole_pages
from kvtier.tiering._worker.copy.device import TorchDevice
from kvtier.tiering._worker.loader import Loader
from kvtier.tiering._worker.stores import Stores
from tests import plants

BLOCKS, BUFFERS, PIECE_BUFFERS = 96, 192, 4
PAGES = (16 << 10, 8448, 256 << 10, 256 << 10)  # For the kernel, and for the copy engines.
FENCES = ("store after compute", "compute after store", "load after compute", "load after store")


class WrongBytes(AssertionError):
    pass


class Engine:
    """Each write gives a block a new version, from which all its words follow. As in vLLM, the
    host queues one step while the device runs the one before."""

    def __init__(self, where):
        words = [page // 4 for page in PAGES]
        self._pattern = torch.arange(sum(words), dtype=torch.int32, device=where) * 40_503
        self._parts = self._pattern.split(words)
        self._on_host = self._pattern.cpu().numpy()
        self._layers = [part.repeat(BLOCKS, 1) for part in self._parts]
        self._wrong = torch.zeros((), dtype=torch.int64, device=where)
        self._device = device = TorchDevice([self._layers])
        self._arena = Arena.create(BUFFERS, whole_pages(device.block_bytes))
        self.path = device.attach(self._arena, "auto", PIECE_BUFFERS)
        device.pin(BUFFERS)
        self._runtime = runtime = Runtime()
        self._acknowledged = queue.SimpleQueue()
        self._stores = Stores(
            device, runtime.thread_pool("store", 1), lambda *args: self._acknowledged.put(args[:2])
        )
        self._loader = Loader(runtime, device, PIECE_BUFFERS)

        self.counts, self._chance, self._numbers = Counter(), random.Random(0), itertools.count(1)
        self._blocks = dict.fromkeys(range(BLOCKS), 0)  # The version in each that is not loading.
        self._buffers = {}  # The version in each buffer that is stored and not being loaded.
        self._free_buffers = list(range(BUFFERS))
        self._storing, self._loading, self._steps = {}, {}, deque()
        self._read_ahead = {}  # Each block's last store that was sent on the channel.

    def step(self):
        self._take_results()
        self.counts["steps"] += 1
        number, chance = self.counts["steps"], self._chance
        step = Step(number, [], [], [], [], [])
        reused = chance.sample(list(self._blocks), min(chance.randrange(20), len(self._blocks)))
        loaded = reused[: chance.randint(0, min(len(reused), len(self._buffers)))]
        written = reused[len(loaded) :]
        sources = {
            buffer: self._buffers.pop(buffer)
            for buffer in chance.sample([*self._buffers], len(loaded))
        }
        for blocks, fence in ((written, step.before_compute), (loaded, step.before_loads)):
            step.stores.extend(stores := self._plan_stores(blocks, number - 1))
            ahead = [self._read_ahead.pop(b) for b in blocks if b in self._read_ahead]
            step.overtaken.extend(ahead)
            fence.extend(job.number for job in stores + ahead)
        if loaded:
            step.loads.append(self._plan_load(loaded, sources, str(number)))
        fences = self._stores.begin_step(step)
        for load in step.loads:
            self._loader.start(load, fences, number, None)
        self._forward(written)
        idle = [block for block in self._blocks if block not in self._read_ahead]
        for job in self._plan_stores(chance.sample(idle, min(len(idle), 3)), number):
            self._read_ahead.update(dict.fromkeys(job.moves.blocks, job))
            self._stores.store_from_channel(job)

    def close(self):
        self._stores.refuse("it is over")
        self._loader.stop_all(0)
        self._runtime.close()
        self._device.close()

    def check_device(self):
        if wrong := int(self._wrong):
            raise WrongBytes(f"kernels read {wrong} wrong words")

    def _plan_stores(self, blocks, written_by):
        while len(self._free_buffers) < len(blocks) and self._buffers:
            self._free_buffers.append(buffer := next(iter(self._buffers)))
            del self._buffers[buffer]
        blocks = blocks[: len(self._free_buffers)]
        moves = Moves([0] * len(blocks), blocks, [self._free_buffers.pop() for _ in blocks])
        jobs = [
            Store(next(self._numbers), written_by, each) for each in moves.pieces(PIECE_BUFFERS)
        ]
        for job in jobs:
            self._storing[job.number] = job, [self._blocks[block] for block in job.moves.blocks]
        return jobs

    def _plan_load(self, blocks, sources, name):
        moves = Moves([0] * len(blocks), blocks, list(sources))
        self._loading[name] = moves, list(sources.values())
        for block in moves.blocks:
            del self._blocks[block]
        return Load(name, moves)

    def _forward(self, written):
        """Writes come early and reads late, or the other way round, with idle time between."""
        where = self._wrong.device
        self._blocks.update((block, next(self._numbers)) for block in written)
        tables = [
            torch.tensor([blocks, [self._blocks[b] for b in blocks]], dtype=torch.int32).to(
                where, non_blocking=True
            )
            for blocks in (written, list(self._blocks))
        ]
        for writing, (blocks, versions) in zip((True, False), tables, strict=True):
            if where.type == "cuda":
                torch.cuda._sleep(self._chance.choice((0, 0, 200_000, 4_000_000)))
            for layer, part in zip(self._layers, self._parts, strict=True):
                if writing:
                    layer[blocks] = part + versions[:, None]
                else:
                    self._wrong += (layer[blocks] != part + versions[:, None]).sum()
        self._steps.append(self._device.compute().record())
        if len(self._steps) > 1:
            self._steps.popleft().synchronize()

    def _take_results(self):
        while not self._acknowledged.empty():
            number, error = self._acknowledged.get()
            assert not error, error
            job, versions = self._storing.pop(number)
            for buffer, version in zip(job.moves.buffers, versions, strict=True):
                found = self._arena.buffers[buffer].view(np.int32)[: len(self._on_host)]
                if not np.array_equal(found, self._on_host + version):
                    raise WrongBytes(f"store {number} brought other bytes than its blocks had")
                self._buffers[buffer] = version
            self.counts["blocks stored"] += len(versions)
        for result in self._loader.results():
            assert not result.failures, result
            moves, versions = self._loading.pop(result.request)
            self._blocks.update(zip(moves.blocks, versions, strict=True))
            self._free_buffers += moves.buffers
            self.counts["blocks loaded"] += len(versions)


def _play(run, seconds):
    engine, deadline = Engine(run.device), time.monotonic() + seconds
    try:
        while time.monotonic() < deadline or engine.counts["steps"] < 20:
            engine.step()
        engine.check_device()
    finally:
        engine.close()
    return engine


def soak(run):
    engine = _play(run, run.size(20, 2))
    run.figures.update(engine.counts, path=engine.path)
    assert engine.path == run.size("kernel", "cpu") and engine.counts["blocks loaded"]

    # The soak can fail. The CPU's streams never wait, so there it needs only this one fence.
    caught = run.figures["wrong bytes without each fence"] = {}
    for fence in run.size(FENCES, ["load after store"]):
        with pytest.MonkeyPatch.context() as monkeypatch:
            plants.remove_fence(monkeypatch, fence)
            try:
                caught[fence] = not _play(run, 2)
            except WrongBytes:
                caught[fence] = True
    run.aim("share of removed fences that give wrong bytes", mean(caught.values()), at_least=1)
    assert any(caught.values()), "the soak finds no wrong byte even without a fence"
