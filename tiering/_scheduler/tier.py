"""`Tier`: a tier's half in the scheduler's process, and what the manager gives it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

from .._board.board import Board
from .._interfaces import DrainTerms, RequestSink, Sink, Source
from .._ledger.ledger import Ledger
from .._ledger.origins import Erasure
from .._runtime.receipts import Receipt
from .._runtime.runtime import Runtime
from .._runtime.stats import Stats
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Condition, Deadline, Task
from .engine import Engine
from .host_loans import HostLoans
from .read_back import ReadBack
from .workers import Workers
from .write_behind import WriteBehind


class TierParts(NamedTuple):
    """What a tier is opened with. It hands each of its own parts only what that part needs."""

    runtime: Runtime
    engine: Engine
    ledger: Ledger
    workers: Workers
    tasks: TaskLoop
    stats: Stats
    loans: HostLoans
    read_back: ReadBack
    weights_checked: Condition  # Notified when a check has ended, and may have vouched for blocks.

    def write_behind(self, sink: Sink) -> WriteBehind:
        """Start feeding a sink with the blocks that the engine caches."""
        return WriteBehind(
            sink,
            self.ledger,
            self.loans,
            self.tasks,
            self.stats,
            self.weights_checked,
            self.workers.slot_bytes,
        )


class ErasureJob(NamedTuple):
    """One erasure under way. It clears the ledger and host memory first, and then the tiers."""

    erasure: Erasure
    deadline: Deadline
    dropped: Counter[int]  # How many blocks the ledger let go of, by its tier bit.


class Tier(ABC):
    """The base class of a tier's half in the scheduler's process.

    The manager calls it with the lock held, so no method may block. Each method on which a promise
    to users depends is abstract. The other methods default to doing nothing.
    """

    name: str  # As its spec has it.

    # These are read after `prepare`.
    capacity = 0  # The most blocks that the ledger has to track for the tier.
    others_capacity = 0  # The most blocks of other engines that the ledger has to track for it.
    served_bits = 0  # The ledger's tier bits that its source serves, and that events may announce.
    opens_quickly = True  # Start-up waits a moment for the tiers, unless one would take long.

    # These are read after `open`. A tier that stores blocks has one of the last two.
    source: Source | None = None
    writer: WriteBehind | None = None
    request_sink: RequestSink | None = None

    def prepare(self, engine: Engine, workers: Workers) -> Task[None]:
        """Set up the workers' halves. An error here stops start-up."""
        yield from ()

    @abstractmethod
    def open(self, parts: TierParts) -> None:
        """Start the tier's background work, and do not wait for it."""

    @property
    def is_opening(self) -> bool:
        """Whether the tier is still reading back what it holds."""
        return False

    def handlers(self) -> dict[str, Callable[..., Any]]:
        """The calls that the tier's worker halves can make. Each runs with the lock held."""
        return {}

    @abstractmethod
    def summary(self) -> str:
        """The tier's settings and state in a few words, for the engine's start-up log line."""

    @abstractmethod
    def boards(self) -> list[Board]:
        """The places that the tier shares with other engines, or with later runs of this one.

        It is called once, after `open`. Purges and limits on age come and go by their boards.
        """

    def read_only_addresses(self) -> list[bytes]:
        """The paths or URLs that the tier only reads, which `kvtier purge` then erases for it."""
        return []

    @abstractmethod
    def drop(self, erase: bool) -> list[Future[Any]]:
        """Serve none of the present blocks again.

        With `erase`, the futures tell when they are gone for good. Without it, the weights have
        changed or kvtier has turned itself off. The tier then keeps what it has stored, and stays
        off until a restart.
        """

    @abstractmethod
    def invalidate(self, rows: list[int]) -> None:
        """A client has no more use for these rows, so a tier that holds rows drops them."""

    @abstractmethod
    def drain(self, terms: DrainTerms) -> Task[Receipt]:
        """Wait until the tier has all that is cached, in a way that outlasts a loss of power."""

    @abstractmethod
    def forget(self, erasure: Erasure) -> Iterator[None]:
        """Let go of the rows and the queued work that the erasure covers.

        It is called before `erase`, perhaps several times, and yields between short steps.
        """

    @abstractmethod
    def erase(self, job: ErasureJob) -> Task[list[Receipt]]:
        """Destroy the covered blocks that only this engine can reach, and end its writes of them.

        The rest of a shared place is erased through its board. A tier that has nothing of its own
        gives no receipt. It may raise `RemoteError` or `TimeoutError`.
        """

    def totals(self) -> dict[str, int]:
        """Counters that the tier keeps for itself, by `name:label`."""
        return {}

    def levels(self) -> dict[str, float]:
        """The tier's gauges, by `name:label`."""
        return {}
