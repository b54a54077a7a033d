"""A bucket that all simulated engines share."""

from ...tiering._remote.layout import LEAST_SPAN
from .engine import Job, SimulatedEngine, Sizes


class Bucket:
    """A simulated bucket. It stores whole spans, and drops the least recently used blocks."""

    def __init__(self, blocks: int, block_size: int) -> None:
        self._span = -(-LEAST_SPAN // block_size)  # In blocks.
        self._tier = SimulatedEngine(Sizes(host=blocks), "lru", block_size)

    def serve(self, job: Job, time: float) -> int:
        """Store a request's blocks. Gives how many of its prompt's were there already."""
        held = (*self._tier.tiers_of(job.keys), 0).index(0)
        keys = [*job.keys, *job.answer_keys]
        self._tier.submit(Job(job.number, job.request, keys[: self._whole(len(keys))], time))
        return self._whole(held)

    def _whole(self, blocks: int) -> int:
        return blocks - blocks % self._span
