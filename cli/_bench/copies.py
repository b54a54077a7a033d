"""Copies between paged cache tensors and the arena, against one contiguous copy and vLLM's."""

import random
from collections.abc import Callable, Iterator

import numpy as np
import torch

from ...tiering._config.budget import blocks_in_a_piece
from ...tiering._runtime.messages import Moves
from ...tiering._worker.arena import PAGE, Arena
from ...tiering._worker.copy.device import TorchDevice
from .timing import Figure, race, seconds

LAYERS = 32
# A page is one layer's part of a block of 64 tokens. Each value is the bytes of a page, and
# those of the padding after it.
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


def _paged_cache(
    memory: torch.Tensor, layers: int, blocks: int, page: int, padding: int
) -> torch.Tensor:
    """View `memory` as `[layer, block, byte]`, laid out as vLLM would lay it out."""
    if padding:  # The layers of a block lie end to end.
        return memory.view(blocks, layers, -1).transpose(0, 1)[:, :, :page]
    return memory.view(layers, blocks, page)  # A block is one page in each layer.


def _aligned_memory(size: int, gpu: bool) -> torch.Tensor:
    """Allocate on a page boundary like the arena, since a misaligned copy can be slow."""
    memory = torch.ones(size + PAGE, dtype=torch.uint8, device="cuda" if gpu else "cpu")
    start = -memory.data_ptr() % PAGE
    return memory[start : start + size]


class _Copies:
    """A paged KV cache and a host arena. Each way to copy between them returns its GB/s."""

    def __init__(self, size: int, layers: int, page: int, padding: int = 0) -> None:
        self.gpu = torch.cuda.is_available()
        count = max(size // (layers * page), 2)
        device_blocks = 2 * count  # The blocks to copy are scattered among as many others.
        self._memory = _aligned_memory(layers * device_blocks * (page + padding), self.gpu)
        self._cache = _paged_cache(self._memory, layers, device_blocks, page, padding)
        self.device = TorchDevice([self._cache.unbind()])
        self._arena = Arena.create(count, layers * page)
        self._piece_blocks = blocks_in_a_piece(self._arena.buffer_bytes, count)
        self.path = self.device.attach(self._arena, "auto", self._piece_blocks)
        self.device.pin(count)
        self._stream = self.device.new_stream()
        # The contiguous copy needs its own buffer: one copy cannot span the arena's pinned pieces.
        self._whole = torch.ones(self._arena.buffers.size, dtype=torch.uint8, pin_memory=self.gpu)
        scattered = random.Random(0).sample(range(device_blocks), count)
        self._moves = Moves([0] * count, scattered, list(range(count)))

    def contiguous(self, load: bool) -> float:
        host = self._whole if self.gpu else torch.from_numpy(self._arena.buffers.reshape(-1))
        cache = self._memory[: len(host)]
        source = host if load else cache
        target = cache if load else host
        if self.gpu:
            return self._rate(lambda: target.copy_(source, non_blocking=True))
        # NumPy copies on one thread, as kvtier does. torch would use several.
        return self._rate(lambda: np.copyto(target.numpy(), source.numpy()))

    def paged(self, load: bool) -> float:
        copy_piece = self.device.load if load else self.device.store

        def copy() -> None:
            for piece in self._moves.pieces(self._piece_blocks):
                copy_piece(piece, self._stream)

        return self._rate(copy)

    def vllm(self, load: bool) -> float:
        from .baselines import page_copy

        layers, _, page = self._cache.shape
        layer = np.arange(layers)[:, None]
        _, blocks, buffers = np.array(self._moves)
        layer_stride, block_stride, _ = self._cache.stride()
        cache = self._cache.data_ptr() + layer * layer_stride + blocks * block_stride
        host = self._arena.buffers.ctypes.data + buffers * self._arena.buffer_bytes + layer * page
        copy = page_copy(cache.ravel(), host.ravel(), page, load)
        with self._stream.current():
            return self._rate(copy)

    def _rate(self, copy: Callable[[], object]) -> float:
        def finished() -> None:
            copy()
            if self.gpu:
                torch.cuda.synchronize()

        return self._arena.buffers.nbytes / seconds(finished) / 1e9


def measure(size: int, rounds: int, with_vllm: bool) -> Iterator[Figure]:
    """Time copies of `size` bytes each way, for each size of page."""
    for name, (page, padding) in PAGES.items():
        copies = _Copies(size, LAYERS, page, padding)
        ways = {"one contiguous copy": copies.contiguous, f"kvtier: {copies.path}": copies.paged}
        if with_vllm and copies.gpu:
            ways["vLLM's copies"] = copies.vllm
        for load, work in ((False, "Device to host"), (True, "Host to device")):
            yield from race(f"{work}, {name}", "GB/s", ways, rounds, load)
        copies.device.close()
