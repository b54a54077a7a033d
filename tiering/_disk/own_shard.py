"""Claims a shard for the engine to write, and reads back what it holds."""

from collections.abc import Iterator

from .._ledger.ledger import Ledger
from .._runtime.rpc import RemoteError
from .._runtime.stats import Stats
from .._runtime.tasks import in_steps
from .._runtime.typed_calls import Replies
from .._runtime.waiting import Task, Wait
from .links import Links
from .ranks import Ranks
from .readback import ReadBack
from .restore import Restorer
from .shard import Claims, Shard
from .writers import RENEW_SECONDS

_MOST_SHARDS = 1024


class OwnShard:
    """The scheduler's side of the workers' `Shard`s. Its tasks raise `RemoteError`."""

    def __init__(
        self,
        ledger: Ledger,
        stats: Stats,
        shards: Ranks[Shard],
        links: Links,
        read_back: ReadBack,
        unmaps: bool,
    ) -> None:
        self.number = 0  # The shard that was claimed last, and is tried first.
        self._ledger = ledger
        self._stats = stats
        self._shards = shards
        self._links = links
        self._read_back = read_back
        self._unmaps = unmaps
        self._must_wipe = False
        self._reset_at = 0.0
        self._restorer: Restorer | None = None

    def claim(self, generation: int) -> Task[None]:
        """Lock the first free shard on every rank. The error's kind is "full" on a full drive."""
        for number in dict.fromkeys((self.number, *range(_MOST_SHARDS))):
            is_claimed = yield from self._claim_on_leaders(number, generation)
            if is_claimed:
                self.number = number
                self._must_wipe = False
                yield from self._shards.replicas.ask(Shard.view, number, generation)
                return
        raise RemoteError(f"all {_MOST_SHARDS} shards are taken")

    def release(self) -> Task[None]:
        yield from self._shards.all.ask(Shard.release)

    def wipe(self, now: float) -> Replies[None]:
        """Delete the shard's records, and have the next claim empty whichever shard it gets.

        Every later claim writes `now` in the marker, so that engines which were running at that
        time stop reading the shard.
        """
        self._must_wipe = True
        self._reset_at = now
        return self._shards.leaders.send(Shard.wipe)

    def sync(self, seconds: float) -> Task[None]:
        yield from self._shards.leaders.send(Shard.sync).results(seconds)

    def is_claimed(self) -> Task[bool]:
        return any((yield from self._shards.leaders.ask(Shard.has_claim)))

    def keep_claim(self) -> Task[None]:
        """Go on showing other machines that the shard is in use."""
        while True:
            yield Wait(seconds=RENEW_SECONDS)
            yield from self._shards.leaders_as(Claims).ask(Claims.renew_claim)

    def why_cold(self) -> Task[str | None]:
        return self._shards.first.ask_one(Shard.why_cold)

    def forget_places(self) -> None:
        """Start the slots and links afresh, since the files may be shorter now than they were."""
        self._ledger.disk.slots.start_over()
        self._ledger.disk.slots.limit = 0
        self._links.slots.start_over()

    def restore(self) -> Task[None]:
        """Enter the claimed shard's blocks in the ledger."""
        shards = self._shards
        scans = yield from shards.leaders.ask(Shard.scan)
        damaged = sum(scan.damaged for scan in scans)
        if damaged:
            self._stats.fault("checksum", f"{damaged} index entries are damaged", damaged)
        restorer = Restorer(self._ledger, self._links, scans[0], self._unmaps)
        self._restorer = restorer
        yield from self._read_back.run(
            fetch=lambda: shards.first.send(Shard.restore),
            confirm=lambda records: shards.other_leaders.ask(Shard.confirm, records),
            enter=restorer.add,
        )
        yield from in_steps(restorer.close())
        self._restorer = None
        yield from shards.leaders.ask(Shard.forget_scan)
        self._stats.dropped("not_restored", scans[0].records - restorer.count)

    def abandon_restore(self) -> Iterator[None]:
        """Take over a `restore` that was cut short, if there is one.

        The caller must run the resulting iterator to its end. That frees the rows, slots and links
        that the restore still held.
        """
        restorer = self._restorer
        self._restorer = None
        return restorer.close() if restorer else iter(())

    def _claim_on_leaders(self, number: int, generation: int) -> Task[bool]:
        wipe = self._must_wipe
        reset_at = self._reset_at
        # The first rank goes first, so that two engines do not each get half of a shard.
        for ranks in (self._shards.first, self._shards.other_leaders):
            are_claimed = yield from ranks.ask(Shard.claim, number, generation, wipe, reset_at)
            if not all(are_claimed):
                return False
        return True
