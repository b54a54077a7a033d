"""Where each block's bytes lie in the cache tensors, whatever their layout."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch


class Run(NamedTuple):
    """One unbroken stretch of each block, and where it goes in an arena buffer."""

    pages: torch.Tensor  # Bytes, shaped [block, length].
    offset: int

    @property
    def length(self) -> int:
        return self.pages.shape[1]

    @property
    def figures(self) -> tuple[int, int, int, int]:
        """Its address in block 0, the bytes from one block to the next, its offset and length."""
        return self.pages.data_ptr(), self.pages.stride(0), self.offset, self.length


def find_runs(layers: Sequence[torch.Tensor]) -> list[Run]:
    """The runs of one group's layers, each of which has blocks as its first dimension."""
    runs: list[Run] = []
    offset = 0
    for layer in layers:
        for pages in _stretches(layer):
            if runs and (joined := _join(runs[-1].pages, pages)) is not None:
                runs[-1] = Run(joined, runs[-1].offset)
            else:
                runs.append(Run(pages, offset))
            offset += pages.shape[1]
    return runs


class Strided(NamedTuple):
    """Runs of one length, evenly spaced in a block and in a buffer. It is one 2D copy."""

    address: int
    stride: int
    offset: int
    length: int
    runs: int = 1
    device_pitch: int = 0
    buffer_pitch: int = 0


def join_across_padding(runs: Sequence[Run]) -> list[Strided]:
    """The padding itself is skipped. Buffers go to disk as they are, so their layout must stay."""
    joined: list[Strided] = []
    latest: dict[tuple[int, int, int], int] = {}
    for run in runs:
        alike = run.pages.untyped_storage().data_ptr(), run.pages.stride(0), run.length
        if alike in latest and (longer := _extend(joined[latest[alike]], run)):
            joined[latest[alike]] = longer
        else:
            latest[alike] = len(joined)
            joined.append(Strided(*run.figures))
    return joined


def block_bytes(runs: Sequence[Run]) -> int:
    return sum(run.length for run in runs)


def _extend(strided: Strided, run: Run) -> Strided | None:
    address, stride, offset, length = run.figures
    on_device = address - strided.address
    in_buffer = offset - strided.offset
    if not length <= on_device <= stride - length:  # It is not later in the same block's memory.
        return None
    if strided.runs == 1:
        return strided._replace(runs=2, device_pitch=on_device, buffer_pitch=in_buffer)
    expected = strided.runs * strided.device_pitch, strided.runs * strided.buffer_pitch
    return strided._replace(runs=strided.runs + 1) if (on_device, in_buffer) == expected else None


def _stretches(layer: torch.Tensor) -> list[torch.Tensor]:
    item = layer.element_size()
    inner = zip(layer.stride()[1:], layer.shape[1:], strict=True)
    dims = sorted((stride * item, size) for stride, size in inner if size > 1)
    length = item
    while dims and dims[0][0] == length:
        length *= dims.pop(0)[1]
    steps = (range(0, stride * size, stride) for stride, size in reversed(dims))
    start = int(layer.storage_offset()) * item
    shape = (layer.shape[0], length)
    return [_view(layer, start + sum(at), shape, layer.stride(0) * item) for at in product(*steps)]


def _join(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor | None:
    """In block-first layouts the layers lie end to end, and one copy moves them all."""
    if (
        first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr()
        or first.stride(0) != second.stride(0)
        or first.data_ptr() + first.shape[1] != second.data_ptr()
    ):
        return None
    shape = (first.shape[0], first.shape[1] + second.shape[1])
    return _view(second, int(first.storage_offset()), shape, first.stride(0))


def _view(of: torch.Tensor, start: int, shape: tuple[int, int], stride: int) -> torch.Tensor:
    empty = torch.empty(0, dtype=torch.uint8, device=of.device)
    return empty.set_(of.untyped_storage(), start, shape, (stride, 1))
