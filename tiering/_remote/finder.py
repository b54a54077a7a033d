"""Asks the bucket which objects it has, by reading their headers.

A *stem* names an object (`names.py`), and a *span* is the object for one stretch of a prompt's
tokens (`layout.py`). An object's `born` is the time at which its chain was first computed.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future

from .._ledger.origins import Origins
from .._runtime.stats import Stats
from .._runtime.tasks import TaskLoop
from .._runtime.waiting import Task, Wait
from .errors import BucketError
from .format import Codec
from .headers import NO_ANSWER, HeaderReader, RawHeader
from .health import Availability
from .known import KnownObjects
from .layout import Stems
from .names import FIRST_PART, Key

ASK_SECONDS = 5.0
ABSENT = 0
"""Stands in for the `born` of an object that is not there, or that may not be used."""
_SLOW_SECONDS = 0.5
_QUESTIONS_A_ROUND = 4


class Finder:
    """Looks for objects. The manager's lock guards it.

    Its tasks raise `BucketError`, which they have already counted as a fault.
    """

    def __init__(
        self,
        headers: HeaderReader,
        key: Key,
        reads: Availability,
        known: KnownObjects,
        origins: Origins,
        tasks: TaskLoop,
        stats: Stats,
    ) -> None:
        self.reads = reads
        self.known = known
        self.answered_at = -math.inf  # When a round of requests last succeeded.
        self._headers = headers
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
        """Each object's `born`, in one round trip.

        An object is `ABSENT` if it is missing, damaged or suspect (`known.py`), or if its `born` is
        earlier than `oldest`.
        """
        deadline = self._tasks.deadline(ASK_SECONDS)
        paths = [f"{stem}.{FIRST_PART}" for stem in stems]
        requests = [self._headers.read(path, deadline) for path in paths]
        self._stats.count("remote_requests", "lookup", len(requests))
        yield Wait(requests, ASK_SECONDS)
        borns = []
        for stem, path, (raw, _) in zip(stems, paths, self._answers_to(requests), strict=True):
            header = None if raw is None else Codec(self._key, path).header(raw)
            if raw is not None and header is None:
                self._stats.fault("checksum", "a remote object is damaged, or of another format")
                self.known.distrust(stem)
            born = header.born if header else ABSENT
            is_fit = born >= oldest and stem not in self.known.suspect
            borns.append(born if is_fit else ABSENT)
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

    def _answers_to(self, requests: Sequence[Future[RawHeader]]) -> list[RawHeader]:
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
            self.answered_at = self._tasks.now()
        return answers


def _counts_to_try(least: int, most: int) -> list[int]:
    """Counts that are evenly spread above `least`. The last is `most`."""
    shares = (n / _QUESTIONS_A_ROUND for n in range(1, _QUESTIONS_A_ROUND + 1))
    return sorted({least + math.ceil(share * (most - least)) for share in shares})


def _first_error(requests: Iterable[Future[RawHeader]]) -> BaseException | None:
    for request in requests:
        if not request.done():
            return BucketError(NO_ANSWER)
        if request.exception():
            return request.exception()
    return None
