"""The news for vLLM's own event stream: what arrives in the tiers below the device, or leaves."""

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
    """Blocks have arrived in a tier, as a chain, or have left it, with only their `hashes`."""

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
        """A bounded number of changes. With `at_least_one`, a repeat stands in for no news."""
        changes = list(self._news())
        # Until the news is out, the reader may know blocks that have been purged.
        if not self.tracker.feed.rows:
            rows = self._repeats.take()
            if at_least_one and not changes:
                rows = rows or self._repeats.any_row()
            changes += self._again(rows)
        self.tracker.release()
        return changes

    def _news(self) -> Iterator[TierChange]:
        """vLLM's stream cannot say that one tier was cleared, so that comes as departures."""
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
