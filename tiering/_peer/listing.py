"""What an engine offers its pool, and what each partition of the directory has yet to hear."""

from functools import partial
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from .._ledger.ledger import Ledger
from .._ledger.table import GPU, HOST, column
from .._runtime.tasks import in_steps
from .._runtime.waiting import Condition, Deadline, Task, Wait
from .directory import PARTITIONS, pack

_GATHER_SECONDS = 0.02
_ROWS_AT_A_TIME = 2048
_NOT_LISTED = 0


def digest(key: bytes) -> int:
    """A block's name in the directory. It fits a signed 64-bit integer, and is never 0."""
    return max(xxh3_64_intdigest(key) >> 1, 1)


def partition_of(name: int) -> int:
    """The partition that lists the block with this digest."""
    return name % PARTITIONS


class News(NamedTuple):
    """One message to a partition. Each field has packed digests."""

    added: bytes
    removed: bytes


class PoolListing:
    """The blocks on offer. It is in the scheduler's process, and the manager's lock guards it.

    A block is listed while it is in any of `tiers`, so a move between them is no news.
    """

    def __init__(self, ledger: Ledger, tiers: int) -> None:
        self._ledger = ledger
        self._tiers = tiers
        # The digest of each listed row. The listing keeps a reference to such a row. Otherwise the
        # row could be freed and its block entered in a new row, and the late news of the old row's
        # removal would strike the block off.
        self._digests = column(ledger.blocks.size, "q")
        # For each partition, the digests that have changed, and whether each is now on offer.
        self._news: list[dict[int, bool]] = [{} for _ in range(PARTITIONS)]
        self._caught_up = Condition()
        self._feed = ledger.states.open_feed()

    def follow_ledger(self, ledger_changed: Condition) -> Task[None]:
        """Turn the ledger's changes into news, for as long as the engine runs."""
        while True:
            if not self._feed.rows:
                yield from ledger_changed.until(lambda: self._feed.rows)
                yield Wait(seconds=_GATHER_SECONDS)
            self.catch_up(_ROWS_AT_A_TIME)
            yield Wait(seconds=0)

    def follow_checks(self, weights_checked: Condition) -> Task[None]:
        """Look at blocks again once a check of the weights has vouched for them."""
        ledger = self._ledger
        seen = 0  # The last step whose blocks have been looked at again.
        while True:
            yield from weights_checked.until(partial(self._is_checked_past, seen))
            checked = ledger.vouching.checked
            yield from in_steps(ledger.tell_computed_after(seen, _ROWS_AT_A_TIME))
            seen = checked

    def catch_up(self, limit: int) -> None:
        """Look at up to `limit` changed rows, and list each or strike it off."""
        blocks = self._ledger.blocks
        rows = self._feed.rows
        digests = self._digests
        for _ in range(min(limit, len(rows))):
            row = rows.popleft()
            name = digests[row]
            is_offered = self._is_offered(row)
            if is_offered and name == _NOT_LISTED:
                name = digest(blocks.contents.key(row))
                digests[row] = name
                blocks.retain(row)
                self._add_news(name, is_offered)
            elif not is_offered and name != _NOT_LISTED:
                digests[row] = _NOT_LISTED
                blocks.release((row,))
                self._add_news(name, is_offered)
        self._caught_up.notify()

    def until_news(self, partition: int, deadline: Deadline) -> Task[None]:
        yield from self._caught_up.until(lambda: self._news[partition], deadline)

    def changes(self, partition: int) -> News:
        """Take the news since the partition's last turn."""
        news = self._news[partition]
        self._news[partition] = {}
        added = [name for name, is_offered in news.items() if is_offered]
        removed = [name for name, is_offered in news.items() if not is_offered]
        return News(pack(added), pack(removed))

    def everything(self, partition: int) -> News:
        """All of a partition's listed blocks, for one that starts afresh. It clears the news."""
        self._news[partition] = {}
        digests = np.asarray(self._digests)[: self._ledger.blocks.top + 1]
        listed = digests[(digests != _NOT_LISTED) & (digests % PARTITIONS == partition)]
        return News(pack(listed), b"")

    def _is_offered(self, row: int) -> bool:
        ledger = self._ledger
        tiers = self._tiers
        if not ledger.vouching.is_vouched(row):  # Its copies in memory may not leave the engine.
            tiers &= ~(GPU | HOST)
        return ledger.where.is_in(row, tiers) and bool(ledger.storable[row])

    def _add_news(self, name: int, is_offered: bool) -> None:
        """Note a change for the directory.

        If the block already has an unsent change, that is the opposite one, and the two cancel.
        This bounds the backlog.
        """
        news = self._news[partition_of(name)]
        if name in news:
            del news[name]
        else:
            news[name] = is_offered

    def _is_checked_past(self, step: int) -> bool:
        return self._ledger.vouching.checked > step
