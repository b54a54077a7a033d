"""CUDA's bindings with the calls that need a GPU replaced, so that they act on host memory."""

import ctypes
import mmap
from types import SimpleNamespace

import pytest
import torch

from kvtier.tiering._worker.copy import cuda as _cuda
from kvtier.tiering._worker.copy import dma as _dma

STREAM = 77


class FakeDriver:
    def __init__(self, monkeypatch):
        api = pytest.importorskip("cuda.bindings.driver")
        self.batches = []  # The copies in each.
        self.pinned = {}
        self.free = 1 << 40
        self.shares_addresses = True
        self.garbles_over = 1 << 30  # Batches of more copies lose their last.
        self._api = api
        self._entries = {
            name.encode(): ctypes.CFUNCTYPE(ctypes.c_int, *_dma.ARGUMENTS[name])(function)
            for name, function in zip(_dma.ARGUMENTS, (self._copy, self._copy_3d), strict=True)
        }
        entries = {k: ctypes.cast(v, ctypes.c_void_p).value for k, v in self._entries.items()}
        fakes = {
            "cuStreamGetCtx": lambda hStream: [api.CUcontext(1)],
            "cuCtxSetCurrent": lambda ctx: [],
            "cuCtxGetDevice": lambda: [api.CUdevice(0)],
            "cuDeviceGetAttribute": lambda attrib, dev: [self.shares_addresses],
            "cuGetProcAddress": lambda symbol, cudaVersion, flags: [entries[symbol], 0],
            "cuMemGetInfo": lambda: [self.free, 1 << 40],
            "cuMemHostRegister": lambda p, bytesize, Flags: self._register(p, bytesize),
            "cuMemHostUnregister": lambda p: [] if self.pinned.pop(p) else None,
            "cuThreadExchangeStreamCaptureMode": lambda mode: [mode],
        }
        for name, fake in fakes.items():
            declared = getattr(api, name).__doc__.split(")")[0].partition("(")[2]
            names = fake.__code__.co_varnames[: fake.__code__.co_argcount]
            assert len(names) == ((declared and declared.count(",") + 1) or 0)
            assert all(each in declared for each in names)
            monkeypatch.setattr(
                api, name, lambda *args, fake=fake: (api.CUresult.CUDA_SUCCESS, *fake(*args))
            )
        stream = SimpleNamespace(cuda_stream=STREAM)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: None)
        self.driver = _cuda.CudaDriver(torch.device("cpu"))

    def _register(self, address, size):
        assert not size % mmap.PAGESIZE
        assert not any(at < address + size and address < at + n for at, n in self.pinned.items())
        self.pinned[address] = size
        self.free -= size // 512  # A page table.
        return []

    def _copy(self, targets, sources, sizes, count, attrs, firsts, attr_count, failed, stream):
        def words(address, length):
            return (ctypes.c_uint64 * length).from_address(address)

        if (words(firsts, 1)[0], attr_count, stream) != (0, 1, STREAM):
            return 1
        order = self._api.CUmemcpyAttributes(_ptr=attrs).srcAccessOrder
        self.batches.append(count)
        count -= count > self.garbles_over
        copies = zip(*(words(array, count) for array in (targets, sources, sizes)), strict=True)
        return not all(self._move(*copy, order) for copy in copies)

    def _copy_3d(self, count, operations, failed, flags, stream):
        """NVIDIA's own bindings read the operations, so their layout is checked too."""
        self.batches.append(count)
        for at in range(operations, operations + 112 * count, 112):
            operation = self._api.CUDA_MEMCPY3D_BATCH_OP(_ptr=at)
            sides, extent = (operation.dst, operation.src), operation.extent
            if (flags, stream, extent.depth, *(side.type for side in sides)) != (
                0,
                STREAM,
                1,
                1,
                1,
            ):
                return 1
            for buffer in range(extent.height):
                ends = (int(side.op.ptr.ptr) + buffer * side.op.ptr.rowLength for side in sides)
                if not self._move(*ends, extent.width, operation.srcAccessOrder):
                    return 1
        return 0

    def _move(self, target, source, size, order):
        def in_one_piece(start):
            return any(at <= start <= at + n - size for at, n in self.pinned.items())

        in_stream_order = order == 1
        if allowed := in_one_piece(source) or (in_one_piece(target) and in_stream_order):
            ctypes.memmove(target, source, size)
        return allowed
