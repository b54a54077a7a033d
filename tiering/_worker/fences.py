"""The waits that keep copies and the model's work in order. docs/architecture.md explains each."""

from collections.abc import Callable
from typing import Literal, TypeVar

T = TypeVar("T")

Fence = Literal[
    "store after compute",
    "acknowledge after store",
    "compute after store",
    "other writers after store",
    "release after store",
    "load after compute",
    "load after store",
    "reuse buffers after load",
    "report after load",
    "report after store",
    "release after load",
]


def keep(fence: Fence, wait: Callable[..., T], *args: object) -> T:
    """Call `wait(*args)`, which carries out the named fence.

    Every fence goes through here, so that a test can take one away and see wrong bytes.
    """
    return wait(*args)
