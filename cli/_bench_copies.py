"""Copies between paged cache tensors and the arena, against one contiguous copy. Only torch."""

import random
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from ..tiering._arena import PAGE, Arena
from ..tiering._device import TorchDevice
from ..tiering._jobs import Moves
from ._bench_race import MODELS, Figure, race, seconds


class _Copies:
    def __init__(self, size: int, layers: int, page: int) -> None:
        self._gpu = torch.cuda.is_available()
        count = max(size // (layers * page), 2)
        # vLLM's usual layout, where a block is one page in each layer.
        where = "cuda" if self._gpu else "cpu"
        memory = torch.ones(
            (total := layers * 2 * count * page) + PAGE, dtype=torch.uint8, device=where
        )
        # On a page, as the arena is: between other offsets, the ceiling itself can be slow.
        start = -memory.data_ptr() % PAGE
        self._cache = memory[start : start + total].view(layers, 2 * count, page)
        self.device = TorchDevice([self._cache.unbind()])
        self._arena = Arena.create(count, layers * page)
        self.way = self.device.attach(self._arena)
        self.device.pin(0, count)
        scattered = random.Random(0).sample(range(2 * count), count)
        self._moves = Moves([0] * count, scattered, list(range(count)))

    def contiguous(self, load: bool) -> float:
        host = self._arena.rows.reshape(-1)
        there, here = self._cache.view(-1)[: len(host)], torch.from_numpy(host)
        target, source = (there, here) if load else (here, there)
        if self._gpu:
            return self._rate(lambda: target.copy_(source, non_blocking=True))
        return self._rate(lambda: np.copyto(target.numpy(), source.numpy()))  # On one thread.

    def paged(self, load: bool) -> float:
        return self._rate(lambda: (self.device.load if load else self.device.store)(self._moves))

    def _rate(self, copy: Callable[[], object]) -> float:
        def finished() -> None:
            copy()
            if self._gpu:
                torch.cuda.synchronize()

        return self._arena.rows.nbytes / seconds(finished) / 1e9


def measure(size: int, rounds: int) -> Iterator[Figure]:
    for model, (layers, page) in MODELS.items():
        copies = _Copies(size, layers, page)
        ways = {"one contiguous copy": copies.contiguous, f"kvtier: {copies.way}": copies.paged}
        for load, work in ((False, "Device to host"), (True, "Host to device")):
            contenders = {name: partial(way, load) for name, way in ways.items()}
            yield from race(f"{work}, {model}", "GB/s", contenders, rounds)
        copies.device.close()
