"""Copies on an NVIDIA GPU: batches for its copy engines, and a kernel for small pages."""

import ctypes
from collections.abc import Sequence

import numpy as np

from ._arena import Arena
from ._copies import Indices, by_group
from ._cuda import Driver
from ._jobs import Moves
from ._pages import Run
from ._pinning import Pinner
from ._streams import CopyPath

MOST_COPIES = 2048
"""In one call of the driver. One of 51,828 has crashed a driver."""
SMALL_PAGE = 28 << 10

# The bindings' own cuMemcpyBatchAsync takes Python lists, one object for each copy. So the driver
# is asked for the entry point of CUDA 12.8, whose signature later drivers keep, and gets arrays:
# dsts, srcs, sizes, count, attrs, attrIdxs, numAttrs, failIdx, hStream.
BATCH_VERSION = 12_080
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
BatchCopy = ctypes.CFUNCTYPE(
    ctypes.c_int, _POINTER, _POINTER, _POINTER, _SIZE, _POINTER, _POINTER, _SIZE, _POINTER, _POINTER
)


def suits_kernel(run: Run) -> bool:
    return run.length < SMALL_PAGE and not any(figure % 8 for figure in run.figures)


class CudaCopier:
    def __init__(
        self, runs: Sequence[Sequence[Run]], arena: Arena, driver: Driver, with_kernel: bool
    ) -> None:
        self.path: CopyPath = "kernel" if with_kernel else "dma"
        self._batches = _Batches(driver, arena)
        self._pinner = Pinner(driver, arena)
        self._kernels = {}
        if with_kernel:
            from ._kernel import Kernel

            # Asked first, since a kernel that faults takes the whole engine with it.
            if not driver.kernels_reach_pinned_memory():
                raise RuntimeError("kernels on this GPU cannot address pinned host memory")
            for number, group in enumerate(runs):
                if small := list(filter(suits_kernel, group)):
                    self._kernels[number] = Kernel(small, arena)
            runs = [[run for run in group if not suits_kernel(run)] for group in runs]
        self._tables = [np.array([run.figures for run in group], np.int64) for group in runs]

    def pin(self, rows: int) -> None:
        self._pinner.pin(rows)

    def copy(self, moves: Moves, to_device: bool) -> None:
        for group, blocks, rows in by_group(moves):
            if kernel := self._kernels.get(group):
                kernel.copy(blocks, rows, to_device)
            if len(table := self._tables[group]):
                self._batches.copy(table, blocks, rows, to_device)

    def close(self) -> None:
        self._pinner.close()


class _Batches:
    def __init__(self, driver: Driver, arena: Arena) -> None:
        self._driver, self._arena = driver, arena
        address, _ = driver.call("cuGetProcAddress", b"cuMemcpyBatchAsync", BATCH_VERSION, 0)
        if not address:
            raise RuntimeError("the driver has no cuMemcpyBatchAsync, which came with CUDA 12.8")
        self._batch_copy = BatchCopy(int(address))
        # Stream order, because the fences are only worth anything if sources are not read early.
        self._attributes = driver.api.CUmemcpyAttributes()
        order = driver.api.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
        self._attributes.srcAccessOrder = order

    def copy(self, table: Indices, blocks: Indices, rows: Indices, to_device: bool) -> None:
        """`table` has the figures of each run."""
        base, stride, offset, length = table.T
        row_starts = self._arena.rows.ctypes.data + rows * self._arena.row_bytes
        there = (base + blocks[:, None] * stride).ravel()
        here = (offset + row_starts[:, None]).ravel()
        targets, sources = (there, here) if to_device else (here, there)
        sizes = np.tile(length, len(blocks))
        first, failed = _SIZE(0), _SIZE(0)
        for at in range(0, len(sizes), MOST_COPIES):
            status = self._batch_copy(
                targets[at:].ctypes.data,
                sources[at:].ctypes.data,
                sizes[at:].ctypes.data,
                min(len(sizes) - at, MOST_COPIES),
                self._attributes.getPtr(),
                ctypes.addressof(first),
                1,
                ctypes.addressof(failed),
                self._driver.current_stream(),
            )
            if status:
                raise RuntimeError(f"cuMemcpyBatchAsync failed with CUDA error {status}")
