"""Copies the blocks that the device will evict next, so that no step has to wait for them."""

from collections.abc import Sequence

from .._ledger.ledger import Ledger
from .engine import Engine
from .host_loans import HostLoans
from .offload import DeviceChanges, Offloader

_HOST_SHARE = 0.25
_DEVICE_DIVISOR = 4  # A batch has at most the device's blocks divided by this.
_STEPS_AHEAD = 2  # A batch has at most the blocks that this many full steps can fill.


class CopyAhead:
    """Follows the head of vLLM's free queue. The manager's lock guards it."""

    def __init__(
        self, engine: Engine, ledger: Ledger, offloader: Offloader, loans: HostLoans
    ) -> None:
        self._ledger = ledger
        self._offloader = offloader
        self._account = loans.open_account(_HOST_SHARE)
        groups = engine.shape.groups
        blocks_a_step = sum(-(-engine.step_tokens // group.block_size) for group in groups)
        self._most = min(_STEPS_AHEAD * blocks_a_step, engine.device_blocks // _DEVICE_DIVISOR)
        self._evicted = 0  # Since the last look at the queue.

    def next_to_copy(self, changes: DeviceChanges) -> Sequence[int]:
        """The device blocks to copy now, from the head of vLLM's free queue.

        The result is empty until the device has evicted half a batch since the last batch.
        """
        if not changes.reused:
            return ()
        self._evicted += len(changes.reused)
        count = min(self._most, self._account.quota)
        if not count or self._evicted <= count // 2:
            return ()
        self._evicted = 0
        return changes.next_to_go(count)

    def copy(self, blocks: Sequence[int]) -> None:
        # vLLM evicts a chain's end first, and its start is the part to keep.
        rows = self._offloader.rows_in(blocks)[::-1]
        self._ledger.host.expect(set(rows))
        self._account.copy_from_device(rows)
