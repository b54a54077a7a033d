"""What an eviction policy is, and the plainest one."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

UNSORTED = 0
"""The kind of a block that no finished request has used: in use now, or saved without one."""


class Answer(NamedTuple):
    """What a request has generated."""

    tokens: int
    # A hash of how it ends, which is equal for answers that end alike, as tool calls do.
    ending: int = 0


NO_ANSWER = Answer(0)


class Outcome(NamedTuple):
    """All that a live engine knows about a finished request."""

    keys: Sequence[bytes]  # Of its full blocks, generated ones too. Each is made as it is read.
    block_size: int
    prompt_tokens: int
    answer: Answer
    arrived: float  # When it joined the engine's queue.
    finished: float


class Policy(Protocol):
    """Sorts blocks into kinds, and values a kind by age. It does not see the tiers.

    A tier first evicts its copies of blocks that the device also holds. Then it evicts the ends of
    chains, by priority and then by this value.
    """

    def classify(self, outcome: Outcome) -> Sequence[int] | None:
        """Learn from a request. Returns a kind below 255 for each block, or None for no change."""

    def value(self, kind: int, age: float) -> float:
        """The worth of keeping a block that was last used `age` seconds ago."""

    def save(self) -> Sequence[memoryview]:
        """What the policy has learned, the most useful part first. Another thread reads it."""

    def load(self, saved: bytes) -> Iterator[None]:
        """Take in what a policy saved, and yield between steps.

        `saved` is the first few parts of a `save`, joined. It can come from another policy.
        """


class LeastRecentlyUsed:
    """Values all blocks alike, which leaves the time of last use to decide."""

    def classify(self, outcome: Outcome) -> None:
        return None

    def value(self, kind: int, age: float) -> float:
        return 0.0

    def save(self) -> Sequence[memoryview]:
        return ()

    def load(self, saved: bytes) -> Iterator[None]:
        yield from ()
