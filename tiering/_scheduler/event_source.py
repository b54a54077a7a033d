"""The ledger's changes as events on kvtier's own stream."""

from array import array
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np

from ...events import Cleared, Created, Event, Removed, Stored, Tier, Updated
from ...events._curve import Curve
from ...events._endpoints import rank_endpoint
from ...events._publisher import Publisher
from ...events._types import DEFAULT_PRIORITY, TIERS
from .._config.settings import CommonSettings, SetupError
from .._ledger.changes import Change, ChangeTracker, chains, priority_in, unknown_chain
from .._ledger.extras import public_key, unpack_extras
from .._ledger.ledger import Ledger
from .._runtime.runtime import Runtime
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Task, Wait
from .engine import Engine
from .metrics import EVENT_RECOVERIES

# The most in one batch of events, which is made in one hold of the manager's lock.
_BATCH_BLOCKS = 256
_BATCH_TOKENS = 32_768


def batch_blocks(ledger: Ledger) -> int:
    return max(min(_BATCH_BLOCKS, _BATCH_TOKENS // ledger.shape.width), 1)


class ChainFacts(NamedTuple):
    """What an event says of a run of blocks, each the parent of the next."""

    hashes: list[int]
    parent: int | None
    tokens: list[int]
    lookahead: list[list[int]] | None
    extras: list[list[list[Any]]] | None


def describe(ledger: Ledger, group: int, rows: list[int]) -> ChainFacts:
    """The facts of a chain of rows.

    It needs no lock, as long as the caller's references keep the ledger from reusing the rows.
    """
    contents = ledger.blocks.contents
    size = ledger.shape.chains[group].group.block_size
    parent = ledger.blocks.parent[rows[0]]
    ahead = ledger.shape.lookahead
    parent_hash, *hashes = contents.short_hashes([parent, *rows])
    tokens = contents.token_rows()[rows]
    extras = [contents.extras.get(row) for row in rows]
    return ChainFacts(
        hashes,
        parent_hash if parent else None,
        tokens[:, :size].ravel().tolist(),
        tokens[:, size : size + ahead].tolist() if ahead else None,
        [unpack_extras(extra) for extra in extras] if any(extras) else None,
    )


def tier_names(state: int) -> tuple[Tier, ...]:
    return tuple(tier for bit, tier in enumerate(TIERS) if state & (1 << bit))


def _events(ledger: Ledger, change: Change) -> Iterator[Event]:
    """The events for one change. Its `old` and `new` each pack tiers and a priority.

    An `old` of 0 means that the rows were in no tier, so their tokens have to be sent.
    """
    group, old, new, rows = change
    if old:
        hashes = ledger.blocks.contents.short_hashes(rows)
        if new:
            yield Updated(
                hashes, group, tier_names(old), tier_names(new), priority_in(old), priority_in(new)
            )
        else:
            yield Removed(hashes, group)
        return
    size = ledger.shape.chains[group].group.block_size
    priority = priority_in(new) if new else DEFAULT_PRIORITY
    for chain in chains(ledger.blocks.parent, rows, batch_blocks(ledger)):
        hashes, parent, tokens, lookahead, extras = describe(ledger, group, chain)
        keys = [[public_key(key) for key in block] for block in extras] if extras else None
        yield Stored(
            hashes, parent, tokens, size, group, tier_names(new), priority, lookahead, keys
        )


class LedgerEvents:
    """What a `Publisher` reads, on its thread. The engine's thread only notes changed rows."""

    def __init__(
        self, ledger: Ledger, lock: AbstractContextManager[Any], tiers: int, created: Created
    ) -> None:
        self.tracker = ChangeTracker(ledger, tiers)
        self._ledger = ledger
        self._lock = lock
        self._created = created
        self._snapshots = 0

    def created(self) -> Created:
        return self._created

    def take(self) -> list[Event] | None:
        events: list[Event] = []
        more = True
        while more and not events:
            with self._lock:
                if cleared := self.tracker.take_cleared():
                    events.append(Cleared(tier_names(cleared)))
                changes = self.tracker.take(batch_blocks(self._ledger))
                more = bool(self.tracker.feed.rows)
            events += (event for change in changes for event in _events(self._ledger, change))
            self._release()
        return events or None

    def snapshot(self) -> "_Snapshot":
        self._snapshots += 1
        return _Snapshot(self._ledger, self.tracker, self._close_snapshot)

    def _close_snapshot(self) -> None:
        self._snapshots -= 1
        self._release()

    def _release(self) -> None:
        # A snapshot reads its rows long after, so none may be reused while it is open.
        if self.tracker.forgotten and not self._snapshots:
            with self._lock:
                self.tracker.release()


class _Snapshot:
    """All that subscribers had been told at one moment, for one that joins or has lost track.

    Only the rows' states are copied, at four bytes a row. The publisher's thread makes the events
    from the ledger later, a piece at a time.
    """

    def __init__(self, ledger: Ledger, tracker: ChangeTracker, close: Callable[[], None]) -> None:
        self.close = close
        self._ledger = ledger
        rows = ledger.blocks.top + 1
        self._states = np.asarray(tracker.told)[:rows].copy()
        self._walk = self._parents_first(np.flatnonzero(np.asarray(tracker.known)[:rows] == 1))
        self._order = array("i")

    def piece(self, index: int) -> list[Event] | None:
        size = batch_blocks(self._ledger)
        self._order.extend(islice(self._walk, max((index + 1) * size - len(self._order), 0)))
        group_of = self._ledger.blocks.contents.group
        events = list[Event]()
        rows = self._order[index * size : (index + 1) * size]
        for (group, state), run in groupby(rows, lambda r: (group_of(r), int(self._states[r]))):
            events += _events(self._ledger, Change(group, 0, state, list(run)))
        return events or None

    def _parents_first(self, ends: np.ndarray) -> Iterator[int]:
        sent = bytearray(len(self._states))
        for end in ends:
            for row in unknown_chain(self._ledger.blocks.parent, sent, int(end)):
                sent[row] = True
                yield row


def read_curve(settings: CommonSettings) -> Curve | None:
    """The key of kvtier's own stream, if it has one. Raises `SetupError`."""
    try:
        return Curve.read(settings.events_key_file, "events_key_file")
    except ValueError as error:
        raise SetupError(f"kvtier: {error}") from None


class Events:
    """An engine's own event stream. The manager owns it."""

    def __init__(
        self,
        engine: Engine,
        ledger: Ledger,
        tasks: TaskLoop,
        lock: AbstractContextManager[Any],
        served_bits: int,
        capacities: Mapping[str, int],
    ) -> None:
        self.publisher: Publisher | None = None
        self._engine = engine
        self._ledger = ledger
        self._tasks = tasks
        self._lock = lock
        self._served_bits = served_bits
        served = tier_names(served_bits)
        self._created = Created(
            engine.identity.model,
            engine.identity.fingerprint,
            {tier: capacities[tier] if tier in served else 0 for tier in TIERS},
            engine.hash_block_size,
            engine.shape.alignment,
            engine.shape.lookahead,
            tuple(chain.group for chain in engine.shape.chains),
        )

    @property
    def address(self) -> str | None:
        return self.publisher.address if self.publisher else None

    def new_source(self) -> LedgerEvents:
        with self._lock:
            source = LedgerEvents(self._ledger, self._lock, self._served_bits, self._created)
            source.tracker.start_over()
        return source

    def publish(self, runtime: Runtime, settings: CommonSettings) -> None:
        """Open the stream, if the settings ask for it. Raises `SetupError`."""
        engine = self._engine
        endpoint = settings.events_endpoint
        if not endpoint:
            return
        curve = read_curve(settings)
        source = self.new_source()
        try:
            address = rank_endpoint(endpoint, engine.dp_rank)
            publisher = Publisher(
                address, source, engine_id=engine.name, dp_rank=engine.dp_rank, curve=curve
            )
        except OSError as error:
            raise SetupError(f"kvtier: events_endpoint={endpoint!r}: {error}") from None
        runtime.on_close(publisher.close)
        self.publisher = publisher
        feed = source.tracker.feed

        def wake_publisher() -> None:
            if feed.rows or feed.cleared:
                publisher.wake()

        self._tasks.changed.listen(wake_publisher)

    def announce_stop(self) -> None:
        """Any thread may call it."""
        if self.publisher:
            self.publisher.announce_stop()

    def forget_past(self, close_snapshot: bool) -> Task[None]:
        """Have the publisher send all that has changed, and then drop the batches that it keeps."""
        if self.publisher:
            yield Wait([self.publisher.forget_past(close_snapshot)])

    def totals(self) -> dict[str, int]:
        """The publisher's counters, by `name:label`."""
        if not self.publisher:
            return {}
        counts = self.publisher.counts()
        totals = {f"event_recoveries:{kind}": counts[kind] for kind in EVENT_RECOVERIES}
        return totals | {"event_batches:": counts["batches"]}
