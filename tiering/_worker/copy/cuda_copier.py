"""Copies on an NVIDIA GPU: by its copy engines, and by a kernel for loads of small pages.

A *run* is one contiguous piece of a block's bytes in the cache tensors (`pages.py`).
"""

from collections.abc import Callable, Sequence

from ..._runtime.messages import CopyPath, Moves
from ..arena import Arena
from .copiers import Indices, by_group
from .cuda import CudaDriver
from .dma import Dma
from .pages import Run
from .pinning import Pinner

SMALL_PAGE = 28 << 10  # The copy engines are slow on runs of fewer bytes than this.
_WORD_BYTES = 8  # The kernel moves whole words.

_CopyBlocks = Callable[[Indices, Indices], None]  # Takes the blocks, and then their buffers.


def suits_kernel(run: Run) -> bool:
    """Whether a run is small enough to gain from the kernel, and aligned as the kernel needs."""
    is_aligned = all(figure % _WORD_BYTES == 0 for figure in run.placement)
    return run.length < SMALL_PAGE and is_aligned


class CudaCopier:
    """Copies by DMA, and can load small pages by kernel.

    Stores never use the kernel: they run beside steps, and must not take SMs from the model.
    """

    def __init__(
        self, runs: Sequence[Sequence[Run]], arena: Arena, driver: CudaDriver, with_kernel: bool
    ) -> None:
        self.path: CopyPath = "kernel" if with_kernel else "dma"
        self._pinner = Pinner(driver, arena)
        whole = [Dma(group, arena, driver) for group in runs]
        self._stores: list[list[_CopyBlocks]] = [[dma.store] for dma in whole]
        self._loads: list[list[_CopyBlocks]] = [[dma.load] for dma in whole]
        if with_kernel:
            self._loads = [_with_kernel(group, arena, driver) for group in runs]

    def pin(self, buffers: int) -> None:
        self._pinner.pin(buffers)

    def copy(self, moves: Moves, to_device: bool) -> None:
        copies = self._loads if to_device else self._stores
        for group, blocks, buffers in by_group(moves):
            for copy in copies[group]:
                copy(blocks, buffers)

    def close(self) -> None:
        self._pinner.close()


def _with_kernel(runs: Sequence[Run], arena: Arena, driver: CudaDriver) -> list[_CopyBlocks]:
    """The calls that load one group: the kernel for its small runs, and DMA for the rest."""
    from .kernel import Kernel

    # Asked first, since a kernel that faults takes the whole engine with it.
    if not driver.kernels_reach_pinned_memory():
        raise RuntimeError("kernels on this GPU cannot address pinned host memory")
    loads: list[_CopyBlocks] = []
    if small := [run for run in runs if suits_kernel(run)]:
        loads.append(Kernel(small, arena).load)
    if large := [run for run in runs if not suits_kernel(run)]:
        loads.append(Dma(large, arena, driver).load)
    return loads
