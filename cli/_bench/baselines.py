"""vLLM's own offloading parts, driven as `kvtier bench` drives kvtier's."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count, takewhile
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from vllm.v1.kv_offload.base import LookupResult, ReqContext
from vllm.v1.kv_offload.cpu.manager import CPUOffloadingManager
from vllm.v1.kv_offload.tiering.fs.io import batch_load_block, batch_store_block

from ...kv_connector._vllm.releases import release

_FILE_THREADS = 16  # Its default.


def cpu_manager(blocks: int, policy: str = "lru") -> Callable[[Sequence[bytes]], int]:
    """Gives a function that serves one request, and returns the blocks that it hit."""
    manager = CPUOffloadingManager(blocks, policy)
    numbers = count()
    options = release.store_options()

    def serve(keys: Any) -> int:
        manager.on_new_request(context := ReqContext(str(next(numbers))))
        answers = (manager.lookup(key, context) is LookupResult.HIT for key in keys)
        if found := keys[: sum(takewhile(bool, answers))]:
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
    """The copy that vLLM chooses for pages of this size, with its descriptors made beforehand."""
    ends = (on_host, on_device) if to_device else (on_device, on_host)
    descriptors = (torch.from_numpy(a).pin_memory() for a in (*ends, np.full(len(on_host), page)))
    copy = release.page_copy(page, to_device)
    return partial(copy, *descriptors, is_src_access_order_any=to_device)


def file_tier(folder: str, memory: memoryview, block_bytes: int, write: bool) -> None:
    """Write all of `memory` as a file for each block, or read it back."""
    move = batch_store_block if write else batch_load_block
    blocks = len(memory) // block_bytes

    def share(thread: int) -> None:
        numbers = range(thread, blocks, _FILE_THREADS)
        paths = [f"{folder}/{n}" for n in numbers]
        offsets = [n * block_bytes for n in numbers]
        move(paths, memory, offsets, block_bytes)

    with ThreadPoolExecutor(_FILE_THREADS) as pool:
        list(pool.map(share, range(_FILE_THREADS)))
