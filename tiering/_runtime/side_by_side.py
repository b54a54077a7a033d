"""Runs blocking work for many items at once, for a caller that may block."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import closing
from functools import partial
from typing import TypeVar

from .threads import ThreadPool

T = TypeVar("T")
Item = TypeVar("Item")

# Few items are handed out ahead, so that an error leaves little work behind.
_ITEMS_A_THREAD = 2


def map_on_threads(
    name: str, threads: int, work: Callable[[Item], T], items: Iterable[Item]
) -> Iterator[T]:
    """The results of `work` in the items' order.

    The threads last only as long as the work, since a command has no runtime that could own them.
    """
    outcomes = deque[Future[T]]()
    with closing(ThreadPool(name, threads)) as pool:
        for item in items:
            outcomes.append(pool.submit(partial(work, item)))
            if len(outcomes) >= _ITEMS_A_THREAD * threads:
                yield outcomes.popleft().result()
        while outcomes:
            yield outcomes.popleft().result()
