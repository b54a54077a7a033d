"""The ways to run a bucket's blocking requests on other threads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple, TypeVar

from .._runtime.runtime import Runtime
from .._runtime.threads import ThreadPool
from .._runtime.waiting import NEVER, Deadline, Task, Wait
from .bucket import Bucket, BucketError

T = TypeVar("T")
Item = TypeVar("Item")

# Work is handed out in batches, so that an error leaves few requests behind.
_BATCH = 32


class BucketThreads(NamedTuple):
    """A bucket, and the threads on which the manager's tasks use it."""

    bucket: Bucket
    pool: ThreadPool

    def run(self, work: Callable[[Bucket], T], deadline: Deadline = NEVER) -> Task[T]:
        """Call `work` with the bucket, on a thread. Raises `BucketError`."""
        seconds = deadline.seconds_left
        outcome = self.pool.submit(partial(work, self.bucket))
        yield Wait([outcome], seconds)
        if not outcome.done():
            raise BucketError(f"the server has not finished in {seconds:.0f} s")
        return outcome.result()


def map_on_threads(
    name: str, threads: int, work: Callable[[Item], T], items: Sequence[Item]
) -> Iterator[T]:
    """The results of `work` in the items' order, for a caller that may block.

    The threads last only as long as the work, since a command has no runtime that could own them.
    """
    with closing(Runtime()) as runtime:
        pool = runtime.thread_pool(name, threads)
        for start in range(0, len(items), _BATCH):
            outcomes = [pool.submit(partial(work, item)) for item in items[start : start + _BATCH]]
            for outcome in outcomes:
                yield outcome.result()
