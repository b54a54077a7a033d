"""vLLM's extensible cache over host memory. On a GPU it is the default."""

import copy
from itertools import accumulate
from unittest import mock

import torch
from vllm.v1.worker import extensible_kv_cache


class _Reservation:
    """Stands in for the address range that vLLM maps with CUDA's virtual memory calls."""

    physical_bytes = 0

    def __init__(self, memory, capacities):
        self._memory = memory
        self._starts = [0, *accumulate(capacities)]

    def resize_segments_(self, sizes, zero_new):
        self._sizes = sizes

    def segment_view(self, segment):
        return torch.from_numpy(self._memory[self._starts[segment] :][: self._sizes[segment]])


def committed_views(reserved, blocks, layout, memory):
    """The tensors that a connector gets once `blocks` of the `reserved` cache are committed."""

    def reserve(size, segment_capacities, **_):
        return _Reservation(memory, segment_capacities)

    with mock.patch.object(extensible_kv_cache, "ExtensibleTensor", reserve):
        cache = extensible_kv_cache.ExtensibleKVCache(reserved, torch.device("cpu"), layout)
    cache.commit(blocks)
    committed = copy.copy(reserved)
    committed.num_blocks = blocks
    return cache.committed_views(committed, layout)
