"""Asks the bucket which objects it has, by reading their headers.

A *stem* names an object (`names.py`), and a *span* is the object for one stretch of a prompt's
tokens (`layout.py`). An object's `born` is the time at which its chain was first computed.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from .._ledger.origins import Origins
from .._runtime.stats import Stats
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Deadline, Task, Wait
from .blocking import BucketThreads
from .bucket import BucketError
from .format import HEADER_BYTES, Codec
from .health import Availability
from .known import KnownObjects
from .layout import Stems
from .names import FIRST_PART, Key

ASK_SECONDS = 5.0
ABSENT = 0
"""Stands in for the `born` of an object that is not there, or that may not be used."""
_SLOW_SECONDS = 0.5
_QUESTIONS_A_ROUND = 4
_NO_ANSWER = "the server did not answer in time"


class _Answer(NamedTuple):
    born: int
    is_damaged: bool
    seconds: float  # How long the request took.


class Finder:
    """Looks for objects on its own threads. The manager's lock guards it.

    Its tasks raise `BucketError`, which they have already counted as a fault.
    """

    def __init__(
        self,
        threads: BucketThreads,
        key: Key,
        reads: Availability,
        known: KnownObjects,
        origins: Origins,
        tasks: TaskLoop,
        stats: Stats,
    ) -> None:
        self.reads = reads
        self.known = known
        self._threads = threads
        self._key = key
        self._origins = origins
        self._tasks = tasks
        self._stats = stats

    @property
    def has_age_limit(self) -> bool:
        return self._origins.expired_before > 0

    def oldest_allowed(self, stems: Stems) -> int:
        """The earliest `born` that purges and `max_age_s` allow for this prompt's objects."""
        return math.ceil(self._origins.oldest_allowed(stems.tenant))

    def ask(self, stems: Sequence[str], oldest: int) -> Task[list[int]]:
        """Each object's `born`, in one round trip. One that is unfit or too old is `ABSENT`."""
        deadline = self._tasks.deadline(ASK_SECONDS)
        pool = self._threads.pool
        requests = [pool.submit(partial(self._read_header, stem, deadline)) for stem in stems]
        self._stats.count("remote_requests", "lookup", len(requests))
        yield Wait(requests, ASK_SECONDS)
        answers = self._answers_to(requests)
        borns = []
        for stem, answer in zip(stems, answers, strict=True):
            if answer.is_damaged:
                self._stats.fault("checksum", "a remote object is damaged, or of another format")
                self.known.distrust(stem)
            is_fit = answer.born >= oldest and stem not in self.known.suspect
            borns.append(answer.born if is_fit else ABSENT)
        return borns

    def ask_one(self, stem: str, oldest: int) -> Task[int]:
        (born,) = yield from self.ask([stem], oldest)
        return born

    def count_spans(
        self,
        stems: Stems,
        least: int,
        most: int,
        found: Callable[[int, int], object],
        is_over: Callable[[], bool] = lambda: False,
    ) -> Task[int]:
        """How many of a prompt's spans are there, given that it is from `least` to `most`.

        The search takes a chain to be whole up to any span that it finds. Each time that it finds
        one, it calls `found` with the count so far and that span's `born`.
        """
        oldest = self.oldest_allowed(stems)
        while least < most and not is_over():
            counts = _counts_to_try(least, most)
            borns = yield from self.ask([stems.span(count - 1) for count in counts], oldest)
            for count, born in zip(counts, borns, strict=True):
                if born == ABSENT:
                    most = count - 1
                    break
                least = count
                found(count, born)
        return least

    def _answers_to(self, requests: Sequence[Future[_Answer]]) -> list[_Answer]:
        """Judge the bucket's health by one round of requests. Raises their first error."""
        error = _first_error(requests)
        if error:
            self.reads.failed(error)
            raise error
        answers = [request.result() for request in requests]
        slowest = max(answer.seconds for answer in answers)
        if slowest > _SLOW_SECONDS:
            self.reads.failed(f"a lookup took {slowest:.1f} s")
        else:
            self.reads.worked()
        return answers

    def _read_header(self, stem: str, deadline: Deadline) -> _Answer:
        """Runs on a thread of the pool, without the lock."""
        if deadline.has_passed:  # It has waited so long for a thread that nobody wants the answer.
            raise BucketError(_NO_ANSWER)
        began = self._tasks.now()
        path = f"{stem}.{FIRST_PART}"
        raw = self._threads.bucket.read(path, 0, HEADER_BYTES)
        header = None if raw is None else Codec(self._key, path).header(raw)
        seconds = self._tasks.now() - began
        if header is None:
            return _Answer(ABSENT, is_damaged=raw is not None, seconds=seconds)
        return _Answer(header.born, is_damaged=False, seconds=seconds)


def _counts_to_try(least: int, most: int) -> list[int]:
    """Counts that are evenly spread above `least`. The last is `most`."""
    shares = (n / _QUESTIONS_A_ROUND for n in range(1, _QUESTIONS_A_ROUND + 1))
    return sorted({least + math.ceil(share * (most - least)) for share in shares})


def _first_error(requests: Iterable[Future[_Answer]]) -> BaseException | None:
    for request in requests:
        if not request.done():
            return BucketError(_NO_ANSWER)
        if request.exception():
            return request.exception()
    return None
