"""The start-up check of a copy path, against plain torch copies.

A *run* is one contiguous piece of a block's bytes (`pages.py`). A *piece* is the most blocks that
one copy moves.
"""

from collections.abc import Callable, Sequence

import numpy as np

from ..._runtime.messages import Moves
from ..arena import Arena
from .copiers import Copier, TorchCopier
from .pages import Run, block_bytes

_FEW_BLOCKS = 2  # For each group but the one with the most runs.


def prove(
    fast: Copier,
    runs: Sequence[Sequence[Run]],
    arena: Arena,
    piece_blocks: int,
    wait: Callable[[], None],
) -> None:
    """Send a pattern to the device by the fast path and back by the plain one, and the reverse.

    The group with the most runs goes as a whole piece, which makes the largest batch that this
    engine will ever submit. `wait` returns when the copies are over. Raises `RuntimeError`.
    """
    plain = TorchCopier(runs, arena)
    random = np.random.default_rng(0)
    largest = max(runs, key=len)

    def copy(copier: Copier, moves: Moves, to_device: bool) -> None:
        try:
            copier.copy(moves, to_device)
        finally:
            wait()

    fast.pin(piece_blocks)
    for number, group in enumerate(runs):
        if not group:
            continue
        device_blocks = len(group[0].pages)
        wanted = piece_blocks if group is largest else _FEW_BLOCKS
        count = min(wanted, piece_blocks, device_blocks)
        # The blocks are spread evenly over the device, from its last one down.
        spacing = device_blocks // count
        blocks = list(range(device_blocks - 1, -1, -spacing))[:count]
        moves = Moves([number] * count, blocks, list(range(count)))
        buffers = arena.buffers[:count, : block_bytes(group)]
        copy(plain, moves, to_device=False)
        original = buffers.copy()
        pattern = random.integers(0, 256, buffers.shape, np.uint8)
        try:
            for there, back in ((fast, plain), (plain, fast)):
                # Inverted, so that what the first round left on the device cannot pass the second.
                buffers[:] = np.invert(pattern, out=pattern)
                copy(there, moves, to_device=True)
                buffers[:] = 0
                copy(back, moves, to_device=False)
                if not np.array_equal(buffers, pattern):
                    raise RuntimeError("a pattern came back changed")
        finally:
            buffers[:] = original
            copy(plain, moves, to_device=True)
            buffers[:] = 0
