"""Copies between cache tensors and the arena. It needs only torch; the `gpu` tests need CUDA."""

import ctypes
import itertools
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvtier.tiering import _cuda, _device
from kvtier.tiering._arena import Arena, whole_pages
from kvtier.tiering._copies import CpuCopier, TorchCopier
from kvtier.tiering._device import TorchDevice
from kvtier.tiering._jobs import Load, Moves, Reads, Step, Store
from kvtier.tiering._loader import Loader
from kvtier.tiering._pages import block_bytes, find_runs
from kvtier.tiering._runtime import Runtime
from kvtier.tiering._transfers import Transfers
from tests.stores import eventually

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
SIZES = {"L": 3, "B": 12, "H": 2, "N": 4, "C": 8}
RUNS = {"LBHNC": 3, "LBNHC": 3, "LHBNC": 6, "BLHNC": 1, "BLNHC": 1, "BHLNC": 6}
MOVES = Moves([0] * 7, [5, 4, 3, 9, 10, 0, 7], [0, 1, 2, 3, 4, 7, 6])


def cache(layout, device="cpu", dtype=torch.float16, apart=False):
    """Random layers shaped [B, H, N, C] that lie in memory in this order."""
    shape = [SIZES[axis] for axis in layout]
    shape[-1] *= dtype.itemsize
    memory = torch.randint(0, 256, shape, dtype=torch.uint8, device=device).view(dtype)
    layers = memory.permute([layout.index(axis) for axis in "LBHNC"]).unbind()
    return [layer.clone() for layer in layers] if apart else list(layers)


def as_bytes(layers):
    return torch.stack([layer.contiguous().view(torch.uint8) for layer in layers], 1).cpu()


class FakeDriver:
    """CUDA's bindings with the calls that need a GPU replaced. A batch is done with memmove."""

    def __init__(self, monkeypatch):
        driver = pytest.importorskip("cuda.bindings.driver")
        self.batches, self.pinned, success = 0, {}, driver.CUresult.CUDA_SUCCESS
        self._entry = _cuda.BatchCopy(self._copy)
        entry = ctypes.cast(self._entry, ctypes.c_void_p).value
        fakes = {
            "cuStreamGetCtx": lambda hStream: [driver.CUcontext(1)],
            "cuCtxSetCurrent": lambda ctx: [],
            "cuGetProcAddress": lambda symbol, cudaVersion, flags: [entry, 0],
            "cuMemHostRegister": lambda p, bytesize, Flags: self.pinned.update({p: bytesize}) or [],
            "cuMemHostUnregister": lambda p: [] if self.pinned.pop(p) else None,
        }
        for name, fake in fakes.items():
            declared = getattr(driver, name).__doc__.split(")")[0]
            names = fake.__code__.co_varnames[: fake.__code__.co_argcount]
            assert declared.count(",") + 1 == len(names) and all(n in declared for n in names)
            monkeypatch.setattr(driver, name, lambda *args, fake=fake: (success, *fake(*args)))
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=77))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: None)

    def _copy(self, targets, sources, sizes, count, attrs, firsts, attr_count, failed, stream):
        def words(address, length):
            return (ctypes.c_uint64 * length).from_address(address)

        stream_order = ctypes.c_int.from_address(attrs).value == 1
        if not (stream_order and words(firsts, 1)[0] == 0 and attr_count == 1 and stream == 77):
            return 1
        self.batches += 1
        for target, source, size in zip(
            *(words(a, count) for a in (targets, sources, sizes)), strict=True
        ):
            ends = (
                end
                for end in (target, source)
                for at, n in self.pinned.items()
                if at <= end <= at + n - size
            )
            if not any(ends):
                return 1
            ctypes.memmove(target, source, size)
        return 0


@pytest.mark.parametrize("layout", RUNS)
def test_a_block_is_as_few_runs_as_its_layout_allows(layout):
    runs = find_runs(cache(layout))
    assert (len(runs), block_bytes(runs)) == (RUNS[layout], 3 * 2 * 4 * 8 * 2)


