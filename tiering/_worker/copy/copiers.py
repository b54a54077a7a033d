"""Copies blocks between the cache tensors and the arena, with torch or, on the CPU, with numpy.

A block's bytes are scattered over the cache tensors. A *run* is one contiguous piece of them, such
as one layer's part, which has the same position in every block (`pages.py`).
"""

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
_TEMPORARY_BYTES = 16 << 20  # The most that a plain copy gathers into a temporary tensor.


class Copier(Protocol):
    """One way to copy blocks between the cache tensors and the arena."""

    path: CopyPath

    def pin(self, buffers: int) -> None:
        """Allocate the arena's first `buffers` buffers, and page-lock them if need be.

        Raises `RuntimeError` or `OSError`.
        """

    def copy(self, moves: Moves, to_device: bool) -> None:
        """Queue the copies on torch's current stream. Raises `RuntimeError`."""

    def close(self) -> None: ...


def by_group(moves: Moves) -> Iterator[tuple[int, Indices, Indices]]:
    """Each group with its blocks and buffers, in the order of the buffers."""
    order = np.argsort(moves.buffers)
    groups, blocks, buffers = np.array(moves, np.int64)[:, order]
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
                at_once = max(_TEMPORARY_BYTES // run.length, 1)
                for at in range(0, len(blocks), at_once):
                    on_device = torch.from_numpy(blocks[at : at + at_once]).to(run.pages.device)
                    on_host = buffers[at : at + at_once]
                    if to_device:
                        gathered = torch.from_numpy(host[on_host])
                        run.pages[on_device] = gathered.to(run.pages.device)
                    else:
                        host[on_host] = run.pages[on_device].cpu().numpy()

    def close(self) -> None:
        pass


class _Panel(NamedTuple):
    """Runs of one length that are evenly spaced in memory, so that one numpy copy moves them all.

    Both arrays are views, shaped [block or buffer, run, byte].
    """

    device: npt.NDArray[np.uint8]
    host: npt.NDArray[np.uint8]


class CpuCopier(TorchCopier):
    """Copies on the CPU, where one numpy copy moves many layers of neighbouring blocks."""

    path: CopyPath = "cpu"

    def __init__(self, runs: Sequence[Sequence[Run]], arena: Arena) -> None:
        super().__init__(runs, arena)
        self._panels = [list(_panels(group, arena)) for group in runs]

    def copy(self, moves: Moves, to_device: bool) -> None:
        for group, blocks, buffers in by_group(moves):
            for on_device, on_host in _stretches(blocks.tolist(), buffers.tolist()):
                for device, host in self._panels[group]:
                    if to_device:
                        device[on_device] = host[on_host]
                    else:
                        host[on_host] = device[on_device]


def _panels(runs: Sequence[Run], arena: Arena) -> Iterator[_Panel]:
    """Divide one cache group's runs, in order, into panels of as many runs as possible.

    A panel ends where the next run has another length or stride, or breaks the even spacing.
    """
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
        yield _panel(runs[start], end - start, spacing, arena)
        start = end


def _panel(first: Run, count: int, spacing: int, arena: Arena) -> _Panel:
    """The panel of `count` runs that starts with `first`.

    The runs are `spacing` bytes apart in the cache tensors, and lie end to end in an arena buffer.
    """
    pages = first.pages
    length = first.length
    device = as_strided(pages.numpy(), (len(pages), count, length), (pages.stride(0), spacing, 1))
    buffers = arena.buffers[:, first.offset : first.offset + count * length]
    host = as_strided(buffers, (len(buffers), count, length), (arena.buffer_bytes, length, 1))
    return _Panel(device, host)


def _stretches(blocks: list[int], buffers: list[int]) -> Iterator[tuple[slice, slice]]:
    """Pairs of slices, of blocks and of buffers, that cover these moves.

    In each pair the buffers count up by one, and the blocks count up or down by one.
    """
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
        # Counting down past block 0 gives -1, which a slice would take to mean the last block.
        stop = blocks[end - 1] + step
        yield (
            slice(blocks[start], stop if stop >= 0 else None, step),
            slice(buffers[start], buffers[end - 1] + 1),
        )
        start = end
