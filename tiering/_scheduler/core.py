"""What the manager shares with its tiers, and what it asks of them."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._config.budget import Staging
from .._config.settings import Settings
from .._interfaces import RequestSink, Sink, Source
from .._ledger.ledger import Ledger
from .._ledger.origins import Erasure
from .._ledger.shape import Shape
from .._ledger.table import DISK, GPU, HOST, SHARED
from .._runtime.messages import WorkerInfo
from .._runtime.runtime import Runtime
from .._runtime.stats import Stats
from .._runtime.tasks import Task, TaskLoop
from .offload import Offloader
from .workers import Workers

Vet = Callable[[bytes], bool]
"""Whether a stored block with these extra keys, and those after it, may be served. It may block."""


class Identity(NamedTuple):
    """Whose KV this is. The fingerprint is a hash of the facts: all that changes its bytes."""

    model: str
    fingerprint: str
    facts: dict[str, Any]
    store: str  # What its folders are named by: the fingerprint, or an earlier release's for it.


def identify(model: str, facts: dict[str, Any]) -> Identity:
    text = json.dumps(facts, sort_keys=True)
    fingerprint = hashlib.sha256(text.encode()).hexdigest()[:24]
    return Identity(model, fingerprint, json.loads(text), fingerprint)


class Engine(NamedTuple):
    """The engine that a cache serves. The defaults are those of a script, which has no device."""

    identity: Identity
    shape: Shape
    workers: Sequence[WorkerInfo]
    name: str  # In events.
    hash_block_size: int
    dp_rank: int = 0
    device_blocks: int = 0
    step_tokens: int = 0
    most_loads: int = 1
    keeps_prefix: bool = False  # Whether it can use the start of a load that ends early.
    local_engines: int = 1  # Its data-parallel ranks on this machine, itself included.
    checks_weights: bool = False  # Whether its workers answer `check_weights`.
    vet: Vet = lambda extras: True
    device_is_empty: Callable[[], bool] = lambda: True


@dataclass
class Core:
    """The manager's state. Only code that the manager calls, or a task, may touch it."""

    settings: Settings
    engine: Engine
    ledger: Ledger
    workers: Workers
    tasks: TaskLoop
    stats: Stats
    offloader: Offloader
    # Each is called when a check of the weights has ended, and may have vouched for more blocks.
    after_check: list[Callable[[], None]] = field(default_factory=list)

    def now(self) -> float:
        return self.ledger.states.clock()

    def keys_of(self, rows: Sequence[int]) -> list[bytes]:
        return list(map(self.ledger.blocks.contents.key, rows))

    @property
    def served_tiers(self) -> int:
        """The ledger's tiers that this engine loads from, and so may announce."""
        return GPU | HOST | (DISK | SHARED if self.settings.reads_disk else 0)

    @property
    def lent_tiers(self) -> int:
        """Those that it offers a pool. Writers would each list all of the others' shards."""
        return self.served_tiers & ~(SHARED if self.settings.writes_disk else 0)


class Tier(ABC):
    """A tier's half in the scheduler's process. A subclass overrides what it needs."""

    name = ""
    staging: Staging | None = None
    source: Source | None = None  # These three are read after `open`.
    sink: Sink | None = None
    request_sink: RequestSink | None = None
    opening = False  # It is still reading back what it holds.
    capacity = 0  # The most blocks that the ledger has to track for it. It is read after `prepare`.
    shared = 0  # The same for other engines' blocks that it serves.

    def prepare(self, engine: Engine, workers: Workers) -> Task[None]:
        """Set up the workers' halves. An error here stops start-up."""
        yield from ()

    @abstractmethod
    def open(self, core: Core, runtime: Runtime) -> None:
        """Start its background work. It must not wait for it."""

    def handlers(self) -> dict[str, Callable[..., Any]]:
        """Calls from the workers. Each runs with the manager's lock held."""
        return {}

    @abstractmethod
    def drop(self, erase: bool) -> list[Future[Any]]:
        """Serve none of its present blocks again. With `erase`, the futures tell when they are
        gone for good. Without it, the tier stays off until a restart."""

    def invalidate(self, rows: list[int]) -> None:  # noqa: B027
        """A client has no more use for these rows. A tier that holds rows drops them."""

    def forget_erased(self) -> Iterator[None]:
        """Let go of the rows that `ledger.origins` is erasing. It yields between short steps."""
        yield from ()

    def scrub(self, erasure: Erasure, deadline: float) -> Task[list[str]]:
        """Overwrite or unmap those blocks' bytes for good, and name the places that it has done.

        Raises `RemoteError` or `TimeoutError`.
        """
        yield from ()
        return []

    def levels(self) -> dict[str, float]:
        """Its gauges, by `name:label`."""
        return {}
