"""Copies between cache tensors and the arena. It needs no vLLM; the `gpu` tests need CUDA."""

import ctypes
import mmap
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction

from kvtier.tiering._runtime.messages import Load, Moves, Step, Store
from kvtier.tiering._runtime.runtime import Runtime
from kvtier.tiering._worker.arena import Arena, whole_pages
from kvtier.tiering._worker.copy import device as _device
from kvtier.tiering._worker.copy import dma as _dma
from kvtier.tiering._worker.copy import kernel as _kernel
from kvtier.tiering._worker.copy import pinning as _pinning
from kvtier.tiering._worker.copy.copiers import CpuCopier, TorchCopier
from kvtier.tiering._worker.copy.cuda_copier import CudaCopier
from kvtier.tiering._worker.copy.device import TorchDevice
from kvtier.tiering._worker.copy.dma import MOST_COPIES
from kvtier.tiering._worker.copy.pages import block_bytes, find_runs
from kvtier.tiering._worker.loader import Loader
from kvtier.tiering._worker.stores import Stores
from kvtier.tiering._worker.streams import Inline
from tests.stores import eventually
from tests.tiering.fake_driver import FakeDriver

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
on_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
SIZES = {"L": 3, "B": 12, "H": 2, "N": 4, "C": 8}
RUNS = {"LBHNC": 3, "LBNHC": 3, "LHBNC": 6, "BLHNC": 1, "BLNHC": 1, "BHLNC": 6}
MOVES = Moves([0] * 7, [5, 4, 3, 9, 10, 0, 7], [0, 1, 2, 3, 4, 7, 6])


def random_bytes(*shape, device="cpu"):
    return torch.randint(0, 256, shape, dtype=torch.uint8, device=device)


def cache(layout, device="cpu", dtype=torch.float16):
    """Random layers shaped [B, H, N, C] that lie in memory in this order."""
    shape = [SIZES[axis] for axis in layout]
    shape[-1] *= dtype.itemsize
    memory = random_bytes(*shape, device=device).view(dtype)
    return list(memory.permute([layout.index(axis) for axis in "LBHNC"]).unbind())


