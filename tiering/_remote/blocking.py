"""How the manager's tasks make a bucket's blocking requests."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from .._runtime.threads import ThreadPool
from .._runtime.waiting import NEVER, Deadline, Task, Wait
from .bucket import Bucket
from .errors import BucketError

T = TypeVar("T")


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
