"""What the manager keeps for each request."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._ledger.leases import Hints
from .._ledger.ledger import Prompt, TrackedRequest
from .._ledger.retention import Retention
from .._runtime.stats import Miss


class HeldBack(NamedTuple):
    """A hit that had to wait its turn. This is enough to tell whether it still has to."""

    blocks: int  # 0 if they have not been counted.
    behind: str | None = None  # A request that is loading the same prefix.


@dataclass(slots=True, eq=False, weakref_slot=True)
class RequestState:
    """What the manager knows of a request. Callers keep it, and do not change it."""

    name: str
    prompt: Prompt
    retention: Retention
    tenant: int = 0
    hints: Hints | None = None
    is_erased: bool = False  # It loads and stores nothing more.
    is_offered: bool = False  # The sinks that take whole requests have had it.
    vouchable_tokens: float = math.inf  # Its blocks after these may never leave the engine.
    is_traced: bool = False  # Since it was admitted, its hit has been searched for foreign blocks.
    junction: int = 0  # How far its last lookup found the prompt shared with earlier ones.
    tracked: TrackedRequest | None = None
    on_device: int = 0
    miss: Miss | None = None
    held_back: HeldBack | None = None
    repeat_answer_until: float = 0.0  # Until then, its prompt is not searched for again.
    was_refused: bool = False  # That answer was to compute all of a hit.
    deferrals: int = 0
    deferred_at: float = 0.0
    is_pending: Callable[[], bool] = lambda: False
    failed_loads: int = 0
    notes: dict[str, Any] = field(default_factory=dict)
    unwritten: list[int] = field(default_factory=list)  # Rows that a write limit holds back.
