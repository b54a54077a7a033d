"""Copies between paged cache tensors and the arena, against one contiguous copy and vLLM's."""

import random
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from ...tiering._config.budget import blocks_in_a_piece
from ...tiering._runtime.messages import Moves
from ...tiering._worker.arena import PAGE, Arena
from ...tiering._worker.copy.device import TorchDevice
from .timing import Figure, race, seconds

LAYERS = 32
# A page is one layer's part of a block of 64 tokens. Here are its bytes, and its padding's.
PAGES = {
    "4 KiB pages": (4 << 10, 0),
    "8.25 KiB pages (DeepSeek-V3.2's indexer)": (8448, 0),
    "8.25 KiB pages, padded (DeepSeek-V4)": (8448, 192),
    "16 KiB pages (gpt-oss on 8 ranks)": (16 << 10, 0),
    "32 KiB pages (Llama 3 8B on 8 ranks)": (32 << 10, 0),
    "36.5 KiB pages, padded (DeepSeek-V4)": (37_376, 64),
    "64 KiB pages (Llama 3 8B on 4 ranks)": (64 << 10, 0),
    "128 KiB pages (Qwen2.5 7B)": (128 << 10, 0),
    "256 KiB pages (Llama 3 8B)": (256 << 10, 0),
}


class _Copies:
    def __init__(self, size: int, layers: int, page: int, padding: int = 0) -> None:
        self.gpu = torch.cuda.is_available()
        count = max(size // (layers * page), 2)
        where = "cuda" if self.gpu else "cpu"
        memory = torch.ones(
            (total := layers * 2 * count * (page + padding)) + PAGE, dtype=torch.uint8, device=where
        )
        # On a page, as the arena is: between other offsets, the ceiling itself can be slow.
        start = -memory.data_ptr() % PAGE
        self._memory = memory = memory[start : start + total]
        if padding:  # A block's layers lie end to end.
            self._cache = memory.view(2 * count, layers, -1).transpose(0, 1)[:, :, :page]
        else:  # vLLM's usual layout, where a block is one page in each layer.
            self._cache = memory.view(layers, 2 * count, page)
        self.device = TorchDevice([self._cache.unbind()])
        self._arena = Arena.create(count, layers * page)
        self._piece_blocks = blocks_in_a_piece(self._arena.buffer_bytes, count)
        self.path = self.device.attach(self._arena, "auto", self._piece_blocks)
        self.device.pin(count)
        self._stream = self.device.new_stream()
        # The arena is pinned in pieces, which one copy may not span.
        self._whole = torch.ones(self._arena.buffers.size, dtype=torch.uint8, pin_memory=self.gpu)
        scattered = random.Random(0).sample(range(2 * count), count)
        self._moves = Moves([0] * count, scattered, list(range(count)))

    def contiguous(self, load: bool) -> float:
        here = self._whole if self.gpu else torch.from_numpy(self._arena.buffers.reshape(-1))
        there = self._memory[: len(here)]
        target, source = (there, here) if load else (here, there)
        if self.gpu:
            return self._rate(lambda: target.copy_(source, non_blocking=True))
        return self._rate(lambda: np.copyto(target.numpy(), source.numpy()))  # On one thread.

    def paged(self, load: bool) -> float:
        def copy() -> None:
            for piece in self._moves.pieces(self._piece_blocks):
                (self.device.load if load else self.device.store)(piece, self._stream)

        return self._rate(copy)

    def vllm(self, load: bool) -> float:
        from ...kv_connector._vllm.baselines import page_copy

        layers, _, page = self._cache.shape
        layer, (_, blocks, buffers) = np.arange(layers)[:, None], np.array(self._moves)
        there = (
            self._cache.data_ptr() + layer * self._cache.stride(0) + blocks * self._cache.stride(1)
        )
        here = self._arena.buffers.ctypes.data + buffers * self._arena.buffer_bytes + layer * page
        copy = page_copy(there.ravel(), here.ravel(), page, load)
        with self._stream.current():
            return self._rate(copy)

    def _rate(self, copy: Callable[[], object]) -> float:
        def finished() -> None:
            copy()
            if self.gpu:
                torch.cuda.synchronize()

        return self._arena.buffers.nbytes / seconds(finished) / 1e9


def measure(size: int, rounds: int, with_vllm: bool) -> Iterator[Figure]:
    for pages, sizes in PAGES.items():
        copies = _Copies(size, LAYERS, *sizes)
        ways = {"one contiguous copy": copies.contiguous, f"kvtier: {copies.path}": copies.paged}
        ways |= {"vLLM's copies": copies.vllm} if with_vllm and copies.gpu else {}
        for load, work in ((False, "Device to host"), (True, "Host to device")):
            contenders = {name: partial(way, load) for name, way in ways.items()}
            yield from race(f"{work}, {pages}", "GB/s", contenders, rounds)
        copies.device.close()
