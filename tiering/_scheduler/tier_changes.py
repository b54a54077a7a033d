"""The news for vLLM's own event stream: what arrives in the tiers below the device, or leaves.

A *repeat* announces a block again, for routers that joined after it was first announced.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from .._ledger.changes import ChangeTracker, chains
from .._ledger.ledger import Ledger, TrackedRequest
from .._ledger.repeats import Repeats
from .._ledger.table import GPU
from .event_source import ChainFacts, batch_blocks, describe, tier_names

_BLOCKS_A_STEP = 4096
_TOKENS_A_STEP = 131_072


class TierChange(NamedTuple):
    """A chain of blocks has arrived in a tier, or some blocks have left one.

    For blocks that have left, only `blocks.hashes` is sure to be filled in.
    """

    tier: str
    group: int
    arrived: bool
    blocks: ChainFacts


class TierChanges:
    """Turns the ledger's changes into arrivals and departures. The manager's lock guards it."""

    def __init__(self, ledger: Ledger, served_bits: int) -> None:
        self.tracker = ChangeTracker(ledger, served_bits & ~GPU, priorities=False)
        self._ledger = ledger
        self._repeats = Repeats(ledger, self.tracker)
        self.tracker.start_over()

    @property
    def has_news(self) -> bool:
        """Whether there is something to tell. Any thread may ask."""
        return bool(self.tracker.feed.rows) or self._repeats.has_used

    def note_used(self, request: TrackedRequest) -> None:
        self._repeats.note_used(request.rows)

    def take(self, at_least_one: bool) -> list[TierChange]:
        """A bounded number of changes, and then the repeats that are due.

        With `at_least_one`, some block is repeated even if nothing else is to be told.
        """
        changes = list(self._news())
        # Repeats wait until all the news is out, or one could announce a purged block again.
        if not self.tracker.feed.rows:
            rows = self._repeats.take()
            if at_least_one and not changes:
                rows = rows or self._repeats.any_row()
            changes += self._again(rows)
        self.tracker.release()
        return changes

    def _news(self) -> Iterator[TierChange]:
        """The next arrivals and departures.

        vLLM's stream cannot say that one tier was cleared, so each of that tier's blocks departs.
        """
        ledger = self._ledger
        limit = min(_BLOCKS_A_STEP, max(_TOKENS_A_STEP // ledger.shape.width, 1))
        for group, old, new, rows in self.tracker.take(limit):
            if not old:
                self._repeats.note_said(rows)
            # Arrivals come first, so that a block which moves is never nowhere.
            for tier in tier_names(new & ~old):
                for chain in chains(ledger.blocks.parent, rows, batch_blocks(ledger)):
                    yield TierChange(tier, group, True, describe(ledger, group, chain))
            for tier in tier_names(old & ~new):
                gone = ChainFacts(ledger.blocks.contents.short_hashes(rows), None, [], None, None)
                yield TierChange(tier, group, False, gone)

    def _again(self, rows: list[int]) -> Iterator[TierChange]:
        """Tell of these rows again. Each leaves first, for readers that count its arrivals."""
        ledger = self._ledger
        told = self.tracker.told
        group_of = ledger.blocks.contents.group
        for (group, state), run in groupby(rows, lambda row: (group_of(row), told[row])):
            for chain in chains(ledger.blocks.parent, list(run), batch_blocks(ledger)):
                blocks = describe(ledger, group, chain)
                for tier in tier_names(state):
                    yield TierChange(tier, group, False, blocks)
                    yield TierChange(tier, group, True, blocks)
