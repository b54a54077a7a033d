"""Pins the arena for a GPU, a little at a time, while the engine serves."""

import contextlib
import math
import mmap
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..._config.sizes import format_size
from ..arena import Arena
from .cuda import CudaDriver

PIECE_BYTES = 8 << 20
# A registration holds a lock in the driver that the model's own calls need. So each is followed by
# a pause of this many times its length.
_PAUSE = 2.0
LEAST_FREE_BYTES = 256 << 20
"""The GPU memory that must stay free: half of what vLLM leaves for allocations outside torch."""


class Pinner:
    """Pins an arena piece by piece. Only one thread at a time may use it."""

    def __init__(self, driver: CudaDriver, arena: Arena) -> None:
        self._driver = driver
        self._arena = arena
        # A piece ends where a buffer ends, so that no copy spans two pieces. It also ends where a
        # page ends, so that no page is in two pieces. Both hold at multiples of `least` buffers.
        least = mmap.PAGESIZE // math.gcd(arena.buffer_bytes, mmap.PAGESIZE)
        self._piece_blocks = max(PIECE_BYTES // (least * arena.buffer_bytes), 1) * least
        self._pieces: list[int] = []  # The address of each pinned piece.
        self._resume_at = 0.0

    def pin(self, buffers: int) -> None:
        """Pin the arena's first `buffers` buffers. Raises `RuntimeError` or `OSError`."""
        driver = self._driver
        arena = self._arena
        size = self._piece_blocks
        flags = driver.api.CU_MEMHOSTREGISTER_PORTABLE | driver.api.CU_MEMHOSTREGISTER_DEVICEMAP
        with _near(driver.device):
            for start in range(len(self._pieces) * size, buffers, size):
                piece = arena.buffers[start : start + size]
                arena.commit(start, start + len(piece))
                time.sleep(max(self._resume_at - time.monotonic(), 0))
                self._require_device_memory()
                whole_pages = -(-piece.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
                began = time.monotonic()
                driver.call("cuMemHostRegister", piece.ctypes.data, whole_pages, flags)
                self._resume_at = began + (time.monotonic() - began) * (1 + _PAUSE)
                self._pieces.append(piece.ctypes.data)

    def close(self) -> None:
        while self._pieces:
            self._driver.call("cuMemHostUnregister", self._pieces.pop())

    def _require_device_memory(self) -> None:
        free, _ = self._driver.call("cuMemGetInfo")
        if free < LEAST_FREE_BYTES:
            raise RuntimeError(
                f"pinning host memory takes GPU memory too, and only {format_size(free)} of that is"
                " free: lower vLLM's --gpu-memory-utilization, or host_size"
            )


@contextlib.contextmanager
def _near(device: torch.device) -> Iterator[None]:
    """Run this thread beside the GPU, so that the pages it touches first are on that NUMA node."""
    allowed = os.sched_getaffinity(0)
    with contextlib.suppress(OSError, ValueError, AttributeError):
        gpu: Any = torch.cuda.get_device_properties(device)
        name = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
        listed = Path("/sys/bus/pci/devices", name, "local_cpulist").read_text()
        near = _parse_cpu_list(listed) & allowed
        os.sched_setaffinity(0, near or allowed)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def _parse_cpu_list(listed: str) -> set[int]:
    """The CPUs in one of Linux's lists, such as `0-3,8`."""
    cpus: set[int] = set()
    for span in listed.split(","):
        ends = [int(end) for end in span.split("-")]
        cpus.update(range(ends[0], ends[-1] + 1))
    return cpus
