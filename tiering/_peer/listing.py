"""What an engine offers its pool, and what each partition of the directory has yet to hear."""

import numpy as np
from xxhash import xxh3_64_intdigest

from .._ledger.ledger import Ledger
from .._ledger.states import ChangeFeed
from .._ledger.table import GPU, HOST, column
from .directory import PARTITIONS, pack


def digest(key: bytes) -> int:
    """A block's name in the directory. It is never 0, and its remainder picks the partition."""
    return xxh3_64_intdigest(key) >> 1 or 1


class Listing:
    """The blocks on offer. `Membership`'s tasks own it, in the scheduler's process.

    A block is listed while it is in any of `tiers`, so a move between them is no news.
    """

    def __init__(self, ledger: Ledger, tiers: int) -> None:
        self.feed = ChangeFeed()
        self.news: list[dict[int, bool]] = [{} for _ in range(PARTITIONS)]
        self._ledger = ledger
        self._tiers = tiers
        # A listed row is held, or its key could move to another row and be struck off by this one.
        self._digests = column(ledger.blocks.size, "q")
        ledger.states.feeds.append(self.feed)

    def catch_up(self, limit: int) -> None:
        ledger = self._ledger
        rows = self.feed.rows
        digests = self._digests
        tiers = ledger.states.tiers
        storable = ledger.storable
        blocks = ledger.blocks
        for _ in range(min(limit, len(rows))):
            row = rows.popleft()
            lent = self._tiers if ledger.vouching.is_vouched(row) else self._tiers & ~(GPU | HOST)
            offered = bool(tiers[row] & lent and storable[row])
            if offered == bool(name := digests[row]):
                continue
            if offered:
                digests[row] = name = digest(blocks.contents.key(row))
                blocks.retain(row)
            else:
                digests[row] = 0
                blocks.release((row,))
            # Changes that undo each other cancel, which bounds the news however long it waits.
            if self.news[name % PARTITIONS].pop(name, None) is None:
                self.news[name % PARTITIONS][name] = offered

    def changes(self, partition: int) -> tuple[bytes, bytes]:
        """The digests added and removed since the partition's last turn."""
        news = self.news[partition]
        self.news[partition] = {}
        added = [name for name, offered in news.items() if offered]
        return pack(added), pack([name for name, offered in news.items() if not offered])

    def everything(self, partition: int) -> tuple[bytes, bytes]:
        self.news[partition] = {}
        digests = np.asarray(self._digests)[: self._ledger.blocks.top + 1]
        listed = digests[(digests != 0) & (digests % PARTITIONS == partition)]
        return listed.astype("<i8").tobytes(), b""
