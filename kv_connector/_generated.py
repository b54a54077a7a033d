"""Gathers the blocks that decoding fills one at a time, as the manager takes runs more cheaply."""

from collections.abc import Iterable, Sequence

from ..tiering._ledger import Shape
from ..tiering._scheduler import Filled, RequestState

BUSY_FILLS = 4  # With fewer in a step, there is little to gain.
_RUN_BLOCKS = 16


class GeneratedBlocks:
    """Complete blocks that the manager has not been told of yet. The scheduler's thread owns it.

    It is told once a request has a run of them, when the request ends, and before one is reused.
    """

    def __init__(self, shape: Shape) -> None:
        self._sizes = [group.block_size for group in shape.groups]
        self._runs: dict[RequestState, dict[int, Filled]] = {}  # By request, and then by group.
        self._owners: dict[int, tuple[Filled, int]] = {}  # By device block: its run and its number.

    def gather(self, filled: Sequence[Filled], ending: Iterable[RequestState]) -> list[Filled]:
        """Takes in a step's blocks, and gives those that are due."""
        due = list[Filled]()
        busy = len(filled) >= BUSY_FILLS
        for each in filled:
            request, group, blocks, tail_end, is_loaded = each
            if tail_end or is_loaded:
                due.append(each)
                continue
            if not self._owners.keys().isdisjoint(blocks.values()):
                due += self.take_any_of(blocks.values())
            runs = self._runs.get(request)
            run = runs.get(group) if runs else None
            number, block = next(iter(blocks.items()))
            generated = (number + 1) * self._sizes[group] > request.prompt.prompt_tokens
            if not (busy and generated) or len(blocks) > 1 or (run and number in run.blocks):
                due += *self._take(request), each
                continue
            if not run:
                run = self._runs.setdefault(request, {})[group] = Filled(request, group, {})
            run.blocks[number], self._owners[block] = block, (run, number)
            if len(run.blocks) >= _RUN_BLOCKS:
                due += self._take(request)
        return due + [run for request in ending for run in self._take(request)]

    def take_any_of(self, blocks: Iterable[int]) -> list[Filled]:
        """The runs of the requests that filled any of these."""
        owners = [self._owners[block][0].request for block in blocks if block in self._owners]
        return [run for request in owners for run in self._take(request)]

    def forget(self, lost: Iterable[int]) -> None:
        for block in lost:
            if owner := self._owners.pop(block, None):
                del owner[0].blocks[owner[1]]

    def _take(self, request: RequestState) -> list[Filled]:
        runs = [run for run in self._runs.pop(request, {}).values() if run.blocks]
        for run in runs:
            for block in run.blocks.values():
                del self._owners[block]
        return runs
