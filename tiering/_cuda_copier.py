"""Copies on an NVIDIA GPU: by its copy engines, and by a kernel for loads of small pages."""

from collections.abc import Sequence
from typing import Protocol

from ._arena import Arena
from ._copies import Indices, by_group
from ._cuda import Driver
from ._dma import Dma
from ._jobs import Moves
from ._pages import Run
from ._pinning import Pinner
from ._streams import CopyPath

SMALL_PAGE = 28 << 10


class _Mover(Protocol):
    def copy(self, blocks: Indices, rows: Indices, to_device: bool) -> None: ...


def suits_kernel(run: Run) -> bool:
    return run.length < SMALL_PAGE and not any(figure % 8 for figure in run.figures)


class CudaCopier:
    """Stores never use the kernel. They run beside most steps, which need all the SMs."""

    def __init__(
        self, runs: Sequence[Sequence[Run]], arena: Arena, driver: Driver, with_kernel: bool
    ) -> None:
        self.path: CopyPath = "kernel" if with_kernel else "dma"
        self._pinner = Pinner(driver, arena)
        self._stores: list[list[_Mover]] = [[Dma(g, arena, driver)] if g else [] for g in runs]
        self._loads = self._stores
        if with_kernel:
            self._loads = [_with_kernel(group, arena, driver) for group in runs]

    def pin(self, rows: int) -> None:
        self._pinner.pin(rows)

    def copy(self, moves: Moves, to_device: bool) -> None:
        for group, blocks, rows in by_group(moves):
            for mover in (self._loads if to_device else self._stores)[group]:
                mover.copy(blocks, rows, to_device)

    def close(self) -> None:
        self._pinner.close()


def _with_kernel(runs: Sequence[Run], arena: Arena, driver: Driver) -> list[_Mover]:
    from ._kernel import Kernel

    # Asked first, since a kernel that faults takes the whole engine with it.
    if not driver.kernels_reach_pinned_memory():
        raise RuntimeError("kernels on this GPU cannot address pinned host memory")
    movers: list[_Mover] = []
    if small := [run for run in runs if suits_kernel(run)]:
        movers.append(Kernel(small, arena))
    if large := [run for run in runs if not suits_kernel(run)]:
        movers.append(Dma(large, arena, driver))
    return movers
