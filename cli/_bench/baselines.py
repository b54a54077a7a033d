"""vLLM's own offloading parts, driven as `kvtier bench` drives kvtier's."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from vllm.v1.kv_offload.base import LookupResult, ReqContext
from vllm.v1.kv_offload.cpu.manager import CPUOffloadingManager
from vllm.v1.kv_offload.tiering.fs.io import batch_load_block, batch_store_block

from ...kv_connector._vllm.releases import release

_FILE_THREADS = 16  # This is the default of vLLM's file tier.


def cpu_manager(blocks: int, policy: str = "lru") -> Callable[[Sequence[bytes]], int]:
    """Return a function that serves one request by vLLM's manager, and counts its hits."""
    manager = CPUOffloadingManager(blocks, policy)
    numbers = count()
    options = release.store_options()

    def serve(keys: Any) -> int:
        context = ReqContext(str(next(numbers)))
        manager.on_new_request(context)
        found = []
        for key in keys:
            if manager.lookup(key, context) is not LookupResult.HIT:
                break
            found.append(key)
        if found:
            manager.prepare_load(found, context)
            manager.complete_load(found, context)
        if store := manager.prepare_store(keys, context, **options):
            manager.complete_store(store.keys_to_store, context, **options)
        manager.on_request_finished(context)
        return len(found)

    return serve


def page_copy(
    on_device: npt.NDArray[np.int64], on_host: npt.NDArray[np.int64], page: int, to_device: bool
) -> Callable[[], object]:
    """Return the copy that vLLM chooses for pages of this size, with its descriptors ready."""
    sources = on_host if to_device else on_device
    targets = on_device if to_device else on_host
    sizes = np.full(len(on_host), page)
    descriptors = [torch.from_numpy(array).pin_memory() for array in (sources, targets, sizes)]
    copy = release.page_copy(page, to_device)
    return partial(copy, *descriptors, is_src_access_order_any=to_device)


def file_tier(folder: str, memory: memoryview, block_bytes: int, write: bool) -> None:
    """Write all of `memory` as a file for each block, or read it back."""
    move = batch_store_block if write else batch_load_block
    blocks = len(memory) // block_bytes

    def move_share(thread: int) -> None:
        numbers = range(thread, blocks, _FILE_THREADS)
        paths = [f"{folder}/{n}" for n in numbers]
        offsets = [n * block_bytes for n in numbers]
        move(paths, memory, offsets, block_bytes)

    with ThreadPoolExecutor(_FILE_THREADS) as pool:
        list(pool.map(move_share, range(_FILE_THREADS)))
