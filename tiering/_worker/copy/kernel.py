"""A Triton kernel that loads small pages from the pinned arena.

The copy engines take about as long over a small page as over a large one. A few SMs that address
the arena themselves keep the bus to the host full.

A *run* is one contiguous piece of a block's bytes in the cache tensors (`pages.py`). The kernel
cuts runs into *chunks* of at most `WORDS` words.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from ..arena import Arena
from .copiers import Indices
from .pages import Run

PROGRAMS = 12  # Each takes an SM from the model. vLLM found that 12 fill an H100's bus.
# A program moves this many chunks of 8-byte words at a time.
CHUNKS = 8
WORDS = 512
WARPS = 8
_CHUNK_BYTES = WORDS * 8


@triton.jit(do_not_specialize=["chunks", "count", "arena", "buffer_bytes"])  # type: ignore[untyped-decorator]
def copy_chunks(  # type: ignore[no-untyped-def]
    table, chunks, moves, count, arena, buffer_bytes, CHUNKS: tl.constexpr, WORDS: tl.constexpr
) -> None:
    """Copy `count` blocks from the arena, which starts at the address `arena`, to the device.

    `table` has a row of four numbers for each of a block's `chunks` chunks: the fields of a
    `Placement`. `moves` has the numbers of the blocks, and then those of their buffers.
    """
    words = tl.arange(0, WORDS)[None, :]
    first = tl.program_id(0) * CHUNKS
    while first < count * chunks:
        item = first + tl.arange(0, CHUNKS)
        move = item // chunks
        entry = table + item % chunks * 4
        wanted = move < count
        block = tl.load(moves + move, wanted, 0)
        buffer = tl.load(moves + count + move, wanted, 0)
        on_device = tl.load(entry) + block * tl.load(entry + 1)
        on_host = arena + buffer * buffer_bytes + tl.load(entry + 2)
        mask = wanted[:, None] & (words * 8 < tl.load(entry + 3)[:, None])
        device_words = on_device.to(tl.pointer_type(tl.int64))[:, None] + words
        host_words = on_host.to(tl.pointer_type(tl.int64))[:, None] + words
        tl.store(device_words, tl.load(host_words, mask), mask)
        first += tl.num_programs(0) * CHUNKS


class Kernel:
    """Loads some of one group's runs, whose placements must be in whole 8-byte words."""

    def __init__(self, runs: Sequence[Run], arena: Arena) -> None:
        self._arena = arena
        chunks = []
        for run in runs:
            address, stride, offset, length = run.placement
            for at in range(0, length, _CHUNK_BYTES):
                chunks.append((address + at, stride, offset + at, min(length - at, _CHUNK_BYTES)))
        self._table = torch.tensor(chunks, dtype=torch.int64, device=runs[0].pages.device)

    def load(self, blocks: Indices, buffers: Indices) -> None:
        table = self._table
        moves = torch.from_numpy(np.stack([blocks, buffers])).to(table.device, non_blocking=True)
        copy_chunks[(PROGRAMS,)](
            table,
            len(table),
            moves,
            len(blocks),
            self._arena.buffers.ctypes.data,
            self._arena.buffer_bytes,
            CHUNKS,
            WORDS,
            num_warps=WARPS,
        )
