"""How far a load has come in one worker, and what its result is."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

from .._runtime.messages import Failure, LoadResult, TimeLimit, Transfer
from .lanes import ReadTimes, Work


@dataclass(slots=True, eq=False)
class LoadPart:
    """What a load takes from one source, or from the `ARENA`. `Progress.lock` guards it."""

    source: str
    size: int
    limit: TimeLimit | None = None
    times: ReadTimes | None = None
    work: Work = field(init=False)
    finished: int = 0  # Blocks that no lane will touch again, whether or not they arrived.
    arrived: int = 0  # Blocks that have arrived, from the first on and without a gap.
    # The end of each piece that has arrived ahead of an earlier one, by the piece's start.
    early: dict[int, int] = field(default_factory=dict)
    reading: dict[int, float] = field(default_factory=dict)  # When each piece began, by start.
    began: float | None = None
    seconds: float = 0.0
    damaged: list[bytes] = field(default_factory=list)  # The keys of blocks that failed a check.
    failure: Failure | None = None

    @property
    def is_over(self) -> bool:
        return self.finished == self.size or self.failure is not None


@dataclass(slots=True, eq=False)
class Progress:
    """A load under way. The thread that started it and the lanes share it."""

    request: str
    started: float
    parts: Sequence[LoadPart]
    lock: threading.RLock = field(default_factory=threading.RLock)
    outcome: LoadResult | None = None  # Once it is set, no more copies are queued.
    copying: int = 0  # How many lanes may have copies for this load under way.
    waited: float = 0.0  # Seconds spent waiting for earlier steps. Transfers do not count them.

    def is_copying(self) -> bool:
        return self.copying > 0

    def finish_piece(self, part: LoadPart, span: slice, arrived: bool, now: float) -> None:
        """Record that a lane is done with these blocks, and end the load if they were its last."""
        with self.lock:
            if self.outcome:  # The load has ended, which may have cut this piece's copies short.
                return
            part.finished += span.stop - span.start
            part.seconds = now - part.began if part.began else 0.0
            if arrived:
                part.early[span.start] = span.stop
            while part.arrived in part.early:
                part.arrived = part.early.pop(part.arrived)
            self._end_if_over()

    def fail_part(self, part: LoadPart, failure: Failure) -> None:
        """Give up one part. The others go on only if vLLM can keep the start of a failed load."""
        with self.lock:
            part.failure = part.failure or failure
            part.work.cancel()
            if part.limit and part.limit.keeps_prefix:
                self._end_if_over()
            else:
                self.end()

    def end(self, failure: Failure | None = None) -> None:
        """Cancel what is left of the load and set its outcome, unless it has one already."""
        with self.lock:
            if self.outcome:
                return
            failures = list[Failure]()
            transfers = []
            for part in self.parts:
                part.work.cancel()
                if part.damaged:
                    failures.append(Failure("damaged", part.source, keys=[*part.damaged]))
                if part.failure:
                    failures.append(part.failure)
                seconds = max(part.seconds - self.waited, 0.0)
                pace = part.times.pace() if part.times else None
                transfers.append(Transfer(part.source, part.arrived, seconds, pace))
            if failure:
                failures.append(failure)
            self.outcome = LoadResult(self.request, failures, transfers)

    def _end_if_over(self) -> None:
        if all(part.is_over for part in self.parts):
            self.end()