def padded(device, pages=(*(8448, 37_376) * 3, *[1168] * 4), unit=576):
    """As in DeepSeek-V4: a block's layers lie end to end, each padded to a multiple of `unit`."""
    rooms = [-(-page // unit) * unit for page in pages]
    memory = random_bytes(12, sum(rooms), device=device)
    return [room[:, :page] for room, page in zip(memory.split(rooms, 1), pages, strict=True)]


CACHES = {
    **{layout: lambda device, layout=layout: cache(layout, device) for layout in RUNS},
    "separate storages": lambda device: [
        layer.clone() for layer in cache("LBNHC", device, torch.float8_e4m3fn)
    ],
    "padded": padded,
    "padded unevenly": lambda device: padded(device, (64, 64, 1168, 64, 64, 64, 37_376)),
    "small and large pages": lambda device: [
        random_bytes(12, page, device=device) for page in (8448, 41_984) * 2
    ],
    "odd lengths": lambda device: [random_bytes(12, page, device=device) for page in (64, 21, 64)],
}


def as_bytes(layers):
    return torch.cat([layer.contiguous().view(torch.uint8).flatten(1) for layer in layers], 1).cpu()


def memory_of(layers):
    return [
        torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage()) for x in layers
    ]


@pytest.fixture
def fake(monkeypatch):
    """A driver that acts on host memory, with the kernel in Triton's interpreter."""
    monkeypatch.setattr(_kernel, "copy_chunks", InterpretedFunction(_kernel.copy_chunks.fn))
    return FakeDriver(monkeypatch)


@pytest.fixture
def warnings(monkeypatch, caplog):
    monkeypatch.setattr(_device.log, "propagate", True)
    return caplog


def as_if_on_gpu(layers, driver, *other_groups):
    device = TorchDevice([layers, *other_groups])
    device._accelerator = SimpleNamespace(driver=driver, new_stream=Inline, enter=lambda: None)
    return device


def attached(device, copy_path="auto", buffers=8, piece_blocks=8):
    arena = Arena.create(buffers, whole_pages(device.block_bytes))
    path = device.attach(arena, copy_path, piece_blocks)
    device.pin(buffers)
    return arena, path


def round_trip(device, layers, copy_path):
    """Gives the path that was taken."""
    before = [each.clone() for each in memory_of(layers)]
    blocks, stream = as_bytes(layers), device.new_stream()
    arena, path = attached(device, copy_path)
    assert all(map(torch.equal, memory_of(layers), before)), "the start-up check left its pattern"

    device.store(MOVES, stream)
    stream.record().synchronize()
    reference = Arena.create(*arena.buffers.shape)
    TorchCopier([find_runs(layers)], reference).copy(MOVES, to_device=False)
    assert np.array_equal(arena.buffers, reference.buffers) and not arena.buffers[5].any()

    device.load(MOVES._replace(blocks=(targets := [2, 1, 0, 11, 6, 8, 9])), stream)
    stream.record().synchronize()
    expected = blocks.clone()
    expected[targets] = blocks[MOVES.blocks]
    assert torch.equal(as_bytes(layers), expected)
    device.close()
    return path


@pytest.mark.parametrize("layout", RUNS)
def test_a_block_is_as_few_runs_as_its_layout_allows(layout):
    runs = find_runs(cache(layout))
    assert (len(runs), block_bytes(runs)) == (RUNS[layout], 3 * 2 * 4 * 8 * 2)


def test_a_buffer_holds_the_pages_without_their_padding():
    """It is the disk's format too, so no way of copying may change it."""
    device = TorchDevice([layers := padded("cpu")])
    arena, _ = attached(device)
    device.store(Moves([0], [3], [0]), Inline())
    assert arena.buffers[0, : device.block_bytes].tobytes() == as_bytes(layers)[3].numpy().tobytes()


@pytest.mark.parametrize(
    ("copy_path", "path"), [("auto", "cpu"), ("dma", "cpu"), ("plain", "plain")]
)
@pytest.mark.parametrize("name", CACHES)
def test_blocks_come_back_elsewhere_bit_for_bit(name, copy_path, path):
    layers = CACHES[name]("cpu")
    assert round_trip(TorchDevice([layers]), layers, copy_path) == path


@pytest.mark.parametrize(("copy_path", "path"), [("auto", "kernel"), ("dma", "dma")])
@pytest.mark.parametrize("name", CACHES)
def test_the_same_by_descriptors_and_the_interpreted_kernel(name, copy_path, path, fake):
    layers = CACHES[name]("cpu")
    assert round_trip(as_if_on_gpu(layers, fake.driver), layers, copy_path) == path
    assert not fake.pinned


@on_gpu
@pytest.mark.parametrize(
    ("copy_path", "path"), [("auto", "kernel"), ("dma", "dma"), ("plain",) * 2]
)
@pytest.mark.parametrize("name", CACHES)
def test_the_same_on_a_gpu(name, copy_path, path, device):
    layers = CACHES[name](device)
    assert round_trip(TorchDevice([layers]), layers, copy_path) == path


@pytest.mark.parametrize(
    ("name", "copies"), [("padded", 3), ("LBNHC", 3), ("separate storages", 3), ("BHLNC", 3)]
)
def test_runs_are_joined_across_padding_but_not_across_blocks(name, copies, fake):
    device = as_if_on_gpu(CACHES[name]("cpu"), fake.driver)
    assert attached(device, "dma")[1] == "dma"
    fake.batches.clear()
    device.store(Moves([0], [3], [0]), Inline())
    assert sum(fake.batches) == copies


@pytest.mark.parametrize("copy_path", ["auto", "dma"])
def test_a_stage_without_a_groups_layers_copies_nothing_for_it(copy_path, fake):
    device = as_if_on_gpu(cache("LBNHC"), fake.driver, [])
    arena, path = attached(device, copy_path)
    for copy in (device.store, device.load):
        copy(Moves([1, 0], [3, 4], [0, 1]), Inline())
    assert path != "plain" and arena.buffers[1].any() and not arena.buffers[0].any()


def test_large_pages_need_no_kernel(fake):
    assert attached(as_if_on_gpu([random_bytes(12, 64 << 10)], fake.driver))[1] == "dma"


def test_no_batch_has_more_than_a_few_thousand_copies(fake):
    layers = list(random_bytes(80, 128, 8))
    copier = CudaCopier([find_runs(layers)], arena := Arena.create(128, 4096), fake.driver, False)
    copier.pin(128)
    copier.copy(Moves([0] * 128, list(range(128)), list(range(128))), to_device=False)
    assert sum(fake.batches) == 80 * 128 and max(fake.batches) == MOST_COPIES <= 4096
    assert np.array_equal(arena.buffers[:, :640], as_bytes(layers))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("cuMemcpyBatchAsync", "dsts srcs sizes count attrs attrIdxs numAttrs failIdx hStream"),
        ("cuMemcpy3DBatchAsync", "numParams opList failIdx flags hStream"),
    ],
)
def test_a_batched_copy_has_the_signature_in_nvidias_header(name, arguments):
    root = Path(torch.__file__).parents[1]
    headers = list(root.glob("nvidia/*/include/cudaTypedefs.h"))
    if not headers:
        pytest.skip("this torch came without CUDA's headers")
    pattern = rf"PFN_{name}_v{_dma.BATCH_VERSION}\)\((.*?)\);"
    declared = re.search(pattern, headers[0].read_text())[1].split(",")
    names = [re.split(r"[ *]", argument)[-1] for argument in declared]
    assert " ".join(names) == arguments
    pointers = ["*" in argument or "CUstream" in argument for argument in declared]
    assert pointers == [kind is ctypes.c_void_p for kind in _dma.ARGUMENTS[name]]


