"""What the manager keeps for each request."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._interfaces import PlaceInQueue
from .._ledger.awaited import Waiter
from .._ledger.leases import Hints
from .._ledger.ledger import Prompt, TrackedRequest
from .._ledger.retention import Retention
from .._runtime.stats import Miss
from .._usage.reasons import Hindrance


class HeldBack(NamedTuple):
    """What is kept of a hit that had to wait its turn: enough to tell whether it still must."""

    blocks: int  # The size of the hit. It is 0 if the prompt was not searched.
    behind: str | None = None  # A request that is loading the same prefix.
    blocks_to_run: int = 0  # What the device must give the request for its first step.


@dataclass(slots=True)
class LastAnswer:
    """What a request's last lookup found. `LoadPlanner` replaces it at each new search."""

    on_device: int = 0  # The tokens that vLLM had itself.
    miss: Miss | None = None
    # Where vLLM should keep state for later prompts, or 0. See `load_planner._junction`.
    junction: int = 0
    held_back: HeldBack | None = None
    was_refused: bool = False  # There was a hit, but computing it is quicker.
    good_until: float = 0.0  # Until then the answer is repeated, and the prompt is not searched.


@dataclass(slots=True)
class Attempts:
    """How a request's lookups and loads have fared. `LoadPlanner` keeps it."""

    deferrals: int = 0  # How many searches have ended in `PENDING` since it was last admitted.
    first_deferred_at: float = 0.0
    is_pending: Callable[[], bool] = lambda: False  # Whether a source has yet to answer.
    scratch: dict[str, Any] = field(default_factory=dict)  # See `Query.scratch`.
    failed_loads: int = 0
    place: PlaceInQueue = field(default_factory=PlaceInQueue)
    loaded: dict[str, int] = field(default_factory=dict)  # Tokens, by source.
    miss: Miss | None = None  # Why its last load has failed, or was cut short when it was planned.
    waited: float = 0.0  # The seconds for which its lookups were put off, or it was loading.
    waiting_since: float | None = None

    def begin_wait(self, now: float) -> None:
        if self.waiting_since is None:
            self.waiting_since = now

    def end_wait(self, now: float) -> None:
        if self.waiting_since is not None:
            self.waited += now - self.waiting_since
            self.waiting_since = None


@dataclass(slots=True, eq=False, weakref_slot=True)
class RequestState:
    """What the manager knows of a request. Callers keep it, and do not change it."""

    name: str
    prompt: Prompt
    retention: Retention
    tenant: int
    arrived: float
    waiter: Waiter | None = None  # What marks its blocks as awaited while it is in vLLM's queue.
    hints: Hints | None = None
    tracked: TrackedRequest | None = None  # Its rows, once it has been admitted.
    answer: LastAnswer = field(default_factory=LastAnswer)
    attempts: Attempts = field(default_factory=Attempts)
    is_erased: bool = False  # An erasure covers it, so it loads and stores nothing more.
    only_reads: bool = False  # A script reads its blocks, and has not asked to store them.
    is_offered: bool = False  # The sinks that take whole requests have had it.
    offered_tokens: int = 0  # How far those sinks have had it while it was running.
    # The request's KV after this many tokens may never leave the engine.
    vouchable_tokens: float = math.inf
    # Whether its prompt has been searched, since it was last admitted, for blocks that no check of
    # the weights can vouch for, such as another connector's.
    is_traced: bool = False
    # Its new rows, which a sink with a write limit gets only when the request ends.
    unwritten: list[int] = field(default_factory=list)

    @property
    def junction(self) -> int:
        return self.answer.junction

    @property
    def hindrance(self) -> Hindrance | None:
        """Which of kvtier's own limits has cut its hit short, if any."""
        miss = self.attempts.miss or self.answer.miss
        if miss == "too_slow" or miss == "load_failed":
            return miss
        return "late" if miss == "not_ready" or self.attempts.place.was_answered_late else None

    def expire_answer(self) -> None:
        """The tiers have changed for this request, so its next lookup must search again."""
        self.answer.good_until = 0.0
