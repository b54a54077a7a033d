"""Batched copies by a GPU's copy engines.

A *run* is one contiguous piece of a block's bytes in the cache tensors (`pages.py`).
"""

import ctypes
from collections.abc import Sequence

import numpy as np

from ..arena import Arena
from .copiers import Indices
from .cuda import CudaDriver
from .pages import Run, Strided, join_across_padding

MOST_COPIES = 2048
"""The most copies in one call of the CUDA driver. A batch of 51,828 has crashed one."""

# The bindings' own batch calls take Python lists, with an object for each copy. So the driver is
# asked for the entry points of CUDA 12.8, whose signatures later drivers keep, and gets arrays.
BATCH_VERSION = 12_080
_POINTER = ctypes.c_void_p
_SIZE = ctypes.c_size_t
ARGUMENTS = {
    # dsts, srcs, sizes, count, attrs, attrIdxs, numAttrs, failIdx, hStream
    "cuMemcpyBatchAsync": (*[_POINTER] * 3, _SIZE, _POINTER, _POINTER, _SIZE, _POINTER, _POINTER),
    # numParams, opList, failIdx, flags, hStream
    "cuMemcpy3DBatchAsync": (_SIZE, _POINTER, _POINTER, ctypes.c_ulonglong, _POINTER),
}
_LENGTH_COLUMN = Strided._fields.index("length")
# The CUDA driver's structs for one side of a 3D copy, and for the whole copy.
_OPERAND = [(name, "i8") for name in ("type", "ptr", "rowLength", "layerHeight", "locHint")]
_OPERATION_3D = np.dtype(
    [("src", _OPERAND), ("dst", _OPERAND), ("extent", "i8", 3), ("order", "i4"), ("flags", "i4")]
)


class Dma:
    """Copies some of one group's runs with the copy engines."""

    def __init__(self, runs: Sequence[Run], arena: Arena, driver: CudaDriver) -> None:
        self._arena = arena
        self._driver = driver
        joined = join_across_padding(runs)
        # Each table has a row for each copy of a block, with the fields of `Strided` as columns.
        self._single = np.array([each for each in joined if each.runs == 1], np.int64)
        self._strided = np.array([each for each in joined if each.runs > 1], np.int64)
        self._functions = {}
        for name, arguments in ARGUMENTS.items():
            address, _ = driver.call("cuGetProcAddress", name.encode(), BATCH_VERSION, 0)
            if not address:
                raise RuntimeError(f"the driver has no {name}, which came with CUDA 12.8")
            self._functions[name] = ctypes.CFUNCTYPE(ctypes.c_int, *arguments)(int(address))

    def store(self, blocks: Indices, buffers: Indices) -> None:
        # The driver must read in stream order, or it could read before the store's fence.
        order = self._driver.api.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
        self._copy(blocks, buffers, False, order)

    def load(self, blocks: Indices, buffers: Indices) -> None:
        # The buffers are complete already, so the driver may read ahead in them.
        order = self._driver.api.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_ANY
        self._copy(blocks, buffers, True, order)

    def _copy(self, blocks: Indices, buffers: Indices, to_device: bool, order: int) -> None:
        """Queue the copies of these blocks. Addresses are in arrays shaped [block, table row]."""
        buffer_starts = self._arena.buffers.ctypes.data + buffers * self._arena.buffer_bytes
        for table, submit in ((self._single, self._submit), (self._strided, self._submit_strided)):
            if len(table):
                address, stride, offset, *_ = table.T
                on_device = address + blocks[:, None] * stride
                on_host = offset + buffer_starts[:, None]
                submit(on_device, on_host, to_device, order)

    def _submit(self, on_device: Indices, on_host: Indices, to_device: bool, order: int) -> None:
        """Queue the copies of single runs."""
        if to_device:
            targets = on_device.ravel()
            sources = on_host.ravel()
        else:
            targets = on_host.ravel()
            sources = on_device.ravel()
        sizes = np.tile(self._single[:, _LENGTH_COLUMN], len(on_device))
        attributes = self._driver.api.CUmemcpyAttributes()
        attributes.srcAccessOrder = order
        first = ctypes.byref(_SIZE(0))  # The one set of attributes applies from copy 0 on.
        failed = ctypes.byref(_SIZE(0))
        for at in range(0, len(sizes), MOST_COPIES):
            arrays = (array[at:].ctypes.data for array in (targets, sources, sizes))
            count = min(len(sizes) - at, MOST_COPIES)
            self._call("cuMemcpyBatchAsync", *arrays, count, attributes.getPtr(), first, 1, failed)

    def _submit_strided(
        self, on_device: Indices, on_host: Indices, to_device: bool, order: int
    ) -> None:
        """Queue the 2D copies of evenly spaced runs, as 3D copies of depth 1."""
        *_, length, count, device_pitch, buffer_pitch = self._strided.T
        operations = np.zeros(on_device.shape, _OPERATION_3D)
        operations["order"] = order
        operations["extent"] = np.stack([length, count, np.ones_like(count)], axis=1)
        device_side, host_side = ("dst", "src") if to_device else ("src", "dst")
        for side, start, pitch in (
            (device_side, on_device, device_pitch),
            (host_side, on_host, buffer_pitch),
        ):
            operand = operations[side]
            operand["type"] = self._driver.api.CUmemcpy3DOperandType.CU_MEMCPY_OPERAND_TYPE_POINTER
            operand["ptr"] = start
            operand["rowLength"] = pitch
        for at in range(0, operations.size, MOST_COPIES):
            batch = operations.ravel()[at : at + MOST_COPIES]
            failed = ctypes.byref(_SIZE(0))
            self._call("cuMemcpy3DBatchAsync", len(batch), batch.ctypes.data, failed, 0)

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._functions[name](*arguments, self._driver.current_stream()):
            raise RuntimeError(f"{name} failed with CUDA error {status}")
