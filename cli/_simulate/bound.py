"""The most hits that any policy could get behind vLLM's device, which always evicts by LRU."""

from collections import Counter
from heapq import heappop, heappush

import numpy as np

from .trace import Hashes


class Foresight:
    """Records what the devices that share some tiers evict, and what they later lack.

    Neither depends on what the tiers keep. So one record tells what tiers of any size could have
    served, had they known the future.
    """

    def __init__(self) -> None:
        self._device_hits = 0
        self._copies = Counter[int]()  # How many of the devices have each block.
        self._events: list[tuple[bool, Hashes]] = []  # True for an eviction, and False for a need.

    def note_use(self, blocks: int, new: list[int], in_answer: int) -> None:
        """Note the start of a request that has `blocks` blocks, counting those of its answer.

        `new` has the hashes of the last of them, which its own device lacked. `in_answer` is how
        many of the last the answer fills, which cannot hit on a device. To keep this an upper
        bound, a block that only another device has counts as a hit that takes no room.
        """
        needed = [block for block in new if block not in self._copies]
        self._copies.update(new)
        self._device_hits += max(blocks - max(len(needed), in_answer), 0)
        self._events.append((False, np.array(needed, np.uint64)))

    def note_evicted(self, blocks: list[int]) -> None:
        gone = []
        for block in blocks:
            others = self._copies.pop(block) - 1
            if others:
                self._copies[block] = others
            else:
                gone.append(block)
        self._events.append((True, np.array(gone, np.uint64)))

    def most_hits(self, capacity: int) -> int:
        """The blocks that hit under Belady's rule: keep the `capacity` that are needed soonest."""
        # A block is needed sooner than those after it in a chain, and leaves the device later. So
        # whatever is kept continues the device's prefix without a gap.
        next_need = self._next_needs()
        kept: set[int] = set()  # The position of each kept block's next need.
        # The positions in `kept`, negated to make a max-heap. One that has been needed stays in the
        # heap, but is earlier than any in `kept`, and so is never popped.
        latest: list[int] = []
        hits = self._device_hits
        start = 0
        for is_eviction, blocks in self._events:
            end = start + len(blocks)
            if is_eviction:
                for position in filter(None, next_need[start:end].tolist()):
                    kept.add(position)
                    heappush(latest, -position)
                while len(kept) > capacity:
                    kept.remove(-heappop(latest))
            else:
                found = kept.intersection(range(start, end))
                kept -= found
                hits += len(found)
            start = end
        return hits

    def _next_needs(self) -> np.ndarray:
        """For each block of each event, the position of that block's next event, or 0.

        A *position* is an index in all events' blocks laid end to end. A block's evictions and
        needs alternate, so the event after an eviction is always a need.
        """
        blocks = np.concatenate([np.zeros(0, np.uint64), *(each for _, each in self._events)])
        order = np.argsort(blocks, kind="stable")
        is_again = blocks[order[1:]] == blocks[order[:-1]]
        following = np.zeros(len(blocks), np.int64)
        following[order[:-1][is_again]] = order[1:][is_again]
        return following