@pytest.mark.parametrize("copier", ["plain", "cpu", "cuda descriptors"])
@pytest.mark.parametrize(("layout", "apart"), [*itertools.product(RUNS, [False]), ("LBNHC", True)])
def test_blocks_come_back_elsewhere_bit_for_bit(layout, apart, copier, monkeypatch):
    layers = cache(layout, dtype=torch.float8_e4m3fn if apart else torch.float16, apart=apart)
    runs, arena, before = [find_runs(layers)], Arena.create(8, 4096), as_bytes(layers)
    if copier == "cuda descriptors":
        driver, fast = FakeDriver(monkeypatch), _cuda.CudaCopier(runs, arena, torch.device("cpu"))
    else:
        fast = {"plain": TorchCopier, "cpu": CpuCopier}[copier](runs, arena)
    fast.pin(0, 3)
    fast.pin(3, 8)
    fast.copy(MOVES, to_device=False)
    reference = Arena.create(8, 4096)
    TorchCopier(runs, reference).copy(MOVES, to_device=False)
    assert np.array_equal(arena.rows, reference.rows) and not arena.rows[5].any()

    fast.copy(MOVES._replace(blocks=(targets := [2, 1, 0, 11, 6, 8, 9])), to_device=True)
    expected = before.clone()
    expected[targets] = before[MOVES.blocks]
    assert torch.equal(as_bytes(layers), expected)
    fast.close()
    if copier == "cuda descriptors":
        assert (driver.batches, driver.pinned) == (2, {})


def test_the_batched_copy_has_the_signature_in_nvidias_header():
    root = Path(torch.__file__).parents[1]
    headers = list(root.glob("nvidia/*/include/cudaTypedefs.h"))
    if not headers:
        pytest.skip("this torch came without CUDA's headers")
    pattern = rf"PFN_cuMemcpyBatchAsync_v{_cuda.BATCH_VERSION}\)\((.*?)\);"
    declared = re.search(pattern, headers[0].read_text())[1].split(",")
    names = [re.split(r"[ *]", argument)[-1] for argument in declared]
    assert " ".join(names) == "dsts srcs sizes count attrs attrIdxs numAttrs failIdx hStream"
    pointers = ["*" in argument or "CUstream" in argument for argument in declared]
    assert pointers == [kind is ctypes.c_void_p for kind in _cuda.BatchCopy._argtypes_]


class Garbling(CpuCopier):
    def copy(self, moves, to_device):
        super().copy(moves._replace(rows=moves.rows[::-1]), to_device)


class Failing(CpuCopier):
    def copy(self, moves, to_device):
        raise RuntimeError("CUDA error 1")


@pytest.mark.parametrize(
    ("fast", "chosen"), [(CpuCopier, CpuCopier), (Garbling, TorchCopier), (Failing, TorchCopier)]
)
def test_a_fast_path_is_used_only_if_it_proves_itself(fast, chosen, monkeypatch, caplog):
    monkeypatch.setattr(_device, "CpuCopier", fast)
    monkeypatch.setattr(_device.log, "propagate", True)
    layers = cache("LBNHC")
    before = as_bytes(layers)
    assert TorchDevice([layers]).attach(Arena.create(2, 4096)) == chosen.name
    assert ("failed its check" in caplog.text) == (chosen is TorchCopier)
    assert torch.equal(as_bytes(layers), before)


def busy(device):
    """Keeps the model's stream at work, so that a copy with no fence would overtake it."""
    if device == "cuda":
        torch.cuda._sleep(200_000_000)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("layout", ["LBNHC", "LHBNC", "BLHNC"])
def test_stores_and_loads_keep_their_order_around_compute(layout, fast, device, monkeypatch):
    if not fast:
        monkeypatch.setattr(TorchDevice, "_fast_copier", lambda *_: None)
    layers, runtime, stored = cache(layout, device, torch.int16), Runtime(), {}
    streams = TorchDevice([layers])
    way = streams.attach(arena := Arena.create(8, whole_pages(streams.block_bytes)))
    assert (way != TorchCopier.name) == fast
    streams.pin(0, 8)
    transfers = Transfers(streams, runtime.pool("store", 1), stored.__setitem__)
    loader = Loader(runtime, streams, None, None)

    def forward(block, value):
        busy(device)
        for layer in layers:
            layer[block] = value

    forward(1, 11)
    transfers.begin_step(Step(2, [Store(1, 1, Moves([0], [1], [4]))], [], [1], [], []))
    forward(1, 22)  # It overwrites what the store reads.
    assert eventually(lambda: stored) == {1: None}
    assert (arena.rows[4, : streams.block_bytes].view(np.int16) == 11).all()

    busy(device)
    read_by_earlier_step = [layer[1].clone() for layer in layers]
    load = Load("r", Moves([0], [1], [4]), Reads(0, [], [], [], []))
    transfers.begin_step(Step(3, [], [], [], [], [load]))
    loader.start(load, 3, None)
    assert not eventually(loader.results)[0].failed
    assert all((seen == 22).all() for seen in read_by_earlier_step)
    assert all((layer[1] == 11).all() for layer in layers)
    runtime.close()
    streams.close()
