"""The eviction policies, by the names that settings use."""

from collections.abc import Callable

from .adaptive import Adaptive
from .base import LeastRecentlyUsed, Policy

DEFAULT_POLICY = "adaptive"

# Each takes the number of blocks that the tiers hold together, to bound its own memory.
POLICIES: dict[str, Callable[[int], Policy]] = {
    "adaptive": Adaptive,
    "lru": lambda blocks: LeastRecentlyUsed(),
}