@pytest.mark.parametrize("architecture", [80, 90])
def test_the_kernel_compiles(architecture, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"CHUNKS": _kernel.CHUNKS, "WORDS": _kernel.WORDS}
    types = {"table": "*i64", "chunks": "i32", "moves": "*i64", "count": "i32", "arena": "i64"}
    types |= {"buffer_bytes": "i32", **dict.fromkeys(constants, "constexpr")}
    source = triton.compiler.ASTSource(triton.JITFunction(_kernel.copy_chunks.fn), types, constants)
    kernel = triton.compile(
        source, GPUTarget("cuda", architecture, 32), {"num_warps": _kernel.WARPS}
    )
    assert kernel.asm["cubin"] and f".target sm_{architecture}" in kernel.asm["ptx"]


class Garbling(CpuCopier):
    def copy(self, moves, to_device):
        super().copy(moves._replace(buffers=moves.buffers[::-1]), to_device)


class Idle(CpuCopier):
    def copy(self, moves, to_device):
        if not to_device:
            super().copy(moves, to_device)


class Failing(CpuCopier):
    def copy(self, moves, to_device):
        raise RuntimeError("CUDA error 1")


@pytest.mark.parametrize(
    ("fast", "path"), [(CpuCopier, "cpu"), (Garbling, "plain"), (Idle, "plain"), (Failing, "plain")]
)
def test_a_fast_path_is_used_only_if_it_proves_itself(fast, path, monkeypatch, warnings):
    monkeypatch.setattr(_device, "CpuCopier", fast)
    layers = cache("LBNHC")
    before = as_bytes(layers)
    assert attached(TorchDevice([layers]))[1] == path
    assert ("failed its check" in warnings.text) == (path == "plain")
    assert ("plain torch copies stand in" in warnings.text) == (path == "plain")
    assert torch.equal(as_bytes(layers), before)


def test_the_check_finds_a_driver_that_fails_only_on_a_full_batch(fake):
    fake.garbles_over = MOST_COPIES - 1
    device = as_if_on_gpu(list(random_bytes(80, 128, 8)), fake.driver)
    assert attached(device, "dma", buffers=64, piece_blocks=64)[1] == "plain" and not fake.pinned


@pytest.mark.parametrize("fault", ["it copies nothing", "it cannot reach the host"])
def test_a_kernel_that_fails_its_check_gives_way_to_dma(fault, fake, monkeypatch, warnings):
    fake.shares_addresses = fault == "it copies nothing"
    monkeypatch.setattr(_kernel.Kernel, "load", lambda *_: None)
    layers = cache("LBNHC")
    assert round_trip(as_if_on_gpu(layers, fake.driver), layers, "auto") == "dma"
    assert "the kernel copy path failed its check" in warnings.text


@pytest.mark.parametrize(("copy_path", "warned"), [("auto", True), ("plain", False)])
def test_plain_copies_on_rocm_are_a_warning_unless_asked_for(
    copy_path, warned, monkeypatch, warnings
):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    driver = _device._Accelerator(torch.device("cuda")).driver
    assert attached(as_if_on_gpu(cache("LBNHC"), driver), copy_path)[1] == "plain"
    assert ("plain torch copies stand in" in warnings.text) == warned


