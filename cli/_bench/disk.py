"""The disk store against raw direct I/O, and against vLLM's file tier."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ...tiering._disk.files import WRITE_BYTES, DiskStore, Volume, Write
from ...tiering._disk.filesystem import use_direct_io
from ...tiering._disk.folders import FILES
from ...tiering._disk.format import ChainEntry, Format
from ...tiering._disk.spec import LANE_BYTES, LANES_PER_DRIVE
from ...tiering._disk.worker import WRITERS_PER_DRIVE
from ...tiering._keys import make_key
from ...tiering._worker.arena import Arena
from .timing import Figure, race, seconds

_TOKENS = 64  # The default block size on a GPU.
_BLOCKS = {
    "1 MiB blocks (Llama 3 8B on 8 ranks)": 1 << 20,
    "3.5 MiB blocks (Qwen2.5 7B)": 3584 << 10,
    "8 MiB blocks (Llama 3 8B)": 8 << 20,
}


class _Disk:
    """Blocks in memory, and files to move them to and from. Each way returns its GB/s."""

    def __init__(self, folder: Path, size: int, block_bytes: int) -> None:
        self._folder = folder
        self._buffers = Arena.create(max(size // block_bytes, 1), block_bytes).buffers
        self._buffers[:] = np.random.default_rng(0).integers(0, 256, block_bytes, np.uint8)
        self._keys = [make_key(n.to_bytes(8, "big"), 0) for n in range(len(self._buffers))]
        self._stores: dict[str, DiskStore] = {}

    def raw(self, write: bool) -> float:
        descriptor = self._store("raw", fresh=write).volumes[0].data
        block_bytes = self._buffers.shape[1]
        call = os.pwritev if write else os.preadv

        def move(start: int, end: int) -> None:
            call(descriptor, [self._buffers[start:end].data], start * block_bytes)

        return self._rate(write, move)

    def kvtier(self, write: bool) -> float:
        store = self._store("kvtier", fresh=write)
        keys = self._keys

        def put(start: int, end: int) -> None:
            buffers = list(range(start, end))
            slots = list(range(start + 1, end + 1))
            chain = [
                ChainEntry(n + 1, keys[n], keys[n - 1], bytes(4 * _TOKENS), b"") for n in buffers
            ]
            store.write(self._buffers, Write(0, buffers, slots, keys[start:end], slots, chain))

        def get(start: int, end: int) -> None:
            slots = range(start + 1, end + 1)
            damaged = store.read(self._buffers[start:end], slots, keys[start:end])
            if damaged:
                raise OSError("the disk gave back other bytes than were written")

        return self._rate(write, put if write else get)

    def vllm(self, write: bool) -> float:
        from .baselines import file_tier

        folder = self._emptied("vllm") if write else self._folder / "vllm"
        memory = self._buffers.reshape(-1).data
        block_bytes = self._buffers.shape[1]
        took = seconds(lambda: file_tier(str(folder), memory, block_bytes, write))
        return self._buffers.nbytes / took / 1e9

    def _emptied(self, name: str) -> Path:
        folder = self._folder / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        return folder

    def _store(self, name: str, fresh: bool) -> DiskStore:
        if fresh:
            folder = self._emptied(name)
            descriptors = [os.open(folder / file, os.O_RDWR | os.O_CREAT, 0o600) for file in FILES]
            volume = Volume(*descriptors)
            self._stores[name] = DiskStore([volume], Format(self._buffers.shape[1], _TOKENS, 0))
            os.posix_fallocate(volume.data, 0, self._buffers.nbytes)
            if not use_direct_io(volume.data):
                raise OSError("this filesystem has no direct I/O: choose another with --disk-path")
        return self._stores[name]

    def _rate(self, write: bool, move: Callable[[int, int], object]) -> float:
        """Move every block with the disk tier's own threads and request sizes, and return GB/s."""
        count, block_bytes = self._buffers.shape
        step = max((WRITE_BYTES if write else LANE_BYTES) // block_bytes, 1)
        spans = [(start, min(start + step, count)) for start in range(0, count, step)]
        with ThreadPoolExecutor(WRITERS_PER_DRIVE if write else LANES_PER_DRIVE) as threads:
            took = seconds(lambda: list(threads.map(lambda span: move(*span), spans)))
        return self._buffers.nbytes / took / 1e9


def measure(root: Path, size: int, rounds: int, with_vllm: bool) -> Iterator[Figure]:
    """Time writes and reads of `size` bytes under `root`, for each size of block."""
    for model, block_bytes in _BLOCKS.items():
        with tempfile.TemporaryDirectory(prefix="kvtier-bench-", dir=root) as folder:
            disk = _Disk(Path(folder), size, block_bytes)
            ways = {"raw direct I/O": disk.raw, "kvtier": disk.kvtier}
            if with_vllm:
                ways["vLLM's file tier"] = disk.vllm
            for write, work in ((True, "Disk writes"), (False, "Cold disk reads")):
                yield from race(f"{work}, {model}", "GB/s", ways, rounds, write)
