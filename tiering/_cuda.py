"""The CUDA copy path: a pinned arena, and one batched driver call for each transfer."""

import contextlib
import ctypes
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ._arena import Arena
from ._copies import by_group
from ._jobs import Moves
from ._pages import Run

# The bindings' own cuMemcpyBatchAsync takes Python lists, one object for each copy. So the driver
# is asked for the entry point of CUDA 12.8, whose signature later drivers keep, and gets arrays:
# dsts, srcs, sizes, count, attrs, attrIdxs, numAttrs, failIdx, hStream.
BATCH_VERSION = 12_080
_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
BatchCopy = ctypes.CFUNCTYPE(
    ctypes.c_int, _POINTER, _POINTER, _POINTER, _SIZE, _POINTER, _POINTER, _SIZE, _POINTER, _POINTER
)


class CudaCopier:
    name = "batched CUDA copies with a pinned arena"

    def __init__(self, runs: Sequence[Sequence[Run]], arena: Arena, device: torch.device) -> None:
        from cuda.bindings import driver

        self._driver: Any = driver
        self._arena = arena
        self._device = device
        self._pinned: list[int] = []
        self._tables = [
            np.array(
                [(r.pages.data_ptr(), r.pages.stride(0), r.offset, r.length) for r in group],
                np.uint64,
            ).reshape(-1, 4)
            for group in runs
        ]
        stream = torch.cuda.current_stream(device).cuda_stream
        (self._context,) = self._call("cuStreamGetCtx", stream)
        address, _ = self._call("cuGetProcAddress", b"cuMemcpyBatchAsync", BATCH_VERSION, 0)
        if not address:
            raise RuntimeError("the driver has no cuMemcpyBatchAsync, which came with CUDA 12.8")
        self._batch_copy = BatchCopy(int(address))
        # Stream order, because the fences are only worth anything if sources are not read early.
        self._attributes = driver.CUmemcpyAttributes()
        order = driver.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
        self._attributes.srcAccessOrder = order

    def pin(self, start: int, end: int) -> None:
        """Pieces end on rows, so no copy spans two registrations."""
        with _near(self._device):
            self._arena.commit(start, end)
        rows = self._arena.rows[start:end]
        self._call("cuCtxSetCurrent", self._context)
        portable = self._driver.CU_MEMHOSTREGISTER_PORTABLE
        self._call("cuMemHostRegister", rows.ctypes.data, rows.nbytes, portable)
        self._pinned.append(rows.ctypes.data)

    def copy(self, moves: Moves, to_device: bool) -> None:
        parts = []
        for group, blocks, rows in by_group(moves):
            base, stride, offset, length = self._tables[group].T
            row_starts = self._arena.rows.ctypes.data + rows * self._arena.row_bytes
            there = base + blocks.astype(np.uint64)[:, None] * stride
            here = offset + row_starts.astype(np.uint64)[:, None]
            parts.append(np.stack([there.ravel(), here.ravel(), np.tile(length, len(blocks))]))
        there, here, sizes = np.concatenate(parts, axis=1)
        if not len(sizes):
            return
        targets, sources = (there, here) if to_device else (here, there)
        first, failed = _SIZE(0), _SIZE(0)
        self._call("cuCtxSetCurrent", self._context)
        status = self._batch_copy(
            targets.ctypes.data,
            sources.ctypes.data,
            sizes.ctypes.data,
            len(sizes),
            self._attributes.getPtr(),
            ctypes.addressof(first),
            1,
            ctypes.addressof(failed),
            torch.cuda.current_stream(self._device).cuda_stream,
        )
        if status:
            raise RuntimeError(f"cuMemcpyBatchAsync failed with CUDA error {status}")

    def close(self) -> None:
        self._call("cuCtxSetCurrent", self._context)
        while self._pinned:
            self._call("cuMemHostUnregister", self._pinned.pop())

    def _call(self, name: str, *args: Any) -> list[Any]:
        status, *results = getattr(self._driver, name)(*args)
        if status:
            raise RuntimeError(f"{name} failed with {status!r}")
        return list(results)


@contextlib.contextmanager
def _near(device: torch.device) -> Iterator[None]:
    """Run this thread beside the GPU, so that the pages it touches first are on that NUMA node."""
    allowed = os.sched_getaffinity(0)
    with contextlib.suppress(OSError, ValueError, AttributeError):
        gpu: Any = torch.cuda.get_device_properties(device)
        name = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        listed = Path("/sys/bus/pci/devices", name, "local_cpulist").read_text()
        spans = [[int(end) for end in span.split("-")] for span in listed.split(",")]
        local = {cpu for span in spans for cpu in range(span[0], span[-1] + 1)}
        os.sched_setaffinity(0, local & allowed or allowed)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
