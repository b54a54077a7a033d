"""Counts of what happened, and a log line for each kind of fault at a bounded rate."""

import logging
from collections import Counter, deque
from collections.abc import Callable
from typing import Literal, NamedTuple

log = logging.getLogger("kvtier")

_SECONDS_BETWEEN_LINES = 30.0
_TIMINGS_KEPT = 1024

Miss = Literal["not_cached", "not_ready", "load_failed", "not_cacheable", "too_slow"]


class Report(NamedTuple):
    """Counts and timings since the last report, and present levels. Series are `name:label`."""

    counts: dict[str, float]
    timings: list[tuple[str, float]]
    levels: dict[str, float]  # An urgent report has none.


class Loss(NamedTuple):
    """Why a tier below host memory has not got some blocks."""

    cause: str  # It follows a number of blocks, as in "were evicted before they were written".
    is_failure: bool = True  # False if the tier leaves such blocks out by design.
    # Memory was too full to keep them. That is a failure only if a fault has held the writes up.
    is_overload: bool = False


UNTRACKED = Loss("found no room in the ledger", is_overload=True)


class Stats:
    """One engine's counters. They are in the scheduler's process, under the manager's lock.

    Every name and label is declared in `_scheduler/metrics.py`, or in a tier's spec.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self.totals: Counter[str] = Counter()
        self.losses: Counter[Loss] = Counter()  # In blocks, since the last flush.
        self.seconds_saved = 0.0  # Of prefill, since the last report.
        # Report soon, so that the metrics have a request's hit or miss by the time it is answered.
        self.urgent = False
        self.is_stopping = False  # The engine's processes are ending, which is no fault.
        self._clock = clock
        self._reported: dict[str, int] = {}
        self._timings: deque[tuple[str, float]] = deque(maxlen=_TIMINGS_KEPT)
        self._logged_at: dict[str, float] = {}

    def count(self, name: str, label: str = "", amount: int = 1) -> None:
        if amount:
            self.totals[f"{name}:{label}"] += amount

    def hit(self, tier: str, tokens: int) -> None:
        if tokens:
            self.count("hits", tier)
            self.count("hit_tokens", tier, tokens)
        self.urgent = True

    def dropped(self, reason: str, blocks: int, loss: Loss | None = None) -> None:
        """Count blocks that were not stored. With a `loss`, the next flush also reports them."""
        self.count("dropped_blocks", reason, blocks)
        if loss and blocks:
            self.losses[loss] += blocks

    def missed(self, reason: Miss) -> None:
        self.count("misses", reason)
        self.urgent = True

    def moved(self, route: str, size: int, seconds: float) -> None:
        if size:
            self.count("transfer_bytes", route, size)
            self._timings.append((route, seconds))

    def fault(self, kind: str, message: str, amount: int = 1) -> None:
        """Count a fault, and log it unless one of its kind was logged lately.

        An `internal` fault is logged with the traceback of the exception that is being handled.
        """
        if self.is_stopping:
            return
        self.count("faults", kind, amount)
        now = self._clock()
        last = self._logged_at.get(kind)
        if last is None or now - last >= _SECONDS_BETWEEN_LINES:
            self._logged_at[kind] = now
            so_far = f"{kind} faults so far: {self.totals[f'faults:{kind}']}"
            log.warning("kvtier: %s (%s)", message, so_far, exc_info=kind == "internal")

    def report(self, levels: dict[str, float]) -> Report:
        counts: dict[str, float] = {}
        for series, total in self.totals.items():
            new = total - self._reported.get(series, 0)
            if new:
                counts[series] = new
        if self.seconds_saved:
            counts["prefill_seconds_saved:"] = self.seconds_saved
            self.seconds_saved = 0.0
        self._reported = dict(self.totals)
        self.urgent = False
        timings = list(self._timings)
        self._timings.clear()
        return Report(counts, timings, levels)
