"""Where each block's bytes lie in the cache tensors, whatever their layout.

A block's bytes are scattered over the cache tensors. A *run* is one contiguous piece of them, which
has the same position in every block. In an arena buffer, a block's runs lie end to end.
"""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch


class Placement(NamedTuple):
    """Where a run's bytes are, on the device and in an arena buffer."""

    address: int  # On the device, in block 0.
    stride: int  # The bytes from one block to the next on the device.
    offset: int  # From the start of a buffer.
    length: int


class Run(NamedTuple):
    """One unbroken stretch of each block, and where it goes in an arena buffer."""

    pages: torch.Tensor  # Bytes, shaped [block, length].
    offset: int

    @property
    def length(self) -> int:
        return self.pages.shape[1]

    @property
    def placement(self) -> Placement:
        return Placement(self.pages.data_ptr(), self.pages.stride(0), self.offset, self.length)


def find_runs(layers: Sequence[torch.Tensor]) -> list[Run]:
    """The runs of one group's layers, each of which has blocks as its first dimension."""
    runs: list[Run] = []
    offset = 0
    for layer in layers:
        for pages in _stretches(layer):
            joined = _join(runs[-1].pages, pages) if runs else None
            if joined is not None:
                runs[-1] = Run(joined, runs[-1].offset)
            else:
                runs.append(Run(pages, offset))
            offset += pages.shape[1]
    return runs


class Strided(NamedTuple):
    """Runs of one length, evenly spaced in a block and in a buffer, which make one 2D copy.

    The first four fields are the first run's `Placement`. A pitch is the bytes from one run's start
    to the next one's.
    """

    address: int
    stride: int
    offset: int
    length: int
    runs: int = 1
    device_pitch: int = 0
    buffer_pitch: int = 0


def join_across_padding(runs: Sequence[Run]) -> list[Strided]:
    """Gather evenly spaced runs into 2D copies.

    The padding between the runs is not copied. Buffers go to disk as they are, so the places of
    the runs in a buffer must not change.
    """
    joined: list[Strided] = []
    # By storage, stride and length: the index in `joined` of the latest copy of such runs.
    latest: dict[tuple[int, int, int], int] = {}
    for run in runs:
        kind = (run.pages.untyped_storage().data_ptr(), run.pages.stride(0), run.length)
        longer = _extend(joined[latest[kind]], run) if kind in latest else None
        if longer:
            joined[latest[kind]] = longer
        else:
            latest[kind] = len(joined)
            joined.append(Strided(*run.placement))
    return joined


def block_bytes(runs: Sequence[Run]) -> int:
    return sum(run.length for run in runs)


def _extend(strided: Strided, run: Run) -> Strided | None:
    """The 2D copy with this run as its next row, or None if the run is not in the right place."""
    address, stride, offset, length = run.placement
    on_device = address - strided.address
    in_buffer = offset - strided.offset
    is_later_in_same_block = length <= on_device <= stride - length
    if not is_later_in_same_block:
        return None
    if strided.runs == 1:
        return strided._replace(runs=2, device_pitch=on_device, buffer_pitch=in_buffer)
    expected = strided.runs * strided.device_pitch, strided.runs * strided.buffer_pitch
    if (on_device, in_buffer) != expected:
        return None
    return strided._replace(runs=strided.runs + 1)


def _stretches(layer: torch.Tensor) -> list[torch.Tensor]:
    """Byte views, shaped [block, length], of each unbroken stretch of a layer's blocks."""
    item_bytes = layer.element_size()
    inner = zip(layer.stride()[1:], layer.shape[1:], strict=True)
    # A block's axes as (stride in bytes, size), from the innermost in memory.
    axes = sorted((stride * item_bytes, size) for stride, size in inner if size > 1)
    # The axes that follow each other without a gap make up one stretch.
    length = item_bytes
    for stride, size in list(axes):
        if stride != length:
            break
        length *= size
        del axes[0]
    # Each position on the remaining axes starts a stretch of its own.
    positions = [range(0, stride * size, stride) for stride, size in reversed(axes)]
    start = int(layer.storage_offset()) * item_bytes
    shape = (layer.shape[0], length)
    block_stride = layer.stride(0) * item_bytes
    return [_view(layer, start + sum(at), shape, block_stride) for at in product(*positions)]


def _join(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor | None:
    """One view of two stretches, or None unless the second starts where the first ends.

    In block-first layouts the layers lie end to end, so one copy can move them all.
    """
    if (
        first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr()
        or first.stride(0) != second.stride(0)
        or first.data_ptr() + first.shape[1] != second.data_ptr()
    ):
        return None
    shape = (first.shape[0], first.shape[1] + second.shape[1])
    return _view(second, int(first.storage_offset()), shape, first.stride(0))


def _view(of: torch.Tensor, start: int, shape: tuple[int, int], stride: int) -> torch.Tensor:
    """A 2D view of the bytes in a tensor's storage. `start` and `stride` are in bytes."""
    empty = torch.empty(0, dtype=torch.uint8, device=of.device)
    return empty.set_(of.untyped_storage(), start, shape, (stride, 1))
