"""Copies between cache tensors and the arena: with torch on any device, and by runs on the CPU."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import torch
from numpy.lib.stride_tricks import as_strided

from ..._runtime.messages import CopyPath, Moves
from ..arena import Arena
from .pages import Run

Indices = npt.NDArray[np.int64]
_TEMPORARY_BYTES = 16 << 20


class Copier(Protocol):
    path: CopyPath

    def pin(self, buffers: int) -> None:
        """Ready the arena's first `buffers` buffers. Raises `RuntimeError` or `OSError`."""

    def copy(self, moves: Moves, to_device: bool) -> None:
        """Queue the copies on torch's current stream. Raises `RuntimeError`."""

    def close(self) -> None: ...


def by_group(moves: Moves) -> Iterator[tuple[int, Indices, Indices]]:
    """Each group with its blocks and buffers, in the order of the buffers."""
    groups, blocks, buffers = np.array(moves, np.int64)[:, np.argsort(moves.buffers)]
    for group in sorted(set(moves.groups)):
        chosen = groups == group
        yield group, blocks[chosen], buffers[chosen]


class TorchCopier:
    """Copies with plain torch calls. It is the slow fallback, and the faster ways must match it."""

    path: CopyPath = "plain"

    def __init__(self, runs: Sequence[Sequence[Run]], arena: Arena) -> None:
        self._runs = runs
        self._arena = arena
        self._ready = 0

    def pin(self, buffers: int) -> None:
        if buffers > self._ready:
            self._arena.commit(self._ready, buffers)
            self._ready = buffers

    @torch.inference_mode()
    def copy(self, moves: Moves, to_device: bool) -> None:
        for group, blocks, buffers in by_group(moves):
            for run in self._runs[group]:
                host = self._arena.buffers[:, run.offset : run.offset + run.length]
                step = max(_TEMPORARY_BYTES // run.length, 1)
                for at in range(0, len(blocks), step):
                    index = torch.from_numpy(blocks[at : at + step]).to(run.pages.device)
                    if to_device:
                        gathered = torch.from_numpy(host[buffers[at : at + step]])
                        run.pages[index] = gathered.to(run.pages.device)
                    else:
                        host[buffers[at : at + step]] = run.pages[index].cpu().numpy()

    def close(self) -> None:
        pass


class _Panel(NamedTuple):
    """Equal runs at equal distances, as two arrays shaped [block or buffer, run, byte]."""

    device: npt.NDArray[np.uint8]
    host: npt.NDArray[np.uint8]


class CpuCopier(TorchCopier):
    """One numpy copy moves every layer of a stretch of evenly numbered blocks."""

    path: CopyPath = "cpu"

    def __init__(self, runs: Sequence[Sequence[Run]], arena: Arena) -> None:
        super().__init__(runs, arena)
        self._panels = [list(_panels(group, arena)) for group in runs]

    def copy(self, moves: Moves, to_device: bool) -> None:
        for group, blocks, buffers in by_group(moves):
            for there, here in _stretches(blocks.tolist(), buffers.tolist()):
                for device, host in self._panels[group]:
                    if to_device:
                        device[there] = host[here]
                    else:
                        host[here] = device[there]


def _panels(runs: Sequence[Run], arena: Arena) -> Iterator[_Panel]:
    addresses = [run.pages.data_ptr() for run in runs]
    shapes = [(run.length, run.pages.stride(0)) for run in runs]
    start = 0
    while start < len(runs):
        end = start + 1
        spacing = addresses[end] - addresses[start] if end < len(runs) else 0
        while (
            end < len(runs)
            and shapes[end] == shapes[start]
            and addresses[end] - addresses[end - 1] == spacing
        ):
            end += 1
        first = runs[start]
        count = end - start
        shape = (len(first.pages), count, first.length)
        strides = (shapes[start][1], spacing, 1)
        host = arena.buffers[:, first.offset : first.offset + count * first.length]
        yield _Panel(
            as_strided(first.pages.numpy(), shape, strides),
            as_strided(host, (len(host), *shape[1:]), (arena.buffer_bytes, first.length, 1)),
        )
        start = end


def _stretches(blocks: list[int], buffers: list[int]) -> Iterator[tuple[slice, slice]]:
    """Slices over neighbouring buffers whose blocks count up, or down, by one."""
    start = 0
    while start < len(blocks):
        end = start + 1
        step = -1 if end < len(blocks) and blocks[end] < blocks[start] else 1
        while (
            end < len(blocks)
            and buffers[end] == buffers[end - 1] + 1
            and blocks[end] == blocks[end - 1] + step
        ):
            end += 1
        stop = blocks[end - 1] + step
        yield (
            slice(blocks[start], stop if stop >= 0 else None, step),
            slice(buffers[start], buffers[end - 1] + 1),
        )
        start = end
