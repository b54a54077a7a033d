"""The tails that have a hash on the device, and which of them must not be stored."""

import math
from collections.abc import Iterable
from weakref import WeakKeyDictionary, WeakValueDictionary

from vllm.v1.request import Request


class HashedTails:
    """The hashed tails of each device block. `BlockPoolHooks` owns it.

    A tail is stored with all of its block, which also has the KV of the request's next tokens. So
    if that request asked not to be stored, the tail is *private*, and is not stored either. vLLM
    gives a request that hits a tail a copy of the block, and a copy of a private block is private
    too.
    """

    def __init__(self) -> None:
        self.ends: dict[int, set[int]] = {}  # By block: the token at which each of its tails ends.
        self._owners: WeakValueDictionary[int, Request] = WeakValueDictionary()
        self._private_blocks: set[int] = set()
        # A request's tails are private if they end before this token.
        self._private_until: WeakKeyDictionary[Request, float] = WeakKeyDictionary()

    def keep_private(self, request: Request) -> None:
        self._private_until[request] = math.inf

    def copy_for(self, request: Request, blocks: Iterable[int], block_end: int) -> None:
        """Record that a request starts with copies of these blocks, which end by `block_end`."""
        if not self._private_blocks.isdisjoint(blocks):
            self._private_until[request] = max(self._private_until.get(request, 0), block_end)

    def add(self, request: Request, block: int, end: int) -> bool:
        """Record a tail. Returns whether it is new and may be stored.

        vLLM hashes the same tail again in every step.
        """
        ends = self.ends.setdefault(block, set())
        if end in ends:
            return False
        ends.add(end)
        self._owners[block] = request
        if end < self._private_until.get(request, 0):
            self._private_blocks.add(block)
        return block not in self._private_blocks

    def in_block(self, block: int) -> list[tuple[Request, int]]:
        """The request and the end of each tail in a block, if that request is still alive."""
        owner = self._owners.get(block)
        if not owner:
            return []
        return [(owner, end) for end in sorted(self.ends.get(block, ()))]

    def remove(self, block: int) -> set[int]:
        """Forget a block that has lost its hashes. Returns the ends of its tails."""
        self._private_blocks.discard(block)
        return self.ends.pop(block, set())

    def clear(self) -> None:
        self.ends.clear()
        self._private_blocks.clear()
