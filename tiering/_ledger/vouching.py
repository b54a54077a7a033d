"""Which blocks in memory may leave the engine: for the disk, the bucket or a peer."""

from .table import column

NEVER = 1 << 62
"""Stands in for the step of a block that no check of the weights can vouch for."""


class Vouching:
    """How far the checks of the weights have come. The ledger owns it.

    A block is *vouched for* once a check that began after its step has found the weights as they
    were loaded. A block that came from a lasting tier, or from a script, is so from the start.
    """

    def __init__(self, rows: int) -> None:
        # By row: the last step that computed any of its copies on the device or in host memory.
        self.computed_in = column(rows, "q")
        self.checked = 0  # The last step that a check has covered.
        self.newest = 0  # The last step that needs one.
        self.is_over = False  # Once the weights have changed, no later block is vouched for.
        self.has_foreign = False  # Another connector has brought blocks.

    @property
    def needs_check(self) -> bool:
        return self.newest > self.checked and not self.is_over

    def is_vouched(self, row: int) -> bool:
        return self.computed_in[row] <= self.checked

    def is_waiting(self, row: int) -> bool:
        """Whether the next check can vouch for the row."""
        return self.checked < self.computed_in[row] < NEVER and not self.is_over

    def is_refused(self, row: int) -> bool:
        """Whether no check can ever vouch for the row, as when another connector loaded it."""
        return self.computed_in[row] == NEVER
