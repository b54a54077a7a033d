"""Gathers the blocks that decoding fills one at a time, since batches cost the manager less.

A *fill* is the report that some of a request's device blocks are complete.
"""

from collections.abc import Iterable, Sequence

from ..tiering._ledger import Shape
from ..tiering._scheduler import Filled, RequestState

BUSY_FILLS = 4  # With fewer fills than this in a step, holding them back gains little.
_RUN_BLOCKS = 16  # A run is handed on when it has this many blocks.


class GeneratedBlocks:
    """Complete blocks that the manager has not been told of yet. The scheduler's thread owns it.

    The blocks that are held back for one request and group are a *run*. The manager is told of a
    request's runs when one is full, when the request ends, and before one of their blocks is
    reused.
    """

    def __init__(self, shape: Shape) -> None:
        self._sizes = [group.block_size for group in shape.groups]
        self._runs: dict[RequestState, dict[int, Filled]] = {}  # By request, and then by group.
        self._owners: dict[int, tuple[Filled, int]] = {}  # By device block: its run and its number.

    def gather(self, filled: Sequence[Filled], ending: Iterable[RequestState]) -> list[Filled]:
        """Take in a step's fills, and return what the manager must be told now, in order."""
        due: list[Filled] = []
        is_busy = len(filled) >= BUSY_FILLS
        for fill in filled:
            request, group, blocks, tail_end, is_loaded = fill
            if tail_end or is_loaded:
                due.append(fill)
                continue
            if not self._owners.keys().isdisjoint(blocks.values()):
                due += self.take_any_of(blocks.values())
            runs = self._runs.get(request)
            run = runs.get(group) if runs else None
            number, block = next(iter(blocks.items()))
            is_generated = (number + 1) * self._sizes[group] > request.prompt.prompt_tokens
            is_repeated = run is not None and number in run.blocks
            can_wait = is_busy and is_generated and len(blocks) == 1 and not is_repeated
            if not can_wait:
                due += self._take(request)  # The request's earlier blocks must go first.
                due.append(fill)
                continue
            if run is None:
                run = Filled(request, group, {})
                self._runs.setdefault(request, {})[group] = run
            run.blocks[number] = block
            self._owners[block] = (run, number)
            if len(run.blocks) >= _RUN_BLOCKS:
                due += self._take(request)
        for request in ending:
            due += self._take(request)
        return due

    def take_any_of(self, blocks: Iterable[int]) -> list[Filled]:
        """Take all the runs of each request that has one of these blocks held back."""
        due: list[Filled] = []
        for block in blocks:
            if block in self._owners:
                run, _ = self._owners[block]
                due += self._take(run.request)
        return due

    def forget(self, lost: Iterable[int]) -> None:
        """Drop blocks that have lost their hashes, so that the manager is never told of them."""
        for block in lost:
            if owner := self._owners.pop(block, None):
                run, number = owner
                del run.blocks[number]

    def _take(self, request: RequestState) -> list[Filled]:
        runs = [run for run in self._runs.pop(request, {}).values() if run.blocks]
        for run in runs:
            for block in run.blocks.values():
                del self._owners[block]
        return runs
