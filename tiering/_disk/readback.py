"""Fetches batches of stored blocks from the workers, and has each rank and the engine vouch."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from .._ledger.extras import are_sound
from .._runtime.tasks import ask, replies
from .._runtime.threads import ThreadPool
from .._runtime.waiting import Task, Wait
from .._scheduler.engine import Vet
from .._scheduler.tier import TierParts
from .records import Restored

SCAN_SECONDS = 1800.0
call = partial(ask, seconds=60.0)

Enter = Callable[[Restored, Sequence[bytes], Collection[bytes]], None]
"""It gets a batch, each other rank's answer for it, and the extras whose blocks to refuse."""


class ReadBack(NamedTuple):
    core: TierParts
    vetting: ThreadPool

    def run(self, enter: Enter, fetch: str, confirm: str, *shard: int) -> Task[None]:
        """The first rank names the records, and each of the others must have them too."""
        (first, *others), engine = self.core.workers.leaders, self.core.engine
        reply = first.call(fetch, *shard)
        while batch := (yield from replies([reply], fetch, SCAN_SECONDS, Restored | None))[0]:
            reply = first.call(fetch, *shard)  # It is read while this one is entered.
            confirmed = yield from call(others, confirm, *shard, batch.records)
            refused = set[bytes]()
            if extras := set(batch.extras.values()):
                yield Wait([vetted := self.vetting.submit(partial(_refused, engine.vet, extras))])
                refused = vetted.result()
            enter(batch, confirmed, refused)


def _refused(vet: Vet, found: set[bytes]) -> set[bytes]:
    return {extras for extras in found if not (are_sound(extras) and vet(extras))}
