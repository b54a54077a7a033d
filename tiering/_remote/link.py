"""The scheduler's link to the bucket: asking which objects are there, and setting it aside."""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from .._interfaces import SinkState
from .._runtime.threads import ThreadPool
from .._runtime.waiting import Task, Wait
from .._scheduler.tier import TierParts
from .breaker import Breaker
from .bucket import Bucket, BucketError
from .format import HEADER_BYTES, Codec
from .layout import Stems
from .names import FIRST_PART, Key

ASK_SECONDS = 5.0
SLOW_SECONDS = 0.5
_RECENT_SECONDS = 60.0
_MEND_SECONDS = 900.0
_AT_ONCE = 4  # Questions in one round trip of a search.
_DAMAGED = -1


class Recent:
    """Stems that something was lately found to be true of. Other engines soon change the facts."""

    _MOST = 1 << 16

    def __init__(self, now: Callable[[], float], seconds: float) -> None:
        self.until = OrderedDict[str, float]()
        self._now = now
        self._seconds = seconds

    def __contains__(self, stem: str) -> bool:
        return self._now() < self.until.get(stem, 0.0)

    def __bool__(self) -> bool:
        return bool(self.until) and next(reversed(self.until)) in self

    def add(self, stem: str) -> None:
        self.until[stem] = self._now() + self._seconds
        self.until.move_to_end(stem)
        if len(self.until) > self._MOST:
            self.until.popitem(last=False)


class Link:
    """The manager's lock guards it. Its tasks raise `BucketError`, which they have counted."""

    def __init__(
        self, core: TierParts, bucket: Bucket, key: Key, threads: ThreadPool, writes: bool
    ) -> None:
        self.key = key
        probe = partial(threads.submit, bucket.folders)
        # A bucket that is full, or that throttles writes, can still serve hits.
        self.reads = Breaker(core, "reads", probe)
        self.writes = Breaker(core, "writes", probe)
        # A writer mends an object only when the request that missed it ends.
        distrust = _MEND_SECONDS if writes else _RECENT_SECONDS
        self.present = Recent(core.tasks.now, _RECENT_SECONDS)
        self.suspect = Recent(core.tasks.now, distrust)
        self._core = core
        self._bucket = bucket
        self._threads = threads

    @property
    def state(self) -> SinkState:
        """An upload needs both, since it first asks what is there."""
        return self.writes.state if self.reads.state == "ready" else self.reads.state

    def turn_off(self) -> None:
        self.reads.state = self.writes.state = "off"

    def on(self, threads: ThreadPool) -> "Link":
        """The same link with other threads, so that uploads do not hold up lookups."""
        (other := copy.copy(self))._threads = threads
        return other

    def distrust(self, stem: str) -> None:
        """For a while it counts as absent, and whoever has its blocks writes it anew."""
        self.suspect.add(stem)
        self.present.until.pop(stem, None)

    def trust(self, stem: str) -> None:
        self.present.add(stem)
        self.suspect.until.pop(stem, None)

    def oldest_allowed(self, stems: Stems) -> int:
        return math.ceil(self._core.ledger.origins.oldest_allowed(stems.tenant))

    def ask(self, stems: Sequence[str], oldest: int) -> Task[list[int]]:
        """Each object's `born`, or 0 if it is absent or unfit. It takes one round trip."""
        deadline = self._core.tasks.now() + ASK_SECONDS
        asked = {s: self._threads.submit(partial(self._born, s, deadline)) for s in stems}
        self._core.stats.count("remote_requests", "lookup", len(asked))
        yield Wait(list(asked.values()), ASK_SECONDS)
        errors: list[Any] = [
            each.exception() if each.done() else BucketError("the server did not answer in time")
            for each in asked.values()
        ]
        if error := next(filter(None, errors), None):
            self.reads.failed(error)
            raise error
        answers = {stem: each.result() for stem, each in asked.items()}
        if (seconds := max(seconds for _, seconds in answers.values())) > SLOW_SECONDS:
            self.reads.failed(f"a lookup took {seconds:.1f} s")
        else:
            self.reads.worked()
        for stem in (stem for stem, (born, _) in answers.items() if born == _DAMAGED):
            self._core.stats.fault("checksum", "a remote object is damaged, or of another format")
            self.distrust(stem)
        return [
            born if born >= max(oldest, 1) and stem not in self.suspect else 0
            for stem, (born, _) in answers.items()
        ]

    def search(
        self,
        stems: Stems,
        low: int,
        high: int,
        found: Callable[[int, int], object],
        is_over: Callable[[], bool] = bool,
    ) -> Task[int]:
        """How many spans are there, given that the first `low` are and that at most `high` are.

        It takes a chain to be whole up to any span that it finds, and tells `found` of each.
        """
        oldest = self.oldest_allowed(stems)
        while low < high and not is_over():
            steps = (-(-(high - low) * (n + 1) // _AT_ONCE) for n in range(_AT_ONCE))
            counts = sorted({low + step for step in steps})
            answers = yield from self.ask([stems.span(count - 1) for count in counts], oldest)
            for count, born in zip(counts, answers, strict=True):
                if not born:
                    high = count - 1
                    break
                found(low := count, born)
        return low

    def _born(self, stem: str, deadline: float) -> tuple[int, float]:
        """On a thread of the pool. It also gives the seconds that the request took."""
        if (began := self._core.tasks.now()) > deadline:
            raise BucketError("the server did not answer in time")
        raw = self._bucket.read(path := f"{stem}.{FIRST_PART}", 0, HEADER_BYTES)
        header = None if raw is None else Codec(self.key, path).header(raw)
        born = header.born if header else 0 if raw is None else _DAMAGED
        return born, self._core.tasks.now() - began
