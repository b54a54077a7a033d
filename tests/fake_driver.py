"""CUDA's bindings with the calls that need a GPU replaced, so that they act on host memory."""

import ctypes
import mmap
from types import SimpleNamespace

import pytest
import torch

from kvtier.tiering import _cuda, _cuda_copier

STREAM = 77


class FakeDriver:
    def __init__(self, monkeypatch):
        api = pytest.importorskip("cuda.bindings.driver")
        self.batches = []  # The copies in each.
        self.pinned = {}
        self.free = 1 << 40
        self.shares_addresses = True
        self.garbles_over = 1 << 30  # Batches of more copies lose their last.
        self._entry = _cuda_copier.BatchCopy(self._copy)
        entry = ctypes.cast(self._entry, ctypes.c_void_p).value
        fakes = {
            "cuStreamGetCtx": lambda hStream: [api.CUcontext(1)],
            "cuCtxSetCurrent": lambda ctx: [],
            "cuCtxGetDevice": lambda: [api.CUdevice(0)],
            "cuDeviceGetAttribute": lambda attrib, dev: [self.shares_addresses],
            "cuGetProcAddress": lambda symbol, cudaVersion, flags: [entry, 0],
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
        self.driver = _cuda.Driver(torch.device("cpu"))

    def _register(self, address, size):
        assert not size % mmap.PAGESIZE
        assert not any(at < address + size and address < at + n for at, n in self.pinned.items())
        self.pinned[address] = size
        self.free -= size // 512  # A page table.
        return []

    def _copy(self, targets, sources, sizes, count, attrs, firsts, attr_count, failed, stream):
        def words(address, length):
            return (ctypes.c_uint64 * length).from_address(address)

        def in_one_piece(start, size):
            return any(at <= start <= at + n - size for at, n in self.pinned.items())

        stream_order = ctypes.c_int.from_address(attrs).value == 1
        if not (stream_order and words(firsts, 1)[0] == 0 and attr_count == 1 and stream == STREAM):
            return 1
        self.batches.append(count)
        count -= count > self.garbles_over
        for target, source, size in zip(
            *(words(array, count) for array in (targets, sources, sizes)), strict=True
        ):
            if not (in_one_piece(target, size) or in_one_piece(source, size)):
                return 1
            ctypes.memmove(target, source, size)
        return 0
