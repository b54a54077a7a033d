"""What the manager is told about the engine that it serves."""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._ledger.shape import Shape
from .._runtime.messages import WorkerInfo

Vet = Callable[[bytes], bool]
"""Whether a stored block with these extra keys, and those after it, may be served. It may block."""


class Identity(NamedTuple):
    """Whose KV this is. The fingerprint is a hash of the facts: all that changes its bytes."""

    model: str
    fingerprint: str
    facts: dict[str, Any]
    # The name in the stored data's folders: the fingerprint, or else the fingerprint under which an
    # earlier release of kvtier stored the same KV.
    store: str


def identify(model: str, facts: dict[str, Any]) -> Identity:
    text = json.dumps(facts, sort_keys=True)
    fingerprint = hashlib.sha256(text.encode()).hexdigest()[:24]
    return Identity(model, fingerprint, json.loads(text), fingerprint)


class Engine(NamedTuple):
    """The engine that a cache serves. The defaults are those of a script, which has no device."""

    identity: Identity
    shape: Shape
    workers: Sequence[WorkerInfo]
    name: str  # In events.
    hash_block_size: int
    dp_rank: int = 0
    device_blocks: int = 0
    step_tokens: int = 0
    most_loads: int = 1  # The most requests that may be loading, or loaded but not yet running.
    reserves_prompts: bool = True  # Whether it starts a load only if the whole prompt has room.
    keeps_prefix: bool = False  # Whether it can use the start of a load that ends early.
    local_engines: int = 1  # Its data-parallel ranks on this machine, itself included.
    checks_weights: bool = False  # Whether its workers answer `check_weights`.
    member: str = ""  # The `Runtime.name` of its manager, by which boards know it.
    vet: Vet = lambda extras: True
    device_is_empty: Callable[[], bool] = lambda: True
