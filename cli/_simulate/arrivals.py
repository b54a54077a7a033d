"""When a trace's requests arrive, given that a client waits for an answer before its next turn."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from heapq import heapify, heappop, heappush

from .trace import Request


class Arrivals:
    """The requests that are still to come, by their indexes in the trace.

    With `waits_for_answers`, a turn that ends later than it did in the trace delays the
    conversation's next turn by as much. Otherwise every request comes at its time in the trace.
    """

    def __init__(self, requests: Sequence[Request], waits_for_answers: bool) -> None:
        self._requests = requests
        # A time that goes backwards does not change the order.
        self._times = list(itertools.accumulate((request.time for request in requests), max))
        self._next_turns = _next_turns(requests, self._times) if waits_for_answers else {}
        later = set(itertools.chain.from_iterable(self._next_turns.values()))
        self._due = [(time, n) for n, time in enumerate(self._times) if n not in later]
        heapify(self._due)

    @property
    def next_time(self) -> float:
        """When the next request arrives. Infinite if none can before another has ended."""
        return self._due[0][0] if self._due else math.inf

    def take(self) -> int:
        """Remove the request that arrives at `next_time`, and give its index in the trace."""
        return heappop(self._due)[1]

    def note_end(self, number: int, time: float) -> None:
        """Note that a request has ended at `time`, and schedule the turns that waited for it."""
        lateness = time - _end_of(self._requests[number], self._times[number])
        for turn in self._next_turns.pop(number, ()):
            heappush(self._due, (self._times[turn] + lateness, turn))


def _end_of(request: Request, time: float) -> float:
    return time + (request.duration or 0)


def _next_turns(requests: Sequence[Request], times: Sequence[float]) -> dict[int, list[int]]:
    """By a request's index, the indexes of the requests that continue its conversation.

    A request continues an earlier one if it came after that one's end, is longer, and begins with
    its blocks. Of several such earlier ones, the one with the most blocks is chosen.
    """
    turns = defaultdict(list)
    by_last_block: dict[int, int] = {}
    for number, request in enumerate(requests):
        blocks = request.hashes.tolist()
        for block in filter(by_last_block.__contains__, reversed(blocks)):
            earlier = by_last_block[block]
            is_longer = request.input_tokens > requests[earlier].input_tokens
            if is_longer and _end_of(requests[earlier], times[earlier]) <= times[number]:
                turns[earlier].append(number)
                break
        if blocks:
            by_last_block[blocks[-1]] = number
    return turns
