"""Fetches stored blocks from the workers, and has the ranks and the engine check them."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from .._ledger.extras import are_sound
from .._runtime.threads import ThreadPool
from .._runtime.typed_calls import Replies
from .._runtime.waiting import Task, Wait
from .._scheduler.engine import Vet
from .records import Restored


class ReadBack(NamedTuple):
    """Reads the engine's own shard or another's, on behalf of a task of the manager."""

    vet: Vet  # Whether the engine accepts a block's extras. It may read an adapter's files.
    helper: ThreadPool

    def run(
        self,
        fetch: Callable[[], Replies[Restored | None]],
        confirm: Callable[[bytes], Task[list[bytes]]],
        enter: Callable[[Restored, Sequence[bytes], Collection[bytes]], None],
    ) -> Task[None]:
        """Give `enter` each batch, until `fetch` has no more.

        `fetch` asks the first rank for a batch. `confirm` asks the other leaders which of the
        batch's records they have too. `enter` gets their answers, and the extras to refuse.
        """
        fetching = fetch()
        while True:
            (batch,) = yield from fetching.results()
            if not batch:
                return
            fetching = fetch()  # The next batch is read while this one is entered.
            answers = yield from confirm(batch.records)
            refused = yield from self._refused_extras(batch)
            enter(batch, answers, refused)

    def _refused_extras(self, batch: Restored) -> Task[set[bytes]]:
        extras = set(batch.extras.values())
        if not extras:
            return set()
        refused = self.helper.submit(partial(_refused, self.vet, extras))
        yield Wait([refused])
        return refused.result()


def _refused(vet: Vet, found: set[bytes]) -> set[bytes]:
    return {extras for extras in found if not (are_sound(extras) and vet(extras))}
