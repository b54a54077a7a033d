"""What a dry run is asked, and what it answers. This module imports no vLLM."""

from enum import Enum
from typing import Any

from msgspec import Struct

from ...events._groups import Group

STAND_IN = "H100"
"""The GPU that vLLM answers for where there is none."""


class Program(Enum):
    """A way to start vLLM's server. Each reads its arguments a little differently."""

    SERVE = "vllm serve"
    API_SERVER = "python -m vllm.entrypoints.openai.api_server"


class Question(Struct):
    """A command to take through start-up."""

    arguments: list[str]
    model: str | None = None  # It replaces the model that the arguments name.
    needs_kvtier: bool = True
    elsewhere: bool = False  # Answer for the stand-in, whatever device this machine has.
    program: Program = Program.SERVE


class Connector(Struct):
    """A command's `--kv-transfer-config`, and kvtier's settings within it."""

    flag: dict[str, Any]
    settings: Any


class Placement(Struct):
    """The engines that a command starts on this machine."""

    engines: int = 1
    first_rank: int = 0
    machines: int = 1  # Each engine spans this many machines.
    by_ray: bool = False  # Ray may put the engines on other machines.


class CacheGeometry(Struct):
    """The groups and block sizes of an engine's cache, as the tiers store it."""

    groups: list[Group]
    alignment: int
    bytes_per_token: int
    block_bytes: list[int]  # There is one entry for each rank that stores its own bytes.
    sharers: int = 1  # The most ranks on one machine that have identical KV, and so share an arena.
    # How many tokens after a block are part of its hash, as with EAGLE and MTP drafting.
    lookahead: int = 0


class Refusal(Struct, tag=True):
    """An engine would stop here, or would run without kvtier."""

    message: str


class Doubt(Struct, tag=True):
    """The dry run stopped here, but an engine might not."""

    message: str


class Answer(Struct):
    """What a dry run found. Its steps fill in the fields in order, until one of them stops it."""

    stood_in: bool = False
    connector: Connector | None = None
    placement: Placement | None = None
    is_configured: bool = False  # vLLM built its config, and kvtier accepted it.
    geometry: CacheGeometry | None = None
    stop: Refusal | Doubt | None = None
