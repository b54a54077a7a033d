"""Brings what the engine's own shard holds back into the ledger, a batch at a time."""

from array import array
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import numpy.typing as npt

from .._ledger.ledger import Ledger
from .._ledger.table import Rows
from .entering import enter_own_blocks
from .links import Links
from .records import RECORD, Records, Restored
from .scan import Found

_RELEASED_AT_ONCE = 1024


def admit_records(
    ledger: Ledger, rows: Rows, records: Records, confirmed: Sequence[bytes]
) -> npt.NDArray[np.bool_]:
    """Which of a batch's records can be served. Their rows get the worth that was saved.

    A record needs a row, must be on every rank, and must not be covered by an erasure. `confirmed`
    has each other rank's answer for the batch.
    """
    is_everywhere = records["slot"] > 0
    for answer in confirmed:
        is_everywhere &= np.frombuffer(answer, bool)
    admitted = ledger.origins.admit(np.where(is_everywhere, rows, 0), records["born"])
    ledger.valuation.recall(rows[admitted], records["worth"][admitted], records["until"][admitted])
    return admitted


class Restorer:
    """One reading-back of the engine's own shard, in the scheduler's process.

    Until `close`, every slot and link that the files could hold counts as taken.
    """

    def __init__(self, ledger: Ledger, links: Links, found: Found, unmaps: bool) -> None:
        """`unmaps` says that the filesystem can punch holes.

        Slots that are found empty are then retired: not used until they get disk space anew.
        """
        self.count = 0  # The records that are served again.
        self._unmaps = unmaps
        self._ledger = ledger
        self._links = links
        ledger.disk.slots.start_over(found.last_slot)
        ledger.disk.slots.limit = found.last_slot
        links.slots.start_over(found.last_link)
        self._used_slots = np.zeros(found.last_slot + 1, bool)
        self._used_links = np.zeros(found.last_link + 1, bool)
        # Rows with a link and no record. They are held, as a later batch may descend from them.
        self._ancestors = array("i")
        self._closing = self._close()

    def add(self, batch: Restored, confirmed: Sequence[bytes], refused: Collection[bytes]) -> None:
        """Enter a batch in the ledger. The arguments are those that `ReadBack.run` gives."""
        ledger = self._ledger
        records = np.frombuffer(batch.records, RECORD)
        rows = enter_own_blocks(ledger, batch, refused, self._links)
        is_entered = rows > 0
        is_served = admit_records(ledger, rows, records, confirmed)
        links = records["link"][is_entered]
        slots = records["slot"][is_served]
        self._links.adopt(rows[is_entered], links)
        ledger.disk.adopt(rows[is_served], slots)
        self._used_links[links] = True
        self._used_slots[slots] = True
        ancestors = rows[is_entered & ~is_served]
        ledger.blocks.retain_array(ancestors)
        self._ancestors.extend(ancestors.tolist())
        self.count += len(slots)

    def close(self) -> Iterator[None]:
        """Free the ancestors, links and slots that no record needs. It yields between short steps.

        A second caller goes on where the first has stopped.
        """
        # With `yield from`, a caller that is abandoned would close the work for the next one too.
        for _ in self._closing:
            yield

    def _close(self) -> Iterator[None]:
        while self._ancestors:
            rows = self._ancestors[-_RELEASED_AT_ONCE:]
            del self._ancestors[-_RELEASED_AT_ONCE:]
            for row in rows:
                self._links.detach(row)
            self._ledger.blocks.release(rows)
            if self._ancestors:
                yield
        yield from self._links.slots.give_unless(self._used_links)
        yield from self._ledger.disk.slots.give_unless(self._used_slots, retire=self._unmaps)
