"""The start-up check of a copy path, against plain torch copies."""

from collections.abc import Callable, Sequence

import numpy as np

from ..._runtime.messages import Moves
from ..arena import Arena
from .copiers import Copier, TorchCopier
from .pages import Run, block_bytes


def prove(
    fast: Copier,
    runs: Sequence[Sequence[Run]],
    arena: Arena,
    piece_blocks: int,
    wait: Callable[[], None],
) -> None:
    """Send a pattern each way by the fast path, and bring it back by the plain one.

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
        last = len(group[0].pages) - 1
        count = min(piece_blocks if group is largest else 2, piece_blocks, last + 1)
        blocks = list(range(last, -1, -((last + 1) // count)))[:count]
        moves = Moves([number] * count, blocks, list(range(count)))
        buffers = arena.buffers[:count, : block_bytes(group)]
        copy(plain, moves, to_device=False)
        original = buffers.copy()
        pattern = random.integers(0, 256, buffers.shape, np.uint8)
        try:
            for there, back in ((fast, plain), (plain, fast)):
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