@pytest.mark.parametrize("page", [4 << 10, 64 << 10])
@pytest.mark.parametrize("buffer", [12 << 10, 1236 << 10, 20 << 20])
def test_pinned_pieces_are_small_and_end_on_buffers_and_real_pages(buffer, page, fake, monkeypatch):
    arena = Arena.create(buffers := (45 << 20) // buffer, buffer)
    monkeypatch.setattr(mmap, "PAGESIZE", page)
    pinner = _pinning.Pinner(fake.driver, arena)
    for count in (1, 1, buffers // 2, buffers):
        pinner.pin(count)
        assert sum(fake.pinned.values()) >= count * buffer
    starts = [address - arena.buffers.ctypes.data for address in fake.pinned]
    assert len(starts) > 1 and not any(start % page or start % buffer for start in starts)
    assert max(fake.pinned.values()) <= max(_pinning.PIECE_BYTES, np.lcm(buffer, page))
    assert sum(fake.pinned.values()) < arena.buffers.nbytes + page


def test_pinning_leaves_the_driver_free_most_of_the_time(fake, monkeypatch):
    now, register = [0.0], fake._register

    def sleep(seconds):
        now[0] += seconds

    monkeypatch.setattr(_pinning, "time", SimpleNamespace(monotonic=lambda: now[0], sleep=sleep))
    fake._register = lambda *args: sleep(1) or register(*args)
    pinner = _pinning.Pinner(fake.driver, Arena.create(4, _pinning.PIECE_BYTES))
    pinner.pin(2)
    pinner.pin(4)
    assert now == [4 * 1 + 3 * 2]


def test_pinning_stops_before_the_devices_memory_is_gone(fake):
    fake.free = _pinning.LEAST_FREE_BYTES + _pinning.PIECE_BYTES // 512
    pinner = _pinning.Pinner(fake.driver, Arena.create(4, _pinning.PIECE_BYTES))
    with pytest.raises(RuntimeError, match="--gpu-memory-utilization"):
        pinner.pin(4)
    assert len(fake.pinned) == 2


@on_gpu
def test_pinning_and_copies_do_not_break_a_graph_capture(device):
    layers = CACHES["small and large pages"](device)
    copies, counter = TorchDevice([layers]), torch.zeros(1, device=device)
    copies.attach(arena := Arena.create(1024, whole_pages(copies.block_bytes)), "auto", 8)
    stream, graph, blocks = copies.new_stream(), torch.cuda.CUDAGraph(), as_bytes(layers)

    def work():
        copies.pin(1024)
        copies.store(Moves([0], [3], [1023]), stream)
        stream.record().synchronize()

    with ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph, capture_error_mode="global"):
        counter += 1
        pool.submit(work).result()
        counter += 1
    graph.replay()
    assert counter.item() == 2 and np.array_equal(
        arena.buffers[1023, : copies.block_bytes], blocks[3]
    )
    copies.close()


@on_gpu
def test_no_stream_is_one_of_torchs(device):
    copies = TorchDevice([cache("LBNHC", device)])
    ours = {copies.new_stream().stream.cuda_stream for _ in range(40)}
    theirs = {torch.cuda.Stream(priority=p).cuda_stream for p in range(-5, 1) for _ in range(40)}
    assert len(ours) == 40 and not ours & theirs


def busy(device):
    """Keeps the model's stream at work, so that a copy with no fence would overtake it."""
    if device == "cuda":
        torch.cuda._sleep(200_000_000)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("copy_path", ["auto", "dma", "plain"])
@pytest.mark.parametrize("layout", ["LBNHC", "LHBNC", "BLHNC"])
def test_stores_and_loads_keep_their_order_around_compute(layout, copy_path, device):
    layers, runtime, stored = cache(layout, device, torch.int16), Runtime(), {}
    copies = TorchDevice([layers])
    arena, path = attached(copies, copy_path)
    assert (path == "plain") == (copy_path == "plain")
    stores = Stores(
        copies, runtime.thread_pool("store", 1), lambda n, error, _: stored.update({n: error})
    )
    loader = Loader(runtime, copies, 8)

    def forward(block, value):
        busy(device)
        for layer in layers:
            layer[block] = value

    forward(1, 11)
    stores.begin_step(Step(2, [Store(1, 1, Moves([0], [1], [4]))], [], [1], [], []))
    forward(1, 22)  # It overwrites what the store reads.
    assert eventually(lambda: stored) == {1: None}
    assert (arena.buffers[4, : copies.block_bytes].view(np.int16) == 11).all()

    busy(device)
    read_by_earlier_step = [layer[1].clone() for layer in layers]
    load = Load("r", Moves([0], [1], [4]))
    loader.start(load, stores.begin_step(Step(3, [], [], [], [], [load])), 3, None)
    assert not eventually(loader.results)[0].failures
    assert all((seen == 22).all() for seen in read_by_earlier_step)
    assert all((layer[1] == 11).all() for layer in layers)
    runtime.close()
    copies.close()
